"""Taking batches apart into samples, and joining samples into batches.

Samples are ordered by a hash of their content. So the result depends on the data and the seed,
and not on how the data was batched, shuffled or shared among processes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import map_tensors, tensors, with_tensors


def count_of(batch: Any) -> int:
    first = tensors(batch)[0]
    return len(first) if first.dim() else 1


def volume_of(batch: Any) -> int:
    """A number in proportion to the activations that `batch` causes."""
    found = tensors(batch)
    return max(sum(tensor.numel() for tensor in found if tensor.shape[:1] == found[0].shape[:1]), 1)


@dataclass(frozen=True)
class Piece:
    """One sample, or one batch where samples cannot be taken apart."""

    batch: Any
    stacked: tuple[bool, ...]  # for each tensor, whether its first axis is that of the samples
    kind: bytes  # the same for pieces that can be joined
    digest: bytes


def shared_positions(batches: list[Any]) -> set[int]:
    """Which of a batch's tensors are for all its samples together, as a causal mask is."""
    return {
        position
        for batch in batches
        for position, tensor in enumerate(tensors(batch))
        if tensor.shape[:1] != (count_of(batch),)
    }


def pieces_of(
    model: nn.Module, batches: list[Any], shared: set[int] | None, seed: int
) -> list[Piece]:
    """With `shared` None, the batches stay whole."""
    pieces = (piece for batch in batches for piece in _taken_apart(model, batch, shared, seed))
    return sorted(pieces, key=lambda piece: piece.digest)


def by_kind(pieces: list[Piece]) -> list[list[Piece]]:
    kinds: dict[bytes, list[Piece]] = defaultdict(list)
    for piece in pieces:
        kinds[piece.kind].append(piece)
    return list(kinds.values())


def varied(pieces: list[Piece], count: int) -> list[Piece]:
    """Up to `count` different pieces of the commonest kind."""
    distinct = {piece.digest: piece for piece in pieces}
    return max(by_kind(list(distinct.values())), key=len)[:count]


def joined(pieces: list[Piece]) -> Any:
    columns = zip(*(tensors(piece.batch) for piece in pieces), strict=True)
    pairs = zip(columns, pieces[0].stacked, strict=True)
    return with_tensors(pieces[0].batch, [torch.cat(c) if own else c[0] for c, own in pairs])


def _taken_apart(
    model: nn.Module, batch: Any, shared: set[int] | None, seed: int
) -> Iterator[Piece]:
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
        yield Piece(sample, stacked, kind if separable else digest + b"%d" % id(batch), digest)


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
