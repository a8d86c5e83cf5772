"""Score against measured speed-up, beside stock Torch-Pruning and int8.

    python -m examples.benchmarks --photos FOLDER

Every model is exported, and both its score and its time are those of the file in ONNX Runtime, on
one thread. Finished cases are kept in --out, and are measured again only if deleted there.
"""

import argparse
import copy
import json
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import tp_mtlasso as mtl
from examples.benchmarks import cases
from examples.benchmarks.cases import Batch, Case
from examples.benchmarks.methods import METHODS, flops

SIZES = (0.75, 0.5)
STEPS = 100
RECOVERED = ("magnitude", "Taylor", "tp-mtlasso, all cuts")
QUANTISED = ("dense", "Taylor + recovery", "tp-mtlasso, all cuts + recovery")


@dataclass(frozen=True)
class Row:
    method: str
    macs: float
    score: float
    speedup: float
    seconds: float  # of CPU time, to make it


def models(
    case: Case, sizes: Sequence[float], steps: int
) -> Iterator[tuple[str, float, nn.Module, float]]:
    """Each with its method, its share of the MACs and its seconds. The dense one comes first."""
    yield "dense", 1.0, case.model, 0.0
    for size in sizes:
        for method, prune in METHODS.items():
            start = time.process_time()
            slim = prune(case, size)
            seconds, macs = time.process_time() - start, flops(slim, case) / flops(case.model, case)
            yield method, macs, slim, seconds
            if method in RECOVERED:
                start = time.process_time() - seconds
                mtl.recover(
                    slim, case.model, case.calibration, steps=steps, example_inputs=case.example
                )
                yield f"{method} + recovery", macs, slim, time.process_time() - start


def measure(case: Case, sizes: Sequence[float] = SIZES, steps: int = STEPS) -> list[Row]:
    made: dict[Path, tuple[str, float, float, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (method, macs, model, seconds) in enumerate(models(case, sizes, steps)):
            path = Path(folder, f"{number}.onnx")
            mtl.export_onnx(model, case.example, path, dynamic_shapes=case.dynamic_shapes)
            files = {path: method}
            if method in QUANTISED:
                files[export_int8(case, model, path.with_suffix(".int8.onnx"))] = f"{method} + int8"
            for file, name in files.items():
                made[file] = name, macs, score(case, file), seconds
                print(*made[file], flush=True)
        times = mtl.onnx_latencies(list(made), case.example)
    pairs = zip(made.values(), times, strict=True)
    return [Row(*known[:3], times[0] / taken, known[3]) for known, taken in pairs]


def export_int8(case: Case, model: nn.Module, path: Path) -> Path:
    """Write `model` in int8, with nothing more cut."""
    pruner = mtl.MultiTaskLassoPruner(
        copy.deepcopy(model), case.example, calibration=case.calibration, pruning_ratio=0, int8=True
    )
    pruner.step()
    return pruner.export_onnx(path, dynamic_shapes=case.dynamic_shapes)


def score(case: Case, path: Path) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def run(batch: Batch) -> Tensor:
        return torch.from_numpy(session.run(None, {k: v.numpy() for k, v in batch.items()})[0])

    return case.score(run)


def table(title: str, rows: list[Row]) -> str:
    lines = [f"| {title} | MACs | score | speed-up | seconds |", "|---|--:|--:|--:|--:|"]
    lines += [
        f"| {r.method} | {r.macs:.0%} | {r.score:.1f} | {r.speedup:.2f} | {r.seconds:.0f} |"
        for r in rows
    ]
    return "\n".join(lines)


def plot(results: dict[str, list[Row]], path: Path) -> None:
    figure = Figure((5.5 * len(results), 4.6), layout="constrained")
    colours = {"tp-mtlasso, all cuts": "C0", "tp-mtlasso": "C9", "Taylor": "C1", "magnitude": "C3"}
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (title, rows) in zip(panels, results.items(), strict=True):
        for method in dict.fromkeys(row.method for row in rows):
            start = rows[:1] if "int8" not in method else []
            own = start + [row for row in rows if row.method == method]
            axes.plot(
                [row.speedup for row in own],
                [row.score for row in own],
                color=colours.get(method.partition(" +")[0], "black"),
                linestyle="-" if "recovery" in method else ":" if len(own) > 2 else "none",
                marker="s" if "int8" in method else "o",
                label=method,
                zorder=3 if method == "dense" else 2,
            )
        axes.set(title=title, xlabel="measured speed-up", ylabel="%", ylim=(-2, 102))
        axes.grid(alpha=0.3)
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=2 * len(results))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--photos", type=Path, help="ImageNet classes, in folders by WordNet id")
    parser.add_argument("--only", choices=("resnet18", "minilm"))
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    if options.photos is None and options.only != "minilm":
        parser.error("ResNet-18 needs --photos. Pass them, or --only minilm.")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    options.out.mkdir(exist_ok=True)
    results = {}
    for name, build in {
        "resnet18": partial(cases.resnet18, options.photos),
        "minilm": cases.minilm,
    }.items():
        saved = options.out / f"{name}.json"
        if options.only in (None, name) and not saved.exists():
            case = build()
            saved.write_text(json.dumps({case.title: list(map(asdict, measure(case)))}))
        if saved.exists():
            found = json.loads(saved.read_text())
            results |= {title: [Row(**row) for row in rows] for title, rows in found.items()}
    print(*(table(title, rows) for title, rows in results.items()), sep="\n\n")
    plot(results, options.out / "headline.png")
