"""The ways to make a faster file that the benchmark compares. Each yields one file, or several."""

import copy
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

import tp_mtlasso as mtl
from examples.benchmarks import rivals
from examples.benchmarks.cases import Case
from examples.benchmarks.results import COMMAND, Row

MILDEST_RIVAL = 0.75  # Where the command cuts less than this, the stock pruners keep this share.
ABLATION_MACS = 0.3
FITTED_BATCHES = 32  # Refits and int8 use about this many batches, and recovery uses them all.


@dataclass(frozen=True)
class Product:
    """A file that a method has made, with the share of the MACs that it has."""

    method: str
    path: Path
    macs: float = 1.0
    verdict: str | None = None


@dataclass(frozen=True)
class Bench:
    """What a method works with: a case, a folder for its files, and the rows measured so far."""

    case: Case
    folder: Path
    rows: dict[str, Row]

    def export(self, model: nn.Module, name: str) -> Path:
        """Write `model` as a float32 file."""
        path, case = self.folder / f"{name}.onnx", self.case
        return mtl.export_onnx(model, case.example, path, dynamic_shapes=case.dynamic_shapes)

    def export_int8(self, model: nn.Module, name: str) -> Path:
        """Write `model` in this package's int8, with nothing more cut."""
        case, data = self.case, rivals.sample_batches(self.case, FITTED_BATCHES)
        pruner = mtl.MultiTaskLassoPruner(
            copy.deepcopy(model), case.example, calibration=data, pruning_ratio=0, int8=True
        )
        pruner.step()
        return pruner.export_onnx(self.folder / f"{name}.onnx", dynamic_shapes=case.dynamic_shapes)

    @property
    def dense_file(self) -> Path:
        """The float32 file of the dense model, with which every other file is compared."""
        path = self.folder / "dense.onnx"
        return path if path.exists() else self.export(self.case.model, "dense")


def run_command(bench: Bench) -> Iterator[Product]:
    """Yield the file that `tp-mtlasso prune` says to ship, with its default settings."""
    program, output = Path(sys.executable).with_name("tp-mtlasso"), bench.folder / "slim"
    arguments = [*bench.case.arguments, "-o", output, "--force", "--fail-on", "never"]
    subprocess.run([program, "prune", *arguments], check=True)
    report = json.loads((output / "report.json").read_text())
    path = output / (report["ship"] or "model.onnx")  # A damaged model gets its row too.
    macs = report["macs_after"] / report["macs_before"]
    yield Product(COMMAND, path, macs, report["verdict"]["grade"])


def quantize_dense(
    method: str, quantize: Callable[[Case, Path, Path], Path], bench: Bench
) -> Iterator[Product]:
    """Yield the dense model in another library's int8."""
    yield Product(method, quantize(bench.case, bench.dense_file, bench.folder / f"{method}.onnx"))


def prune_and_recover(criterion: str, bench: Bench) -> Iterator[Product]:
    """Yield a stock pruner's model, with our recovery and our int8, but without our refit.

    It has at most the MACs of the command's model, and at most `MILDEST_RIVAL`. Its recovery has
    all the minutes that the command took.
    """
    case, ours = bench.case, bench.rows[COMMAND]
    macs = min(ours.macs, MILDEST_RIVAL)
    slim = rivals.prune_with_stock_criterion(case, macs, taylor=criterion == "Taylor")
    mtl.recover(
        slim, case.model, case.calibration, minutes=ours.minutes, example_inputs=case.example
    )
    yield Product(criterion, bench.export_int8(slim, criterion), rivals.measure_macs(slim, case))


def add_parts(bench: Bench) -> Iterator[Product]:
    """Yield models of one size, from magnitude pruning to the whole method, a part at a time."""
    case = bench.case
    data = rivals.sample_batches(case, FITTED_BATCHES)

    def product(method: str, model: nn.Module) -> Product:
        return Product(method, bench.export(model, "part"), rivals.measure_macs(model, case))

    def prune(model: nn.Module, **keywords: float) -> mtl.MultiTaskLassoPruner:
        options = {"round_to": rivals.ROUND_TO, "prune_num_heads": bool(case.heads), **keywords}
        pruner = mtl.MultiTaskLassoPruner(
            copy.deepcopy(model), case.example, calibration=data, **options
        )
        pruner.step()
        return pruner

    ratio = rivals.find_ratio(case, ABLATION_MACS)
    stock = rivals.cut(case, ratio)
    rivals.refresh_batch_norms(stock.model, case)
    yield product("magnitude, at one ratio", stock.model)
    mtl.refit(stock, case.model, data, example_inputs=case.example)
    yield product("+ the refit", stock.model)
    heads = {"head_pruning_ratio": ratio} if case.heads else {}
    yield product("+ the lasso's choice", prune(case.model, pruning_ratio=ratio, **heads).model)
    macs = rivals.measure_macs(stock.model, case)
    yield product("+ a width for each layer", prune(case.model, target_macs=macs).model)
    slim = prune(case.model, target_macs=macs, factorize=True, prune_blocks=True).model
    yield product("+ factors and blocks", slim)
    mtl.recover(slim, case.model, case.calibration, example_inputs=case.example)
    yield product("+ recovery", slim)
    yield Product("+ int8", bench.export_int8(slim, "part"), rivals.measure_macs(slim, case))


def time_products(products: Iterator[Product]) -> Iterator[tuple[Product, float]]:
    """Yield each product with the minutes that it took to make, since the one before it."""
    start = time.monotonic()
    for product in products:
        yield product, (time.monotonic() - start) / 60
        start = time.monotonic()


# The stock pruners need the command's row, so it comes first.
METHODS: dict[str, Callable[[Bench], Iterator[Product]]] = {
    "command": run_command,
    "onnxruntime": partial(quantize_dense, "ONNX Runtime", rivals.quantize_with_onnx_runtime),
    "nncf": partial(quantize_dense, "NNCF", rivals.quantize_with_nncf),
    "magnitude": partial(prune_and_recover, "magnitude"),
    "taylor": partial(prune_and_recover, "Taylor"),
    "parts": add_parts,
}
