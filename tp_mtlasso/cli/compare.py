"""`tp-mtlasso compare`."""

import json
from typing import Any

import click
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.cli.common import output_folder, samples_of, source_of, split, typical
from tp_mtlasso.export.onnx.difference import Difference
from tp_mtlasso.model.calling import Runner, evaluating

_TABLE, _PICTURE = "comparison.json", "comparison.png"


def run(options: Any) -> bool:
    with output_folder(options, "compare") as output:
        output.check_names([_TABLE, _PICTURE])
        source = source_of(options)
        samples = samples_of(source, options)
        fitted, held_out = split(source, samples, options.seed)
        dense = Runner(source.model.float())

        def explained(model: nn.Module) -> float:
            """The share of the dense outputs' variation, on samples that no method has seen."""
            with evaluating(model), evaluating(dense.model):
                difference = Difference(dense, held_out[0])
                for batch in held_out:
                    difference.add(Runner(model)(batch), dense(batch), batch)
            return 1 - difference.distance.signal_error**2

        comparison = mtl.compare(
            dense.model, typical(samples, 1), fitted, explained, options.ratios, seed=options.seed
        )
        # The table is printed first, so that it is not lost if the files cannot be written.
        click.echo(f"{comparison}\n\nThe metric is the R² against the dense model.")
        comparison.plot(output.draft / _PICTURE, metric="R² against the dense model")
        (output.draft / _TABLE).write_text(json.dumps(comparison.to_rows(), indent=2), "utf-8")
        click.echo(f"Wrote {output.publish()}.")
    return True
