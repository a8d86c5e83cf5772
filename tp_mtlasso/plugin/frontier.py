"""Slim models to choose from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from tp_mtlasso.errors import ArgumentError, InfeasibleError
from tp_mtlasso.model.state import named_state
from tp_mtlasso.pipeline import Result
from tp_mtlasso.report.plots import plot_frontier
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.utils.arguments import check_integer
from tp_mtlasso.utils.files import PathLike
from tp_mtlasso.utils.fingerprint import fingerprint
from tp_mtlasso.utils.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = {
    "macs": ("MACs", ".0%"),
    "params": ("parameters", ".0%"),
    "speedup": ("speed-up", ".2f"),
    "output_error": ("output error", ".3g"),
    "signal_error": ("signal error", ".3g"),
    "verdict": ("verdict", ""),
    "score": ("score", ".5g"),
}


class Frontier:
    """The reports of slim models, from mild to severe. It holds the weights of each."""

    def __init__(
        self, model: nn.Module, results: Sequence[Result], apply: Callable[[Result], None]
    ) -> None:
        if not results:
            raise InfeasibleError("Nothing in this model can be cut; `step` reports the reasons.")
        self._model, self._results, self._apply = model, results, apply
        self._state = _state_of(model)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, number: int) -> PruningReport:
        return self._results[number].report

    def __iter__(self) -> Iterator[PruningReport]:
        return (result.report for result in self._results)

    def apply(self, number: int) -> PruningReport:
        """Make that candidate the model, as the pruner's `step` would, with no further search."""
        check_integer("number", number, -len(self), len(self) - 1)
        if _state_of(self._model) != self._state:
            raise ArgumentError(
                "The model has changed since this frontier was made, and `apply` would undo that. "
                "Call `frontier()` again, on the dense model."
            )
        self._apply(self._results[number])
        return self[number]

    def to_rows(self) -> list[dict[str, Any]]:
        """One dict for each candidate. Sizes are shares of the dense model's."""
        return [
            {
                "macs": report.macs_after / max(report.macs_before, 1),
                "params": report.params_after / report.params_before,
                "speedup": report.speedup,
                "output_error": report.output_error,
                "signal_error": report.signal_error,
                "verdict": report.verdict and report.verdict.grade,
                "score": report.score_after,
            }
            for report in self
        ]

    def plot(self, path: PathLike | None = None) -> Figure:
        """The score, or else the error, against speed-up and MACs; saved if given a path."""
        return plot_frontier(self.to_rows(), self[0].score_before, path)

    def __repr__(self) -> str:
        untimed = [] if self[0].speedup else [w for w in self[0].warnings if "speed-up" in w]
        return "\n".join([self._table().text(), *untimed])

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        dense = {"macs": 1, "params": 1, "speedup": 1, "score": self[0].score_before}
        rows = {"dense": dense} | {str(i): row for i, row in enumerate(self.to_rows())}
        shown = {key: column for key, column in _COLUMNS.items() if rows["0"][key] is not None}
        cells = [
            (name, *(format(row[k], style) if k in row else "-" for k, (_, style) in shown.items()))
            for name, row in rows.items()
        ]
        return Table(("candidate", *(title for title, _ in shown.values())), cells)


def _state_of(model: nn.Module) -> object:
    """The values, and which submodules, hooks and attributes there are."""
    tables = (
        t for m in model.modules() for t in (vars(m), *vars(m).values()) if isinstance(t, dict)
    )
    return fingerprint(named_state(model)), [set(table) for table in tables]
