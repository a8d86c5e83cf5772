"""Pictures of reports and comparisons. Matplotlib is imported on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.report.layers import LayerReport
from tp_mtlasso.utils.files import PathLike, as_path, writing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Told apart without colour vision too.
_STYLES: dict[str, dict[str, Any]] = {
    "magnitude": {"color": "#8c8c8c", "marker": "s", "linestyle": ":"},
    "magnitude + refit": {"color": "#e69f00", "marker": "^", "linestyle": "--"},
    "lasso": {"color": "#0072b2", "marker": "o"},
}
_MOST_NAMES = 32


def plot_layers(layers: Sequence[LayerReport], path: PathLike | None) -> Figure:
    """Each layer's width before and after, and its error against its width."""
    if not layers:
        raise ArgumentError("This report has no hidden layers to plot. `.skipped` says why.")
    figure, widths, errors = _two_panels(max(3.8, 1.2 + 0.2 * min(len(layers), _MOST_NAMES)))
    from matplotlib import colormaps

    # One colour for a layer in both panels, so that the bars are the legend.
    colours = [colormaps["viridis"](0.85 * i / max(len(layers) - 1, 1)) for i in range(len(layers))]
    _draw_widths(widths, layers, colours)
    _draw_errors(errors, layers, colours)
    return _saved(figure, path)


def plot_comparison(
    rows: Sequence[Mapping[str, Any]],
    size: str,
    size_label: str,
    metric_label: str,
    path: PathLike | None,
) -> Figure:
    """The first row is the dense model's."""
    figure, metric, error = _two_panels(3.8)
    dense = rows[0]
    metric.axhline(dense["metric"], color="black", linewidth=0.8, label="dense")
    for method, style in _STYLES.items():
        own = sorted((row for row in rows if row["method"] == method), key=lambda row: row[size])
        shares = [100 * row[size] / dense[size] for row in own]
        metric.plot(shares, [row["metric"] for row in own], label=method, **style)
        error.plot(shares, [row["output_error"] for row in own], **style)
    for axes, label in ((metric, metric_label), (error, "output error")):
        axes.set(xlabel=f"{size_label}, % of the dense model's", xlim=(0, None))
        axes.set_ylabel(label, parse_math=False)
        axes.grid(alpha=0.25)
    _log_scale(error, [row["output_error"] for row in rows])
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return _saved(figure, path)


def plot_frontier(
    rows: Sequence[Mapping[str, Any]], dense_score: float | None, path: PathLike | None
) -> Figure:
    figure, left, right = _two_panels(3.8)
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
    return _saved(figure, path)


def _draw_widths(axes: Axes, layers: Sequence[LayerReport], colours: list[Any]) -> None:
    places = range(len(layers))
    axes.barh(places, [layer.width_before for layer in layers], color="#dddddd")
    axes.barh(places, [layer.width_after for layer in layers], color=colours)
    step = -(-len(layers) // _MOST_NAMES)
    names = [layer.name + " (heads)" * layer.heads for layer in layers]
    axes.set_yticks(places[::step], names[::step], fontsize="small", parse_math=False)
    axes.set(xlabel="width", ylim=(len(layers) - 0.4, -0.6))
    axes.set_title("Before (grey) and after", fontsize="medium")


def _draw_errors(axes: Axes, layers: Sequence[LayerReport], colours: list[Any]) -> None:
    shown = []
    for layer, colour in zip(layers, colours, strict=True):
        curve = sorted((100 * w / layer.width_before, e) for w, e in layer.curve if e > 0)
        if curve:
            axes.plot(*zip(*curve, strict=True), color=colour, linewidth=1.2)
        if layer.error:
            share = 100 * layer.width_after / layer.width_before
            axes.plot(share, layer.error, "o", color=colour, markeredgecolor="white", zorder=3)
        shown += [layer.error or 0.0, *(error for _, error in curve)]
    axes.set(xlabel="width, % of before", ylabel="relative error of the layer", xlim=(0, 102))
    axes.set_title("Expected (lines), and measured after all cuts (dots)", fontsize="medium")
    axes.grid(alpha=0.25)
    _log_scale(axes, shown)


def _log_scale(axes: Axes, values: list[float]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    if not (positive := [value for value in values if value > 0]):
        return
    axes.set_yscale("log", nonpositive="mask")
    if max(positive) < 1e3 * min(positive):
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())


def _two_panels(height: float) -> tuple[Figure, Axes, Axes]:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, height), layout="constrained")
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    return figure, left, right


def _saved(figure: Figure, path: PathLike | None) -> Figure:
    if path is not None:
        import matplotlib.pyplot as plt

        plt.close(figure)  # or a loop that saves many would keep them all
        kind = as_path(path).suffix[1:].lower() or "png"
        if kind not in figure.canvas.get_supported_filetypes():
            raise ArgumentError(f"{path} must end in a picture's suffix, such as .png.")
        with writing(path) as draft:
            figure.savefig(draft, dpi=130, format=kind)
    return figure
