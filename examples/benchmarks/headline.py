"""Measure the default command and its rivals, and make the headline tables and picture.

Every score and time is that of an ONNX file in ONNX Runtime, on one thread. Each row is added to
results.json in --work as soon as it is measured, and headline.png is drawn there. Without --data
nothing is measured, and the manual's tables and picture are made from the published rows, in
examples/benchmarks/results.json. docs/benchmarks.md says what --data must hold.
"""

import os
import warnings
from pathlib import Path

import click
import onnxruntime
import torch
from scipy import stats
from torch import Tensor

import tp_mtlasso as mtl
from examples.benchmarks.cases import CASES, Batch, Case
from examples.benchmarks.methods import METHODS, Bench, time_products
from examples.benchmarks.results import (
    COMMAND,
    DENSE,
    Row,
    add_result,
    draw_picture,
    format_tables,
    read_results,
)

ROOT = Path(__file__).parents[2]
CASES_WITH_PARTS = ("sentiment", "flowers")  # Only these are split into parts by default.


def score_file(case: Case, path: Path) -> Tensor:
    """Return each test sample's score with the ONNX file `path`, out of 100."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def run(batch: Batch) -> list[Tensor]:
        # Int8 may take its ranges from the batch, so samples are scored singly, as they are timed.
        parts = zip(*(x.split(1) for x in batch.values()), strict=True)
        feeds = (dict(zip(batch, map(Tensor.numpy, part), strict=True)) for part in parts)
        outputs = zip(*(session.run(None, feed) for feed in feeds), strict=True)
        return [torch.cat(list(map(torch.from_numpy, output))) for output in outputs]

    return 100 * case.score(run)


def find_margin(values: Tensor) -> float:
    """Return half the width of the 95% confidence interval of the mean of `values`."""
    return round(float(stats.norm.ppf(0.975) * stats.sem(values.numpy())), 2)


def measure_case(name: str, case: Case, methods: list[str], work: Path, results: Path) -> None:
    """Run `methods` on one case, and add a row to `results` for each file that they make."""
    dense_file = Bench(case, work, {}).dense_file
    dense = score_file(case, dense_file)
    add_result(
        results, name, DENSE, Row(round(float(dense.mean()), 2), find_margin(dense), 1, 1, 0)
    )
    for method in methods:
        bench = Bench(case, work, read_results(results)[name])
        if method in ("magnitude", "taylor") and COMMAND not in bench.rows:
            raise click.UsageError(f"{method} is sized by the command's result, so run that first.")
        for product, minutes in time_products(METHODS[method](bench)):
            scores = score_file(case, product.path)
            before, after = mtl.onnx_latencies([dense_file, product.path], case.example)
            figures = float(scores.mean()), find_margin(scores - dense), before / after
            row = Row(*(round(x, 2) for x in (*figures, product.macs, minutes)), product.verdict)
            add_result(results, name, product.method, row)
            click.echo(f"{name}, {product.method}: {row}")


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--case", "names", type=click.Choice(CASES), multiple=True, help="By default, all.")
@click.option("--method", "methods", type=click.Choice(METHODS), multiple=True, help="Likewise.")
@click.option("--work", type=Path, default="benchmark-results", help="The folder to write to.")
def main(data: Path | None, names: tuple[str, ...], methods: tuple[str, ...], work: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # The command runs in a process of its own.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    if data is None and (names or methods):
        raise click.UsageError("Measuring needs --data.")
    # Rows from different machines must not be mixed, so measuring leaves the published ones alone.
    results = (work if data else ROOT / "examples" / "benchmarks") / "results.json"
    picture = (work if data else ROOT / "docs") / "headline.png"
    for name in (names or CASES) if data else ():
        (folder := work / name).mkdir(parents=True, exist_ok=True)
        usual = [method for method in METHODS if method != "parts" or name in CASES_WITH_PARTS]
        try:
            case = CASES[name](data, folder)
        except FileNotFoundError as error:
            raise click.UsageError(f"{error}. docs/benchmarks.md says where to get it.") from error
        measure_case(name, case, list(methods) or usual, folder, results)
    click.echo(format_tables(found := read_results(results)))
    draw_picture(found, picture)
