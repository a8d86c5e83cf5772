"""The lasso as a smooth function of one variable for each neuron.

Since ω‖b‖ is the least of ½(‖b‖²/η + ω²η) over η ≥ 0, fixing η leaves a ridge regression:

    B = (G + λ/η)⁻¹C on the rows with η > 0        R = (C − GB)/λ
    f(η) = (‖Y‖² − ⟨C, B⟩)/(2λ) + ½ Σ ωₖ²ηₖ        ∂f/∂ηₖ = ½(ωₖ² − ‖Rₖ‖²)

f is convex, and its Hessian is the block sum of (RRᵀ) ∘ M, with M = (G − G(G + λ/η)⁻¹G)/λ.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.lasso.problem import Term, submatrix


@dataclass(frozen=True)
class Ridge:
    """One term's ridge regression at some η."""

    term: Term
    lam: float
    active: Tensor  # the rows with η > 0
    shift: Tensor  # λ/η on those rows
    factor: Tensor  # Cholesky factor of G + λ/η on those rows
    weights: Tensor  # B, P×D
    pull: Tensor  # R, P×D

    def curvature(self, entering: Tensor) -> Tensor:
        """(RRᵀ) ∘ M over the active rows followed by the `entering` ones."""
        gram, shift, n = self.term.gram, self.shift, len(self.active)
        pull = self.pull[torch.cat([self.active, entering])]
        inverse = torch.cholesky_inverse(self.factor).T
        result = pull @ pull.T
        if len(entering):
            rows = gram.index_select(0, entering)
            coupling = rows[:, self.active]
            explained = coupling @ inverse
            result[n:, n:] *= rows[:, entering] - explained @ coupling.T
            result[n:, :n] *= explained * shift
            result[:n, n:] = result[n:, :n].T
        # On active rows λM = S − S(G + S)⁻¹S for the shift S, which needs no matrix product.
        inverse.mul_(shift).mul_(-shift[:, None]).diagonal().add_(shift)
        result[:n, :n] *= inverse
        return result.div_(self.lam)


def ridge(term: Term, lam: float, eta: Tensor) -> Ridge | None:
    """Solves one term at η, or returns None if rounding has made the system indefinite."""
    eta = eta[term.owner]
    active, idle = eta.nonzero().flatten(), (eta == 0).nonzero().flatten()
    shift = lam / eta[active]
    system = submatrix(term.gram, active)
    system.diagonal().add_(shift)
    factor, failed = torch.linalg.cholesky_ex(system)
    if failed:
        return None
    solved = torch.cholesky_solve(term.cross[active], factor)
    weights = torch.zeros_like(term.cross).index_copy_(0, active, solved)
    pull = torch.empty_like(weights).index_copy_(0, active, solved / eta[active, None])
    pull[idle] = (term.cross[idle] - term.gram.index_select(0, idle) @ weights) / lam
    return Ridge(term, lam, active, shift, factor, weights, pull)
