"""What the commands share: opening the model and the data, and saying what is going on."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from tp_mtlasso.cli.output import OutputFolder
from tp_mtlasso.data.holdout import split_samples
from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.errors import DataError, FileError
from tp_mtlasso.sources.folder import names_factory, open_source
from tp_mtlasso.sources.source import FEWEST_SAMPLES, Request, Source
from tp_mtlasso.utils.trees import map_tensors, tensors

_HELD_OUT_SHARE = 1 / 8


def say(text: str) -> None:
    click.echo(text, err=True)


def allow_local_imports(name: str | None, *, trusted: bool) -> None:
    """Let a factory be imported from the working folder, if the user names or trusts one.

    Otherwise that folder stays off the import path. It may be someone else's, and the libraries
    import optional packages by name.
    """
    if trusted or (name is not None and names_factory(name)):
        sys.path.append(str(Path.cwd()))


def source_of(options: Any) -> Source:
    allow_local_imports(options.model, trusted=options.trust_remote_code)
    say(f"Loading {options.model}")
    return open_source(
        options.model, options.weights, options.image_size, trusted=options.trust_remote_code
    )


def samples_of(source: Source, options: Any) -> list[Any]:
    request = Request(options.data, options.samples, options.seed, options.column, options.length)
    if len(samples := source.samples(request)) < FEWEST_SAMPLES:
        raise DataError(f"{options.data} gives {len(samples)} sample(s). Pruning needs hundreds.")
    say(
        f"Read {len(samples):,} samples from {options.data}, such as {source.shown(samples[0])}"
        + _describe_range(samples)
    )
    return samples


def _describe_range(samples: list[Any]) -> str:
    """Describe the range of the floating-point values, which shows whether they are scaled."""
    ranges = [x.aminmax() for x in tensors(samples) if x.is_floating_point() and x.numel()]
    if not ranges:
        return ""
    lows, highs = zip(*ranges, strict=True)
    return f", with values from {float(min(lows)):.3g} to {float(max(highs)):.3g}"


def split(source: Source, samples: list[Any], seed: int) -> tuple[list[Any], list[Any]]:
    """Return the batches to fit on, and batches of other samples that copy none of those."""
    fitted, held_out = split_samples(samples, _HELD_OUT_SHARE, seed)
    return source.batches(fitted), source.batches(held_out)


def typical(samples: list[Any], count: int) -> Any:
    """A batch of the sample of median size."""
    sample = sorted(samples, key=volume_of)[len(samples) // 2]
    return map_tensors(lambda tensor: tensor.repeat_interleave(count, 0), sample)


@contextmanager
def output_folder(options: Any, command: str) -> Iterator[OutputFolder]:
    """Open the command's output folder, unless it holds an input, or the working or home folder."""
    target = Path(os.path.realpath(options.output))
    model = options.model.removeprefix("timm:")
    read = (Path.cwd(), Path.home(), options.data, options.weights, model)
    for path in (Path(os.path.realpath(path)) for path in read if path and Path(path).exists()):
        if path.is_relative_to(target):
            raise FileError(f"{options.output} holds {path}, which is not to be replaced.")
    with OutputFolder.open(options.output, command, force=options.force) as folder:
        yield folder
