"""Operations on a list of examples or samples, whatever their kind."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from tp_mtlasso.data.copies.groups import Copies
from tp_mtlasso.data.pieces import find_shared_positions, split_into_pieces, volume_of
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.splitting.holdout import split_samples
from tp_mtlasso.errors import DataError
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.inputs.base import Example, Inputs
from tp_mtlasso.io.sources.tuning import TUNING
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import map_tensors, tensors


def start_reading(inputs: Inputs, request: DataRequest) -> tuple[list[Example], Iterator[Example]]:
    """Return the requested number of examples, or the usual one, and an iterator over the rest.

    Raises:
        DataError: There are too few examples to prune on.
    """
    stream = inputs.stream(request)
    examples = inputs.read(request, stream)
    if len(examples) < TUNING.min_samples:
        raise DataError(f"{request.path} gives {len(examples)} sample(s). Pruning needs hundreds.")
    return examples, stream


def split_examples(
    examples: list[Example], seed: int, share: float = TUNING.held_out_share
) -> tuple[list[Example], list[Example]]:
    """Return the examples to fit on, and held-out ones that share no group or sample with them.

    About `share` of them are held out. Both lists keep the examples' order.

    Raises:
        DataError: All examples are copies of one, or belong to one group.
    """
    keys = [number if e.group is None else e.group for number, e in enumerate(examples)]
    if len(set(keys)) == len(examples):
        _, samples = split_samples([e.sample for e in examples], share, seed)
        ids = set(map(id, samples))
        fitted = [example for example in examples if id(example.sample) not in ids]
        return fitted, [example for example in examples if id(example.sample) in ids]
    chosen = _choose_held_out_groups(Counter(keys), share, seed)
    fitted = [example for example, key in zip(examples, keys, strict=True) if key not in chosen]
    held_out = [example for example, key in zip(examples, keys, strict=True) if key in chosen]
    if not (fitted := _drop_copies(fitted, held_out, seed)):
        raise DataError(
            "All samples have the same query, context or source, so none can be held out to judge "
            "the model on. Pass data with many different ones, or a larger --samples."
        )
    return fitted, held_out


def _choose_held_out_groups(sizes: Counter[str | int], share: float, seed: int) -> set[str | int]:
    """Return random groups that together make up `share` of the examples."""
    wanted = share * sizes.total()
    order = random.Random(seed).sample(list(sizes), len(sizes))
    order.sort(key=lambda group: sizes[group] > wanted)  # Large groups are the last resort.
    chosen: set[str | int] = set()
    for group in order:
        if wanted <= 0 or (chosen and len(chosen) == len(order) - 1):
            break
        chosen.add(group)
        wanted -= sizes[group]
    return chosen


def _drop_copies(fitted: list[Example], held_out: list[Example], seed: int) -> list[Example]:
    """Return `fitted` without copies of held-out samples, nor near-copies if those are few.

    It is the fitted side that loses them, so that each held-out query keeps all its candidates.
    """
    samples = [example.sample for example in fitted + held_out]
    padding = Padding(nn.Identity())
    pieces = split_into_pieces(samples, padding, find_shared_positions(samples), seed)
    digests = {id(piece.source.batch): piece.digest for piece in pieces}
    exact = {digests[id(example.sample)] for example in held_out}
    families = Copies.of(pieces, padding, Processes()).find_groups()
    near = {digest for family in families if exact.intersection(family) for digest in family}
    near_count = sum(digests[id(example.sample)] in near for example in fitted)
    dropped = exact if near_count > TUNING.max_dropped_share * len(fitted) else near
    return [example for example in fitted if digests[id(example.sample)] not in dropped]


def repeat_median_sample(samples: list[Any], batch_size: int) -> Any:
    """Return a batch of `batch_size` copies of the sample of median size."""
    sample = sorted(samples, key=volume_of)[len(samples) // 2]
    return map_tensors(lambda tensor: tensor.repeat_interleave(batch_size, 0), sample)


def find_value_range(samples: list[Any]) -> tuple[float, float] | None:
    """Return the smallest and largest floating-point value in the samples, or None if none."""
    ranges = [x.aminmax() for x in tensors(samples) if x.is_floating_point() and x.numel()]
    if not ranges:
        return None
    lows, highs = zip(*ranges, strict=True)
    return float(min(lows)), float(max(highs))
