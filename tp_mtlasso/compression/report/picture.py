"""The picture of one step: what each speed-up costs, and what is kept of each layer."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tp_mtlasso.compression.reconstruction.candidates import Trial
from tp_mtlasso.compression.report.parts import Part
from tp_mtlasso.compression.report.plots import make_two_panels, save_if_asked
from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.tasks.registry import find_criterion
from tp_mtlasso.utils.files import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_LABELS = 32  # The axis is labelled with at most this many layer names.
_TITLE_WIDTH = 115  # in characters
# These colours and markers can be told apart without colour vision too.
_PART_STYLES = {
    "width": ("neurons", "#0072b2"),
    "heads": ("heads", "#009e73"),
    "rank": ("MACs of a factorised layer", "#e69f00"),
    "block": ("removed block", "#d55e00"),
}
_TRIAL_STYLES: dict[str, dict[str, Any]] = {
    "int8 alone": {"color": "#e69f00", "marker": "s"},
    "cut": {"color": "#8c8c8c", "marker": "o"},
    "recovered": {"color": "#009e73", "marker": "^"},
}
_CHOSEN_STYLE: dict[str, Any] = {"color": "#0072b2", "marker": "*", "markersize": 15, "zorder": 3}
_AXIS_LABELS = {"loss": "expected loss, in points", "kl": "KL divergence, in nats a token"}


def plot_step(
    verdict: Verdict | None,
    trials: Sequence[Trial],
    parts: Sequence[Part],
    speedup: float | None,
    macs: float,
    path: PathLike | None,
) -> Figure:
    """Plot a step's result, and return the figure, which is also saved if `path` is given.

    A model that was not timed has no `speedup`, and is placed by its share of the `macs` instead.
    """
    figure, trade_off, kept = make_two_panels(max(4.6, 1.8 + 0.18 * min(len(parts), _MAX_LABELS)))
    if verdict is not None:
        title = textwrap.fill(verdict.lines()[0], _TITLE_WIDTH)
        figure.suptitle(title, fontsize="medium", parse_math=False)
        _draw_trade_off(trade_off, verdict, trials, speedup or 1 / max(macs, 1e-6))
        trade_off.set_xlabel("measured speed-up" if speedup else "times fewer MACs (not timed)")
    _draw_parts(kept, parts)
    return save_if_asked(figure, path)


def _draw_trade_off(axes: Axes, verdict: Verdict, trials: Sequence[Trial], gain: float) -> None:
    """Draw the deciding measure against the speed-up, for the trials and for the chosen model."""
    deciding = verdict.measures[0]
    criterion = find_criterion(verdict.task, deciding)
    is_share_kept = criterion.close > criterion.damaged

    def shortfall(value: float) -> float:
        return 100 * (1 - value) if is_share_kept else value

    def draw(label: str, points: list[tuple[float, Measure]], **style: Any) -> None:
        values = [shortfall(measure.value) for _, measure in points]
        ends = [sorted((shortfall(m.low), shortfall(m.high))) for _, m in points]
        bars = [
            [abs(e[i] - y) if math.isfinite(e[i]) else 0 for e, y in zip(ends, values, strict=True)]
            for i in (0, 1)
        ]
        axes.errorbar([x for x, _ in points], values, bars, linestyle="", label=label, **style)

    axes.axhspan(0, shortfall(criterion.close), color="#009e73", alpha=0.12, label="close")
    axes.plot(1, 0, "kD", label="dense", clip_on=False)
    comparable = [trial for trial in trials if trial.measure.name == deciding.name]
    for kind, style in _TRIAL_STYLES.items():
        if points := [(t.speedup, t.measure) for t in comparable if t.kind == kind]:
            draw(kind, points, **style)
    draw("chosen" + ", on unseen samples" * verdict.unseen, [(gain, deciding)], **_CHOSEN_STYLE)
    axes.set_ylabel(_AXIS_LABELS.get(deciding.name, f"% short of a perfect “{deciding.name}”"))
    if axes.get_ylim()[1] > 2 * shortfall(
        criterion.damaged
    ):  # A ruined trial must not hide the rest.
        axes.set_yscale("symlog", linthresh=2 * shortfall(criterion.close))
        axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.legend(
        frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1)
    )


def _draw_parts(axes: Axes, parts: Sequence[Part]) -> None:
    """Draw a bar for the share that is kept of each part, in the order of their names."""
    parts = sorted(parts, key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(6), part.name))
    axes.barh(range(len(parts)), 100, color="#eeeeee")
    for kind, (label, colour) in _PART_STYLES.items():
        if places := [i for i, part in enumerate(parts) if part.kind == kind]:
            if kind == "block":
                axes.plot([2] * len(places), places, "x", color=colour, label=label)
            else:
                axes.barh(places, [100 * parts[i].kept for i in places], color=colour, label=label)
    step = max(math.ceil(len(parts) / _MAX_LABELS), 1)
    names = [part.name for part in parts[::step]]
    axes.set_yticks(range(0, len(parts), step), names, fontsize="x-small", parse_math=False)
    axes.set(xlabel="% kept", xlim=(0, 100), ylim=(len(parts) - 0.4, -0.6))
    if parts:
        axes.legend(
            frameon=False, fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1)
        )
