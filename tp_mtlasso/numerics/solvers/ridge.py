"""The lasso as a smooth function of one variable for each neuron.

Since ω‖b‖ is the least of ½(‖b‖²/η + ω²η) over η ≥ 0, fixing η leaves a ridge regression:

    B = (G + λ/η)⁻¹C on the rows with η > 0        R = (C − GB)/λ, so that B = ηR
    f(η) = (‖Y‖² − ⟨C, B⟩)/(2λ) + ½ Σ ωₖ²ηₖ        ∂f/∂ηₖ = ½(ωₖ² − ‖Rₖ‖²)

Here G = XᵀX and C = XᵀY, and R holds the correlations of the features with the residual, over λ.
f is convex, and its Hessian is the block sum of (RRᵀ) ∘ M, with M = (G − G(G + λ/η)⁻¹G)/λ.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.solvers.problem import Term
from tp_mtlasso.utils import linalg


@dataclass(frozen=True)
class RidgeSolution:
    """The solution of one term's ridge regression at a fixed η."""

    term: Term
    lam: float
    active: Tensor  # the rows with η > 0
    shift: Tensor  # λ/η on those rows
    factor: Tensor  # Cholesky factor of G + λ/η on those rows
    correlations: Tensor  # R = Xᵀ(Y − XB)/λ, P×D

    def curvature(self, entering: Tensor, lengths: Tensor) -> Tensor:
        """Return this term's part of f's Hessian, (RRᵀ) ∘ M, before it is summed by neuron.

        Args:
            entering: The inactive rows to include. In the result they follow the active rows.
            lengths: What to divide each neuron's Rₖ by, usually its norm.
        """
        n = len(self.active)
        order = torch.cat([self.active, entering])
        result = linalg.gram(self.correlations[order].div_(lengths[self.term.owner[order], None]).T)
        inverse = linalg.cholesky_inverse(self.factor)
        if len(entering):
            rows = self.term.gram.index_select(0, entering)
            coupling = _take_columns(rows, self.active)
            explained = coupling @ inverse
            schur = _take_columns(rows, entering).addmm_(explained, coupling.T, alpha=-1)
            result[n:, n:] *= self._clamp_diagonal(schur, entering)
            result[n:, :n] *= explained.mul_(self.shift)
            result[:n, n:] = result[n:, :n].T
        # On the active rows, λM = S − S(G + S)⁻¹S for the diagonal shift S. That form needs no
        # matrix product.
        inverse.mul_(self.shift).mul_(-self.shift[:, None]).diagonal().add_(self.shift)
        result[:n, :n] *= self._clamp_diagonal(inverse, self.active, self.shift)
        return result.div_(self.lam)

    def _clamp_diagonal(self, block: Tensor, rows: Tensor, source: Tensor | None = None) -> Tensor:
        """Clamp the diagonal of `block` in place to the range that is possible, and return `block`.

        The diagonal was computed by a subtraction from `source`, or from the Gram matrix's diagonal
        at `rows` if that is None. It is kept above the rounding error of that subtraction, and no
        higher than the Gram matrix's diagonal.
        """
        ceiling = self.term.gram.diagonal()[rows]
        noise = 10 * torch.finfo(block.dtype).eps * (ceiling if source is None else source)
        block.diagonal().clamp_(noise, ceiling)
        return block


def solve_ridge(term: Term, lam: float, eta: Tensor) -> RidgeSolution | None:
    """Solve one term's ridge regression with the penalty λ/ηₖ on the rows of neuron k.

    Neurons with ηₖ = 0 get zero weights. The result is None if rounding has made the system
    indefinite.
    """
    eta = eta[term.owner]
    active, inactive = eta.nonzero().flatten(), (eta == 0).nonzero().flatten()
    eta = eta[active]
    system = term.gram.index_select(0, active)
    coupling = _take_columns(system, inactive)
    system = _take_columns(system, active) if len(inactive) else system
    system.diagonal().add_(lam / eta)
    factor = linalg.cholesky(system)
    if factor is None:
        return None
    weights = linalg.cholesky_solve(factor, term.cross[active])
    correlations = torch.empty_like(term.cross)
    correlations[inactive] = term.cross[inactive].addmm_(coupling.T, weights, alpha=-1).div_(lam)
    correlations[active] = weights.div_(eta[:, None])
    return RidgeSolution(term, lam, active, lam / eta, factor, correlations)


def _take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    """Return `matrix[:, columns]`, as a copy."""
    return matrix.gather(1, columns.expand(len(matrix), -1))
