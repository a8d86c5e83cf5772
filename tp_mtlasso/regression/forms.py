"""A least-squares problem in whichever form is smaller: its Gram matrix, or its samples.

Every tensor has a leading axis for the groups of a convolution, which are separate problems.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.utils import linalg

HEAVY = 1.5e-3  # a penalty, relative to the variance of its feature
_COLUMNS_AT_ONCE = 2048


@dataclass(frozen=True)
class GramForm:
    """XᵀX and XᵀY, whose size does not depend on the number of samples."""

    gram: Tensor
    cross: Tensor

    def variances(self) -> Tensor:
        return self.gram.diagonal(dim1=1, dim2=2).clamp(min=0)

    def with_row(self, x: Tensor, y: Tensor) -> GramForm:
        return GramForm(self.gram.baddbmm(x.mT, x), self.cross.baddbmm(x.mT, y))

    def restricted(self, columns: Tensor) -> GramForm:
        if _is_everything(columns, self.gram.shape[1]):
            return self
        gram = take_columns(self.gram.index_select(1, columns), columns)
        return GramForm(gram, self.cross.index_select(1, columns))

    def on_outputs(self, outputs: slice) -> GramForm:
        return GramForm(self.gram, self.cross[..., outputs])

    def as_gram(self) -> GramForm:
        return self

    def smallest(self) -> GramForm:
        return self

    def factor(self, penalty: Tensor) -> Tensor:
        """The Cholesky factor of XᵀX + diag(penalty)."""
        # Single precision is twice as fast, and enough under a heavy penalty.
        heavy = bool((penalty >= HEAVY * self.variances()).all())
        matrix = self.gram.to(self.gram.dtype if heavy else torch.float64, copy=True)
        return _factor_with(penalty, matrix)

    def ridge(self, factor: Tensor, penalty: Tensor, centre: Tensor) -> Tensor:
        """The B that minimises ‖Y − XB‖² + Σⱼ penaltyⱼ‖Bⱼ − centreⱼ‖²."""
        right = torch.addcmul(self.cross, penalty[..., None], centre)
        return linalg.cholesky_solve(factor, right.to(factor)).to(right)


@dataclass(frozen=True)
class SampleForm:
    """X and Y themselves, for fewer samples than features: only N×N matrices are factorised."""

    features: Tensor
    targets: Tensor

    def variances(self) -> Tensor:
        return torch.linalg.vector_norm(self.features, dim=1).square()  # type: ignore[no-any-return]

    @property
    def cross(self) -> Tensor:
        return self.features.mT @ self.targets

    def with_row(self, x: Tensor, y: Tensor) -> SampleForm:
        return SampleForm(torch.cat([self.features, x], 1), torch.cat([self.targets, y], 1))

    def restricted(self, columns: Tensor) -> SampleForm:
        return SampleForm(take_columns(self.features, columns), self.targets)

    def on_outputs(self, outputs: slice) -> SampleForm:
        return SampleForm(self.features, self.targets[..., outputs])

    def as_gram(self) -> GramForm:
        return GramForm(linalg.gram(self.features), self.cross)

    def smallest(self) -> Form:
        return self if self.features.shape[1] < self.features.shape[2] else self.as_gram()

    def factor(self, penalty: Tensor) -> Tensor:
        """The Cholesky factor of X diag(penalty)⁻¹Xᵀ + I."""
        groups, count, size = self.features.shape
        kernel = self.features.new_zeros(groups, count, count, dtype=torch.float64)
        for first in range(0, size, _COLUMNS_AT_ONCE):
            some = slice(first, first + _COLUMNS_AT_ONCE)
            eased = self.features[..., some] * penalty[:, None, some].double().rsqrt()
            linalg.add_upper_gram(kernel, eased.mT)
        return _factor_with(1.0, linalg.mirrored(kernel))

    def ridge(self, factor: Tensor, penalty: Tensor, centre: Tensor) -> Tensor:
        residual = self.targets - self.features @ centre
        dual = linalg.cholesky_solve(factor, residual.double()).to(centre)
        return centre.baddbmm((self.features / penalty[:, None]).mT, dual)


Form = GramForm | SampleForm


def _is_everything(columns: Tensor, count: int) -> bool:
    return len(columns) == count and bool((columns.diff() == 1).all())


def take_columns(matrices: Tensor, columns: Tensor) -> Tensor:
    if _is_everything(columns, matrices.shape[2]):
        return matrices
    return matrices.gather(2, columns.expand(*matrices.shape[:2], -1))


def take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    return matrices if _is_everything(rows, matrices.shape[1]) else matrices.index_select(1, rows)


def _factor_with(shift: Tensor | float, symmetric: Tensor) -> Tensor:
    """The Cholesky factor once `shift` is added to the diagonal. It overwrites `symmetric`."""
    symmetric.diagonal(dim1=1, dim2=2).add_(shift)
    factor: Tensor = torch.linalg.cholesky(symmetric.mT, out=symmetric.mT)
    return factor
