"""Dense linear algebra, without the copies and the work that symmetry makes needless."""

import torch
from torch import Tensor

STRIP = 192  # narrower strips waste less below the diagonal, but multiply more slowly


def add_upper_gram(total: Tensor, matrix: Tensor) -> None:
    """Add MᵀM to the upper triangle: torch has no symmetric product, so strips fill that."""
    add = Tensor.addmm_ if total.dim() == 2 else Tensor.baddbmm_
    for first in range(0, matrix.shape[-1], STRIP):
        rows = slice(first, first + STRIP)
        add(total[..., rows, first:], matrix[..., rows].mT, matrix[..., first:])


def mirrored(upper: Tensor) -> Tensor:
    """The symmetric matrix with this upper triangle, in its place."""
    for first in range(0, upper.shape[-1], STRIP):
        rows, last = slice(first, first + STRIP), first + STRIP
        corner = upper[..., rows, rows].triu_()
        corner += corner.triu(1).mT
        upper[..., last:, rows] = upper[..., rows, last:].mT
    return upper


def gram(matrix: Tensor) -> Tensor:
    """MᵀM in little over half the time."""
    *groups, count, size = matrix.shape
    if min(count, size) <= STRIP:
        return matrix.mT @ matrix
    add_upper_gram(result := matrix.new_zeros(*groups, size, size), matrix)
    return mirrored(result)


def product(left: Tensor, right: Tensor) -> Tensor:
    """In float32 or better, with `right` widened a strip at a time if it is in half precision."""
    dtype = torch.promote_types(right.dtype, torch.float32)
    if dtype == right.dtype:
        return left.to(dtype) @ right
    return torch.cat([left.to(dtype) @ strip.to(dtype) for strip in right.split(1024, -1)], -1)


def cholesky(symmetric: Tensor) -> Tensor | None:
    """The lower factor, which overwrites its argument. None if that is not positive definite."""
    columns = symmetric.mT  # the same matrix, in the order that LAPACK works in
    status = symmetric.new_empty(symmetric.shape[:-2], dtype=torch.int32)
    torch.linalg.cholesky_ex(columns, out=(columns, status))
    return None if status.any() else columns


def cholesky_solve(factor: Tensor, right: Tensor) -> Tensor:
    """Like `torch.cholesky_solve`, which copies the factor and transposes `right` on every call."""
    half = torch.linalg.solve_triangular(factor.mT, right.mT, upper=True, left=False)
    solved: Tensor = torch.linalg.solve_triangular(factor, half, upper=False, left=False)
    return solved.mT


def cholesky_inverse(factor: Tensor, out: Tensor | None = None) -> Tensor:
    """Like `torch.cholesky_inverse`, but by matrix products, which share out better among threads.

    Going up a strip at a time, with T = −L₁₁⁻ᵀL₂₁ᵀ: H₁₂ = TH₂₂ and H₁₁ = (L₁₁L₁₁ᵀ)⁻¹ + H₁₂Tᵀ.
    """
    if len(factor) <= 2 * STRIP:
        inverse = torch.cholesky_inverse(factor).T
        return inverse if out is None else out.copy_(inverse)
    inverse = factor.new_empty(factor.shape) if out is None else out
    for first in reversed(range(0, len(factor), STRIP)):
        one, two = slice(first, first + STRIP), slice(first + STRIP, None)
        corner = factor[one, one]
        step = torch.linalg.solve_triangular(corner.T, factor[two, one].T, upper=True).neg_()
        torch.mm(step, inverse[two, two], out=inverse[one, two])
        inverse[two, one] = inverse[one, two].T
        own = torch.cholesky_inverse(corner).addmm_(inverse[one, two], step.T)
        inverse[one, one] = (own + own.T) / 2
    return inverse
