"""Whatever the user has, read once into batches that look like `example_inputs`."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tp_mtlasso.data.parsing import BatchFn, Parser
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError
from tp_mtlasso.utils.trees import tensors


@dataclass(frozen=True)
class Data:
    example: Any
    batches: list[Any]
    validation: float | list[Any]  # the share of `batches` to set aside, or batches of its own

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors([self.batches, self.validation]))


def read_batches(
    data: Any, signature: Signature, example: Any, batch_fn: BatchFn | None, what: str, seed: int
) -> list[Any]:
    """The batches of `data`, checked and on the CPU. `what` names the argument, for errors."""
    ranks = {name: tensor.dim() for name, tensor in signature.inputs(example).items()}
    with torch.inference_mode(False), own_randomness(f"{what} {seed}"):
        batches = list(Parser(signature, ranks, batch_fn, what).batches(data, lambda _: example))
    if not batches:
        raise DataError(
            f"`{what}` is empty. Pass some inputs like those that the model will see; a generator "
            "can be read only once."
        )
    return batches


@contextmanager
def own_randomness(name: str) -> Iterator[None]:
    """Random states that depend on `name` alone, for loaders that shuffle, sample or augment.

    Each name and each process has its own, or random data would be the same in all of them.
    """
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    seed = zlib.crc32(f"{name} {rank}".encode())
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
