"""Hashes that recognise a sample, and the file that lists those that a model was fitted on."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tp_mtlasso.errors import FileError, first_line
from tp_mtlasso.utils.trees import named_tensors

FITTED_FILE = "fitted_samples.json"


def fingerprint_sample(sample: Any) -> str:
    """Return a short hash of the shapes and values of a sample's tensors.

    A decoder's inputs are left out. They may be the model's own output, which pruning changes.
    """
    digest = hashlib.blake2b(digest_size=8)
    for name, tensor in sorted(named_tensors(sample), key=lambda item: item[0]):
        if not name.startswith("decoder_"):
            values = tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
            digest.update(str(list(values.shape)).encode() + values.numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class FittedSamples:
    """The record, in a pruned model's folder, of the samples that it was fitted on.

    Attributes:
        fingerprints: The hash of each of those samples.
        seed: The seed with which they were drawn.
        length: The length in tokens to which texts were cut.
    """

    fingerprints: frozenset[str]
    seed: int
    length: int

    @classmethod
    def of(cls, samples: Iterable[Any], seed: int, length: int) -> "FittedSamples":
        """Return the record of `samples`, which were read with this `seed` and `length`."""
        return cls(frozenset(map(fingerprint_sample, samples)), seed, length)

    @classmethod
    def read(cls, folder: Path) -> "FittedSamples | None":
        """Return the record in `folder`, or None if it has none. Raise `FileError` if damaged."""
        if not (path := folder / FITTED_FILE).is_file():
            return None
        try:
            saved = json.loads(path.read_bytes())
            return cls(frozenset(saved["fingerprints"]), saved["seed"], saved["length"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FileError(
                f"{path} is damaged ({first_line(error)}). Copy it again, or delete it."
            ) from error

    def write(self, folder: Path) -> None:
        """Write the record to its file in `folder`."""
        saved = vars(self) | {"fingerprints": sorted(self.fingerprints)}
        (folder / FITTED_FILE).write_text(json.dumps(saved), "utf-8")

    def __contains__(self, sample: Any) -> bool:
        """Return whether the model was fitted on an exact copy of `sample`."""
        return fingerprint_sample(sample) in self.fingerprints
