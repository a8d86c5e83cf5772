"""Choosing neurons: the lasso draws up a shortlist, and exact drops and swaps finish it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from tp_mtlasso.regression.greedy import Tableau
from tp_mtlasso.regression.least_squares import LeastSquares
from tp_mtlasso.regression.path import Shortlist, lasso_path
from tp_mtlasso.solvers.backends import Solver

Method = Literal["polished", "reweighted", "lasso", "greedy"]

_MARGIN = 1.3  # of the width, that the shortlist aims at
_SWAP_ROUNDS = 6
_WORTHWHILE = 1e-3  # of the loss, for a round of swaps
_MOST_LASSOS = 40
_DEAR_COLUMNS = 1024  # above which a mild cut goes without a shortlist, which would cost the most


@dataclass(frozen=True)
class Choice:
    kept: Tensor  # ascending
    gap: float | None = None  # of the last lasso on the way
    curve: Mapping[int, float] = field(default_factory=dict)  # relative errors, by width


@dataclass(frozen=True)
class Selector:
    """`"polished"` is the whole method. The others are its parts, for comparison."""

    method: Method = "polished"
    solver: Solver = "newton"

    def choose(self, terms: Sequence[LeastSquares], in_norms: Tensor, count: int) -> Choice:
        """The `count` neurons that explain the targets best. `in_norms` has each one's ‖wₖ‖."""
        width, polished = len(in_norms), self.method == "polished"
        aim = min(math.ceil(_MARGIN * count), (width + count) // 2) if polished else count
        near = aim + aim // 4 if polished else count  # from where drops cost less than a lasso
        shortlist = Shortlist(torch.arange(width, device=in_norms.device), in_norms)
        needless = polished and width <= near and len(terms[0].gram) > _DEAR_COLUMNS
        for shortlist in () if needless else self._path(terms, in_norms, aim, count):
            if len(shortlist.neurons) <= near:
                break
        if self.method in ("lasso", "reweighted") and shortlist.gap is not None:
            return Choice(
                shortlist.neurons[shortlist.norms.topk(count).indices.sort().values], shortlist.gap
            )
        tableau = Tableau.swept(terms, width, shortlist.neurons)
        lost = tableau.unexplained()
        energy = tableau.explained(terms) + lost
        losses = [lost, *(lost + tableau.resize(count).cumsum(0)).tolist()]
        curve = {width: 0.0} | {
            len(shortlist.neurons) - dropped: math.sqrt(max(loss, 0) / energy) if energy else 0.0
            for dropped, loss in enumerate(losses)
        }
        if polished:
            tableau.swap(_SWAP_ROUNDS, _WORTHWHILE * losses[-1])
        return Choice(tableau.support, shortlist.gap, curve)

    def order(self, terms: Sequence[LeastSquares], in_norms: Tensor) -> tuple[Tensor, Tensor]:
        """All neurons in the order in which to drop them, and the loss that each adds as it goes.

        The lasso's path says which go at each stage, and their exact losses in what order.
        """
        alive = torch.arange(len(in_norms), device=in_norms.device)
        tableau, stages = Tableau.swept(terms, len(alive), alive), []
        few = max(len(alive) // 16, 1)
        for shortlist in self._path(terms, in_norms, few, 1):
            stages.append(tableau.eliminate(alive[~torch.isin(alive, shortlist.neurons)]))
            alive = shortlist.neurons
        order, rises = zip(*stages, tableau.eliminate(alive), strict=True)
        return torch.cat(order), torch.cat(rises)

    def rough_order(self, terms: Sequence[LeastSquares], in_norms: Tensor) -> tuple[Tensor, Tensor]:
        """The same by drops alone, which tells what each width loses in a third of the time."""
        everything = torch.arange(len(in_norms), device=in_norms.device)
        return Tableau.swept(terms, len(in_norms), everything).exhaust()

    def _path(
        self, terms: Sequence[LeastSquares], in_norms: Tensor, aim: int, least: int
    ) -> Iterator[Shortlist]:
        reweight = self.method != "lasso"
        path = lasso_path(terms, in_norms, aim, least, reweight=reweight, solver=self.solver)
        return islice(path, 0 if self.method == "greedy" else _MOST_LASSOS)
