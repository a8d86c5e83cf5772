"""A layer's weights as the product of two thinner ones, with identity neurons between them.

The first factor takes `a` of a kernel's taps and the second the other `b`: k and k for a k×k
convolution, and 1 and 1 for a linear layer. With c an input, d an output and r a neuron,

    W[i, j, c, d] = Σᵣ A[(i, c), r] · B[r, j, d].

Given the best weights W* and the curvature H of their regression, the loss of any others is
tr((W − W*)ᵀ H (W − W*) Λ), with Λ the outputs' importance. If H were a Kronecker product of one
matrix for (i, c) and one for j, an SVD would minimise that. It is the start of alternating least
squares on the true H.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_ROUNDS = 3
_GRADIENT_STEPS = 4
_JITTER = 1e-6  # of a diagonal's mean

Taps = tuple[int, int]  # a and b


@dataclass(frozen=True)
class Rank:
    taps: Taps
    count: int


@dataclass(frozen=True)
class LowRank:
    """The problem above, with the rows of each matrix ordered as (j, i, c)."""

    curvature: Tensor  # b·M × b·M, with M = a·c
    best: Tensor  # b × M × D
    importance: Tensor  # D
    taps: Taps

    @classmethod
    def of(
        cls, gram: Tensor, penalty: Tensor, best: Tensor, importance: Tensor, taps: Taps
    ) -> "LowRank":
        """From H = gram + diag(penalty), and W* with its rows ordered as (i, j, c)."""
        order = (
            torch.arange(len(best), device=best.device).view(*taps, -1).transpose(0, 1).flatten()
        )
        curvature = gram[order[:, None], order]
        curvature.diagonal().add_(penalty[order])
        importance = (importance / importance.max().clamp(min=1e-300)).to(best)
        return cls(curvature, best[order].view(taps[1], -1, best.shape[1]), importance, taps)

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The loss that each neuron spares, the largest first, and their in-weights as M × R."""
        b, size, _ = self.best.shape
        inner, blocks = self._inner_factor(), self.curvature.view(b, size, b, size)
        across = blocks.diagonal(dim1=1, dim2=3).sum(2)
        whitened = torch.einsum(
            "jk,jmd->mkd", _factor(across * b / across.trace()), self.best.double()
        )
        whitened = inner.T @ (whitened * self.importance.sqrt()).flatten(1)
        if size > whitened.shape[1]:
            energies, right = torch.linalg.eigh(whitened.T @ whitened)
            axes = torch.nn.functional.normalize(whitened @ right, dim=0, eps=1e-300)
        else:
            energies, axes = torch.linalg.eigh(whitened @ whitened.T)
        first = torch.linalg.solve_triangular(inner.T, axes.flip(1), upper=True)
        return energies.flip(0).clamp(min=0), first.to(self.best)

    def solve(self, first: Tensor, rounds: int = _ROUNDS) -> Tensor:
        """W, in the order in which W* was given, from the in-weights `first` as a start."""
        pull = self._curved(self.best)
        second = self._second(first, pull)
        for _ in range(rounds if self.taps[1] > 1 else 0):  # or else the start is the optimum
            second = self._second(first := self._first(first, second, pull), pull)
        weights: Tensor = (first @ second).unflatten(1, (self.taps[0], -1))
        return weights.transpose(0, 1).flatten(0, 2)

    def _curved(self, weights: Tensor) -> Tensor:
        return (self.curvature @ weights.flatten(0, 1)).view_as(weights)

    def _inner_factor(self) -> Tensor:
        b, size, _ = self.best.shape
        return _factor(self.curvature.view(b, size, b, size).diagonal(dim1=0, dim2=2).mean(2))

    def _second(self, first: Tensor, pull: Tensor) -> Tensor:
        """The best B for this A, as b × R × D."""
        b, (size, rank) = self.taps[1], first.shape
        half = (self.curvature.view(-1, size) @ first).view(b, size, b * rank)
        factor = _factor((first.T @ half).flatten(0, 1))
        solved = torch.cholesky_solve((first.T @ pull).flatten(0, 1).double(), factor)
        return solved.to(first).reshape(b, rank, -1)

    def _first(self, first: Tensor, second: Tensor, pull: Tensor) -> Tensor:
        """A better A for this B, by conjugate gradients with a Kronecker preconditioner."""
        outward = (second * self.importance).mT
        left, right = self._inner_factor().to(first), _factor((second @ outward).sum(0)).to(first)
        residual = ((pull - self._curved(first @ second)) @ outward).sum(0)
        direction, previous = torch.zeros_like(first), 1.0
        for _ in range(_GRADIENT_STEPS):
            eased = torch.cholesky_solve(torch.cholesky_solve(residual, left).T, right).T
            progress = float((eased * residual).sum())
            direction = eased + progress / previous * direction
            response = (self._curved(direction @ second) @ outward).sum(0)
            if not (progress > 0 and (bend := float((direction * response).sum())) > 0):
                break
            first, previous = first + progress / bend * direction, progress
            residual = residual - progress / bend * response
        return first


def balanced_factors(weights: Tensor, rank: Rank) -> tuple[Tensor, Tensor]:
    """A as a·c × R and B as b·R × D, of the least cost: twice the nuclear norm."""
    a, b = rank.taps
    unfolded = weights.view(a, b, -1, weights.shape[1]).transpose(1, 2).flatten(2).flatten(0, 1)
    left, values, right = torch.linalg.svd(unfolded.double(), full_matrices=False)
    root = values[: rank.count].sqrt()
    second = (root[:, None] * right[: rank.count]).unflatten(1, (b, -1)).transpose(0, 1)
    return (left[:, : rank.count] * root).to(weights), second.flatten(0, 1).to(weights)


def _factor(square: Tensor) -> Tensor:
    """The Cholesky factor in double precision, with as much jitter as rounding calls for."""
    square, jitter = square.double(), _JITTER
    floor = square.diagonal() + 1e-3 * square.diagonal().mean() + 1e-300
    while (
        found := torch.linalg.cholesky_ex(square + torch.diag(jitter * floor))
    ).info and jitter < 1:
        jitter *= 10
    factor: Tensor = found.L
    return factor
