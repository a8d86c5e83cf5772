"""Plots of comparisons and frontiers. Matplotlib is imported on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.utils.files import PathLike, as_path, writing_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# These styles can be told apart without colour vision too.
_STYLES: dict[str, dict[str, Any]] = {
    "magnitude": {"color": "#8c8c8c", "marker": "s", "linestyle": ":"},
    "magnitude + refit": {"color": "#e69f00", "marker": "^", "linestyle": "--"},
    "lasso": {"color": "#0072b2", "marker": "o"},
}


def plot_comparison(
    rows: Sequence[Mapping[str, Any]],
    size: str,
    size_label: str,
    metric_label: str,
    path: PathLike | None,
) -> Figure:
    """Plot each pruning method's metric and output error against the model's size.

    Args:
        rows: One result for each method and size. The first row is the dense model's.
        size: The key of the rows' entry that goes on the x-axis.
        size_label: The name of that size on the axis.
        metric_label: The name of the metric on the axis.
        path: Where to save the figure, or None to only return it.
    """
    figure, metric, error = make_two_panels(3.8)
    dense = rows[0]
    metric.axhline(dense["metric"], color="black", linewidth=0.8, label="dense")
    for method, style in _STYLES.items():
        method_rows = sorted(
            (row for row in rows if row["method"] == method), key=lambda row: row[size]
        )
        shares = [100 * row[size] / dense[size] for row in method_rows]
        metric.plot(shares, [row["metric"] for row in method_rows], label=method, **style)
        error.plot(shares, [row["output_error"] for row in method_rows], **style)
    for axes, label in ((metric, metric_label), (error, "output error")):
        axes.set(xlabel=f"{size_label}, % of the dense model's", xlim=(0, None))
        axes.set_ylabel(label, parse_math=False)
        axes.grid(alpha=0.25)
    _set_log_scale(error, [row["output_error"] for row in rows])
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return save_if_asked(figure, path)


def plot_frontier(
    rows: Sequence[Mapping[str, Any]], dense_score: float | None, path: PathLike | None
) -> Figure:
    """Plot the quality of each slim model in `rows` against its speed-up and its share of MACs.

    Quality is the user's score, or the signal error if `dense_score` is None. The figure is
    returned, and also saved if `path` is given.
    """
    figure, left, right = make_two_panels(3.8)
    measure, dense = ("signal_error", 0.0) if dense_score is None else ("score", dense_score)
    panels = (left, "speedup", "measured speed-up"), (right, "macs", "share of the MACs")
    for axes, size, label in panels:
        points = {str(i): (row[size], row[measure]) for i, row in enumerate(rows) if row[size]}
        axes.plot(*zip((1, dense), *points.values(), strict=True), **_STYLES["lasso"])
        for name, point in {"dense": (1, dense), **points}.items():
            axes.annotate(name, point, xytext=(5, 5), textcoords="offset points")
        axes.set(xlabel=label, ylabel=measure.replace("_", " "))
        axes.margins(0.1)
        axes.grid(alpha=0.25)
    return save_if_asked(figure, path)


def _set_log_scale(axes: Axes, values: list[float]) -> None:
    """Make the y-axis logarithmic, with ticks that suit `values`, if any of them is positive."""
    from matplotlib.ticker import LogLocator, NullFormatter

    if not (positive := [value for value in values if value > 0]):
        return
    axes.set_yscale("log", nonpositive="mask")
    if max(positive) < 1e3 * min(positive):
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def make_two_panels(height: float) -> tuple[Figure, Axes, Axes]:
    """Return a new figure, `height` inches tall, with its left and right axes."""
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, height), layout="constrained")
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return figure, left, right


def save_if_asked(figure: Figure, path: PathLike | None) -> Figure:
    """Return `figure`, after closing it in pyplot and saving it if `path` is given."""
    if path is not None:
        import matplotlib.pyplot as plt

        plt.close(figure)  # Otherwise pyplot keeps every figure that a loop saves.
        kind = as_path(path).suffix[1:].lower() or "png"
        if kind not in figure.canvas.get_supported_filetypes():
            raise ArgumentError(f"{path} must end in a picture's suffix, such as .png.")
        with writing_atomically(path) as draft:
            figure.savefig(draft, dpi=130, format=kind)
    return figure
