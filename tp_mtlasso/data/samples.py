"""Setting samples aside for validation, and batching all of them afresh."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any

from tp_mtlasso.data.batching import Batching, batching_for
from tp_mtlasso.data.holdout import drop_copies, hold_out
from tp_mtlasso.data.pieces import (
    Piece,
    by_kind,
    count_of,
    joined,
    pieces_of,
    plain,
    shared_positions,
    varied,
    volume_of,
)
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import tensors, with_tensors

_PROBE_SAMPLES = 8


@dataclass(frozen=True)
class Samples:
    fit: list[Any]
    validation: list[Any]  # empty if none were set aside
    first: Any  # a full batch to fit, drawn from all processes, which shows what the outputs mean
    probe: Any  # a few real samples, for experiments
    largest: Any  # as few of the largest samples, or None if they are no larger
    total_volumes: tuple[int, int]  # `volumes`, in all processes together
    shared: set[int] | None  # the tensors that are not of samples; None if batches must stay whole
    padding: Padding
    fewest: int = 2  # samples that the model is known to take at once
    dropped_copies: int = 0  # held-out samples that are not counted, in all processes together
    all_copies: bool = False  # whether the held-out samples are near-copies of fitted ones

    def __getitem__(self, number: int) -> Any:
        """A batch by its number. Those set aside come after the others."""
        fitted = len(self.fit)
        return self.fit[number] if number < fitted else self.validation[number - fitted]

    @property
    def validated(self) -> bool:
        """Whether any process has samples set aside."""
        return self.total_volumes[1] > 0

    @property
    def measured(self) -> list[Any]:
        """The batches on which the output error is taken."""
        return self.validation if self.validated else self.fit

    @cached_property
    def volumes(self) -> tuple[int, int]:
        """Of all the samples to fit, and of all those set aside."""
        return sum(map(volume_of, self.fit)), sum(map(volume_of, self.validation))

    @cached_property
    def largest_volume(self) -> int:
        return max(map(volume_of, self.fit + self.validation))

    def parts(self, batch: Any, volume: float) -> list[Any]:
        """`batch` in parts of at most that volume, or as near as the smallest parts come."""
        count, shared = count_of(batch), self.shared
        size = max(int(volume / _sample_volume(batch)), self.fewest)
        if shared is None or (number := min(math.ceil(count / size), count // self.fewest)) < 2:
            return [batch]
        columns = [
            [tensor] * number if i in shared else tensor.tensor_split(number)
            for i, tensor in enumerate(tensors(batch))
        ]
        return [with_tensors(batch, list(part)) for part in zip(*columns, strict=True)]

    @cached_property
    def least_volume(self) -> int:
        """That the largest of the batches' parts can have."""
        return max(volume_of(self.parts(batch, 0)[0]) for batch in self.fit + self.validation)


def leading(batches: list[Any], count: int, size: Callable[[Any], int] = count_of) -> list[Any]:
    """The first batches, up to the one that brings them to `count` samples, or to that `size`."""
    taken: list[Any] = []
    for batch in batches:
        if count > 0:
            taken.append(batch)
        count -= size(batch)
    return taken


def arrange(
    run: Runner, batches: list[Any], validation: float | list[Any], seed: int, processes: Processes
) -> Samples:
    """`validation` is the share of `batches` to set aside, or batches of its own."""
    own = validation if isinstance(validation, list) else []
    padding = Padding.of(run, map(plain, batches + own))
    shared: set[int] | None = shared_positions(batches + own)
    pieces, aside = (pieces_of(given, padding, shared, seed) for given in (batches, own))
    if (batching := batching_for(run, pieces + aside)) is None:
        shared, batching = None, Batching()
        pieces, aside = (pieces_of(given, padding, shared, seed) for given in (batches, own))
    _try_each_shape(run, pieces + aside, separable=shared is not None)
    all_copies, total = False, len(pieces) + len(aside)
    if isinstance(validation, list):
        independent = drop_copies(aside, pieces, padding, processes)
        # Copies still give the error on fitted samples, and the verdict says that they are such.
        all_copies = not processes.sum(len(independent)) and bool(processes.sum(len(aside)))
        aside = aside if all_copies else independent
    elif validation > 0:
        pieces, aside, all_copies = hold_out(pieces, validation, padding, processes)
    few = varied(pieces, min(batching.probe_samples, _PROBE_SAMPLES))
    _, probe = min(processes.gather((few[0].digest, joined(few))), key=itemgetter(0))
    alike = max(by_kind(pieces + aside), key=lambda alike: volume_of(alike[0].batch))
    larger = _sample_volume(alike[0].batch) > _sample_volume(probe)
    fit, held_out = batching.batches(pieces), batching.batches(aside)
    return Samples(
        fit,
        held_out,
        _merge_batches(processes.gather(fit[0]), batching, padding, shared, seed),
        probe,
        joined(alike[: min(batching.probe_samples, 2)]) if larger else None,
        (processes.sum(sum(map(volume_of, fit))), processes.sum(sum(map(volume_of, held_out)))),
        shared,
        padding,
        min(batching.probe_samples, 2),
        processes.sum(total - len(pieces) - len(aside)),
        all_copies,
    )


def _merge_batches(
    batches: list[Any], batching: Batching, padding: Padding, shared: set[int] | None, seed: int
) -> Any:
    """Return the first batch that one process would form from the samples of all `batches`."""
    if len(batches) == 1:
        return batches[0]
    shared = None if shared is None else shared | shared_positions(batches)
    return batching.batches(pieces_of(batches, padding, shared, seed))[0]


def _sample_volume(batch: Any) -> float:
    return volume_of(batch) / count_of(batch)


def _try_each_shape(run: Runner, pieces: list[Piece], *, separable: bool) -> None:
    """Raise now for inputs that the model does not take, wherever in the data they are."""
    shapes = {tuple(t.shape for t in tensors(alike[0].batch)): alike for alike in by_kind(pieces)}
    if len(shapes) > 1 or not separable:  # or else finding the batching has tried it
        for alike in shapes.values():
            checked_run(run, joined(alike[: 2 if separable else 1]))
