"""The benchmark's small file of results, and the tables and the picture that are made from it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock
from matplotlib.figure import Figure

DENSE, COMMAND = "dense", "tp-mtlasso"
TITLES = {
    "sentiment": "DistilBERT, SST-2",
    "answers": "DistilBERT, SQuAD",
    "flowers": "ResNet-18, flowers",
    "imagenet": "ResNet-18, ImageNet",
    "embeddings": "MiniLM, neighbours",
}
# Each method of the headline has a name for the legend, a colour and a marker.
_STYLES = {
    COMMAND: ("tp-mtlasso prune", "#0072b2", "*"),
    "ONNX Runtime": ("ONNX Runtime's int8", "#e69f00", "s"),
    "NNCF": ("NNCF's int8", "#009e73", "D"),
    "magnitude": ("magnitude + recovery + int8", "#d55e00", "v"),
    "Taylor": ("Taylor + recovery + int8", "#cc79a7", "^"),
}
_CLOSE_LOSSES = {"embeddings": 10}  # The other cases are graded close up to one point.
_LINEAR_POINTS = 2  # The picture's axis is linear up to this loss, and logarithmic beyond it.


@dataclass(frozen=True)
class Row:
    """The measurements of one file.

    Attributes:
        score: The true score, out of 100.
        margin: Half the width of the 95% interval of the score's change from the dense model's.
            For the dense model itself, that of its score.
        speedup: How many times as fast the file is as the dense float32 one.
        macs: Its share of the dense model's MACs.
        minutes: The time that it took to make.
        verdict: The grade that the command gave it, without labels.
    """

    score: float
    margin: float
    speedup: float
    macs: float
    minutes: float
    verdict: str | None = None


Results = dict[str, dict[str, Row]]  # The rows by their case, and then by their method.


def read_results(path: Path) -> Results:
    """Return the rows in the file `path`, which are none if it does not exist."""
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {
        case: {method: Row(**row) for method, row in stored[case].items()}
        for case in TITLES
        if case in stored
    }


def add_result(path: Path, case: str, method: str, row: Row) -> None:
    """Write one row into the file `path`, which runs of other cases may be writing too."""
    with FileLock(path.with_suffix(".lock")):
        results = read_results(path)
        results.setdefault(case, {})[method] = row
        stored = {case: {m: asdict(x) for m, x in rows.items()} for case, rows in results.items()}
        path.write_text(json.dumps(stored, indent=1) + "\n")


def format_tables(results: Results) -> str:
    """Return the Markdown of the command's table, the rivals' table and the parts' table."""
    lines = [
        "| model | dense | slim | verdict | speed-up | MACs | minutes |",
        "|---|--:|--:|---|--:|--:|--:|",
    ]
    for case, rows in results.items():
        if row := rows.get(COMMAND):
            scores = f"{rows[DENSE].score:.1f} | {row.score:.1f} ± {row.margin:.1f}"
            costs = f"{row.speedup:.1f} | {row.macs:.0%} | {row.minutes:.0f}"
            lines.append(f"| {TITLES[case]} | {scores} | {row.verdict} | {costs} |")
    methods = dict.fromkeys(method for rows in results.values() for method in rows)
    rivals = [method for method in _STYLES if method in methods and method != COMMAND]
    parts = [method for method in methods if method not in (DENSE, *_STYLES)]
    others = (_format_methods(results, chosen) for chosen in (rivals, parts) if chosen)
    return "\n\n".join(["\n".join(lines), *others])


def _format_methods(results: Results, methods: list[str]) -> str:
    """Return a table with a row for each of `methods`, and a column for each case that has one."""
    cases = [case for case, rows in results.items() if rows.keys() & methods]
    lines = [["", *(TITLES[case] for case in cases)], ["---", *["--:"] * len(cases)]]
    for method in methods:
        rows = (results[case].get(method) for case in cases)
        lines.append([method, *(_format_cell(row) if row else "not run" for row in rows)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_cell(row: Row) -> str:
    """Return a file's score and speed-up, and its share of the MACs if it was cut."""
    cut = f" ({row.macs:.0%})" if row.macs < 1 else ""
    return f"{row.score:.1f}±{row.margin:.1f}, {row.speedup:.1f}×{cut}"


def draw_picture(results: Results, path: Path) -> None:
    """Draw each case's change in score against the speed-up, with a marker for each method."""
    figure = Figure((2.5 * len(results) + 1.5, 3.9), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    handles = {}
    for axes, (case, rows) in zip(panels, results.items(), strict=True):
        limit = _CLOSE_LOSSES.get(case, 1)
        band = axes.axhspan(-limit, 0, color="#009e73", alpha=0.12, linewidth=0)
        axes.axhline(0, color="grey", linewidth=0.8)
        for method, (label, colour, marker) in _STYLES.items():
            if row := rows.get(method):
                change, size = row.score - rows[DENSE].score, 15 if method == COMMAND else 7
                style = {"color": colour, "marker": marker, "markersize": size, "linestyle": ""}
                handles[label] = axes.errorbar(row.speedup, change, row.margin, **style)
        axes.set_yscale("symlog", linthresh=_LINEAR_POINTS)
        axes.set(title=TITLES[case], xlabel="measured speed-up", ylim=(-100, 4))
        axes.set_xlim(0, 1.12 * max(rows[name].speedup for name in {DENSE, *_STYLES} & rows.keys()))
        axes.set_yticks([-50, -20, -10, -5, -2, -1, 0, 1, 2])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("change in the true score, in points")
    handles["the loss that is graded close"] = band
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=100)
