"""Choosing a given number of neurons: along the lasso's path, reweighted, then polished."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tp_mtlasso.knobs import knob
from tp_mtlasso.lasso.greedy import Tableau
from tp_mtlasso.lasso.regression import LeastSquares
from tp_mtlasso.lasso.solvers import Solver

Method = Literal["polished", "reweighted", "lasso", "greedy"]


@dataclass(frozen=True)
class Choice:
    kept: Tensor  # ascending
    gap: float | None = None  # of the last lasso on the way
    curve: tuple[tuple[int, float], ...] = ()  # the relative error at each width on the way


@dataclass(frozen=True)
class Selector:
    method: Method = "polished"
    solver: Solver = "newton"

    def choose(self, terms: Sequence[LeastSquares], in_norms: Tensor, count: int) -> Choice:
        """The `count` neurons that explain the targets best. `in_norms` has each one's ‖wₖ‖."""
        width = len(in_norms)
        if knob("DUMP", ""):
            import glob

            torch.save(
                (terms, in_norms, count),
                f"{knob('DUMP', '')}{len(glob.glob(knob('DUMP', '') + '*'))}.pt",
            )
        tableau = Tableau.swept(terms, width, torch.arange(width, device=in_norms.device))
        tableau.resize(count)
        tableau.swap(knob("SWAPS", 8))
        return Choice(tableau.support)

    def order(self, terms: Sequence[LeastSquares], in_norms: Tensor) -> tuple[Tensor, Tensor]:
        everyone = torch.arange(len(in_norms), device=in_norms.device)
        return Tableau.swept(terms, len(in_norms), everyone).eliminate(everyone)
