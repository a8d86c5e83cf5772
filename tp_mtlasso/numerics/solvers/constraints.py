"""The equality constraint XB = Y, reduced to linearly independent equations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.solvers.problem import Term, submatrix

# With the features scaled to unit norm, a singular value below this fraction of the largest counts
# as zero. Float32 activations carry noise of 1e-7, and a float64 Gram matrix resolves 1e-8.
RANK_RTOL = 1e-6
FEASIBLE_RTOL = 1e-5  # the largest ‖Y − XB‖/‖Y‖ that counts as equality


@dataclass(frozen=True)
class Constraint:
    """One term's equations XB = Y, expressed in an orthonormal basis of the range of X.

    For any B, ‖Y − XB‖² = ‖targets − features·B‖² + unreachable_energy.

    Attributes:
        features: An r×P matrix of full row rank, where r is the numerical rank of X.
        targets: An r×D matrix.
        owner: The neuron that owns each of the P columns, in ascending order.
        unreachable_energy: The squared norm of the part of Y that lies outside the range of X.
    """

    features: Tensor
    targets: Tensor
    owner: Tensor
    unreachable_energy: float

    def whiten(self) -> Constraint:
        """Return equivalent equations, each rescaled so that all have equal strength."""
        strengths = (self.features / column_lengths(self.features)).norm(dim=1, keepdim=True)
        return Constraint(self.features / strengths, self.targets / strengths, self.owner, 0.0)


def constraint_from_gram(term: Term, rtol: float = RANK_RTOL) -> Constraint:
    """Reduce a term's XB = Y to independent equations, by an eigendecomposition of XᵀX.

    With X's columns at unit norm, directions whose singular value is below `rtol` times the largest
    are dropped.
    """
    lengths = term.gram.diagonal().sqrt()
    nonzero = lengths.nonzero().flatten()
    scale = lengths[nonzero, None]
    eigenvalues, directions = torch.linalg.eigh(submatrix(term.gram, nonzero) / scale / scale.T)
    kept = eigenvalues > rtol**2 * eigenvalues[-1:]
    singular, directions = eigenvalues[kept, None].sqrt(), directions[:, kept]
    features = directions.new_zeros(len(singular), len(lengths))
    features[:, nonzero] = singular * (directions * scale).T
    targets = directions.T @ (term.cross[nonzero] / scale) / singular
    unreachable_energy = max(term.energy - float(targets.square().sum()), 0.0)
    return Constraint(features, targets, term.owner, unreachable_energy)


def constraint_from_samples(features: Tensor, targets: Tensor, owner: Tensor) -> Constraint:
    """Reduce XB = Y to independent equations, by an SVD of the N×P features themselves.

    An SVD resolves weaker directions than a Gram matrix can. They are kept only if the N×D targets
    cannot be reached without them. `owner` gives the neuron of each of the P columns.
    """
    basis, singular, _ = torch.linalg.svd(features / column_lengths(features), full_matrices=False)
    for rtol in (RANK_RTOL, RANK_RTOL**2):
        kept = basis[:, singular > rtol * singular[0]]
        reached = kept.T @ targets
        unreachable_energy = float((targets - kept @ reached).square().sum())
        if unreachable_energy**0.5 <= FEASIBLE_RTOL * targets.norm():
            break
    return Constraint(kept.T @ features, reached, owner, unreachable_energy)


def column_lengths(features: Tensor) -> Tensor:
    """Return the norm of each column, with 1 for a zero column so that it is safe to divide by."""
    lengths: Tensor = features.norm(dim=0)
    return torch.where(lengths > 0, lengths, 1.0)


def block_norms(
    constraints: Sequence[Constraint], matrices: Sequence[Tensor], width: int
) -> Tensor:
    """Return the norm of each neuron's rows over all `matrices`, as a vector of length `width`.

    There is one P×D matrix for each constraint, whose `owner` assigns the rows to neurons.
    """
    squares = matrices[0].new_zeros(width)
    for constraint, matrix in zip(constraints, matrices, strict=True):
        squares.index_add_(0, constraint.owner, matrix.square().sum(1))
    return squares.sqrt()
