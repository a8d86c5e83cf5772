"""The numerical ranks whose product bounds a layer's width in Theorem 11."""

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.forms import GramForm, take_rows
from tp_mtlasso.numerics.regression.least_squares import Regression
from tp_mtlasso.utils.linalg import gram


def measure_ranks(regression: Regression, columns: Tensor, rtol: float) -> tuple[int, int]:
    """Return the numerical ranks (r_Φ, r_Ψ) of a layer's features Φ and of its outputs Ψ.

    Φ holds the features whose indices are `columns`, and Ψ is Φ times the layer's current weights.
    A singular value counts if it exceeds `rtol` times the largest. Both ranks are summed over the
    groups of a convolution.
    """
    used = columns.flatten().sort().values
    form = regression.moments.about_zero(1, used)
    weights = take_rows(regression.prior, used)
    if weights.shape[2] > 2 * weights.shape[1]:  # Rotating the outputs does not change the rank.
        weights = torch.linalg.qr(weights.mT, mode="r").R.mT
    if isinstance(form, GramForm):
        grams = form.gram.clone(), weights.mT @ form.gram @ weights
    else:
        grams = _smaller_gram(form.features), _smaller_gram(form.features @ weights)
    del form
    return _rank_from_grams(grams[0], rtol), _rank_from_grams(grams[1], rtol)


def _smaller_gram(matrices: Tensor) -> Tensor:
    """Return MᵀM or MMᵀ, whichever is smaller, for each matrix M in the batch."""
    return gram(matrices.mT if matrices.shape[1] < matrices.shape[2] else matrices)


def _rank_from_grams(grams: Tensor, rtol: float) -> int:
    """Return the total numerical rank of a batch of matrices, given their Gram matrices.

    A singular value counts if it exceeds `rtol` times its matrix's largest. By Sylvester's law of
    inertia, one LDLᵀ factorisation counts them, at a tenth of the cost of computing them. This
    overwrites `grams`.
    """
    # Power iteration estimates the largest eigenvalue.
    direction = grams.diagonal(dim1=1, dim2=2)[..., None].abs().sqrt()
    for _ in range(12):
        direction = grams @ torch.nn.functional.normalize(direction, dim=1, eps=1e-30)
    grams.diagonal(dim1=1, dim2=2).sub_(rtol**2 * direction.norm(dim=1))
    factor, pivots, _ = torch.linalg.ldl_factor_ex(grams)
    paired = pivots < 0  # Each 2×2 pivot has one positive and one negative eigenvalue.
    return int(((factor.diagonal(dim1=1, dim2=2) > 0) & ~paired).sum() + paired.sum() // 2)
