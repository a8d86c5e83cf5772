"""What the commands share: opening the model and the data, and saying what is going on."""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import click

from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.errors import DataError, FileError
from tp_mtlasso.sources.folder import MANIFEST, open_source
from tp_mtlasso.sources.source import FEWEST_SAMPLES, Request, Source
from tp_mtlasso.utils.files import writing_folder
from tp_mtlasso.utils.fingerprint import fingerprint
from tp_mtlasso.utils.trees import map_tensors, named_tensors

_HELD_OUT_SHARE = 8  # one sample in so many


def say(text: str) -> None:
    click.echo(text, err=True)


def source_of(options: Any) -> Source:
    say(f"Loading {options.model}")
    return open_source(
        options.model, options.weights, options.image_size, trusted=options.trust_remote_code
    )


def samples_of(source: Source, options: Any) -> list[Any]:
    request = Request(options.data, options.samples, options.seed, options.column, options.length)
    if len(samples := source.samples(request)) < FEWEST_SAMPLES:
        raise DataError(f"{options.data} gives {len(samples)} sample(s). Pruning needs hundreds.")
    say(f"Read {len(samples):,} samples from {options.data}, such as {source.shown(samples[0])}")
    return samples


def split(source: Source, samples: list[Any]) -> tuple[list[Any], list[Any]]:
    """Batches to fit on, and batches of other samples. Copies of one go to the same side."""
    keys = [fingerprint(named_tensors(sample)) for sample in samples]
    distinct = list(dict.fromkeys(keys))
    if len(distinct) < 2:
        raise DataError("All samples are the same. Pruning needs hundreds that differ.")
    aside = set(distinct[: max(len(distinct) // _HELD_OUT_SHARE, 1)])
    fitted, held_out = (
        source.batches([s for s, key in zip(samples, keys, strict=True) if (key in aside) == side])
        for side in (False, True)
    )
    return fitted, held_out


def typical(samples: list[Any], count: int) -> Any:
    """A batch of the sample of median size."""
    sample = sorted(samples, key=volume_of)[len(samples) // 2]
    return map_tensors(lambda tensor: tensor.repeat_interleave(count, 0), sample)


def output_folder(options: Any) -> AbstractContextManager[Path]:
    """It never takes the place of what the command reads, or of the folder that it runs in."""
    target = Path(os.path.realpath(options.output))
    read = (
        Path.cwd(),
        Path.home(),
        options.data,
        options.weights,
        options.model.removeprefix("timm:"),
    )
    for path in (Path(os.path.realpath(path)) for path in read if path and Path(path).exists()):
        if path.is_relative_to(target):
            raise FileError(f"{options.output} holds {path}, which is not to be replaced.")
    is_ours = (target / MANIFEST).exists()
    return writing_folder(options.output, replace=options.force, keep_others=not is_ours)
