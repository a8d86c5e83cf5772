"""Dense linear algebra, without the copies and the work that symmetry makes needless."""

from __future__ import annotations

import torch
from torch import Tensor

STRIP = 256


def gram(matrix: Tensor) -> Tensor:
    """MᵀM in about half the time: torch has no symmetric product, so strips fill one triangle."""
    size = matrix.shape[1]
    if size <= STRIP or len(matrix) < STRIP:
        return matrix.T @ matrix
    result = matrix.new_empty(size, size)
    for first in range(0, size, STRIP):
        last = first + STRIP
        torch.mm(matrix[:, first:last].T, matrix[:, first:], out=result[first:last, first:])
        result[last:, first:last] = result[first:last, last:].T
    return result


def cholesky(symmetric: Tensor) -> Tensor | None:
    """The lower factor, which overwrites its argument. None if that is not positive definite."""
    columns = symmetric.T  # the same matrix, in the order that LAPACK works in
    status = symmetric.new_empty((), dtype=torch.int32)
    torch.linalg.cholesky_ex(columns, out=(columns, status))
    return None if status else columns


def cholesky_solve(factor: Tensor, right: Tensor) -> Tensor:
    """Like `torch.cholesky_solve`, which copies the factor on every call."""
    half = torch.linalg.solve_triangular(factor, right, upper=False)
    solved: Tensor = torch.linalg.solve_triangular(factor.T, half, upper=True)
    return solved
