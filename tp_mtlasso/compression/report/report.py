"""What a step did, as data and as a table."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

from tp_mtlasso.compression.reconstruction.candidates import Recovery, Trial
from tp_mtlasso.compression.report.layers import LayerReport
from tp_mtlasso.compression.report.parts import Part
from tp_mtlasso.compression.report.picture import plot_step
from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.compression.shipping import MIN_GAIN, FileMeasurement
from tp_mtlasso.utils.tables import Table

if TYPE_CHECKING:
    from os import PathLike

    from matplotlib.figure import Figure

_NAMES_SHOWN = 3  # A line about skipped layers names at most this many.


@dataclass(frozen=True, repr=False)
class PruningReport:
    """The result of one pruning step: the new size, the error and a verdict.

    Print it for a summary. `table`, `plot` and `to_dict` give the details.

    Attributes:
        layers: A `LayerReport` for each hidden layer.
        skipped: The reason why each group or module was left alone, by its name.
        output_error: The error of the slim model's outputs against the dense model's, on the
            validation samples. It is a relative error, unless `error_fn` defines another.
        fit_error: The output error on as many of the fitted samples. If it is far below
            `output_error`, more calibration data would help.
        cost_before: The dense model's weight-decay cost, which is its sum of squared weights.
        cost_balanced: The cost that the dense model would have if it were only rebalanced.
        cost_after: The slim model's weight-decay cost.
        cap_bound: Whether the refit had to be penalised to meet `max_cost_ratio`.
        macs_before: The dense model's multiply-accumulates for one sample like `example_inputs`.
        macs_after: The slim model's multiply-accumulates for such a sample.
        params_before: The number of parameters in the dense model.
        params_after: The number of parameters in the slim model.
        warnings: The text of each `MTLassoWarning` about the result.
        signal_error: The error relative to how much the outputs vary among the samples.
        verdict: Whether the slim model is close to the dense one, by their task's measure.
        ranks: The rank of each layer that was factorised, by its name.
        recovery: The number of distillation `steps`, with the `output_error_before` and
            `signal_error_before` them. It is None without recovery.
        blocks: The residual blocks that were removed, by their names in the dense model.
        speedup: The dense model's measured time over the slim model's, or None if not timed.
        score_before: What `evaluate` returned for the dense model, or None without `evaluate`.
        score_after: What `evaluate` returned for the slim model, or None without `evaluate`.
        out_of_reach: The shares of the dense model's MACs that no cut could reduce, by reason,
            largest first.
        notes: Remarks on what was measured, and how.
        int8: With `int8=True`, the `milliseconds`, `speedup` and `megabytes` of three ONNX files,
            whose `model` is "dense", "slim" and "slim int8". The errors, the verdict, `speedup` and
            `score_after` are then those of the last.
        precisions: How the int8 file computes each linear and convolutional layer, by its name.
        timing: How `speedup` was measured: the runtime, its threads and the batch size.
        trials: Under `quality`, each model that was tried, with its `kind`, its share of the
            `macs`, its `speedup` and its deciding `measure` on the validation samples.
        parts: Everything that could be cut, with its `name`, its `kind` ("width", "heads", "rank"
            or "block") and the share of it that is `kept`.
    """

    layers: tuple[LayerReport, ...]
    skipped: dict[str, str]
    output_error: float
    fit_error: float
    cost_before: float
    cost_balanced: float
    cost_after: float
    cap_bound: bool
    macs_before: int
    macs_after: int
    params_before: int
    params_after: int
    warnings: tuple[str, ...] = ()
    signal_error: float = math.nan
    verdict: Verdict | None = None
    ranks: dict[str, int] = field(default_factory=dict)
    recovery: Recovery | None = None
    blocks: tuple[str, ...] = ()
    speedup: float | None = None
    score_before: float | None = None
    score_after: float | None = None
    out_of_reach: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    int8: tuple[FileMeasurement, ...] = ()
    precisions: dict[str, str] = field(default_factory=dict)
    timing: str = ""
    trials: tuple[Trial, ...] = ()
    parts: tuple[Part, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain numbers, strings, lists and dicts, ready for JSON.

        Returns:
            A new dict with a key for each attribute of the report.
        """
        layers = [
            asdict(layer) | {"curve": [list(p) for p in layer.curve]} for layer in self.layers
        ]
        result: dict[str, Any] = asdict(self)
        result |= {
            "layers": layers,
            "warnings": list(self.warnings),
            "blocks": list(self.blocks),
            "notes": list(self.notes),
            **{key: list(result[key]) for key in ("int8", "trials", "parts")},
        }
        if self.verdict is not None:
            result["verdict"]["measures"] = list(result["verdict"]["measures"])
            result["verdict"]["doubts"] = list(self.verdict.doubts)
        return result

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Plot the loss against the speed-up of the models tried, and what is kept of each layer.

        Args:
            path: A file to save the figure to, in the format that its suffix names. With None, the
                figure stays open in pyplot.

        Returns:
            The Matplotlib figure.

        Raises:
            ArgumentError: The suffix is not an image format.
        """
        return plot_step(
            self.verdict,
            self.trials,
            self.parts,
            self.speedup,
            self.macs_after / max(self.macs_before, 1),
            path,
        )

    def table(self, details: bool = False) -> str:
        """Return a text table of each layer's width before and after pruning.

        Args:
            details: Whether to add each layer's ranks, bound, error, duality gap and homogeneity,
                and a second table of the parameters, MACs and weight-decay cost.

        Returns:
            The table, ready to print.
        """
        if not details:
            return self._layer_table(details).text()
        totals = [
            _format_total_row("parameters", self.params_before, self.params_after, ","),
            _format_total_row("MACs", self.macs_before, self.macs_after, ","),
            _format_total_row("weight-decay cost", self.cost_before, self.cost_after, ".6g"),
            _format_total_row(
                "cost, if only rebalanced", self.cost_before, self.cost_balanced, ".6g"
            ),
        ]
        tables = self._layer_table(details), Table(("", "before", "after", "ratio"), totals)
        return "\n\n".join(table.text() for table in tables)

    def __repr__(self) -> str:
        """Return the summary as text: the size and verdict, the widths, and then any notes."""
        parts = "\n".join(self._opening_lines()), self.table() if self.layers or self.ranks else ""
        return "\n\n".join(filter(None, [*parts, "\n".join(self._closing_lines())]))

    def _repr_html_(self) -> str:
        """Return the summary as HTML, for display in a notebook."""
        opening, notes = (
            "<br>".join(map(escape, x)) for x in (self._opening_lines(), self._closing_lines())
        )
        return f"<p>{opening}</p>{self._layer_table(details=False).html()}<p>{notes}</p>"

    def _opening_lines(self) -> list[str]:
        """Return the summary's first lines: the speed, score, size, verdict and errors."""

        def change(before: int, after: int) -> str:
            return f"{before:,} -> {after:,} ({after / max(before, 1):.0%})"

        lines = []
        if self.speedup is not None:
            lines.append(f"Speed: measured to be {self.speedup:.2f} times as fast, {self.timing}.")
        if self.int8:
            lines.append(self._describe_int8())
        if self.score_after is not None:
            lines.append(f"Score: {self.score_before or 0:.5g} -> {self.score_after or 0:.5g}.")
        return [
            *lines,
            f"Size: {change(self.params_before, self.params_after)} parameters and "
            f"{change(self.macs_before, self.macs_after)} MACs.",
            *(self.verdict.lines() if self.verdict else ()),
            f"Signal error {self.signal_error:.3g}: the change in the outputs, relative to how "
            "much they vary among samples.",
            f"Output error {self.output_error:.3g} ({self.fit_error:.3g} on fitted samples): "
            "the change relative to their size.",
        ]

    def _describe_int8(self) -> str:
        """Return a line on what int8 gains, and on how many layers needed more than plain int8."""
        _, exact, rounded = self.int8
        kinds = Counter(self.precisions.values())
        plain, kept = kinds["int8"], kinds["float32"]
        layers = (
            f"It has {plain} layer(s) in plain int8, {kinds.total() - plain - kept} with remedies "
            f"and {kept} in float32."
        )
        gain = rounded.speedup / exact.speedup
        if gain < MIN_GAIN:
            return (
                f"These figures are the int8 file's, but int8 is no faster here: it runs at "
                f"{gain:.2f} times the speed of float32. {layers}"
            )
        return (
            f"These figures are the int8 file's, at {gain:.2f} times the speed of the same model "
            f"in float32. {layers}"
        )

    def _layer_table(self, details: bool) -> Table:
        """Return a table of the hidden and factorised layers, with all columns if `details`."""
        header = ("layer", "width", "kept", "rank in", "rank out", "bound", "error", "gap")
        count = None if details else 3
        rows = [_format_layer_row(layer) for layer in self.layers]
        rows += [
            (f"{name} (rank)", "-", f"{rank:,}", *"-" * 5, "yes")
            for name, rank in self.ranks.items()
        ]
        return Table((*header, "homogeneous")[:count], [row[:count] for row in rows])

    def _closing_lines(self) -> list[str]:
        """Return the summary's last lines: notes, skipped layers and warnings not yet shown."""
        notes = list(self.notes)
        if (share := sum(self.out_of_reach.values())) >= 0.005:
            main = next(iter(self.out_of_reach))
            notes.append(
                f"{share:.0%} of the MACs were out of reach. The main reason for leaving a layer "
                f"alone was that {main}."
            )
        if (recovery := self.recovery) is not None:
            notes.append(
                f"Recovery took {recovery.steps:,} steps, from a signal error of "
                f"{recovery.signal_error_before:.3g}."
            )
        if self.blocks:
            notes.append(f"Removed {len(self.blocks)} block(s): {', '.join(self.blocks)}.")
            notes.append("Unless `update_config` returns True, keep the model with `mtl.save`.")
        if self.ranks and not self.blocks:
            notes.append(
                "Keep it with `mtl.save`: no config or pruning history describes its factors."
            )
        if self.cap_bound:
            notes.append(
                "The refit was penalised to keep the weight-decay cost (the sum of squared "
                "weights) under its cap; see `max_cost_ratio`."
            )
        notes += skipped_lines(self.skipped)
        said = (self.verdict.warning(), *self.verdict.doubts) if self.verdict else ()
        return notes + [f"Warning: {warning}" for warning in self.warnings if warning not in said]


def skipped_lines(skipped: Mapping[str, str]) -> Iterator[str]:
    """Yield one line for each reason in `skipped`, naming the first few layers that it covers."""
    by_reason = defaultdict(list)
    for name, reason in skipped.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield f"Skipped {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}."


def _format_layer_row(layer: LayerReport) -> tuple[str, ...]:
    """Return the cells of one layer's row in the detailed table, with "-" for missing values."""

    def shown(value: float | None, style: str) -> str:
        return "-" if value is None else format(value, style)

    return (
        layer.name + " (heads)" * layer.heads,
        *(shown(count, ",") for count in (layer.width_before, layer.width_after)),
        *(shown(count, ",") for count in (layer.rank_features, layer.rank_targets, layer.bound)),
        shown(layer.error, ".3g"),
        shown(layer.gap, ".0e"),
        "yes" if layer.homogeneous else "no",
    )


def _format_total_row(name: str, before: float, after: float, style: str) -> tuple[str, ...]:
    """Return a table row of `name`, two values in the format spec `style`, and their ratio."""
    return (
        name,
        format(before, style),
        format(after, style),
        f"{after / before:.3f}" if before else "-",
    )
