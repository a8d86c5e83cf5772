"""`tp-mtlasso verify`."""

from typing import Any

import click

import tp_mtlasso as mtl
from tp_mtlasso.cli.common import samples_of
from tp_mtlasso.cli.prune import ONNX_FILE, ROUNDING
from tp_mtlasso.sources.folder import open_source, reopen

_AGAINST_DENSE = 0.1


def run(options: Any) -> bool:
    source = reopen(options.folder, trusted=options.trust_remote_code)
    reference, tolerance = source.model, ROUNDING
    if options.against is not None:
        dense = open_source(
            options.against, options.weights, None, trusted=options.trust_remote_code
        )
        reference, tolerance = dense.model, _AGAINST_DENSE
    verification = mtl.verify_onnx(
        options.folder / ONNX_FILE,
        reference.float(),
        source.batches(samples_of(source, options)),
        tolerance=tolerance if options.tolerance is None else options.tolerance,
        cost_rtol=1e-5,
    )
    click.echo(verification)
    return verification.passed
