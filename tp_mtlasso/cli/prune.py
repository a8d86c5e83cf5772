"""The subcommand `tp-mtlasso prune`."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.api.delivery import check_output
from tp_mtlasso.api.file_checks import INT8_FILE, ONNX_FILE
from tp_mtlasso.api.labels.fingerprints import FITTED_FILE, FittedSamples
from tp_mtlasso.cli.advice import rephrase
from tp_mtlasso.cli.common import (
    choose_cuts,
    load_source,
    open_output,
    print_status,
    printing_progress,
    samples_of,
    warn_if_diverted,
)
from tp_mtlasso.cli.delivery import CommandDelivery
from tp_mtlasso.cli.labels import read_data
from tp_mtlasso.cli.options import PruneOptions
from tp_mtlasso.compression.shipping import FileMeasurement
from tp_mtlasso.data.samples import spread_batches
from tp_mtlasso.errors import first_line
from tp_mtlasso.io.sources.inputs.base import Example
from tp_mtlasso.io.sources.inputs.samples import repeat_median_sample
from tp_mtlasso.utils.tables import Table

_CHECKED_SAMPLES = 128  # The files are compared with the slim model on about this many samples.
_FAILING_GRADES = {"never": (), "damaged": ("damaged",), "changed": ("changed", "damaged")}


def run_prune(options: PruneOptions) -> bool:
    """Prune the model, write its folder and print the report.

    Returns:
        Whether the verdict is better than `--fail-on`, every file passed its check, and the score
        does not clearly miss `--max-drop`.
    """
    keywords = _make_pruner_keywords(options)
    with open_output(options, "prune", options.eval_data) as output:
        source = load_source(options)
        check_output(output, source)
        output.check_names([FITTED_FILE])
        _move_to_device(source.model, options.device)
        data = read_data(source, options)
        parts = data.divide(options.seed, chooses_by_verdict="quality" in keywords)
        fitted, held_out, test = (source.inputs.batch(samples_of(part)) for part in parts)
        record = _record_fitted(parts[0], options)
        example = repeat_median_sample(samples_of(data.examples), options.batch_size)
        pruner = mtl.MultiTaskLassoPruner(
            source.model,
            example,
            calibration=fitted,
            validation=held_out,
            test=test or None,
            task=data.task,
            evaluate=data.search.score_cautiously if data.search else None,
            **keywords,
        )
        if keywords.keys() & {"speedup", "quality"} and options.device != "cpu":
            print_status(f"Speed is measured on the CPU. Only pruning uses {options.device}.")
        print_status("Pruning")
        # The report repeats the step's warnings, so they are not shown as they occur.
        with (
            warnings.catch_warnings(action="ignore", category=mtl.MTLassoWarning),
            printing_progress(),
        ):
            # The scores of the search chose the model, so they flatter it and are not reported.
            report = replace(pruner.step(), score_before=None, score_after=None)
        report = replace(
            report, notes=report.notes + data.notes, warnings=report.warnings + data.warnings
        )
        if report.params_after == report.params_before and not report.int8:
            raise mtl.InfeasibleError(f"Nothing was cut, so nothing is written.\n{report}")
        # A factory has been run already, so the user has named or trusted it.
        trusted = options.trust_remote_code or source.kind == "factory"
        delivery = CommandDelivery(
            *(
                output,
                source,
                example,
                spread_batches(held_out, _CHECKED_SAMPLES),
                trusted,
                print_status,
            ),
            options=options,
            record=record,
            benchmark=data.scoring,
        )
        assert report.verdict is not None
        delivery.passed = report.verdict.grade not in _FAILING_GRADES[options.fail_on]
        warn_if_diverted(publication := delivery.run(pruner, report), options.output)
    _print_results(report, delivery)
    if delivery.passed and report.verdict.grade != "damaged":
        click.echo(f"The file to ship is {publication.folder / _choose_file(report)}.")
    return delivery.passed


def _choose_file(report: mtl.PruningReport) -> str:
    """Return the name of the ONNX file to ship: the int8 one, if there is one that is faster."""
    speedups = [file.speedup for file in report.int8]
    return INT8_FILE if speedups and speedups[-1] > speedups[-2] else ONNX_FILE


def _record_fitted(examples: list[Example], options: PruneOptions) -> FittedSamples:
    """Return the record of the fitted samples, with those of any earlier pruning of the model."""
    record = FittedSamples.of(samples_of(examples), options.seed, options.length)
    if earlier := FittedSamples.read(Path(options.model)):
        return replace(record, fingerprints=record.fingerprints | earlier.fingerprints)
    return record


def _make_pruner_keywords(options: PruneOptions) -> dict[str, Any]:
    """Translate the command's options into keyword arguments of `MultiTaskLassoPruner`.

    Raises:
        ArgumentError: There are several targets, or `--steps` comes with `--no-recover`.
    """
    targets = {
        "--quality": ("quality", options.quality),
        "--speedup": ("speedup", options.speedup),
        "--macs": ("target_macs", options.macs),
        "--params": ("target_params", options.params),
        "--tolerance": ("tolerance", options.tolerance),
        "--ratio": ("pruning_ratio", options.ratio),
        "--max-drop": ("max_drop", options.max_drop),
    }
    flags = [flag for flag, (_, value) in targets.items() if value is not None]
    if len(flags) > 1:
        raise mtl.ArgumentError(f"Pass one target, not {' and '.join(flags)}.")
    if options.steps and not options.recover:
        raise mtl.ArgumentError(
            "--steps sets the length of recovery, which --no-recover turns off. Pass only one."
        )
    keyword, value = targets[flags[0]] if flags else ("quality", "close")
    return {
        keyword: value,
        **(choose_cuts(options.stock) if options.ratio is None else {}),
        "stock": options.stock,
        "int8": (keyword == "quality" and "auto") if options.int8 is None else options.int8,
        "threads": options.threads,
        "recover": options.steps or options.recover,
        "ignored_layers": options.ignore,
        "seed": options.seed,
    }


def _move_to_device(model: nn.Module, device: str) -> None:
    """Move `model` to `device`, or raise `ArgumentError` if that is unusable."""
    try:
        model.to(device)
    except (RuntimeError, AssertionError) as error:
        raise mtl.ArgumentError(
            f"--device {device} cannot be used ({first_line(error)})."
        ) from error


def _print_results(report: mtl.PruningReport, delivery: CommandDelivery) -> None:
    """Print the report and the outcome of each file, and end with the verdict and the score."""
    summary, _, details = str(report).partition("\n\n")
    tables = [_format_measurements(report.int8)] if report.int8 else []
    assert report.verdict is not None
    verdict = report.verdict.lines()
    figures = [line for line in summary.splitlines() if line not in verdict]
    score = delivery.score.lines() if delivery.score else []
    ending = "\n".join([*delivery.outcomes, *figures, *verdict, *score])
    click.echo(rephrase("\n\n".join([details, *tables, ending])))


def _format_measurements(measurements: tuple[FileMeasurement, ...]) -> str:
    """Return a text table of the speed and size of ONNX files, with a row for each."""
    header = "model", "milliseconds", "speedup", "megabytes"
    rows = [
        (
            file.model,
            f"{file.milliseconds:.2f}",
            f"{file.speedup:.2f}",
            f"{file.megabytes:.1f}",
        )
        for file in measurements
    ]
    return Table(header, rows).text()
