"""The numerical ranks that Theorem 11's bound is made of."""

import torch
from torch import Tensor

from tp_mtlasso.regression.forms import GramForm, take_rows
from tp_mtlasso.regression.least_squares import Regression
from tp_mtlasso.utils.linalg import gram


def ranks(regression: Regression, columns: Tensor, rtol: float) -> tuple[int, int]:
    """r_Φ and r_Ψ: the ranks of the features `columns` and of what the weights make of them."""
    form = regression.moments.about_zero(1, used := columns.flatten().sort().values)
    weights = take_rows(regression.prior, used)
    if weights.shape[2] > 2 * weights.shape[1]:  # a rotation of the outputs changes no rank
        weights = torch.linalg.qr(weights.mT, mode="r").R.mT
    if isinstance(form, GramForm):
        grams = form.gram.clone(), weights.mT @ form.gram @ weights
    else:
        grams = _smaller_gram(form.features), _smaller_gram(form.features @ weights)
    del form
    return _rank(grams[0], rtol), _rank(grams[1], rtol)


def _smaller_gram(matrices: Tensor) -> Tensor:
    return gram(matrices.mT if matrices.shape[1] < matrices.shape[2] else matrices)


def _rank(grams: Tensor, rtol: float) -> int:
    """How many singular values exceed `rtol` of the largest, summed over the groups.

    By Sylvester's law of inertia one LDLᵀ factorisation counts them, at a tenth of the cost of
    finding them. This overwrites `grams`.
    """
    direction = grams.diagonal(dim1=1, dim2=2)[..., None].abs().sqrt()
    for _ in range(12):
        direction = grams @ torch.nn.functional.normalize(direction, dim=1, eps=1e-30)
    grams.diagonal(dim1=1, dim2=2).sub_(rtol**2 * direction.norm(dim=1))
    factor, pivots, _ = torch.linalg.ldl_factor_ex(grams)
    paired = pivots < 0  # each 2×2 pivot has one eigenvalue of either sign
    return int(((factor.diagonal(dim1=1, dim2=2) > 0) & ~paired).sum() + paired.sum() // 2)
