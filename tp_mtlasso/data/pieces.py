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

PIECE_BYTES = 300  # This covers one `Piece`, its digest, and its entries in lists and sets.


def count_samples(batch: Any) -> int:
    """Return the number of samples in `batch`, which is the length of its first tensor."""
    first = tensors(batch)[0]
    return len(first) if first.dim() else 1


def volume_of(batch: Any) -> int:
    """Return the volume of `batch`: the number of values in its per-sample tensors, at least 1.

    The memory and time that a forward pass takes are roughly proportional to the volume.
    """
    inputs = tensors(batch)
    return max(
        sum(tensor.numel() for tensor in inputs if tensor.shape[:1] == inputs[0].shape[:1]), 1
    )


@dataclass(frozen=True)
class Stack:
    """Many one-sample batches stored as one, since separate tensors would take too much memory."""

    batch: Any

    def singles(self) -> Iterator[Any]:
        """Return an iterator over the original one-sample batches."""
        columns = (tensor.split(1) for tensor in tensors(self.batch))
        return (with_tensors(self.batch, list(row)) for row in zip(*columns, strict=True))


def expand_stacks(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield each of `batches`, with every `Stack` expanded into its one-sample batches."""
    for batch in batches:
        yield from batch.singles() if isinstance(batch, Stack) else [batch]


@dataclass(frozen=True, eq=False)
class SourceBatch:
    """One of the user's batches, to which the pieces taken from it refer.

    Attributes:
        stacked: For each tensor, whether its first axis is that of the samples. All are False if
            the batch cannot be split.
        kind: A key that is equal for batches whose samples can be joined into one batch.
    """

    batch: Any
    stacked: tuple[bool, ...]
    kind: bytes


@dataclass(frozen=True, slots=True)
class Piece:
    """A reference to one sample, or to a whole batch if its samples cannot be separated.

    There may be millions of pieces, so they hold no tensors themselves.

    Attributes:
        row: The sample's index in the source batch.
        digest: A seeded hash of the sample's content, which exact copies share.
    """

    source: SourceBatch
    row: int
    digest: bytes

    @property
    def batch(self) -> Any:
        """A batch that holds only this piece."""
        return join_pieces([self])


def find_shared_positions(batches: list[Any]) -> set[int]:
    """Return the indices, in `tensors(batch)`, of the tensors that have no row for each sample.

    Such a tensor applies to all the samples of its batch together, as a causal mask does.
    """
    return {
        position
        for batch in batches
        for position, tensor in enumerate(tensors(batch))
        if tensor.shape[:1] != (count_samples(batch),)
    }


def split_into_pieces(
    batches: list[Any], padding: Padding, shared: set[int] | None, seed: int
) -> list[Piece]:
    """Split `batches` into one piece for each sample, sorted by a seeded hash of the content.

    Args:
        padding: The model's padding masks. Values at padded positions do not affect the hash.
        shared: The indices of the tensors that apply to a whole batch and are not split. With None,
            each batch becomes a single piece.
    """
    sources = expand_stacks(batches) if shared is None else map(unwrap_stack, batches)
    pieces = (piece for batch in sources for piece in _split_batch(batch, padding, shared, seed))
    return sorted(pieces, key=lambda piece: piece.digest)


def unwrap_stack(batch: Any) -> Any:
    """Return the joined batch inside a `Stack`, or `batch` itself if it is no `Stack`."""
    return batch.batch if isinstance(batch, Stack) else batch


def group_by_kind(pieces: list[Piece]) -> list[list[Piece]]:
    """Group `pieces` into lists that can be joined into a batch, keeping their order.

    Pieces are of one kind if their shapes, shared tensors and other arguments are equal.
    """
    kinds: dict[bytes, list[Piece]] = defaultdict(list)
    for piece in pieces:
        kinds[piece.source.kind].append(piece)
    return list(kinds.values())


def pick_distinct(pieces: list[Piece], count: int) -> list[Piece]:
    """Return up to `count` pieces that differ in content and can be joined into one batch.

    They are the first ones of the most common kind.
    """
    distinct = {piece.digest: piece for piece in pieces}
    return max(group_by_kind(list(distinct.values())), key=len)[:count]


def join_pieces(pieces: list[Piece]) -> Any:
    """Build one batch from `pieces`, in their order. They must all be of one kind."""
    places: dict[SourceBatch, list[int]] = defaultdict(list)
    for place, piece in enumerate(pieces):
        places[piece.source].append(place)
    first = pieces[0].source
    pairs = list(zip(tensors(first.batch), first.stacked, strict=True))
    columns = [
        t.new_empty(len(pieces), *t.shape[1:]) if is_stacked else t for t, is_stacked in pairs
    ]
    for source, filled in places.items():
        rows = [pieces[place].row for place in filled]
        for column, tensor, is_stacked in zip(
            columns, tensors(source.batch), source.stacked, strict=True
        ):
            if is_stacked:
                column[filled] = tensor[rows]
    return with_tensors(first.batch, columns)


def _split_batch(
    batch: Any, padding: Padding, shared: set[int] | None, seed: int
) -> Iterator[Piece]:
    """Yield a hashed piece for each sample of `batch`, or just one piece if `shared` is None."""
    inputs = tensors(batch)
    stacked = tuple(shared is not None and i not in shared for i in range(len(inputs)))
    common = [t for t, is_stacked in zip(inputs, stacked, strict=True) if not is_stacked]
    salt = _hash_contents(
        repr([t.shape[1:] for t in inputs]).encode(), [_as_buffer_rows(t) for t in common]
    )
    # Samples can be joined only if the arguments that are not tensors are equal too.
    kind = salt + repr(map_tensors(lambda _: None, batch)).encode()
    source = SourceBatch(batch, stacked, kind if shared is not None else salt + b"%d" % id(batch))
    masks = [real for _, real in padding.real_positions(batch)]
    contents = [
        _as_buffer_rows(zero_padding(t, masks))
        for t, is_stacked in zip(inputs, stacked, strict=True)
        if is_stacked
    ]
    for row in range(count_samples(batch) if shared is not None else 1):
        yield Piece(source, row, _hash_contents(b"%d" % seed + salt, [c[row] for c in contents]))


def zero_padding(tensor: Tensor, masks: list[Tensor]) -> Tensor:
    """Return `tensor` with zeros at its padded positions.

    Each of `masks` is samples × length and True at real positions. A mask that does not match the
    first two axes of `tensor` is ignored.
    """
    for real in masks:
        if tensor.shape[:2] == real.shape:
            tensor = tensor.masked_fill(~real.view(*real.shape, *[1] * (tensor.dim() - 2)), 0)
    return tensor


def _as_buffer_rows(tensor: Tensor) -> Any:
    """Return `tensor` as a contiguous NumPy matrix with one row for each sample, for hashing."""
    return torch.atleast_1d(tensor)[..., None].flatten(1).contiguous().numpy()


def _hash_contents(salt: bytes, contents: list[Any]) -> bytes:
    """Return the SHA-256 digest of `salt` followed by the buffers in `contents`."""
    digest = hashlib.sha256(salt)
    for content in contents:
        digest.update(content)
    return digest.digest()
