"""A layer's weights as the product of two thinner ones, with identity neurons between them.

A *tap* is one position of a kernel. The first factor takes `a` taps and the second `b`: k and k for
a k×k convolution, and 1 and 1 for a linear layer. With i and j the taps of the two factors, c an
input channel, d an output and r a neuron,

    W[i, j, c, d] = Σᵣ A[(i, c), r] · B[r, j, d].

Given the optimal unconstrained weights W* and the Hessian H of their regression, the excess loss of
any other W is tr((W − W*)ᵀ H (W − W*) Λ), where Λ weighs the outputs. If H were a Kronecker
product of one matrix for (i, c) and one for j, an SVD would minimise that loss. That SVD is the
starting point for alternating least squares on the true H.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.least_squares import mix_outputs
from tp_mtlasso.numerics.regression.tuning import TUNING

_JITTER = 1e-6  # the first relative increase of a diagonal before it is factorised

Taps = tuple[int, int]  # the number of kernel positions in the first and the second factor


@dataclass(frozen=True)
class Rank:
    """The shape of a factorisation: each factor's kernel positions, and the rank `count`."""

    taps: Taps
    count: int


@dataclass(frozen=True)
class LowRank:
    """The problem of approximating a layer's optimal weights by a product of two factors.

    The rows of each matrix are ordered as (j, i, c) in the module's notation, and M = a·c is the
    number of inputs to the first factor.

    Attributes:
        curvature: The Hessian H of the regression, of shape b·M × b·M.
        best: The optimal unconstrained weights W*, of shape b × M × D.
        importance: The weight of each of the D outputs in the loss, scaled to a maximum of 1.
        taps: The numbers of kernel positions, a and b, in the first and the second factor.
        mixing: The matrix that mixes the weighted outputs' errors, as in `Regression`, or None.
            Only a linear layer can have one.
    """

    curvature: Tensor
    best: Tensor
    importance: Tensor
    taps: Taps
    mixing: Tensor | None = None

    @classmethod
    def of(
        cls,
        gram: Tensor,
        penalty: Tensor,
        best: Tensor,
        importance: Tensor,
        taps: Taps,
        mixing: Tensor | None = None,
    ) -> "LowRank":
        """Build the low-rank problem of a regression whose Hessian is gram + diag(penalty).

        Args:
            gram: The features' P×P Gram matrix.
            penalty: The damping penalty of each of the P features.
            best: The optimal unconstrained P×D weights, with rows ordered as (i, j, c): by the
                first factor's tap, then the second's, then the input channel.
            importance: The weight of each of the D outputs.
            taps: The numbers of kernel positions in the first and the second factor.
            mixing: The matrix that mixes the weighted outputs' errors, or None.
        """
        order = (
            torch.arange(len(best), device=best.device).view(*taps, -1).transpose(0, 1).flatten()
        )
        curvature = gram[order[:, None], order]
        curvature.diagonal().add_(penalty[order])
        importance = (importance / importance.max().clamp(min=1e-300)).to(best)
        return cls(
            curvature, best[order].view(taps[1], -1, best.shape[1]), importance, taps, mixing
        )

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """Compute the whitened SVD of the weights, which ranks the possible neurons of a factor.

        Returns:
            The loss that each of R components removes, in descending order, and their in-weights as
            an M×R matrix. Its first r columns are the starting first factor for the rank r.
        """
        b, size, _ = self.best.shape
        inner = self._input_cholesky()
        blocks = self.curvature.view(b, size, b, size)
        across = blocks.diagonal(dim1=1, dim2=3).sum(2)
        whitened = torch.einsum(
            "jk,jmd->mkd", _jittered_cholesky(across * b / across.trace()), self.best.double()
        )
        whitened = inner.T @ mix_outputs(whitened * self.importance.sqrt(), self.mixing).flatten(1)
        if size > whitened.shape[1]:
            energies, right = torch.linalg.eigh(whitened.T @ whitened)
            axes = torch.nn.functional.normalize(whitened @ right, dim=0, eps=1e-300)
        else:
            energies, axes = torch.linalg.eigh(whitened @ whitened.T)
        first = torch.linalg.solve_triangular(inner.T, axes.flip(1), upper=True)
        return energies.flip(0).clamp(min=0), first.to(self.best)

    def solve(self, first: Tensor, rounds: int = TUNING.alternating_rounds) -> Tensor:
        """Fit both factors by alternating least squares, and return their product.

        `first` is the M×R first factor to start from. The product has the P×D layout of the weights
        that the problem was built from.
        """
        cross = self._apply_hessian(self.best)
        second = self._solve_second_factor(first, cross)
        # If the second factor has one tap, the start from `spectrum` is already optimal.
        for _ in range(rounds if self.taps[1] > 1 else 0):
            first = self._improve_first_factor(first, second, cross)
            second = self._solve_second_factor(first, cross)
        weights: Tensor = (first @ second).unflatten(1, (self.taps[0], -1))
        return weights.transpose(0, 1).flatten(0, 2)

    def _apply_hessian(self, weights: Tensor) -> Tensor:
        """Return the Hessian times `weights`, in their shape b × M × D."""
        return (self.curvature @ weights.flatten(0, 1)).view_as(weights)

    def _input_cholesky(self) -> Tensor:
        """Return the Cholesky factor of the M×M Hessian of the first factor's inputs.

        That Hessian is the mean of the full one's diagonal blocks, one for each second-factor tap.
        """
        b, size, _ = self.best.shape
        return _jittered_cholesky(
            self.curvature.view(b, size, b, size).diagonal(dim1=0, dim2=2).mean(2)
        )

    def _solve_second_factor(self, first: Tensor, cross: Tensor) -> Tensor:
        """Return the optimal second factor (b × R × D) for a fixed M×R first factor.

        `cross` is the Hessian times the optimal unconstrained weights.
        """
        b = self.taps[1]
        size, rank = first.shape
        half = (self.curvature.view(-1, size) @ first).view(b, size, b * rank)
        factor = _jittered_cholesky((first.T @ half).flatten(0, 1))
        solved = torch.cholesky_solve((first.T @ cross).flatten(0, 1).double(), factor)
        return solved.to(first).reshape(b, rank, -1)

    def _improve_first_factor(self, first: Tensor, second: Tensor, cross: Tensor) -> Tensor:
        """Return a better first factor for a fixed second one, by conjugate gradients.

        The preconditioner is a Kronecker product. `cross` is the Hessian times the optimal
        unconstrained weights.
        """
        weighted_second = (second * self.importance).mT
        left = self._input_cholesky().to(first)
        right = _jittered_cholesky((second @ weighted_second).sum(0)).to(first)
        residual = ((cross - self._apply_hessian(first @ second)) @ weighted_second).sum(0)
        direction, previous = torch.zeros_like(first), 1.0
        for _ in range(TUNING.conjugate_gradient_steps):
            preconditioned = torch.cholesky_solve(torch.cholesky_solve(residual, left).T, right).T
            progress = float((preconditioned * residual).sum())
            direction = preconditioned + progress / previous * direction
            response = (self._apply_hessian(direction @ second) @ weighted_second).sum(0)
            direction_curvature = float((direction * response).sum())
            if not (progress > 0 and direction_curvature > 0):
                break
            first = first + progress / direction_curvature * direction
            previous = progress
            residual = residual - progress / direction_curvature * response
        return first


