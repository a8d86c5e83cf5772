"""XB = Y, rewritten as independent and equally scaled equations."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.lasso.problem import Term, submatrix

# Directions of the unit-norm features that are this much weaker than the strongest count as
# dependent. Float32 activations carry noise of 1e-7, and a float64 Gram matrix resolves 1e-8.
RANK_RTOL = 1e-6


@dataclass(frozen=True)
class Constraint:
    """basisᵀB = values, for one term."""

    basis: Tensor  # P×r, of full column rank
    values: Tensor  # r×D
    owner: Tensor


def square_root(term: Term, rtol: float = RANK_RTOL) -> tuple[Tensor, Tensor]:
    """Features (r×P) and targets (r×D) with the term's Gram matrices, in as few rows as can be."""
    lengths = term.gram.diagonal().sqrt()
    live = lengths.nonzero().flatten()
    scale = lengths[live, None]
    strengths, directions = torch.linalg.eigh(submatrix(term.gram, live) / scale / scale.T)
    kept = strengths > rtol**2 * strengths[-1:]
    singular, directions = strengths[kept, None].sqrt(), directions[:, kept]
    features = directions.new_zeros(len(singular), len(lengths))
    features[:, live] = singular * (directions * scale).T
    return features, directions.T @ (term.cross[live] / scale) / singular


def whitened(features: Tensor, targets: Tensor, owner: Tensor) -> Constraint:
    """The equations of `square_root`, each scaled as if it were the strongest."""
    lengths = features.norm(dim=0).clamp_min(torch.finfo(features.dtype).tiny)
    strengths = (features / lengths).norm(dim=1, keepdim=True)
    return Constraint((features / strengths).T, targets / strengths, owner)
