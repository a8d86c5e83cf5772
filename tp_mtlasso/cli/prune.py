"""`tp-mtlasso prune`."""

import copy
import math
import time
import warnings
from functools import partial
from typing import Any

import click
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.cli.common import output_folder, samples_of, say, source_of, split, typical
from tp_mtlasso.cli.delivery import Delivery, check_output
from tp_mtlasso.cli.quantization import as_table
from tp_mtlasso.errors import first_line
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction

_TARGETS = {
    "speedup": "speedup",
    "macs": "target_macs",
    "params": "target_params",
    "tolerance": "tolerance",
    "ratio": "pruning_ratio",
}
_DEFAULT_TARGET = {"speedup": 1.5}
_FAILING_GRADES = {"never": (), "damaged": ("damaged",), "changed": ("changed", "damaged")}
# Rough means over pretrained CNNs and transformers on a CPU.
_SEARCH_PASSES, _RECOVERY_PASSES, _RECOVERY_SECONDS, _EXPORT_SECONDS = 20, (8, 150), 900, 10


def run(options: Any) -> bool:
    keywords = _keywords(options)
    with output_folder(options, "prune") as output:
        source = source_of(options)
        check_output(output, source)
        samples = samples_of(source, options)
        fitted, held_out = split(source, samples, options.seed)
        example = typical(samples, options.batch_size)
        dense = copy.deepcopy(source.model).float() if options.int8 else None
        pruner = mtl.MultiTaskLassoPruner(
            _moved(source.model, options.device),
            example,
            calibration=fitted,
            validation=held_out,
            **keywords,
        )
        if "speedup" in keywords and options.device != "cpu":
            say(f"The speed-up is measured on one CPU thread. Only pruning uses {options.device}.")
        say(f"Pruning, which may take about {_minutes(source.model, fitted, keywords)} minute(s)")
        with warnings.catch_warnings(action="ignore", category=mtl.MTLassoWarning):
            report = pruner.step()  # which holds its warnings
        if report.params_after == report.params_before:
            raise mtl.InfeasibleError(f"Nothing was cut, so nothing is written.\n{report}")
        # A factory has been run already, so the user has named or trusted it.
        trusted = options.trust_remote_code or source.kind == "factory"
        delivery = Delivery(output, source, example, fitted, held_out, dense, trusted)
        assert report.verdict is not None
        delivery.passed = report.verdict.grade not in _FAILING_GRADES[options.fail_on]
        delivery.run(pruner, report)
    _conclude(report, delivery)
    return delivery.passed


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


def _conclude(report: mtl.PruningReport, delivery: Delivery) -> None:
    """Print the report with the verdict last, where it is read."""
    opening, _, details = str(report).partition("\n\n")
    tables = [as_table(delivery.results["int8"])] if "int8" in delivery.results else []
    assert report.verdict is not None
    verdict = report.verdict.lines()
    figures = [line for line in opening.splitlines() if line not in verdict]
    ending = "\n".join([*delivery.outcomes, *figures, *verdict])
    click.echo("\n\n".join([details, *tables, ending]))
