"""Dense linear algebra that avoids needless copies and exploits symmetry."""

import torch
from torch import Tensor

from tp_mtlasso.utils.tuning import TUNING

STRIP_ROWS = TUNING.symmetric_strip_rows


def add_upper_gram(total: Tensor, matrix: Tensor) -> None:
    """Add the Gram matrix MᵀM of `matrix` to the upper triangle of `total`, in place.

    Torch has no symmetric product, so the triangle is filled in strips of columns. Entries below
    the diagonal are meaningless afterwards.

    Args:
        total: The accumulator, of shape (n, n) or (groups, n, n).
        matrix: M, of shape (rows, n) or (groups, rows, n).
    """
    # With operands that are contiguous, the fastest kernels can be used.
    transposed = matrix.mT.contiguous()
    for first in range(0, matrix.shape[-1], STRIP_ROWS):
        strip, last = slice(first, first + STRIP_ROWS), first + STRIP_ROWS
        total[..., :last, strip] += transposed[..., :last, :] @ matrix[..., strip].contiguous()


def mirror_upper(upper: Tensor) -> Tensor:
    """Copy the upper triangle of `upper` into its lower one in place, and return the matrix."""
    for first in range(0, upper.shape[-1], STRIP_ROWS):
        rows, last = slice(first, first + STRIP_ROWS), first + STRIP_ROWS
        corner = upper[..., rows, rows].triu_()
        corner += corner.triu(1).mT
        upper[..., last:, rows] = upper[..., rows, last:].mT
    return upper


def gram(matrix: Tensor) -> Tensor:
    """Return MᵀM, of shape (..., n, n), for a matrix M of shape (..., rows, n).

    For a large matrix only one triangle is computed, which takes little over half the time.
    """
    *groups, count, size = matrix.shape
    if min(count, size) <= STRIP_ROWS:
        return matrix.mT @ matrix
    result = matrix.new_zeros(*groups, size, size)
    add_upper_gram(result, matrix)
    return mirror_upper(result)


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in the dtype of `right`, but at least in float32.

    A half-precision `right` is upcast a strip of columns at a time, and never copied in full.
    """
    dtype = torch.promote_types(right.dtype, torch.float32)
    if dtype == right.dtype:
        return left.to(dtype) @ right
    strips = right.split(TUNING.product_strip_columns, -1)
    return torch.cat([left.to(dtype) @ strip.to(dtype) for strip in strips], -1)


def cholesky(symmetric: Tensor) -> Tensor | None:
    """Return the lower Cholesky factor of `symmetric`, or None if it is not positive definite.

    The argument is overwritten in either case, and the factor shares its memory.
    """
    columns = symmetric.mT  # This is the same matrix in LAPACK's column-major order.
    status = symmetric.new_empty(symmetric.shape[:-2], dtype=torch.int32)
    torch.linalg.cholesky_ex(columns, out=(columns, status))
    return None if status.any() else columns


def cholesky_solve(factor: Tensor, right: Tensor) -> Tensor:
    """Return the X that solves LLᵀX = `right`, where L is the lower Cholesky `factor`.

    Unlike `torch.cholesky_solve`, this does not copy the factor and transpose `right` on each call.
    """
    half = torch.linalg.solve_triangular(factor.mT, right.mT, upper=True, left=False)
    solved: Tensor = torch.linalg.solve_triangular(factor, half, upper=False, left=False)
    return solved.mT


def cholesky_inverse(factor: Tensor, out: Tensor | None = None) -> Tensor:
    """Return the inverse H of LLᵀ, where L is the lower Cholesky `factor`, in `out` if given.

    Unlike `torch.cholesky_inverse`, this uses matrix products, which parallelise better. It works
    upwards a strip at a time: with T = −L₁₁⁻ᵀL₂₁ᵀ, H₁₂ = TH₂₂ and H₁₁ = (L₁₁L₁₁ᵀ)⁻¹ + H₁₂Tᵀ.
    """
    if len(factor) <= 2 * STRIP_ROWS:
        inverse = torch.cholesky_inverse(factor).T
        return inverse if out is None else out.copy_(inverse)
    inverse = factor.new_empty(factor.shape) if out is None else out
    for first in reversed(range(0, len(factor), STRIP_ROWS)):
        strip, below = slice(first, first + STRIP_ROWS), slice(first + STRIP_ROWS, None)
        corner = factor[strip, strip]
        step = torch.linalg.solve_triangular(corner.T, factor[below, strip].T, upper=True).neg_()
        torch.mm(step, inverse[below, below], out=inverse[strip, below])
        inverse[below, strip] = inverse[strip, below].T
        diagonal_block = torch.cholesky_inverse(corner).addmm_(inverse[strip, below], step.T)
        inverse[strip, strip] = (diagonal_block + diagonal_block.T) / 2
    return inverse
