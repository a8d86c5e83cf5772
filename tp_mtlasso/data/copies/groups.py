"""Which samples are copies or near-copies of others, in all processes together.

Samples are known by their digests and taken in the order of those, so no answer depends on how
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
from tp_mtlasso.data.copies.near_values import NO_LINKS, Links, link_values, sketch
from tp_mtlasso.data.copies.neighbourhoods import Points
from tp_mtlasso.data.pieces import Piece, SourceBatch, without_padding
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import named_arguments
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import tensors

_LONGEST_CHAIN = 0.25  # the share of all samples in a group, beyond which it is cut into stretches
_VALUES_AT_ONCE = 1 << 20
_MARKERS = ("attention_mask", "padding_mask", "token_type_ids", "position_ids")  # hold no content


@dataclass(frozen=True)
class _Contents:
    """What is compared of the samples of one batch."""

    digests: list[bytes]
    sketches: list[Points]  # one for each tensor of real numbers
    tokens: list[Tokens]  # one for each sample: all its integers, without padding. Or none at all


@dataclass(frozen=True)
class Copies:
    """The distinct samples of all processes, and the means to compare them."""

    digests: list[bytes]  # sorted
    _sketches: list[Points]
    _tokens: list[Tokens]

    @classmethod
    def of(cls, pieces: list[Piece], padding: Padding, processes: Processes) -> Copies:
        by_source: dict[SourceBatch, list[Piece]] = defaultdict(list)
        for piece in {piece.digest: piece for piece in pieces}.values():
            by_source[piece.source].append(piece)
        parts = processes.chain([_read_contents(own, padding) for own in by_source.values()])
        places = {d: i for i, d in enumerate(d for part in parts for d in part.digests)}
        digests = sorted(places)
        order = [places[digest] for digest in digests]
        inputs = range(max(len(part.sketches) for part in parts))
        sketches = [_stack_sketches(parts, number)[order] for number in inputs]
        if not any(part.tokens for part in parts):
            return cls(digests, sketches, [])
        none = np.empty(0, np.int64)
        tokens = [text for part in parts for text in part.tokens or [none] * len(part.digests)]
        return cls(digests, sketches, [tokens[place] for place in order])

    def groups(self) -> list[list[bytes]]:
        """Return the groups of near-copies. A sample that has none is a group of its own."""
        count = len(self.digests)
        links = self._link(np.arange(count))
        labels = _components(links, count)
        # In one long recording each frame is near the next, yet its ends have nothing in common.
        # Following only each sample's first link cuts such a chain into short stretches.
        chained = np.bincount(labels)[labels] > _LONGEST_CHAIN * count
        stretches = _components(np.stack([np.arange(count), _first_copies(links, count)]), count)
        groups: dict[int, list[bytes]] = defaultdict(list)
        labels = np.where(chained, count + stretches, labels)
        for label, digest in zip(labels.tolist(), self.digests, strict=True):
            groups[label].append(digest)
        return list(groups.values())

    def independent_of(self, fitted: set[bytes]) -> set[bytes]:
        """Return the other samples that copy no fitted one, with one of each set of near-copies."""
        is_fitted = np.array([digest in fitted for digest in self.digests])
        order, count = np.argsort(~is_fitted, kind="stable"), len(is_fitted)
        is_first = _first_copies(self._link(order), count) == np.arange(count)
        return {self.digests[number] for number in order[is_first & ~is_fitted[order]]}

    def _link(self, order: NDArray[np.intp]) -> Links:
        """Link near-copies by their places in `order`, with a preference for the early ones."""
        if len(order) < 2:
            return NO_LINKS
        texts = [self._tokens[number] for number in order] if self._tokens else []
        seen: dict[bytes, int] = {}
        same = np.array([seen.setdefault(text.tobytes(), i) for i, text in enumerate(texts)])
        if self._sketches:
            links = link_values(self._sketches, order)
            return links[:, same[links[0]] == same[links[1]]] if texts else links
        if not texts:
            return NO_LINKS
        # One text has several digests if it was padded to several lengths.
        return np.hstack([np.stack([np.arange(len(same)), same]), link_tokens(texts)])


def _read_contents(pieces: list[Piece], padding: Padding) -> _Contents:
    """Sketch pieces of one batch. A batch that cannot be taken apart counts as one sample."""
    source, rows = pieces[0].source, [piece.row for piece in pieces]
    masks = [real for _, real in padding.real(source.batch)]
    found = tensors(source.batch)
    if any(source.stacked):
        found = [tensor for tensor, own in zip(found, source.stacked, strict=True) if own]
    else:
        found, masks = [tensor[None] for tensor in found], []
    named = named_arguments(padding.model, source.batch) if padding.model is not None else {}
    markers = {id(value) for name, value in named.items() if str(name).endswith(_MARKERS)}
    sketches, columns = [], []
    for tensor in (t for t in found if t.numel() and id(t) not in markers):
        if _holds_values(tensor):
            values = without_padding(tensor.abs() if tensor.is_complex() else tensor, masks)
            parts = values.split(max(_VALUES_AT_ONCE // values[0].numel(), 1))
            sketches.append(np.concatenate([sketch(part) for part in parts])[rows])
        else:
            real = next((mask for mask in masks if mask.shape == tensor.shape[:2]), None)
            integers = tensor.long().numpy()
            kept = (integers[r] if real is None else integers[r][real[r].numpy()] for r in rows)
            columns.append([np.ravel(values) for values in kept])
    tokens = [np.concatenate(row) for row in zip(*columns, strict=True)]
    return _Contents([piece.digest for piece in pieces], sketches, tokens)


def _holds_values(tensor: Tensor) -> bool:
    """Return whether nearby numbers mean nearly the same, as pixels do and token ids do not."""
    is_recording = tensor.dtype == torch.int16 or (tensor.dtype == torch.uint8 and tensor.dim() > 2)
    return tensor.is_floating_point() or tensor.is_complex() or is_recording


def _stack_sketches(parts: list[_Contents], number: int) -> Points:
    """Stack the sketches of one input, with zeros where samples are shorter or lack it."""
    found = [
        part.sketches[number] if number < len(part.sketches) else np.empty((len(part.digests), 0))
        for part in parts
    ]
    width = max(sketches.shape[1] for sketches in found)
    return np.concatenate([np.pad(s, ((0, 0), (0, width - s.shape[1]))) for s in found])


def _first_copies(links: Links, count: int) -> NDArray[np.intp]:
    """Return for each sample the first one that it is linked to, which may be itself."""
    firsts = np.arange(count)
    np.minimum.at(firsts, links.max(0), links.min(0))
    return firsts


def _components(links: Links, count: int) -> NDArray[np.intp]:
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (count, count))
    return np.asarray(connected_components(graph, directed=False)[1])
