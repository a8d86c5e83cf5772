"""The multi-task lasso problem, stored as Gram matrices, and a solver's result.

    minimise  Σ_terms ½‖Y − XB‖²  +  λ Σₖ ωₖ‖Bₖ‖

X holds N×P features, Y holds N×D targets, and B is the P×D matrix of weights. There is one term for
each module that reads a hidden layer. The block Bₖ gathers the rows that neuron k owns in all the
terms, so they share one support (the set of neurons with non-zero weights). The code calls λ `lam`
and the vector ω `penalty`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Term:
    """One least-squares term ½‖Y − XB‖², in a form whose size is independent of N."""

    gram: Tensor  # XᵀX, P×P
    cross: Tensor  # XᵀY, P×D
    energy: float  # ‖Y‖²
    owner: Tensor  # the neuron that owns each of the P rows, in ascending order


@dataclass(frozen=True)
class Problem:
    """The least-squares terms of a multi-task lasso, which all share the same `width` neurons."""

    terms: tuple[Term, ...]
    width: int

    @property
    def energy(self) -> float:
        """The squared norm ‖Y‖² of the targets, summed over the terms."""
        return sum(term.energy for term in self.terms)

    def norms(self, matrices: Sequence[Tensor]) -> Tensor:
        """Return the norm of each neuron's rows over `matrices`, one P×D matrix for each term."""
        squares = matrices[0].new_zeros(self.width)
        for term, matrix in zip(self.terms, matrices, strict=True):
            squares.index_add_(0, term.owner, torch.linalg.vector_norm(matrix, dim=1).square())
        return squares.sqrt()

    def lam_max(self, penalty: Tensor) -> float:
        """Return the smallest λ at which all weights are zero, given the penalty weights ωₖ."""
        return float((self.norms([term.cross for term in self.terms]) / penalty).max())

    def to(self, dtype: torch.dtype) -> Problem:
        """Return the problem with its matrices converted to `dtype`."""
        terms = (Term(t.gram.to(dtype), t.cross.to(dtype), t.energy, t.owner) for t in self.terms)
        return Problem(tuple(terms), self.width)

    def restrict(self, neurons: Tensor) -> Problem:
        """Return the problem over only `neurons` (ascending indices), renumbered from zero."""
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
    """The weights that a solver found for a `Problem`, with their objective and duality gap."""

    weights: tuple[Tensor, ...]  # the P×D matrix B of each term, exactly zero off the support
    norms: Tensor  # ‖Bₖ‖ for each neuron
    objective: float
    gap: float  # the duality gap, as a fraction of the objective
    converged: bool  # whether the requested tolerance was met

    def to(self, dtype: torch.dtype) -> Fit:
        """Return the fit with its tensors converted to `dtype`."""
        weights = tuple(matrix.to(dtype) for matrix in self.weights)
        return replace(self, weights=weights, norms=self.norms.to(dtype))

    @property
    def support(self) -> Tensor:
        """The indices of the neurons with non-zero weights, in ascending order."""
        return self.norms.nonzero().flatten()


def submatrix(square: Tensor, rows: Tensor) -> Tensor:
    """Return the principal submatrix `square[rows][:, rows]`, as a copy."""
    return square.index_select(0, rows).gather(1, rows.expand(len(rows), -1))


def block_sum(square: Tensor, owner: Tensor, width: int) -> Tensor:
    """Reduce a P×P matrix to width×width, by summing the entries of each pair of neurons.

    `owner` gives the neuron of each row and column. If every neuron owns exactly one row, in order,
    the result is `square` itself and not a copy.
    """
    if len(owner) == width and bool((owner.diff() == 1).all()):
        return square
    rows = square.new_zeros(width, len(owner)).index_add_(0, owner, square)
    return square.new_zeros(width, width).index_add_(0, owner, rows.T.contiguous()).T
