"""XB = Y, rewritten as the fewest equations that say as much."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.solvers.problem import Term, submatrix

# Directions of the unit-norm features that are this much weaker than the strongest count as
# dependent. Float32 activations carry noise of 1e-7, and a float64 Gram matrix resolves 1e-8.
RANK_RTOL = 1e-6
FEASIBLE_RTOL = 1e-5  # the largest ‖Y − XB‖/‖Y‖ that counts as equality


@dataclass(frozen=True)
class Constraint:
    """One term's X and Y in a basis of X's range: ‖Y − XB‖² = ‖targets − features·B‖² + missed."""

    features: Tensor  # r×P, of full row rank
    targets: Tensor  # r×D
    owner: Tensor
    missed: float

    def whitened(self) -> Constraint:
        """The same equations, each scaled to be as strong as the others."""
        strengths = (self.features / column_lengths(self.features)).norm(dim=1, keepdim=True)
        return Constraint(self.features / strengths, self.targets / strengths, self.owner, 0.0)


def from_gram(term: Term, rtol: float = RANK_RTOL) -> Constraint:
    lengths = term.gram.diagonal().sqrt()
    live = lengths.nonzero().flatten()
    scale = lengths[live, None]
    strengths, directions = torch.linalg.eigh(submatrix(term.gram, live) / scale / scale.T)
    kept = strengths > rtol**2 * strengths[-1:]
    singular, directions = strengths[kept, None].sqrt(), directions[:, kept]
    features = directions.new_zeros(len(singular), len(lengths))
    features[:, live] = singular * (directions * scale).T
    targets = directions.T @ (term.cross[live] / scale) / singular
    missed = max(term.energy - float(targets.square().sum()), 0.0)
    return Constraint(features, targets, term.owner, missed)


def from_samples(features: Tensor, targets: Tensor, owner: Tensor) -> Constraint:
    """Like `from_gram`, but can reach weaker directions, and does if the targets lie in them."""
    basis, singular, _ = torch.linalg.svd(features / column_lengths(features), full_matrices=False)
    for rtol in (RANK_RTOL, RANK_RTOL**2):
        kept = basis[:, singular > rtol * singular[0]]
        reached = kept.T @ targets
        missed = float((targets - kept @ reached).square().sum())
        if missed**0.5 <= FEASIBLE_RTOL * targets.norm():
            break
    return Constraint(kept.T @ features, reached, owner, missed)


def column_lengths(features: Tensor) -> Tensor:
    """What to divide the columns by, to bring those that are not zero to unit length."""
    lengths: Tensor = features.norm(dim=0)
    return torch.where(lengths > 0, lengths, 1.0)


def block_norms(
    constraints: Sequence[Constraint], matrices: Sequence[Tensor], width: int
) -> Tensor:
    """The norm of each neuron's rows, given one P×D matrix for each constraint."""
    squares = matrices[0].new_zeros(width)
    for constraint, matrix in zip(constraints, matrices, strict=True):
        squares.index_add_(0, constraint.owner, matrix.square().sum(1))
    return squares.sqrt()
