"""`tp-mtlasso verify`."""

from pathlib import Path
from typing import Any

import click
from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.cli.checks import COST_ROUNDING, ONNX_FILE, ROUNDING, check_approximation
from tp_mtlasso.cli.common import allow_local_imports, samples_of
from tp_mtlasso.sources.folder import open_source, reopen

_AGAINST_DENSE = 0.1  # the default tolerance


def run(options: Any) -> bool:
    """Check every ONNX file in the folder, and return whether all of them passed."""
    trusted, tolerance = options.trust_remote_code, options.tolerance
    allow_local_imports(options.against, trusted=trusted)
    source = reopen(options.folder, trusted=trusted, named=options.against)
    if not (files := _find_onnx_files(options.folder)):
        raise mtl.FileError(f"{options.folder} holds no ONNX file to verify.")
    dense = None
    if options.against is not None:
        dense = open_source(options.against, options.weights, None, trusted=trusted).model.float()
    slim, batches = source.model.float(), source.batches(samples_of(source, options))
    varied, passed = source.varied_batches(batches), []
    for path in files:
        is_exact = path == options.folder / ONNX_FILE
        if dense is None and tolerance is not None:
            passed.append(_verify(path, slim, varied, tolerance, is_exact=is_exact))
        elif is_exact:
            passed.append(_verify(path, slim, varied, ROUNDING, is_exact=True))
        else:
            check = check_approximation(path, slim, batches, varied)
            click.echo(f"{path}: {'passed' if check.passed else 'FAILED'}\n  {check.finding}")
            passed.append(check.passed)
    if dense is not None:
        click.echo(f"\nAgainst {options.against}:")
        allowed = _AGAINST_DENSE if tolerance is None else tolerance
        for path in files:
            is_exact = path == options.folder / ONNX_FILE
            passed.append(_verify(path, dense, batches, allowed, is_exact=is_exact))
    return all(passed)


def _find_onnx_files(folder: Path) -> list[Path]:
    """Return the ONNX files at any depth, outside hidden folders, with `model.onnx` first."""
    files = (path for path in folder.rglob("*") if path.suffix.lower() == ".onnx")
    shown = (x for x in files if not any(p.startswith(".") for p in x.relative_to(folder).parts))
    return sorted(shown, key=lambda path: (path != folder / ONNX_FILE, path))


def _verify(
    path: Path, model: nn.Module, batches: list[Any], tolerance: float, *, is_exact: bool
) -> bool:
    """Print how one file compares with `model`. Only an exact file has its cost checked too."""
    try:
        verification = mtl.verify_onnx(
            path,
            model,
            batches,
            tolerance=tolerance,
            cost="not_higher" if is_exact else None,
            cost_rtol=COST_ROUNDING,
        )
    except mtl.FileError as error:  # the other files are still to be checked
        click.echo(f"{path}: FAILED\n  - {error}")
        return False
    click.echo(verification)
    return verification.passed
