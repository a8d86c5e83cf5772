"""The subcommand `tp-mtlasso verify`."""

import math
import warnings
from functools import partial
from itertools import islice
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
    judge_file,
)
from tp_mtlasso.api.labels.fingerprints import FITTED_FILE, FittedSamples
from tp_mtlasso.cli.advice import rephrase
from tp_mtlasso.cli.common import (
    COST,
    OUTPUT_ERROR,
    SIGNAL_ERROR,
    allow_local_imports,
    make_request,
    print_what_was_read,
    read_examples,
    samples_of,
)
from tp_mtlasso.cli.options import VerifyOptions
from tp_mtlasso.io.sources.folder import open_source, reopen
from tp_mtlasso.io.sources.inputs.base import Inputs
from tp_mtlasso.io.sources.inputs.text_tasks.language import LanguageInputs
from tp_mtlasso.model.calling import ForwardFn
from tp_mtlasso.model.outputs.description import TaskName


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
    if dense is None:
        samples = samples_of(read_examples(source.inputs, make_request(options))[0])
    else:
        samples = _read_unfitted_samples(source.inputs, options)
    batches = source.inputs.batch(samples)
    varied = source.inputs.vary(batches)
    # The file may have more outputs than the model, which only the slim model can vouch for.
    verify_slim = partial(_verify_file, model=slim, batches=varied, forward_fn=source.export_fn)
    passed = []
    for path in files:
        is_exact = path == options.folder / ONNX_FILE
        if dense is None and tolerance is not None:
            passed.append(verify_slim(path, tolerance=tolerance, is_exact=is_exact))
        elif is_exact:
            passed.append(verify_slim(path, tolerance=OUTPUT_ROUNDING, is_exact=True))
        else:
            check = check_approximation(path, slim, batches, varied, source.inputs.task)
            outcome = "passed" if check.passed else "FAILED"
            click.echo(f"{path}: {outcome}\n  {rephrase(check.finding)}")
            passed.append(check.passed)
    if dense is not None:
        click.echo(f"\nAgainst {options.against}:")
        for path in files:
            is_exact = path == options.folder / ONNX_FILE
            if tolerance is not None or is_exact:  # Without a tolerance, this checks the cost.
                allowed = math.inf if tolerance is None else tolerance
                passed.append(_verify_file(path, dense, batches, allowed, is_exact=is_exact))
            is_usable = _print_verdict(path, dense, batches, source.inputs.task)
            passed.append(is_usable or tolerance is not None)
    click.echo(f"\n{OUTPUT_ERROR}\n{SIGNAL_ERROR}\n{COST}")
    return all(passed)


def _print_verdict(path: Path, dense: nn.Module, batches: list[Any], task: TaskName | None) -> bool:
    """Print the verdict on an ONNX file, and return whether it runs and is not badly damaged."""
    try:
        verdict = judge_file(path, dense, batches, task)
    except mtl.FileError as error:  # The other files must still be checked.
        click.echo(f"{path}: FAILED\n  - {rephrase(str(error))}")
        return False
    outcome = "FAILED" if verdict.grade == "damaged" else verdict.grade
    click.echo(rephrase("\n  ".join([f"{path}: {outcome}", *verdict.lines()])))
    return verdict.grade != "damaged"


def _read_unfitted_samples(inputs: Inputs, options: VerifyOptions) -> list[Any]:
    """Return samples of the data that the slim model was not fitted on, and say what was left out.

    On its own samples, a slim model is far nearer to the dense one than it is on others.

    Raises:
        DataError: The model was fitted on all the samples.
    """
    request = make_request(options)
    if (fitted := FittedSamples.read(options.folder)) is None:
        _warn(f"{options.folder} has no {FITTED_FILE}")
        return samples_of(read_examples(inputs, request)[0])
    if options.length != fitted.length:
        _warn(f"The model was pruned with --length {fitted.length}, which cuts texts elsewhere")
    elif options.seed != fitted.seed and isinstance(inputs, LanguageInputs):
        _warn(f"The model was pruned with --seed {fitted.seed}, which joins texts in another order")
    left_out = 0

    def is_unfitted(sample: Any) -> bool:
        nonlocal left_out
        left_out += (is_fitted := sample in fitted)
        return not is_fitted

    unfitted = filter(is_unfitted, (example.sample for example in inputs.stream(request)))
    samples = list(islice(unfitted, request.samples or inputs.default_count(request)))
    if not samples:
        raise mtl.DataError(
            f"The slim model was fitted on all {left_out:,} samples of {request.path}, so they "
            "cannot show how near it is to the dense model. Pass other --data."
        )
    print_what_was_read(inputs, samples, request.path)
    if left_out:
        click.echo(f"Left out {left_out:,} samples that the slim model was fitted on.")
    return samples


def _warn(cause: str) -> None:
    """Warn that, because of `cause`, fitted samples may count in the check."""
    warnings.warn(
        f"{cause}, so samples that it was fitted on may go unrecognised and make the error look "
        "smaller. Make sure that --data is not the data that it was pruned on.",
        mtl.MTLassoWarning,
        stacklevel=2,
    )


def _verify_file(
    path: Path,
    model: nn.Module,
    batches: list[Any],
    tolerance: float,
    *,
    is_exact: bool,
    forward_fn: ForwardFn | None = None,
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
            forward_fn=forward_fn,
        )
    except mtl.FileError as error:  # The other files must still be checked.
        click.echo(f"{path}: FAILED\n  - {rephrase(str(error))}")
        return False
    click.echo(rephrase(str(verification)))
    return verification.passed
