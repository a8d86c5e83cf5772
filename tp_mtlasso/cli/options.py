"""The parsed options of each subcommand. `main.py` has the help text of every field.

This module imports no torch, so that `--help` answers at once.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options that say which model to load."""

    model: str
    weights: Path | None
    image_size: int | None
    trust_remote_code: bool


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The options that say which data to read, and how much."""

    data: Path
    columns: tuple[str, ...]
    label_column: str | None
    samples: int | None
    length: int
    seed: int


@dataclass(frozen=True, kw_only=True)
class WritingOptions(ModelOptions, DataOptions):
    """The options of a subcommand that reads a model and data, and writes a folder."""

    output: Path
    force: bool


@dataclass(frozen=True, kw_only=True)
class PruneOptions(WritingOptions):
    """The options of `prune`. Its first six fields are targets, which are None unless given."""

    quality: Literal["close", "changed"] | None
    speedup: float | None
    macs: float | None
    params: float | None
    tolerance: float | None
    ratio: float | None
    max_drop: float | None
    eval_data: Path | None
    stock: bool
    recover: bool
    steps: int | None
    minutes: float | None
    int8: bool | None
    ignore: tuple[str, ...]
    batch_size: int
    threads: int
    device: str
    fail_on: Literal["damaged", "changed", "never"]


@dataclass(frozen=True, kw_only=True)
class InspectOptions(ModelOptions):
    """The options of `inspect`."""

    input_shape: str | None
    stock: bool


@dataclass(frozen=True, kw_only=True)
class CompareOptions(WritingOptions):
    """The options of `compare`."""

    ratios: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(DataOptions):
    """The options of `verify`."""

    folder: Path
    trust_remote_code: bool
    against: str | None
    weights: Path | None
    tolerance: float | None
