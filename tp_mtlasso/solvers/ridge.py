"""The lasso as a smooth function of one variable for each neuron.

Since ω‖b‖ is the least of ½(‖b‖²/η + ω²η) over η ≥ 0, fixing η leaves a ridge regression:

    B = (G + λ/η)⁻¹C on the rows with η > 0        R = (C − GB)/λ, so that B = ηR
    f(η) = (‖Y‖² − ⟨C, B⟩)/(2λ) + ½ Σ ωₖ²ηₖ        ∂f/∂ηₖ = ½(ωₖ² − ‖Rₖ‖²)

f is convex, and its Hessian is the block sum of (RRᵀ) ∘ M, with M = (G − G(G + λ/η)⁻¹G)/λ.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.solvers.problem import Term
from tp_mtlasso.utils import linalg


@dataclass(frozen=True)
class Ridge:
    """One term's ridge regression at some η."""

    term: Term
    lam: float
    active: Tensor  # the rows with η > 0
    shift: Tensor  # λ/η on those rows
    factor: Tensor  # Cholesky factor of G + λ/η on those rows
    pull: Tensor  # R, P×D

    def curvature(self, entering: Tensor, lengths: Tensor) -> Tensor:
        """(RRᵀ) ∘ M on the active and then the `entering` rows, with each Rₖ over its length."""
        n, order = len(self.active), torch.cat([self.active, entering])
        result = linalg.gram(self.pull[order].div_(lengths[self.term.owner[order], None]).T)
        inverse = linalg.cholesky_inverse(self.factor)
        if len(entering):
            rows = self.term.gram.index_select(0, entering)
            coupling = _columns(rows, self.active)
            explained = coupling @ inverse
            rest = _columns(rows, entering).addmm_(explained, coupling.T, alpha=-1)
            result[n:, n:] *= self._mend_diagonal(rest, entering)
            result[n:, :n] *= explained.mul_(self.shift)
            result[:n, n:] = result[n:, :n].T
        # On active rows λM = S − S(G + S)⁻¹S for the shift S, which needs no matrix product.
        inverse.mul_(self.shift).mul_(-self.shift[:, None]).diagonal().add_(self.shift)
        result[:n, :n] *= self._mend_diagonal(inverse, self.active, self.shift)
        return result.div_(self.lam)

    def _mend_diagonal(self, block: Tensor, rows: Tensor, source: Tensor | None = None) -> Tensor:
        """Keeps a diagonal that was subtracted from `source` above its rounding, and within G's."""
        ceiling = self.term.gram.diagonal()[rows]
        noise = 10 * torch.finfo(block.dtype).eps * (ceiling if source is None else source)
        block.diagonal().clamp_(noise, ceiling)
        return block


def ridge(term: Term, lam: float, eta: Tensor) -> Ridge | None:
    """Solves one term at η, or returns None if rounding has made the system indefinite."""
    eta = eta[term.owner]
    active, idle = eta.nonzero().flatten(), (eta == 0).nonzero().flatten()
    eta = eta[active]
    system = term.gram.index_select(0, active)
    coupling = _columns(system, idle)
    system = _columns(system, active) if len(idle) else system
    system.diagonal().add_(lam / eta)
    factor = linalg.cholesky(system)
    if factor is None:
        return None
    weights = linalg.cholesky_solve(factor, term.cross[active])
    pull = torch.empty_like(term.cross)
    pull[idle] = term.cross[idle].addmm_(coupling.T, weights, alpha=-1).div_(lam)
    pull[active] = weights.div_(eta[:, None])
    return Ridge(term, lam, active, lam / eta, factor, pull)


def _columns(matrix: Tensor, columns: Tensor) -> Tensor:
    return matrix.gather(1, columns.expand(len(matrix), -1))
