"""The subcommand `tp-mtlasso prune`."""

import copy
import warnings
from typing import Any

import click
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.api.delivery import Delivery, check_output
from tp_mtlasso.cli.common import (
    choose_cuts,
    load_source,
    open_output,
    print_status,
    printing_progress,
    read_samples,
    warn_if_diverted,
)
from tp_mtlasso.cli.options import PruneOptions
from tp_mtlasso.errors import first_line
from tp_mtlasso.io.onnx.quantization import FileMeasurement
from tp_mtlasso.io.sources.inputs.samples import repeat_median_sample, split_into_batches
from tp_mtlasso.utils.tables import Table

_DEFAULT_SPEEDUP = 1.5  # the target if the user gives none
_FAILING_GRADES = {"never": (), "damaged": ("damaged",), "changed": ("changed", "damaged")}


def run_prune(options: PruneOptions) -> bool:
    """Prune the model, write its folder and print the report.

    Returns:
        Whether the verdict is better than `--fail-on`, and every file passed its check.
    """
    keywords = _make_pruner_keywords(options)
    with open_output(options, "prune") as output:
        source = load_source(options)
        check_output(output, source)
        samples = read_samples(source.inputs, options)
        fitted, held_out = split_into_batches(source.inputs, samples, options.seed)
        example = repeat_median_sample(samples, options.batch_size)
        dense = copy.deepcopy(source.model).float() if options.int8 else None
        pruner = mtl.MultiTaskLassoPruner(
            _move_to_device(source.model, options.device),
            example,
            calibration=fitted,
            validation=held_out,
            **keywords,
        )
        if "speedup" in keywords and options.device != "cpu":
            print_status(
                f"The speed-up is measured on one CPU thread. Only pruning uses {options.device}."
            )
        print_status("Pruning")
        # The report repeats the step's warnings, so they are not shown as they occur.
        with (
            warnings.catch_warnings(action="ignore", category=mtl.MTLassoWarning),
            printing_progress(),
        ):
            report = pruner.step()
        if report.params_after == report.params_before:
            raise mtl.InfeasibleError(f"Nothing was cut, so nothing is written.\n{report}")
        # A factory has been run already, so the user has named or trusted it.
        trusted = options.trust_remote_code or source.kind == "factory"
        delivery = Delivery(output, source, example, fitted, held_out, dense, trusted, print_status)
        assert report.verdict is not None
        delivery.passed = report.verdict.grade not in _FAILING_GRADES[options.fail_on]
        warn_if_diverted(delivery.run(pruner, report), options.output)
    _print_results(report, delivery)
    return delivery.passed


def _make_pruner_keywords(options: PruneOptions) -> dict[str, Any]:
    """Translate the command's options into keyword arguments of `MultiTaskLassoPruner`.

    Raises:
        ArgumentError: There are several targets, or `--steps` comes with `--no-recover`.
    """
    targets = {
        "--speedup": ("speedup", options.speedup),
        "--macs": ("target_macs", options.macs),
        "--params": ("target_params", options.params),
        "--tolerance": ("tolerance", options.tolerance),
        "--ratio": ("pruning_ratio", options.ratio),
    }
    flags = [flag for flag, (_, value) in targets.items() if value is not None]
    if len(flags) > 1:
        raise mtl.ArgumentError(f"Pass one target, not {' and '.join(flags)}.")
    if options.steps and not options.recover:
        raise mtl.ArgumentError(
            "--steps sets the length of recovery, which --no-recover turns off. Pass only one."
        )
    keyword, value = targets[flags[0]] if flags else ("speedup", _DEFAULT_SPEEDUP)
    return {
        keyword: value,
        **(choose_cuts(options.stock) if options.ratio is None else {}),
        "stock": options.stock,
        "recover": options.steps or options.recover,
        "ignored_layers": options.ignore,
        "seed": options.seed,
    }


def _move_to_device(model: nn.Module, device: str) -> nn.Module:
    """Move `model` to `device` and return it, or raise `ArgumentError` if that is unusable."""
    try:
        return model.to(device)
    except (RuntimeError, AssertionError) as error:
        raise mtl.ArgumentError(
            f"--device {device} cannot be used ({first_line(error)})."
        ) from error


def _print_results(report: mtl.PruningReport, delivery: Delivery) -> None:
    """Print the report and the outcome of each file, with the verdict last, where it is read."""
    summary, _, details = str(report).partition("\n\n")
    tables = [_format_measurements(delivery.int8_comparison)] if delivery.int8_comparison else []
    assert report.verdict is not None
    verdict = report.verdict.lines()
    figures = [line for line in summary.splitlines() if line not in verdict]
    ending = "\n".join([*delivery.outcomes, *figures, *verdict])
    click.echo("\n\n".join([details, *tables, ending]))


def _format_measurements(measurements: list[FileMeasurement]) -> str:
    """Return a text table of the speed, size and errors of ONNX files, with a row for each."""
    header = "model", "milliseconds", "speedup", "megabytes", "output error", "signal error"
    rows = [
        (
            file.model,
            f"{file.milliseconds:.2f}",
            f"{file.speedup:.2f}",
            f"{file.megabytes:.1f}",
            f"{file.output_error:.3f}",
            f"{file.signal_error:.3f}",
        )
        for file in measurements
    ]
    return Table(header, rows).text()
