"""Setting samples aside for validation, and batching all of them afresh.

Samples are ordered by a hash of their content. So the result depends on the data and the seed,
and not on how the data was batched, shuffled or shared among processes.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.processes import Processes
from tp_mtlasso.errors import DataError
from tp_mtlasso.model.calling import Runner, device_of, outcome_of
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.trees import map_tensors, tensors, with_tensors

_ACTIVATION = 1 << 21  # numbers in a batch's largest activation: about what a CPU's cache holds
_PROBE_SAMPLES = 8


@dataclass(frozen=True)
class Samples:
    fit: list[Any]
    validation: list[Any]  # empty if none were set aside
    probe: Any  # a few real samples, for experiments

    @property
    def measured(self) -> list[Any]:
        """The batches on which the output error is taken."""
        return self.validation or self.fit


def count_of(batch: Any) -> int:
    first = tensors(batch)[0]
    return len(first) if first.dim() else 1


def volume_of(batch: Any) -> int:
    """A number in proportion to the activations that `batch` causes."""
    return max(tensors(batch)[0].numel(), 1)


def leading(batches: list[Any], count: int) -> list[Any]:
    """The first batches, up to the one that brings them to `count` samples."""
    taken: list[Any] = []
    for batch in batches:
        if count > 0:
            taken.append(batch)
        count -= count_of(batch)
    return taken


def arrange(
    run: Runner, batches: list[Any], validation: float | list[Any], seed: int, processes: Processes
) -> Samples:
    """`validation` is the share of `batches` to set aside, or batches of its own."""
    own = validation if isinstance(validation, list) else []
    shared: set[int] | None = _shared_positions(batches + own)
    pieces = _pieces(run.model, batches, shared, seed)
    if (volume := _good_volume(run, pieces)) is None:
        shared, volume = None, 1
        pieces = _pieces(run.model, batches, shared, seed)
    aside = _pieces(run.model, own, shared, seed)
    _try_each_shape(run, pieces + aside, most=1 if shared is None else 2)
    if not isinstance(validation, list):
        pieces, aside = _split(pieces, validation, processes, separable=shared is not None)
    first = min(processes.gather(_varied(pieces, _PROBE_SAMPLES)), key=lambda some: some[0].digest)
    few = 1 if shared is None else max(volume // 8 // volume_of(first[0].batch), 2)
    checked_run(run, probe := _joined(first[:few]))
    return Samples(_batched(pieces, volume), _batched(aside, volume), probe)


@dataclass(frozen=True)
class _Piece:
    """One sample, or one batch where samples cannot be taken apart."""

    batch: Any
    stacked: tuple[bool, ...]  # for each tensor, whether its first axis is that of the samples
    kind: bytes  # the same for pieces that can be joined
    digest: bytes


def _shared_positions(batches: list[Any]) -> set[int]:
    """Which of a batch's tensors are for all its samples together, as a causal mask is."""
    return {
        position
        for batch in batches
        for position, tensor in enumerate(tensors(batch))
        if tensor.shape[:1] != (count_of(batch),)
    }


def _pieces(
    model: nn.Module, batches: list[Any], shared: set[int] | None, seed: int
) -> list[_Piece]:
    """With `shared` None, the batches stay whole."""
    pieces = (piece for batch in batches for piece in _taken_apart(model, batch, shared, seed))
    return sorted(pieces, key=lambda piece: piece.digest)


def _taken_apart(
    model: nn.Module, batch: Any, shared: set[int] | None, seed: int
) -> Iterator[_Piece]:
    count, found, separable = count_of(batch), tensors(batch), shared is not None
    stacked = tuple(shared is not None and i not in shared for i in range(len(found)))
    common = [t for t, own in zip(found, stacked, strict=True) if not own]
    salt = _digest(repr([t.shape[1:] for t in found]).encode(), [_bytes(t) for t in common])
    kind = salt + repr(map_tensors(lambda _: None, batch)).encode()  # with its other arguments
    padding = Padding.of(model, batch)
    contents = [_bytes(_unpadded(t, padding)) for t, own in zip(found, stacked, strict=True) if own]
    for i in range(count if separable else 1):
        part = [t[i : i + 1] if own else t for t, own in zip(found, stacked, strict=True)]
        digest = _digest(b"%d" % seed + salt, [content[i] for content in contents])
        sample = part[0] if isinstance(batch, Tensor) else with_tensors(batch, part)
        yield _Piece(sample, stacked, kind if separable else digest + b"%d" % id(batch), digest)


