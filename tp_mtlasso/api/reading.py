"""Reading the user's example input and data as the settings say."""

import numbers
from typing import Any

from torch import nn

from tp_mtlasso.calibration.memory.limit import host_limit
from tp_mtlasso.config import Settings
from tp_mtlasso.data.example import guess_example, read_example
from tp_mtlasso.data.reading import Data, Reader, private_random_state
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.model.calling import device_of
from tp_mtlasso.utils.units import parse_limit


def read_data(
    model: nn.Module, example: Any, calibration: Any, settings: Settings, *, guess: bool = False
) -> Data:
    """Read the user's inputs once, and return them as checked batches on the CPU.

    With `guess`, an `example` of None is taken from the first batch of `calibration`.
    """
    signature = Signature(model, settings.forward_fn)
    batch_fn, seed = settings.batch_fn, settings.seed
    if guess and example is None:
        with private_random_state(f"example {seed}", calibration, batch_fn):
            example, calibration = guess_example(calibration, signature, batch_fn)
            return read_data(model, example, calibration, settings)
    example = read_example(example)

    # The data waits in main memory, so a limit that is meant for a GPU does not apply to it.
    limit = parse_limit(settings.memory_limit) if device_of(model).type == "cpu" else None
    limit = limit or host_limit()

    reader = Reader(signature, example, batch_fn, seed, limit)
    read = reader.read_or_spool if settings.recovery.recover else reader.read
    batches = read(calibration, "calibration")
    test = [] if settings.test is None else reader.read(settings.test, "test")
    if isinstance(settings.validation, numbers.Real):
        return Data(example, batches, float(settings.validation), test)
    return Data(example, batches, reader.read(settings.validation, "validation"), test)
