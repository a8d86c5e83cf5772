"""Taking batches apart into samples, and joining samples into batches.

Samples are ordered by a hash of their content. So the result depends on the data and the seed,
and not on how the data was batched, shuffled or shared among processes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import map_tensors, tensors, with_tensors

PIECE_BYTES = 300  # with its digest, and its places in lists and sets


def count_of(batch: Any) -> int:
    first = tensors(batch)[0]
    return len(first) if first.dim() else 1


def volume_of(batch: Any) -> int:
    """A number in proportion to the activations that `batch` causes."""
    found = tensors(batch)
    return max(sum(tensor.numel() for tensor in found if tensor.shape[:1] == found[0].shape[:1]), 1)


@dataclass(frozen=True)
class Stack:
    """Batches of one sample each, joined because so many tensors would take too much memory."""

    batch: Any

    def singles(self) -> Iterator[Any]:
        columns = (tensor.split(1) for tensor in tensors(self.batch))
        return (with_tensors(self.batch, list(row)) for row in zip(*columns, strict=True))


def unstacked(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        yield from batch.singles() if isinstance(batch, Stack) else [batch]


@dataclass(frozen=True, eq=False)
class SourceBatch:
    """One of the user's batches."""

    batch: Any
    stacked: tuple[bool, ...]  # for each tensor, whether its first axis is that of the samples
    kind: bytes  # the same for pieces that can be joined


@dataclass(frozen=True, slots=True)
class Piece:
    """One sample, or one batch where samples cannot be taken apart. There may be millions."""

    source: SourceBatch
    row: int
    digest: bytes

    @property
    def batch(self) -> Any:
        return joined([self])


def shared_positions(batches: list[Any]) -> set[int]:
    """Which of a batch's tensors are for all its samples together, as a causal mask is."""
    return {
        position
        for batch in batches
        for position, tensor in enumerate(tensors(batch))
        if tensor.shape[:1] != (count_of(batch),)
    }


def pieces_of(
    batches: list[Any], padding: Padding, shared: set[int] | None, seed: int
) -> list[Piece]:
    """With `shared` None, the batches stay whole."""
    whole = unstacked(batches) if shared is None else map(plain, batches)
    pieces = (piece for batch in whole for piece in _taken_apart(batch, padding, shared, seed))
    return sorted(pieces, key=lambda piece: piece.digest)


def plain(batch: Any) -> Any:
    return batch.batch if isinstance(batch, Stack) else batch


def by_kind(pieces: list[Piece]) -> list[list[Piece]]:
    kinds: dict[bytes, list[Piece]] = defaultdict(list)
    for piece in pieces:
        kinds[piece.source.kind].append(piece)
    return list(kinds.values())


def varied(pieces: list[Piece], count: int) -> list[Piece]:
    """Up to `count` different pieces of the commonest kind."""
    distinct = {piece.digest: piece for piece in pieces}
    return max(by_kind(list(distinct.values())), key=len)[:count]


def joined(pieces: list[Piece]) -> Any:
    places: dict[SourceBatch, list[int]] = defaultdict(list)
    for place, piece in enumerate(pieces):
        places[piece.source].append(place)
    first = pieces[0].source
    pairs = list(zip(tensors(first.batch), first.stacked, strict=True))
    made = [t.new_empty(len(pieces), *t.shape[1:]) if own else t for t, own in pairs]
    for source, filled in places.items():
        rows = [pieces[place].row for place in filled]
        for column, tensor, own in zip(made, tensors(source.batch), source.stacked, strict=True):
            if own:
                column[filled] = tensor[rows]
    return with_tensors(first.batch, made)


def _taken_apart(
    batch: Any, padding: Padding, shared: set[int] | None, seed: int
) -> Iterator[Piece]:
    found = tensors(batch)
    stacked = tuple(shared is not None and i not in shared for i in range(len(found)))
    common = [t for t, own in zip(found, stacked, strict=True) if not own]
    salt = _digest(repr([t.shape[1:] for t in found]).encode(), [_bytes(t) for t in common])
    kind = salt + repr(map_tensors(lambda _: None, batch)).encode()  # with its other arguments
    source = SourceBatch(batch, stacked, kind if shared is not None else salt + b"%d" % id(batch))
    masks = [real for _, real in padding.real(batch)]
    contents = [
        _bytes(without_padding(t, masks)) for t, own in zip(found, stacked, strict=True) if own
    ]
    for row in range(count_of(batch) if shared is not None else 1):
        yield Piece(source, row, _digest(b"%d" % seed + salt, [c[row] for c in contents]))


def without_padding(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    """Return `tensor` with zeros at its padded positions."""
    for real in masks:
        if tensor.shape[:2] == real.shape:
            tensor = tensor.masked_fill(~real.view(*real.shape, *[1] * (tensor.dim() - 2)), 0)
    return tensor


def _bytes(tensor: Tensor) -> Any:
    return torch.atleast_1d(tensor)[..., None].flatten(1).contiguous().numpy()


def _digest(salt: bytes, contents: list[Any]) -> bytes:
    digest = hashlib.sha256(salt)
    for content in contents:
        digest.update(content)
    return digest.digest()
