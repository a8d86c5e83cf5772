"""Choosing neurons: the lasso makes a shortlist, and exact drops and swaps finish the choice."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.greedy import Tableau
from tp_mtlasso.numerics.regression.least_squares import LeastSquares
from tp_mtlasso.numerics.regression.path import Shortlist, lasso_path
from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.numerics.solvers.backends import Solver

Method = Literal["polished", "reweighted", "lasso", "greedy"]


@dataclass(frozen=True)
class Choice:
    """The neurons that were chosen in one hidden layer.

    Attributes:
        kept: The indices of the kept neurons, in ascending order.
        gap: The relative duality gap of the last lasso, or None if no lasso was solved.
        curve: The layer's relative error at each width that the selection passed through.
    """

    kept: Tensor
    gap: float | None = None
    curve: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Selector:
    """The algorithm that chooses which of a hidden layer's neurons to keep.

    Attributes:
        method: "polished" is the whole method: a reweighted lasso's shortlist, then exact drops and
            swaps. The others are parts of it, for comparison: "reweighted" and "lasso" use only the
            reweighted or the plain lasso, and "greedy" only the drops.
        solver: The lasso solver.
    """

    method: Method = "polished"
    solver: Solver = "newton"

    def choose(self, terms: Sequence[LeastSquares], in_norms: Tensor, count: int) -> Choice:
        """Choose the `count` neurons that best explain the targets of all `terms`.

        `in_norms` holds the norm ‖wₖ‖ of each neuron's in-weights.
        """
        width = len(in_norms)
        polished = self.method == "polished"
        target_width = (
            min(math.ceil(TUNING.shortlist_margin * count), (width + count) // 2)
            if polished
            else count
        )
        # From this width down, exact drops are cheaper than another lasso.
        close_enough = target_width + target_width // 4 if polished else count
        shortlist = Shortlist(torch.arange(width, device=in_norms.device), in_norms)
        skip_lasso = (
            polished
            and width <= close_enough
            and len(terms[0].gram) > TUNING.mild_cut_max_lasso_features
        )
        if not skip_lasso:
            for shortlist in self._shortlists(terms, in_norms, target_width, count):
                if len(shortlist.neurons) <= close_enough:
                    break
        if self.method in ("lasso", "reweighted") and shortlist.gap is not None:
            return Choice(
                shortlist.neurons[shortlist.norms.topk(count).indices.sort().values], shortlist.gap
            )
        tableau = Tableau.from_terms(terms, width, shortlist.neurons)
        shortlist_loss = tableau.unexplained()
        energy = tableau.explained(terms) + shortlist_loss
        losses = [shortlist_loss, *(shortlist_loss + tableau.resize(count).cumsum(0)).tolist()]
        curve = {width: 0.0} | {
            len(shortlist.neurons) - dropped: math.sqrt(max(loss, 0) / energy) if energy else 0.0
            for dropped, loss in enumerate(losses)
        }
        if polished:
            tableau.swap(TUNING.max_swap_rounds, TUNING.min_swap_gain * losses[-1])
        return Choice(tableau.support, shortlist.gap, curve)

    def order(self, terms: Sequence[LeastSquares], in_norms: Tensor) -> tuple[Tensor, Tensor]:
        """Rank all neurons in the order in which to drop them, using the lasso path.

        The path decides which neurons go at each stage, and their exact losses decide the order
        within a stage. `in_norms` holds the norm of each neuron's in-weights.

        Returns:
            The neurons, least useful first, and the squared error that each adds when dropped.
        """
        remaining = torch.arange(len(in_norms), device=in_norms.device)
        tableau = Tableau.from_terms(terms, len(remaining), remaining)
        stages = []
        target_width = max(len(remaining) // 16, 1)
        for shortlist in self._shortlists(terms, in_norms, target_width, 1):
            stages.append(tableau.eliminate(remaining[~torch.isin(remaining, shortlist.neurons)]))
            remaining = shortlist.neurons
        order, drop_losses = zip(*stages, tableau.eliminate(remaining), strict=True)
        return torch.cat(order), torch.cat(drop_losses)

    def rough_order(self, terms: Sequence[LeastSquares], in_norms: Tensor) -> tuple[Tensor, Tensor]:
        """Rank all neurons in the order in which to drop them, by greedy elimination alone.

        This estimates the loss at every width in a third of the time that the lasso path takes.

        Returns:
            The neurons, least useful first, and the squared error that each adds when dropped.
        """
        everything = torch.arange(len(in_norms), device=in_norms.device)
        return Tableau.from_terms(terms, len(in_norms), everything).eliminate_all()

    def _shortlists(
        self, terms: Sequence[LeastSquares], in_norms: Tensor, target_width: int, min_width: int
    ) -> Iterator[Shortlist]:
        """Return this method's ever smaller lasso shortlists, of which "greedy" has none.

        They come down to about `target_width` neurons, and never below `min_width`.
        """
        reweight = self.method != "lasso"
        path = lasso_path(
            terms, in_norms, target_width, min_width, reweight=reweight, solver=self.solver
        )
        return islice(path, 0 if self.method == "greedy" else TUNING.max_lassos)
