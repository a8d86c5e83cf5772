"""The subcommand `tp-mtlasso prune`."""

from contextlib import ExitStack
from dataclasses import replace

import click

import tp_mtlasso as mtl
from tp_mtlasso.api.delivery import check_output
from tp_mtlasso.api.labels.fingerprints import FITTED_FILE
from tp_mtlasso.cli.advice import describe_serving, rephrase
from tp_mtlasso.cli.common import (
    load_source,
    open_output,
    print_status,
    warn_if_diverted,
)
from tp_mtlasso.cli.delivery import CommandDelivery, choose_file
from tp_mtlasso.cli.options import PruneOptions
from tp_mtlasso.cli.pruning import make_pruner_keywords, prune_source
from tp_mtlasso.cli.ranks import Team
from tp_mtlasso.compression.shipping import FileMeasurement
from tp_mtlasso.data.samples import spread_batches
from tp_mtlasso.model.libraries.transformers import is_text_generator
from tp_mtlasso.utils.interruption.journal import keeping_journal
from tp_mtlasso.utils.tables import Table

_CHECKED_SAMPLES = 128  # The files are compared with the slim model on about this many samples.
_FAILING_GRADES = {"never": (), "damaged": ("damaged",), "changed": ("changed", "damaged")}


def run_prune(options: PruneOptions) -> bool:
    """Prune the model, write its folder and print the report.

    Returns:
        Whether the verdict is better than `--fail-on`, every file passed its check, and the score
        does not clearly miss `--max-drop`.
    """
    keywords, team = make_pruner_keywords(options), Team.from_environment()
    options = replace(options, device=team.choose_device(options.device))
    if team.rank:  # The other ranks only share the work.
        prune_source(load_source(options), options, keywords, team, lambda _: None)
        return True
    with open_output(options, "prune", options.eval_data) as output, ExitStack() as cleanup:
        source = load_source(options)
        check_output(output, source)
        output.check_names([FITTED_FILE])

        def start_journal(run: str) -> None:
            cleanup.enter_context(keeping_journal(output.journal, run))

        pruned = prune_source(source, options, keywords, team, start_journal)
        report, data = pruned.report, pruned.data
        report = replace(
            report, notes=report.notes + data.notes, warnings=report.warnings + data.warnings
        )
        if report.params_after == report.params_before and not report.int8:
            raise mtl.InfeasibleError(f"Nothing was cut, so nothing is written.\n{report}")
        # A factory has been run already, so the user has named or trusted it.
        trusted = options.trust_remote_code or source.kind == "factory"
        delivery = CommandDelivery(
            output,
            source,
            pruned.example,
            spread_batches(pruned.held_out, _CHECKED_SAMPLES),
            trusted,
            print_status,
            options=options,
            record=pruned.record,
            benchmark=data.scoring,
        )
        assert report.verdict is not None
        delivery.passed = report.verdict.grade not in _FAILING_GRADES[options.fail_on]
        warn_if_diverted(publication := delivery.run(pruned.pruner, report), options.output)
    _print_results(report, delivery)
    if delivery.passed and is_text_generator(source.model):
        click.echo(describe_serving(publication.folder, choose_file(report), options.stock))
    elif delivery.passed and delivery.file_to_ship:
        click.echo(f"The file to ship is {publication.folder / delivery.file_to_ship}.")
    return delivery.passed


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
