"""A least-squares problem in whichever form is smaller: its Gram matrix, or its samples.

Both forms have the same methods. X holds N×P features and Y holds N×D targets. Every tensor has a
leading axis for the groups of a convolution, which are separate problems.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.utils import linalg


@dataclass(frozen=True)
class GramForm:
    """A least-squares problem stored as XᵀX and XᵀY, whose size is independent of N."""

    gram: Tensor  # XᵀX, groups × P × P
    cross: Tensor  # XᵀY, groups × P × D

    def variances(self) -> Tensor:
        """Return the diagonal of XᵀX (groups × P): the features' variances, if X is centred."""
        return self.gram.diagonal(dim1=1, dim2=2).clamp(min=0)

    def with_row(self, x: Tensor, y: Tensor) -> GramForm:
        """Return the problem with one more sample: `x` (groups × 1 × P), `y` (groups × 1 × D)."""
        return GramForm(self.gram.baddbmm(x.mT, x), self.cross.baddbmm(x.mT, y))

    def select_features(self, columns: Tensor) -> GramForm:
        """Return the problem on only the features whose indices are `columns`."""
        if _is_full_range(columns, self.gram.shape[1]):
            return self
        gram = take_columns(self.gram.index_select(1, columns), columns)
        return GramForm(gram, self.cross.index_select(1, columns))

    def select_outputs(self, outputs: slice) -> GramForm:
        """Return the problem on only a slice of the target columns."""
        return GramForm(self.gram, self.cross[..., outputs])

    def as_gram(self) -> GramForm:
        """Return this object, which is already in Gram form."""
        return self

    def as_smallest(self) -> GramForm:
        """Return this object, since a Gram matrix cannot be turned back into samples."""
        return self

    def factorise(self, penalty: Tensor) -> Tensor:
        """Return the Cholesky factor of XᵀX + diag(penalty), for a penalty of shape groups × P."""
        # Single precision is twice as fast, and is accurate enough under a heavy penalty.
        heavy = bool((penalty >= TUNING.float32_min_penalty * self.variances()).all())
        matrix = self.gram.to(self.gram.dtype if heavy else torch.float64, copy=True)
        return _shifted_cholesky(penalty, matrix)

    def solve_ridge(self, factor: Tensor, penalty: Tensor, centre: Tensor) -> Tensor:
        """Return the weights B that minimise ‖Y − XB‖² + Σⱼ penaltyⱼ‖Bⱼ − centreⱼ‖².

        B and `centre` are groups × P × D. `factor` must be the result of `factorise(penalty)`.
        """
        right = torch.addcmul(self.cross, penalty[..., None], centre)
        return linalg.cholesky_solve(factor, right.to(factor)).to(right)


@dataclass(frozen=True)
class SampleForm:
    """A least-squares problem stored as X and Y themselves, for fewer samples than features.

    Only N×N matrices are factorised.
    """

    features: Tensor  # X, groups × N × P
    targets: Tensor  # Y, groups × N × D

    def variances(self) -> Tensor:
        """Return the diagonal of XᵀX (groups × P): the features' variances, if X is centred."""
        return torch.linalg.vector_norm(self.features, dim=1).square()  # type: ignore[no-any-return]

    @property
    def cross(self) -> Tensor:
        """The product XᵀY, of shape groups × P × D."""
        return self.features.mT @ self.targets

    def with_row(self, x: Tensor, y: Tensor) -> SampleForm:
        """Return the problem with one more sample: `x` (groups × 1 × P), `y` (groups × 1 × D)."""
        return SampleForm(torch.cat([self.features, x], 1), torch.cat([self.targets, y], 1))

    def select_features(self, columns: Tensor) -> SampleForm:
        """Return the problem on only the features whose indices are `columns`."""
        return SampleForm(take_columns(self.features, columns), self.targets)

    def select_outputs(self, outputs: slice) -> SampleForm:
        """Return the problem on only a slice of the target columns."""
        return SampleForm(self.features, self.targets[..., outputs])

    def as_gram(self) -> GramForm:
        """Compute XᵀX and XᵀY, and return the same problem in Gram form."""
        return GramForm(linalg.gram(self.features), self.cross)

    def as_smallest(self) -> Form:
        """Return this object if it has fewer samples than features, and otherwise its Gram form."""
        return self if self.features.shape[1] < self.features.shape[2] else self.as_gram()

    def factorise(self, penalty: Tensor) -> Tensor:
        """Return the float64 Cholesky factor of the N×N matrix X·diag(penalty)⁻¹·Xᵀ + I."""
        groups, count, size = self.features.shape
        kernel = self.features.new_zeros(groups, count, count, dtype=torch.float64)
        for first in range(0, size, TUNING.kernel_chunk_columns):
            chunk = slice(first, first + TUNING.kernel_chunk_columns)
            scaled = self.features[..., chunk] * penalty[:, None, chunk].double().rsqrt()
            linalg.add_upper_gram(kernel, scaled.mT)
        return _shifted_cholesky(1.0, linalg.mirror_upper(kernel))

    def solve_ridge(self, factor: Tensor, penalty: Tensor, centre: Tensor) -> Tensor:
        """Return the weights B that minimise ‖Y − XB‖² + Σⱼ penaltyⱼ‖Bⱼ − centreⱼ‖².

        This solves the N×N dual system. B and `centre` are groups × P × D. `factor` must be the
        result of `factorise(penalty)`.
        """
        residual = self.targets - self.features @ centre
        dual = linalg.cholesky_solve(factor, residual.double()).to(centre)
        return centre.baddbmm((self.features / penalty[:, None]).mT, dual)


Form = GramForm | SampleForm


def _is_full_range(columns: Tensor, count: int) -> bool:
    """Return whether `columns` is exactly 0, 1, ..., count − 1."""
    return len(columns) == count and bool((columns.diff() == 1).all())


def take_columns(matrices: Tensor, columns: Tensor) -> Tensor:
    """Return `matrices[:, :, columns]`, without a copy if that is all columns in order."""
    if _is_full_range(columns, matrices.shape[2]):
        return matrices
    return matrices.gather(2, columns.expand(*matrices.shape[:2], -1))


def take_rows(matrices: Tensor, rows: Tensor) -> Tensor:
    """Return `matrices[:, rows]`, without a copy if that is all rows in order."""
    return matrices if _is_full_range(rows, matrices.shape[1]) else matrices.index_select(1, rows)


def _shifted_cholesky(shift: Tensor | float, symmetric: Tensor) -> Tensor:
    """Return the Cholesky factors of a batch of matrices with `shift` added to their diagonals.

    The factors overwrite `symmetric`.
    """
    symmetric.diagonal(dim1=1, dim2=2).add_(shift)
    factor: Tensor = torch.linalg.cholesky(symmetric.mT, out=symmetric.mT)
    return factor
