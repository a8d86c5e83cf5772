"""The subcommand `tp-mtlasso verify`."""

from pathlib import Path
from typing import Any

import click
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.api.file_checks import (
    COST_ROUNDING,
    ONNX_FILE,
    OUTPUT_ROUNDING,
    check_approximation,
    find_onnx_files,
)
from tp_mtlasso.cli.common import allow_local_imports, read_samples
from tp_mtlasso.cli.options import VerifyOptions
from tp_mtlasso.io.sources.folder import open_source, reopen

_DEFAULT_DENSE_TOLERANCE = 0.1  # the output error that is allowed against a dense model


def run_verify(options: VerifyOptions) -> bool:
    """Check every ONNX file in the folder, and return whether all of them passed."""
    trusted, tolerance = options.trust_remote_code, options.tolerance
    allow_local_imports(options.against, trusted=trusted)
    source = reopen(options.folder, trusted=trusted, allowed_factory=options.against)
    if not (files := find_onnx_files(options.folder)):
        raise mtl.FileError(f"{options.folder} holds no ONNX file to verify.")
    dense = None
    if options.against is not None:
        dense = open_source(options.against, options.weights, None, trusted=trusted).model.float()
    slim = source.model.float()
    batches = source.inputs.batch(read_samples(source.inputs, options))
    varied = source.inputs.vary(batches)
    passed = []
    for path in files:
        is_exact = path == options.folder / ONNX_FILE
        if dense is None and tolerance is not None:
            passed.append(_verify_file(path, slim, varied, tolerance, is_exact=is_exact))
        elif is_exact:
            passed.append(_verify_file(path, slim, varied, OUTPUT_ROUNDING, is_exact=True))
        else:
            check = check_approximation(path, slim, batches, varied)
            click.echo(f"{path}: {'passed' if check.passed else 'FAILED'}\n  {check.finding}")
            passed.append(check.passed)
    if dense is not None:
        click.echo(f"\nAgainst {options.against}:")
        allowed = _DEFAULT_DENSE_TOLERANCE if tolerance is None else tolerance
        for path in files:
            is_exact = path == options.folder / ONNX_FILE
            passed.append(_verify_file(path, dense, batches, allowed, is_exact=is_exact))
    return all(passed)


def _verify_file(
    path: Path, model: nn.Module, batches: list[Any], tolerance: float, *, is_exact: bool
) -> bool:
    """Compare an ONNX file with `model`, print the result, and return whether it passed.

    `is_exact` marks the slim model's own export, as opposed to a quantised or converted file. Only
    that file must also have a weight decay cost no higher than the model's.
    """
    try:
        verification = mtl.verify_onnx(
            path,
            model,
            batches,
            tolerance=tolerance,
            cost="not_higher" if is_exact else None,
            cost_rtol=COST_ROUNDING,
        )
    except mtl.FileError as error:  # The other files must still be checked.
        click.echo(f"{path}: FAILED\n  - {error}")
        return False
    click.echo(verification)
    return verification.passed
