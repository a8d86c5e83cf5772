"""A sequence of slim models, from mildly to severely pruned, for the user to choose from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from tp_mtlasso.compression.report.plots import plot_frontier
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.errors import ArgumentError, InfeasibleError
from tp_mtlasso.model.state import named_state
from tp_mtlasso.pipeline import StepResult
from tp_mtlasso.utils.arguments import check_integer
from tp_mtlasso.utils.files import PathLike
from tp_mtlasso.utils.fingerprint import fingerprint
from tp_mtlasso.utils.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The title and the number format of each column of the table, by its key in `to_rows`.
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
    """A sequence of candidate slim models, from mildly to severely pruned.

    `MultiTaskLassoPruner.frontier` returns one. Indexing or iterating gives each candidate's
    `PruningReport`, and printing gives a table of size, speed-up, error and score. It keeps the
    weights of every candidate in memory, so that `apply` needs no further search.

    Example:
        >>> frontier = pruner.frontier()
        >>> print(frontier)
        >>> frontier.plot("frontier.png")
        >>> report = frontier.apply(2)

    Args:
        model: The dense model that the candidates were made from.
        results: The pipeline's result for each candidate.
        apply: A function that turns `model` into the slim model of one result.

    Raises:
        InfeasibleError: There is no candidate, because nothing in the model can be cut.
    """

    def __init__(
        self, model: nn.Module, results: Sequence[StepResult], apply: Callable[[StepResult], None]
    ) -> None:
        if not results:
            raise InfeasibleError(
                "Nothing in this model can be cut. Call `step`, whose report gives the reasons."
            )
        self._model, self._results, self._apply = model, results, apply
        self._fingerprint = _fingerprint_model(model)

    def __len__(self) -> int:
        return len(self._results)

    def __getitem__(self, number: int) -> PruningReport:
        return self._results[number].report

    def __iter__(self) -> Iterator[PruningReport]:
        return (result.report for result in self._results)

    def apply(self, number: int) -> PruningReport:
        """Turn the pruner's model into one of the candidates, in place. This counts as a step.

        Args:
            number: The candidate's index, as the table shows it. A negative one counts from
                the end.

        Returns:
            The candidate's report, which also becomes the pruner's `report`.

        Raises:
            ArgumentError: `number` is out of range, or the model has changed since the frontier
                was made, for example through an earlier `apply`.
        """
        check_integer("number", number, -len(self), len(self) - 1)
        if _fingerprint_model(self._model) != self._fingerprint:
            raise ArgumentError(
                "The model has changed since this frontier was made, and `apply` would undo that. "
                "Call `frontier()` again, on the dense model."
            )
        self._apply(self._results[number])
        return self[number]

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one dict for each candidate, for `pandas.DataFrame` or `json.dumps`.

        Returns:
            Dicts with the keys "macs" and "params" (fractions of the dense model's), "speedup",
            "output_error", "signal_error", "verdict" (the grade) and "score" (from `evaluate`).
            A value that was not measured is None.
        """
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
        """Plot each candidate's score, or else its error, against its speed-up and MACs.

        Args:
            path: The file to save the figure to. With None, nothing is saved.

        Returns:
            The matplotlib figure.

        Raises:
            FileError: The file cannot be written.
        """
        return plot_frontier(self.to_rows(), self[0].score_before, path)

    def __repr__(self) -> str:
        """Return the table as text, followed by the reason if the speed-up was not measured."""
        timing_warnings = (
            [] if self[0].speedup else [w for w in self[0].warnings if "speed-up" in w]
        )
        return "\n".join([self._build_table().text(), *timing_warnings])

    def _repr_html_(self) -> str:
        """Return the table of candidates as HTML, for notebooks."""
        return self._build_table().html()

    def _build_table(self) -> Table:
        """Return a table of the dense model and the candidates, without unmeasured columns."""
        dense = {"macs": 1, "params": 1, "speedup": 1, "score": self[0].score_before}
        rows = {"dense": dense} | {str(i): row for i, row in enumerate(self.to_rows())}
        shown = {key: column for key, column in _COLUMNS.items() if rows["0"][key] is not None}
        cells = [
            (name, *(format(row[k], style) if k in row else "-" for k, (_, style) in shown.items()))
            for name, row in rows.items()
        ]
        return Table(("candidate", *(title for title, _ in shown.values())), cells)


def _fingerprint_model(model: nn.Module) -> object:
    """Return a value that changes if the model's tensors or structure change.

    It holds a hash of the tensors' values, and the keys of every module's attributes, submodules
    and hooks.
    """
    tables = (
        t for m in model.modules() for t in (vars(m), *vars(m).values()) if isinstance(t, dict)
    )
    return fingerprint(named_state(model)), [set(table) for table in tables]