def _unpadded(tensor: Tensor, padding: Padding) -> Tensor:
    for real in (padding.source, padding.target):
        if real is not None and tensor.shape[:2] == real.shape:
            tensor = tensor.masked_fill(~real.view(*real.shape, *[1] * (tensor.dim() - 2)), 0)
    return tensor


def _bytes(tensor: Tensor) -> Any:
    return torch.atleast_1d(tensor)[..., None].flatten(1).contiguous().numpy()


def _digest(salt: bytes, contents: list[Any]) -> bytes:
    digest = hashlib.sha256(salt)
    for content in contents:
        digest.update(content)
    return digest.digest()


def _split(
    pieces: list[_Piece], share: float, processes: Processes, separable: bool
) -> tuple[list[_Piece], list[_Piece]]:
    if share == 0:
        return pieces, []
    # Copies of one sample go to the same side, or the validation would flatter.
    parts = processes.gather([piece.digest for piece in pieces])
    distinct = sorted({digest for part in parts for digest in part})
    chosen = set(distinct[: min(math.ceil(share * len(distinct)), len(distinct) - 1)])
    if not chosen or any(chosen.issuperset(part) for part in parts):
        unit = "distinct sample" if separable else "batch (and the model's batches cannot be split)"
        raise DataError(
            f"`calibration` has too few samples to set any aside: {len(distinct)} {unit}. Pass "
            "more, separate `validation` data, or validation=0."
        )
    return [p for p in pieces if p.digest not in chosen], [p for p in pieces if p.digest in chosen]


def _by_kind(pieces: list[_Piece]) -> list[list[_Piece]]:
    kinds: dict[bytes, list[_Piece]] = defaultdict(list)
    for piece in pieces:
        kinds[piece.kind].append(piece)
    return list(kinds.values())


def _varied(pieces: list[_Piece], count: int) -> list[_Piece]:
    """Up to `count` different pieces of the commonest kind."""
    distinct = {piece.digest: piece for piece in pieces}
    return max(_by_kind(list(distinct.values())), key=len)[:count]


def _batched(pieces: list[_Piece], volume: int) -> list[Any]:
    batches = []
    for alike in _by_kind(pieces):
        # Even sizes, and none of one if that can be helped: some models `squeeze()` it away.
        count = math.ceil(len(alike) * volume_of(alike[0].batch) / volume)
        count = max(min(count, len(alike) // 2), 1)
        edges = [len(alike) * i // count for i in range(count + 1)]
        batches += [_joined(alike[a:b]) for a, b in pairwise(edges)]
    return batches


def _joined(pieces: list[_Piece]) -> Any:
    columns = zip(*(tensors(piece.batch) for piece in pieces), strict=True)
    pairs = zip(columns, pieces[0].stacked, strict=True)
    return with_tensors(pieces[0].batch, [torch.cat(c) if own else c[0] for c, own in pairs])


def _try_each_shape(run: Runner, pieces: list[_Piece], most: int) -> None:
    """Raise now for inputs that the model does not take, wherever in the data they are."""
    kinds = _by_kind(pieces)
    shapes = {tuple(t.shape for t in tensors(alike[0].batch)): alike for alike in kinds}
    for alike in shapes.values():
        checked_run(run, _joined(alike[:most]))


def _good_volume(run: Runner, pieces: list[_Piece]) -> int | None:
    """The volume of a good batch, or None unless the first axis holds independent samples."""
    some = _varied(pieces, 4)
    alike = [some[i * len(some) // 4] for i in range(4)]

    def largest_if_separable() -> int | None:
        whole, largest = _first_run(run, _joined(alike))
        halves = [tensors(run(_joined(half))) for half in (alike[:2], alike[2:])]
        separable = all(
            len(output) == len(alike) and _agree(torch.cat([h[i] for h in halves]), output)
            for i, output in enumerate(tensors(whole))
            if output.dim() and output.is_floating_point()
        )
        return largest if separable else None

    if not isinstance(largest := outcome_of(largest_if_separable), int):
        return None
    room = _ACTIVATION * (1 if device_of(run.model).type == "cpu" else 16)
    return max(room * volume_of(_joined(alike)) // largest, 1)


def _agree(parts: Tensor, whole: Tensor) -> bool:
    return parts.shape == whole.shape and bool((parts - whole).norm() <= 1e-3 * whole.norm())


def _first_run(run: Runner, batch: Any) -> tuple[Any, int]:
    """The model's output, and the size of its largest activation."""
    sizes = [volume_of(batch)]
    with tentatively(run.model):
        for module in run.model.modules():
            module.register_forward_hook(
                lambda _, __, y: sizes.extend(map(torch.numel, tensors(y)))
            )
        output = checked_run(run, batch)
    return output, max(sizes)
