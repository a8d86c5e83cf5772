"""What a step did, as data and as a table."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from html import escape
from typing import TYPE_CHECKING, Any

from tp_mtlasso.reconstruction.candidates import Recovery
from tp_mtlasso.report.layers import LayerReport
from tp_mtlasso.report.plots import plot_layers
from tp_mtlasso.report.verdict import Verdict
from tp_mtlasso.utils.tables import Table

if TYPE_CHECKING:
    from os import PathLike

    from matplotlib.figure import Figure

_NAMES_SHOWN = 3


@dataclass(frozen=True, repr=False)
class PruningReport:
    layers: tuple[LayerReport, ...]
    skipped: dict[str, str]  # each group that was left alone, and why
    output_error: float  # on the validation samples
    fit_error: float  # the same on as many of the fitted samples
    cost_before: float
    cost_balanced: float  # the dense model's, had it only been rebalanced
    cost_after: float
    cap_bound: bool  # whether the refit had to be penalised to meet `max_cost_ratio`
    macs_before: int  # for one sample like `example_inputs`
    macs_after: int
    params_before: int
    params_after: int
    warnings: tuple[str, ...] = ()
    signal_error: float = math.nan  # relative to how the outputs vary among the samples
    verdict: Verdict | None = None
    ranks: dict[str, int] = field(default_factory=dict)  # of the layers that were factorised
    recovery: Recovery | None = None
    blocks: tuple[str, ...] = ()  # that were removed, by their names in the dense model
    speedup: float | None = None  # as it was measured
    score_before: float | None = None  # what `evaluate` returned
    score_after: float | None = None
    out_of_reach: dict[str, float] = field(default_factory=dict)  # shares of the MACs, by reason
    notes: tuple[str, ...] = ()  # on what was measured

    def to_dict(self) -> dict[str, Any]:
        """Plain numbers, strings, lists and dicts, ready for JSON."""
        layers = [
            asdict(layer) | {"curve": [list(p) for p in layer.curve]} for layer in self.layers
        ]
        found: dict[str, Any] = asdict(self)
        found |= {
            "layers": layers,
            "warnings": list(self.warnings),
            "blocks": list(self.blocks),
            "notes": list(self.notes),
        }
        if self.verdict is not None:
            found["verdict"]["measures"] = list(found["verdict"]["measures"])
            found["verdict"]["doubts"] = list(self.verdict.doubts)
        return found

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Widths before and after, and each layer's error against width; saved if given a path."""
        return plot_layers(self.layers, path)

    def table(self, details: bool = False) -> str:
        """The layers' widths. `details` adds their ranks, bounds, errors and gaps, and the cost."""
        if not details:
            return self._layers(details).text()
        totals = [
            _total("parameters", self.params_before, self.params_after, ","),
            _total("MACs", self.macs_before, self.macs_after, ","),
            _total("weight-decay cost", self.cost_before, self.cost_after, ".6g"),
            _total("cost, if only rebalanced", self.cost_before, self.cost_balanced, ".6g"),
        ]
        tables = self._layers(details), Table(("", "before", "after", "ratio"), totals)
        return "\n\n".join(table.text() for table in tables)

    def __repr__(self) -> str:
        parts = "\n".join(self._opening()), self.table() if self.layers or self.ranks else ""
        return "\n\n".join(filter(None, [*parts, "\n".join(self._notes())]))

    def _repr_html_(self) -> str:
        opening, notes = ("<br>".join(map(escape, x)) for x in (self._opening(), self._notes()))
        return f"<p>{opening}</p>{self._layers(details=False).html()}<p>{notes}</p>"

    def _opening(self) -> list[str]:
        def change(before: int, after: int) -> str:
            return f"{before:,} -> {after:,} ({after / max(before, 1):.0%})"

        speed = f"Speed: measured to be {self.speedup or 0:.2f} times as fast."
        score = f"Score: {self.score_before or 0:.5g} -> {self.score_after or 0:.5g}."
        return [
            *[speed] * (self.speedup is not None),
            *[score] * (self.score_after is not None),
            f"Size: {change(self.params_before, self.params_after)} parameters and "
            f"{change(self.macs_before, self.macs_after)} MACs.",
            *(self.verdict.lines() if self.verdict else ()),
            f"Signal error {self.signal_error:.3g}. Output error {self.output_error:.3g} "
            f"({self.fit_error:.3g} on fitted samples).",
        ]

    def _layers(self, details: bool) -> Table:
        header = ("layer", "width", "kept", "rank in", "rank out", "bound", "error", "gap")
        count = None if details else 3
        rows = [_row(layer) for layer in self.layers]
        rows += [
            (f"{name} (rank)", "-", f"{rank:,}", *"-" * 5, "yes")
            for name, rank in self.ranks.items()
        ]
        return Table((*header, "homogeneous")[:count], [row[:count] for row in rows])

    def _notes(self) -> list[str]:
        notes = list(self.notes)
        if (share := sum(self.out_of_reach.values())) >= 0.005:
            main = next(iter(self.out_of_reach))
            notes.append(f"{share:.0%} of the MACs were out of reach, mainly since {main}.")
        if (recovery := self.recovery) is not None:
            notes.append(
                f"Recovery took {recovery.steps:,} steps, from a signal error of "
                f"{recovery.signal_error_before:.3g}."
            )
        if self.blocks:
            notes.append(f"Removed {len(self.blocks)} block(s): {', '.join(self.blocks)}.")
            notes.append("Unless `update_config` returns True, keep the model with `save`.")
        if self.ranks and not self.blocks:
            notes.append("Keep it with `save`: no config or pruning history describes its factors.")
        if self.cap_bound:
            notes.append(
                "The refit was penalised to keep the cost under its cap; see `max_cost_ratio`."
            )
        notes += skipped_lines(self.skipped)
        said = (self.verdict.warning(), *self.verdict.doubts) if self.verdict else ()
        return notes + [f"Warning: {warning}" for warning in self.warnings if warning not in said]


def skipped_lines(skipped: Mapping[str, str]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in skipped.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield f"Skipped {', '.join(names[:_NAMES_SHOWN])}{more}: {reason}."


def _row(layer: LayerReport) -> tuple[str, ...]:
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


def _total(name: str, before: float, after: float, style: str) -> tuple[str, ...]:
    return (
        name,
        format(before, style),
        format(after, style),
        f"{after / before:.3f}" if before else "-",
    )
