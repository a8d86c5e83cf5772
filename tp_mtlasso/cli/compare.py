"""The subcommand `tp-mtlasso compare`."""

import json

import click

import tp_mtlasso as mtl
from tp_mtlasso.api.file_checks import measure_explained_variance
from tp_mtlasso.cli.common import (
    COST,
    OUTPUT_ERROR,
    load_source,
    make_request,
    open_output,
    printing_progress,
    read_examples,
    samples_of,
    warn_if_diverted,
)
from tp_mtlasso.cli.options import CompareOptions
from tp_mtlasso.io.sources.inputs.samples import repeat_median_sample, split_examples

_TABLE, _PICTURE = "comparison.json", "comparison.png"
_VERDICT = "The verdict is that of `prune`, with its deciding measure. A loss is in points."


def run_compare(options: CompareOptions) -> None:
    """Compare the lasso with magnitude pruning, print the table, and write it with a picture."""
    with open_output(options, "compare") as output:
        output.check_names([_TABLE, _PICTURE])
        source = load_source(options)
        examples, _ = read_examples(source.inputs, make_request(options))
        parts = split_examples(examples, options.seed)
        fitted, held_out = (source.inputs.batch(samples_of(part)) for part in parts)
        dense = source.model.float()
        with printing_progress():
            comparison = mtl.compare(
                dense,
                repeat_median_sample(samples_of(examples), 1),
                fitted,
                lambda model: measure_explained_variance(model, dense, held_out),
                options.ratios,
                timed=True,
                seed=options.seed,
                task=source.inputs.task,
            )
        # The table is printed first, so that it is not lost if the files cannot be written.
        click.echo(f"{comparison}\n\nThe metric is the R² against the dense model. {_VERDICT}")
        click.echo(f"{OUTPUT_ERROR}\n{COST}")
        comparison.plot(output.draft / _PICTURE, metric="R² against the dense model")
        (output.draft / _TABLE).write_text(json.dumps(comparison.to_rows(), indent=2), "utf-8")
        publication = output.publish()
        warn_if_diverted(publication, options.output)
        click.echo(f"Wrote {publication.folder}.")
