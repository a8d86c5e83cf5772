"""Steps that the subcommands share: opening the model, the data and the output folder."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click

from tp_mtlasso.calibration.progress import reporting_progress
from tp_mtlasso.cli.options import DataOptions, ModelOptions, WritingOptions
from tp_mtlasso.cli.ranks import Team
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.folder import is_factory_name, open_source
from tp_mtlasso.io.sources.inputs.base import Example, Inputs
from tp_mtlasso.io.sources.inputs.samples import find_value_range, start_reading
from tp_mtlasso.io.sources.output import OutputFolder, Publication, check_holds_no_input
from tp_mtlasso.io.sources.source import Source

# The measures that the tables of several subcommands show, as the lines below them explain them.
OUTPUT_ERROR = "The output error is the change in the outputs, relative to their size."
SIGNAL_ERROR = "The signal error is that change relative to how much they vary among samples."
COST = "The cost is the weight-decay cost, which is the sum of the squared weights."


def print_status(text: str) -> None:
    """Print a line to standard error, which keeps standard output for the results.

    Under torchrun only the first rank prints.
    """
    if Team.from_environment().rank == 0:
        click.echo(text, err=True)


def printing_progress() -> AbstractContextManager[None]:
    """Return a context in which long stages print plain lines, unless a terminal shows a bar."""
    return nullcontext() if sys.stderr.isatty() else reporting_progress(print_status)


def allow_local_imports(name: str | None, *, trusted: bool) -> None:
    """Let a factory be imported from the working folder, if the user names or trusts one.

    Otherwise that folder stays off the import path. It may be someone else's, and the libraries
    import optional packages by name.
    """
    if trusted or (name is not None and is_factory_name(name)):
        sys.path.append(str(Path.cwd()))


def load_source(options: ModelOptions) -> Source:
    """Load the model that the options name, after telling the user so."""
    allow_local_imports(options.model, trusted=options.trust_remote_code)
    print_status(f"Loading {options.model}")
    return open_source(
        options.model, options.weights, options.image_size, trusted=options.trust_remote_code
    )


def make_request(options: DataOptions) -> DataRequest:
    """Return the request for the data that the options name."""
    return DataRequest(
        path=options.data,
        samples=options.samples,
        seed=options.seed,
        columns=options.columns,
        label_column=options.label_column,
        length=options.length,
    )


def read_examples(inputs: Inputs, request: DataRequest) -> tuple[list[Example], Iterator[Example]]:
    """Return examples of the requested data and an iterator over the rest. Print what was read."""
    examples, rest = start_reading(inputs, request)
    print_what_was_read(inputs, samples_of(examples), request.path)
    return examples, rest


def print_what_was_read(inputs: Inputs, samples: list[Any], path: Path) -> None:
    """Print the number of `samples` and one of them, so that a misreading can be seen."""
    line = f"Read {len(samples):,} samples from {path}, such as {inputs.describe(samples[0])}"
    if values := find_value_range(samples):  # The range shows whether the values are scaled.
        line += f", with values from {values[0]:.3g} to {values[1]:.3g}"
    print_status(line)


def samples_of(examples: list[Example]) -> list[Any]:
    """Return the model's input in each example."""
    return [example.sample for example in examples]


@contextmanager
def open_output(
    options: WritingOptions, command: str, *other_inputs: Path | None
) -> Iterator[OutputFolder]:
    """Open the command's output folder, unless it holds an input, or the working or home folder."""
    inputs = options.data, options.weights, options.model.removeprefix("timm:"), *other_inputs
    check_holds_no_input(options.output, inputs)
    with OutputFolder.open(options.output, command, force=options.force) as folder:
        yield folder


def warn_if_diverted(publication: Publication, requested: Path) -> None:
    """Print a warning if the results went to another folder than the `requested` one."""
    if publication.is_diverted:
        kept = ", ".join(publication.conflicts) or "earlier results"
        print_status(f"Warning: to keep {kept} in {requested}, this run uses {publication.folder}.")


def choose_cuts(stock: bool) -> dict[str, bool]:
    """Return the pruner's keywords that allow every kind of cut, but no factors under `stock`."""
    cuts = dict.fromkeys(("prune_num_heads", "prune_blocks", "prune_hidden_size"), True)
    return cuts | {"factorize": not stock}
