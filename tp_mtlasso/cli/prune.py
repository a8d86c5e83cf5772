"""`tp-mtlasso prune`."""

import copy
import json
import math
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import click
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.cli.common import output_folder, samples_of, say, source_of, split, typical
from tp_mtlasso.cli.quantization import as_table, side_by_side
from tp_mtlasso.errors import first_line
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.sources.folder import reopen, save_folder

ONNX_FILE = "model.onnx"
ROUNDING = 1e-3  # of the outputs, between two runtimes
_TARGETS = {
    "speedup": "speedup",
    "macs": "target_macs",
    "params": "target_params",
    "tolerance": "tolerance",
    "ratio": "pruning_ratio",
}
_DEFAULT_TARGET = {"speedup": 1.5}
_GRADES = ("close", "changed", "damaged")
# Rough means over pretrained CNNs and transformers on a CPU.
_SEARCH_PASSES, _RECOVERY_PASSES, _RECOVERY_SECONDS, _EXPORT_SECONDS = 20, (8, 150), 900, 10


def run(options: Any) -> bool:
    keywords = _keywords(options)
    with output_folder(options) as folder:
        source = source_of(options)
        samples = samples_of(source, options)
        (fitted, held_out), example = split(source, samples), typical(samples, options.batch_size)
        dense = _in_float32(source.model) if options.int8 else None
        pruner = mtl.MultiTaskLassoPruner(
            _moved(source.model, options.device),
            example,
            calibration=fitted,
            validation=held_out,
            **keywords,
        )
        say(f"Pruning, which may take about {_minutes(source.model, fitted, keywords)} minute(s)")
        with warnings.catch_warnings(action="ignore", category=mtl.MTLassoWarning):
            report = pruner.step()  # which holds its warnings
        if report.params_after == report.params_before:
            raise mtl.InfeasibleError(f"Nothing was cut, so nothing is written.\n{report}")
        say("Saving and exporting")
        source.model.cpu()
        opener, shapes = save_folder(source, pruner, folder), source.dynamic_shapes(example)
        results = report.to_dict()
        results["onnx"] = _exported(source.model, folder, example, shapes, held_out, options)
        if dense is not None and results["onnx"]["passed"]:
            say("Quantising")
            path = folder / ONNX_FILE
            results["int8"] = side_by_side(dense, path, example, shapes, fitted, held_out)
        (folder / "report.json").write_text(json.dumps(_finite(results), indent=2), "utf-8")
        if report.layers:
            report.plot(folder / "report.png")
    return _conclude(
        report, results, f"Wrote {options.output}, which {opener} opens.", options.fail_on
    )


def all_cuts(stock: bool) -> dict[str, bool]:
    cuts = dict.fromkeys(("prune_num_heads", "prune_blocks", "prune_hidden_size"), True)
    return cuts | {"factorize": not stock}


def _keywords(options: Any) -> dict[str, Any]:
    given = [flag for flag in _TARGETS if getattr(options, flag) is not None]
    if len(given) > 1:
        raise mtl.ArgumentError(f"Pass one target, not --{' and --'.join(given)}.")
    if options.steps and not options.recover:
        raise mtl.ArgumentError("--steps are those of recovery, which --no-recover turns off.")
    keywords: dict[str, Any] = {_TARGETS[f]: getattr(options, f) for f in given} or {
        **_DEFAULT_TARGET
    }
    keywords |= {} if given == ["ratio"] else all_cuts(options.stock)
    return keywords | {
        "stock": options.stock,
        "recover": options.steps or options.recover,
        "ignored_layers": options.ignore,
        "seed": options.seed,
    }


def _moved(model: nn.Module, device: str) -> nn.Module:
    try:
        return model.to(device)
    except (RuntimeError, AssertionError) as error:
        raise mtl.ArgumentError(
            f"--device {device} cannot be used ({first_line(error)})."
        ) from error


def _in_float32(model: nn.Module) -> nn.Module:
    """A copy, in the precision that ONNX Runtime has all its kernels for."""
    return copy.deepcopy(model).float()


def _exported(
    model: nn.Module, folder: Path, example: Any, shapes: Any, batches: list[Any], options: Any
) -> dict[str, Any]:
    """A failure is reported and not raised, since the weights that took so long are still good."""
    try:
        path = mtl.export_onnx(
            _in_float32(model), example, folder / ONNX_FILE, dynamic_shapes=shapes
        )
    except mtl.ModelError as error:
        return {"passed": False, "output_error": None, "reasons": [str(error)]}
    # Against what was saved, so that one check covers both ways of opening the model.
    saved = reopen(folder, trusted=options.trust_remote_code).model.float()
    found = mtl.verify_onnx(path, saved, batches, tolerance=ROUNDING, cost="same", cost_rtol=1e-5)
    return {"passed": found.passed, "output_error": found.output_error, "reasons": found.reasons}


def _minutes(model: nn.Module, batches: list[Any], keywords: dict[str, Any]) -> int:
    some, times = batches[len(batches) // 2], []
    trial = partial(checked_run, Runner(model), some)
    with tentatively(model), transaction(model, trial):
        for _ in range(2):
            start = time.perf_counter()
            trial()
            times.append(time.perf_counter() - start)
    one_pass = min(times) * len(batches)
    seconds = _SEARCH_PASSES * one_pass + _EXPORT_SECONDS * (13 if "speedup" in keywords else 2)
    if keywords["recover"]:
        least, most = (passes * one_pass for passes in _RECOVERY_PASSES)
        seconds += min(max(_RECOVERY_SECONDS, least), most)
    return math.ceil(seconds / 60)


def _finite(results: Any) -> Any:
    """JSON has no NaN."""
    return json.loads(json.dumps(results), parse_constant=lambda _: None)


def _conclude(
    report: mtl.PruningReport, results: dict[str, Any], written: str, fail_on: str | None
) -> bool:
    """The verdict comes last, where it is read."""
    opening, _, details = str(report).partition("\n\n")
    onnx = results["onnx"]
    checked = (
        f"{ONNX_FILE} is verified."
        if onnx["passed"]
        else f"{ONNX_FILE} FAILED its check. {' '.join(onnx['reasons'])}"
    )
    tables = [as_table(results["int8"])] if "int8" in results else []
    assert report.verdict is not None
    verdict = report.verdict.lines()
    figures = [line for line in opening.splitlines() if line not in verdict]
    click.echo("\n\n".join([details, *tables, "\n".join([written, checked, *figures, *verdict])]))
    too_poor = fail_on is not None and _GRADES.index(report.verdict.grade) >= _GRADES.index(fail_on)
    return onnx["passed"] and not too_poor
