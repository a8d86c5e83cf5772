"""Grouping the samples that are copies or near-copies of each other, across all processes.

Samples are identified by their digests and taken in the order of those, so no answer depends on how
the data was batched, shuffled or shared among processes.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from tp_mtlasso.data.copies.near_tokens import Tokens, link_tokens
from tp_mtlasso.data.copies.near_values import NO_LINKS, Links, link_values, make_sketches
from tp_mtlasso.data.copies.neighbourhoods import Points
from tp_mtlasso.data.copies.tuning import TUNING
from tp_mtlasso.data.pieces import Piece, SourceBatch, zero_padding
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import named_arguments
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import tensors

# These arguments describe the layout of a sequence and hold none of its content.
_MARKERS = ("attention_mask", "padding_mask", "token_type_ids", "position_ids")


@dataclass(frozen=True)
class _Contents:
    """The features by which the samples of one batch are compared.

    Attributes:
        digests: The content hash of each sample.
        sketches: For each real-valued input, a matrix with a short summary row for each sample.
        tokens: For each sample, all its integers without padding. Empty if no input holds integers.
    """

    digests: list[bytes]
    sketches: list[Points]
    tokens: list[Tokens]


@dataclass(frozen=True)
class Copies:
    """The distinct samples of all processes, summarised so that near-copies can be found.

    Attributes:
        digests: The sorted content hashes of the samples. The other fields are in this order.
    """

    digests: list[bytes]
    _sketches: list[Points]
    _tokens: list[Tokens]

    @classmethod
    def of(cls, pieces: list[Piece], padding: Padding, processes: Processes) -> Copies:
        """Summarise the distinct samples among `pieces`, and gather those of all processes."""
        by_source: dict[SourceBatch, list[Piece]] = defaultdict(list)
        for piece in {piece.digest: piece for piece in pieces}.values():
            by_source[piece.source].append(piece)
        parts = processes.gather_lists(
            [_read_contents(batch_pieces, padding) for batch_pieces in by_source.values()]
        )
        places = {d: i for i, d in enumerate(d for part in parts for d in part.digests)}
        digests = sorted(places)
        order = [places[digest] for digest in digests]
        inputs = range(max(len(part.sketches) for part in parts))
        sketches = [_stack_sketches(parts, number)[order] for number in inputs]
        if not any(part.tokens for part in parts):
            return cls(digests, sketches, [])
        no_tokens = np.empty(0, np.int64)
        tokens = [text for part in parts for text in part.tokens or [no_tokens] * len(part.digests)]
        return cls(digests, sketches, [tokens[place] for place in order])

    def find_groups(self) -> list[list[bytes]]:
        """Return the samples' digests in sorted groups of near-copies.

        A sample without a near-copy is a group by itself.
        """
        count = len(self.digests)
        links = self._link(np.arange(count))
        labels = _label_components(links, count)
        # In one long recording each frame is near the next, yet its ends have nothing in common.
        # Following only each sample's first link cuts such a chain into short stretches.
        chained = np.bincount(labels)[labels] > TUNING.max_chain_share * count
        stretches = _label_components(
            np.stack([np.arange(count), _find_first_linked(links, count)]), count
        )
        groups: dict[int, list[bytes]] = defaultdict(list)
        labels = np.where(chained, count + stretches, labels)
        for label, digest in zip(labels.tolist(), self.digests, strict=True):
            groups[label].append(digest)
        return list(groups.values())

    def find_independent(self, fitted: set[bytes]) -> set[bytes]:
        """Return the digests of the unfitted samples that are no near-copy of a `fitted` one.

        Of unfitted samples that are near-copies of each other, only the first is returned.
        """
        earliest = self._find_earliest_copies(fitted)
        return {digest for digest, copy in earliest.items() if copy == digest} - fitted

    def find_unrelated(self, others: set[bytes]) -> set[bytes]:
        """Return the digests of the samples that are not among `others`, nor near any of them."""
        earliest = self._find_earliest_copies(others)
        return {digest for digest, copy in earliest.items() if copy not in others}

    def _find_earliest_copies(self, first: set[bytes]) -> dict[bytes, bytes]:
        """Map each sample to the earliest of its near-copies and itself, with `first` put first."""
        order = np.argsort([digest not in first for digest in self.digests], kind="stable")
        earliest = order[_find_first_linked(self._link(order), len(order))]
        return {self.digests[a]: self.digests[b] for a, b in zip(order, earliest, strict=True)}

    def _link(self, order: NDArray[np.intp]) -> Links:
        """Return pairs of near-copies as a 2 × pairs array of positions in `order`.

        `order` is a permutation of the samples. Each is linked to early ones by preference. Samples
        with both real values and tokens are linked only if the values are near and the tokens are
        equal.
        """
        if len(order) < 2:
            return NO_LINKS
        texts = [self._tokens[number] for number in order] if self._tokens else []
        seen: dict[bytes, int] = {}
        first_equal = np.array([seen.setdefault(text.tobytes(), i) for i, text in enumerate(texts)])
        if self._sketches:
            links = link_values(self._sketches, order)
            return links[:, first_equal[links[0]] == first_equal[links[1]]] if texts else links
        if not texts:
            return NO_LINKS
        # One text has several digests if it was padded to several lengths.
        return np.hstack([np.stack([np.arange(len(first_equal)), first_equal]), link_tokens(texts)])


def _read_contents(pieces: list[Piece], padding: Padding) -> _Contents:
    """Return the sketches and tokens of `pieces`, which all come from one batch.

    A batch that cannot be split counts as one sample.
    """
    source, rows = pieces[0].source, [piece.row for piece in pieces]
    masks = [real for _, real in padding.real_positions(source.batch)]
    inputs = tensors(source.batch)
    if any(source.stacked):
        inputs = [
            tensor for tensor, is_stacked in zip(inputs, source.stacked, strict=True) if is_stacked
        ]
    else:
        inputs, masks = [tensor[None] for tensor in inputs], []
    named = named_arguments(padding.model, source.batch) if padding.model is not None else {}
    markers = {id(value) for name, value in named.items() if str(name).endswith(_MARKERS)}
    sketches, columns = [], []
    for tensor in (t for t in inputs if t.numel() and id(t) not in markers):
        if _holds_measurements(tensor):
            values = zero_padding(tensor.abs() if tensor.is_complex() else tensor, masks)
            parts = values.split(max(TUNING.values_per_chunk // values[0].numel(), 1))
            sketches.append(np.concatenate([make_sketches(part) for part in parts])[rows])
        else:
            real = next((mask for mask in masks if mask.shape == tensor.shape[:2]), None)
            integers = tensor.long().numpy()
            kept = (integers[r] if real is None else integers[r][real[r].numpy()] for r in rows)
            columns.append([np.ravel(values) for values in kept])
    tokens = [np.concatenate(row) for row in zip(*columns, strict=True)]
    return _Contents([piece.digest for piece in pieces], sketches, tokens)


def _holds_measurements(tensor: Tensor) -> bool:
    """Return whether close numbers in `tensor` mean similar things: true of pixels, not of ids."""
    is_recording = tensor.dtype == torch.int16 or (tensor.dtype == torch.uint8 and tensor.dim() > 2)
    return tensor.is_floating_point() or tensor.is_complex() or is_recording


def _stack_sketches(parts: list[_Contents], number: int) -> Points:
    """Concatenate the sketches of input `number` from all `parts` into one samples × width matrix.

    Zeros fill in where a sketch is narrower, or a batch lacks that input.
    """
    blocks = [
        part.sketches[number] if number < len(part.sketches) else np.empty((len(part.digests), 0))
        for part in parts
    ]
    width = max(sketches.shape[1] for sketches in blocks)
    return np.concatenate([np.pad(s, ((0, 0), (0, width - s.shape[1]))) for s in blocks])


def _find_first_linked(links: Links, count: int) -> NDArray[np.intp]:
    """Return for each of `count` samples the lowest index among itself and those linked to it."""
    firsts = np.arange(count)
    np.minimum.at(firsts, links.max(0), links.min(0))
    return firsts


def _label_components(links: Links, count: int) -> NDArray[np.intp]:
    """Return for each of `count` samples the label of its connected component under `links`."""
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (count, count))
    return np.asarray(connected_components(graph, directed=False)[1])