def balanced_factors(weights: Tensor, rank: Rank) -> tuple[Tensor, Tensor]:
    """Split P×D weights into two factors of the given rank, by a truncated SVD.

    Each factor takes the square root of the singular values. That gives the least weight-decay
    cost, which is twice the nuclear norm.

    Returns:
        The first factor (a·c × R) and the second (b·R × D), where a and b are `rank.taps`, c is the
        number of input channels and R is `rank.count`.
    """
    a, b = rank.taps
    unfolded = weights.view(a, b, -1, weights.shape[1]).transpose(1, 2).flatten(2).flatten(0, 1)
    left, values, right = torch.linalg.svd(unfolded.double(), full_matrices=False)
    root = values[: rank.count].sqrt()
    second = (root[:, None] * right[: rank.count]).unflatten(1, (b, -1)).transpose(0, 1)
    return (left[:, : rank.count] * root).to(weights), second.flatten(0, 1).to(weights)


def _jittered_cholesky(square: Tensor) -> Tensor:
    """Return the float64 Cholesky factor of `square`, with a small jitter added to its diagonal.

    The jitter grows tenfold for as long as rounding makes the factorisation fail.
    """
    square, jitter = square.double(), _JITTER
    floor = square.diagonal() + 1e-3 * square.diagonal().mean() + 1e-300
    while True:
        result = torch.linalg.cholesky_ex(square + torch.diag(jitter * floor))
        if not result.info or jitter >= 1:
            break
        jitter *= 10
    factor: Tensor = result.L
    return factor
