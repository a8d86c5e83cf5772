"""The multi-task lasso, held as Gram matrices.

    minimise  Σ_terms ½‖Y − XB‖²  +  λ Σₖ ωₖ‖Bₖ‖

X is N×P features and Y is N×D targets. There is one term for each consumer of a hidden layer, and
Bₖ gathers the rows that neuron k owns in all of them, so the terms share one support.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Term:
    """One least-squares term. Its size does not depend on the number of samples."""

    gram: Tensor  # XᵀX, P×P
    cross: Tensor  # XᵀY, P×D
    energy: float  # ‖Y‖²
    owner: Tensor  # the neuron that owns each of the P rows, in ascending order


@dataclass(frozen=True)
class Problem:
    """Least-squares terms over the same `width` neurons."""

    terms: tuple[Term, ...]
    width: int

    @property
    def energy(self) -> float:
        return sum(term.energy for term in self.terms)

    def norms(self, matrices: Sequence[Tensor]) -> Tensor:
        """The norm of each neuron's rows, given one P×D matrix for each term."""
        squares = matrices[0].new_zeros(self.width)
        for term, matrix in zip(self.terms, matrices, strict=True):
            squares.index_add_(0, term.owner, torch.linalg.vector_norm(matrix, dim=1).square())
        return squares.sqrt()

    def lam_max(self, penalty: Tensor) -> float:
        """The least λ that removes every neuron."""
        return float((self.norms([term.cross for term in self.terms]) / penalty).max())

    def to(self, dtype: torch.dtype) -> Problem:
        terms = (Term(t.gram.to(dtype), t.cross.to(dtype), t.energy, t.owner) for t in self.terms)
        return Problem(tuple(terms), self.width)

    def restricted(self, neurons: Tensor) -> Problem:
        """The problem over `neurons` (ascending) alone, numbered from zero."""
        if len(neurons) == self.width:
            return self
        terms = []
        for term in self.terms:
            rows = torch.isin(term.owner, neurons).nonzero().flatten()
            owner = torch.searchsorted(neurons, term.owner[rows])
            terms.append(Term(submatrix(term.gram, rows), term.cross[rows], term.energy, owner))
        return Problem(tuple(terms), len(neurons))


@dataclass(frozen=True)
class Fit:
    """A solver's answer to a `Problem`."""

    weights: tuple[Tensor, ...]  # B for each term, exactly zero off the support
    norms: Tensor  # ‖Bₖ‖ for each neuron
    objective: float
    gap: float  # the duality gap over the objective
    converged: bool

    def to(self, dtype: torch.dtype) -> Fit:
        weights = tuple(matrix.to(dtype) for matrix in self.weights)
        return replace(self, weights=weights, norms=self.norms.to(dtype))

    @property
    def support(self) -> Tensor:
        return self.norms.nonzero().flatten()


def submatrix(square: Tensor, rows: Tensor) -> Tensor:
    """The given rows and the same columns."""
    return square.index_select(0, rows).gather(1, rows.expand(len(rows), -1))


def block_sum(square: Tensor, owner: Tensor, width: int) -> Tensor:
    """Sums a P×P matrix to width×width, by the owners of its rows and columns."""
    if len(owner) == width and bool((owner.diff() == 1).all()):
        return square
    rows = square.new_zeros(width, len(owner)).index_add_(0, owner, square)
    return square.new_zeros(width, width).index_add_(0, owner, rows.T.contiguous()).T
