"""Holding samples out for validation, and forming new batches that suit the model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Any

from tp_mtlasso.data.batching import Batching, find_batching
from tp_mtlasso.data.overflow.drawing import Overflow, SpooledBatches
from tp_mtlasso.data.pieces import (
    Piece,
    count_samples,
    find_shared_positions,
    group_by_kind,
    join_pieces,
    pick_distinct,
    split_into_pieces,
    unwrap_stack,
    volume_of,
)
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.splitting.division import Division, Uses, divide_samples
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import tensors, with_tensors

_PLAIN_USES = Uses()


@dataclass(frozen=True)
class Samples:
    """This process's calibration data, split into fitted and held-out batches.

    The *volume* of a batch is its number of input values, which stands for the cost of running it.

    Attributes:
        fit: The batches that the slim model is fitted on.
        validation: The held-out batches that guide the search. The list is empty if none were.
        first: One full batch of fitted samples, drawn from all processes, from which the meaning of
            the outputs is inferred.
        probe: A batch of a few real samples for experiments, the same in all processes.
        largest: A batch of one or two of the largest samples, or None if they are no larger than
            those of the probe.
        total_volumes: The fitted and the held-out volume, summed over all processes.
        shared: The indices of a batch's tensors that apply to all its samples together, or None if
            batches cannot be split.
        padding: The model's padding masks.
        fewest: The smallest batch size that the model is known to accept.
        dropped_copies: The number of held-out samples that were dropped as copies, in all
            processes.
        all_copies: Whether the held-out samples are copies or near-copies of fitted ones, and so
            are no independent test.
        test: The held-out batches that only the final verdict sees. There may be none.
        has_test: Whether any process has such batches.
        spare: More batches than the refits need. Only recovery uses them.
        overflow: Yet more samples for recovery, on disk, or None.
    """

    fit: list[Any]
    validation: list[Any]
    first: Any
    probe: Any
    largest: Any
    total_volumes: tuple[int, int]
    shared: set[int] | None
    padding: Padding
    fewest: int = 2
    dropped_copies: int = 0
    all_copies: bool = False
    test: list[Any] = field(default_factory=list)
    has_test: bool = False
    spare: list[Any] = field(default_factory=list)
    overflow: Overflow | None = None

    def __getitem__(self, number: int) -> Any:
        """Return a batch by its number, counting the fitted batches first and then the held-out."""
        fitted = len(self.fit)
        return self.fit[number] if number < fitted else self.validation[number - fitted]

    @property
    def validated(self) -> bool:
        """Whether any process has held-out samples."""
        return self.total_volumes[1] > 0

    @property
    def measured(self) -> list[Any]:
        """The batches for measuring the output error: the held-out ones, or else the fitted."""
        return self.validation if self.validated else self.fit

    @property
    def judged(self) -> list[Any]:
        """The batches for the final verdict: those that chose nothing, if there are any."""
        return self.test if self.has_test else self.measured

    @property
    def everything(self) -> list[Any]:
        """All the batches that this process has in memory, whatever they are for."""
        return self.fit + self.validation + self.test + self.spare

    def count_training_samples(self, *, with_overflow: bool = True) -> int:
        """Return how many samples recovery may train on, with or without those on disk."""
        on_disk = self.overflow.samples if self.overflow and with_overflow else 0
        return sum(map(count_samples, self.fit + self.spare)) + on_disk

    @cached_property
    def volumes(self) -> tuple[int, int]:
        """The total numbers of input values in this process's fitted and held-out batches."""
        return sum(map(volume_of, self.fit)), sum(map(volume_of, self.validation))

    @cached_property
    def largest_volume(self) -> int:
        """The number of input values in the largest batch."""
        return max(map(volume_of, self.fit + self.validation))

    def split_batch(self, batch: Any, volume: float) -> list[Any]:
        """Split `batch` into smaller batches of at most `volume` input values each, if possible.

        No part has fewer than `fewest` samples, and a batch that cannot be split is returned whole.
        """
        count, shared = count_samples(batch), self.shared
        size = max(int(volume / _sample_volume(batch)), self.fewest)
        number = min(math.ceil(count / size), count // self.fewest)
        if shared is None or number < 2:
            return [batch]
        columns = [
            [tensor] * number if i in shared else tensor.tensor_split(number)
            for i, tensor in enumerate(tensors(batch))
        ]
        return [with_tensors(batch, list(part)) for part in zip(*columns, strict=True)]

    @cached_property
    def least_volume(self) -> int:
        """The number of input values in the largest part, once batches are split all the way."""
        return max(volume_of(self.split_batch(batch, 0)[0]) for batch in self.fit + self.validation)


def take_first_batches(
    batches: list[Any], count: int, size: Callable[[Any], int] = count_samples
) -> list[Any]:
    """Return the first batches, up to the one that brings their total size to `count`.

    `size` gives a batch's size, which by default is its number of samples.
    """
    taken: list[Any] = []
    for batch in batches:
        if count > 0:
            taken.append(batch)
        count -= size(batch)
    return taken


def spread_batches(
    batches: Sequence[Any], amount: float, size: Callable[[Any], int] = count_samples
) -> list[Any]:
    """Return evenly spaced batches whose sizes add up to about `amount`, or all of them.

    Batches of texts are sorted by length, so the first ones alone would not be typical.
    """
    count = min(math.ceil(len(batches) * amount / sum(map(size, batches))), len(batches))
    return [batches[(2 * i + 1) * len(batches) // (2 * count)] for i in range(count)]


def arrange_samples(
    run: Runner, data: Data, seed: int, processes: Processes, uses: Uses = _PLAIN_USES
) -> Samples:
    """Give each of the user's samples its purpose, and batch the samples for the model.

    Args:
        run: Calls the dense model, to find its padding masks and a good batch size.
        seed: Determines the order of the samples, and so the split.
        uses: What the step will do with the samples.

    Raises:
        DataError: The model fails on some samples, or there are too few to hold any out.
    """
    batches = data.batches
    if isinstance(batches, SpooledBatches):  # A part of them shows how all can be batched.
        batches = next(batches.iterate_buffers(seed))
    given = batches, data.validation if isinstance(data.validation, list) else [], data.test
    padding = Padding.of(run, map(unwrap_stack, chain(*given)))
    shared: set[int] | None = find_shared_positions(list(chain(*given)))
    parts = [split_into_pieces(batches, padding, shared, seed) for batches in given]
    if (batching := find_batching(run, list(chain(*parts)))) is None:
        shared, batching = None, Batching()
        parts = [split_into_pieces(batches, padding, shared, seed) for batches in given]
    overflow = None
    if isinstance(data.batches, SpooledBatches):
        split = partial(split_into_pieces, padding=padding, shared=shared, seed=seed)
        overflow = Overflow(data.batches, split, seed)
        parts[0] = overflow.draw()
    _check_each_shape(run, list(chain(*parts)), separable=shared is not None)
    widest = max((p.shape[1] for p in run.model.parameters() if p.dim() == 2), default=0)
    by_user = Division(fit=parts[0], validation=parts[1], test=parts[2])
    division = divide_samples(by_user, data.validation, padding, processes, uses, widest)
    pieces, all_pieces = division.fit, list(chain(*parts))
    probe_pieces = pick_distinct(pieces, min(batching.probe_samples, TUNING.max_probe_samples))
    _, probe = min(
        processes.gather((probe_pieces[0].digest, join_pieces(probe_pieces))), key=itemgetter(0)
    )
    largest_kind = max(group_by_kind(all_pieces), key=lambda kind: volume_of(kind[0].batch))
    is_larger = _sample_volume(largest_kind[0].batch) > _sample_volume(probe)
    fit, held_out = batching.make_batches(pieces), batching.make_batches(division.validation)
    return Samples(
        fit=fit,
        validation=held_out,
        first=_merge_batches(processes.gather(fit[0]), batching, padding, shared, seed),
        probe=probe,
        largest=join_pieces(largest_kind[: min(batching.probe_samples, 2)]) if is_larger else None,
        total_volumes=(
            processes.sum(sum(map(volume_of, fit))),
            processes.sum(sum(map(volume_of, held_out))),
        ),
        shared=shared,
        padding=padding,
        fewest=min(batching.probe_samples, 2),
        dropped_copies=division.dropped_copies,
        all_copies=division.all_copies,
        test=batching.make_batches(division.test),
        has_test=any(processes.gather(bool(division.test))),
        spare=batching.make_batches(division.spare),
        overflow=overflow,
    )


def _merge_batches(
    batches: list[Any], batching: Batching, padding: Padding, shared: set[int] | None, seed: int
) -> Any:
    """Return the first batch that one process would form from the samples of all `batches`."""
    if len(batches) == 1:
        return batches[0]
    shared = None if shared is None else shared | find_shared_positions(batches)
    return batching.make_batches(split_into_pieces(batches, padding, shared, seed))[0]


def _sample_volume(batch: Any) -> float:
    """Return the number of input values in one sample of `batch`."""
    return volume_of(batch) / count_samples(batch)


def _check_each_shape(run: Runner, pieces: list[Piece], *, separable: bool) -> None:
    """Run the model on each shape of input in `pieces`, so that bad data raises `DataError` early.

    Args:
        separable: Whether the pieces are single samples, rather than batches that cannot be split.
    """
    shapes = {
        tuple(t.shape for t in tensors(same_kind[0].batch)): same_kind
        for same_kind in group_by_kind(pieces)
    }
    if len(shapes) > 1 or not separable:  # Otherwise `find_batching` has tried the one shape.
        for same_kind in shapes.values():
            run_and_check(run, join_pieces(same_kind[: 2 if separable else 1]))
