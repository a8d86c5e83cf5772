"""Code that follows a layer's output channels through the dependency graph.

A channel keeps its index except at a concatenation, a split, a flatten, a pixel shuffle and a
depthwise convolution with a multiplier. The mapping that is worked out here is only a guess, which
`trials.py` tests on the model.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tp_mtlasso.structure.graph.cutting import MultiplierPruner
from tp_mtlasso.structure.graph.tracing import Node, Trace, operation_name, shape_of
from tp_mtlasso.utils import compat

# The *root* is the layer whose outputs are followed. For each channel at a node, this array holds
# the root's channel that it must be cut with, or -1 if there is none.
Owners = NDArray[np.int64]

_BROADCASTING = {"Add", "Sub", "Mul", "Div"}
_RESHAPES = {"View", "UnsafeView", "ReshapeAlias"}
_SPLITS = {"Split", "SplitWithSizes", "UnsafeSplit"}


@dataclass
class CoupledGroup:
    """Everything that must be cut along with one root layer's outputs: a Torch-Pruning group.

    Both dictionaries are keyed by a node and the pruning function that applies to it.

    Attributes:
        dependencies: Torch-Pruning's dependency that first led to each key.
        owners: For each channel there, the root's channel that it goes with, or -1.
        splits: The number of parts of each split that the channels pass through.
        pairs: Arrays of 2 × N root channels. The two in a column reach the same channel of some
            node, so they may have to be cut together.
    """

    dependencies: dict[tuple[Node, Any], Any] = field(default_factory=dict)
    owners: dict[tuple[Node, Any], Owners] = field(default_factory=dict)
    splits: set[int] = field(default_factory=set)
    pairs: list[Owners] = field(default_factory=list)


class ChannelFollower:
    """A walker that maps a layer's output channels to the channels of the nodes coupled to it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._cat_sizes: dict[Node, list[int]] = {}

    def follow(self, root: Any, width: int) -> CoupledGroup:
        """Return all that must be cut with a layer's outputs, and how the channels correspond.

        Args:
            root: Torch-Pruning's dependency that cuts the layer's outputs.
            width: The layer's number of output channels.
        """
        group = CoupledGroup()
        pending = [(root, np.arange(width))]
        while pending:
            dependency, owners = pending.pop()
            node = dependency.target
            key = (node, dependency.handler)
            known = group.owners.get(key)
            if known is not None:
                # A node that is reached again is followed further only if it gains owners.
                if (
                    len(known) == len(owners)
                    and (conflicts := (known != owners) & (np.minimum(known, owners) >= 0)).any()
                ):
                    group.pairs.append(np.stack([known[conflicts], owners[conflicts]]))
                if len(known) != len(owners) or not ((known < 0) & (owners >= 0)).any():
                    continue
                owners = np.where(known < 0, owners, known)
            group.owners[key] = owners
            group.dependencies.setdefault(key, dependency)
            if operation_name(node) in _SPLITS and _splits_channels(node, len(owners)):
                group.splits.add(len(compat.output_shapes(node.grad_fn)))
            elif operation_name(node) == "Glu":
                group.splits.add(2)
            for position, onward in enumerate(node.dependencies):
                if onward.is_triggered_by(dependency.handler):
                    cross = self._map_backward if position < len(node.inputs) else self._map_forward
                    crossed = cross(node, onward.target, owners)
                    pending.extend((onward, o) for o in crossed if (o >= 0).any())
        return group

    def _find_links(self, parent: Node, child: Node) -> list[tuple[int, int]]:
        """Return how `parent` feeds `child`, as pairs of child argument and parent output index."""
        if not operation_name(child):
            return [(0, 0)]
        traced = [
            (argument, output)
            for argument, (source, output) in enumerate(child.grad_fn.next_functions)
            if source is not None
            and (not hasattr(source, "variable") or source.variable in self._trace.module2node)
        ]
        return [link for link, node in zip(traced, child.inputs, strict=True) if node is parent]

    def _map_forward(self, parent: Node, child: Node, owners: Owners) -> Iterator[Owners]:
        """Yield the channel owners at `child`, given `owners` at the node `parent` that feeds it.

        A channel's owner is the root layer's channel that it must be cut with, or -1. There is one
        result for each argument of `child` that comes from `parent`.
        """
        for argument, output in self._find_links(parent, child):
            part = owners
            if operation_name(parent) in _SPLITS and _splits_channels(parent, len(owners)):
                part = owners[_part_slice(_split_sizes(parent), output)]
            if operation_name(child) == "Cat" and self._concatenated_sizes(child)[argument] == len(
                part
            ):
                part = _embed_part(part, self._concatenated_sizes(child), argument)
            elif operation_name(child) in _RESHAPES:
                part = _map_through_flatten(part, child)
            elif operation_name(child) == "Glu":
                part = part[: len(part) // 2]
            elif operation_name(child) == "PixelShuffle":
                part = part[:: _pixel_shuffle_ratio(child)]
            yield np.repeat(part, self._depth_multiplier(child))

    def _map_backward(self, child: Node, parent: Node, owners: Owners) -> Iterator[Owners]:
        """Yield the channel owners at `parent`, given `owners` at the node `child` that reads it.

        A channel's owner is the root layer's channel that it must be cut with, or -1. There is one
        result for each argument of `child` that comes from `parent` and has those channels.
        """
        for argument, output in self._find_links(parent, child):
            part = owners[:: self._depth_multiplier(child)]
            if operation_name(child) == "Glu":
                part = np.tile(owners, 2)
            elif operation_name(child) == "PixelShuffle":
                part = np.repeat(owners, _pixel_shuffle_ratio(child))
            elif operation_name(child) == "Cat" and sum(self._concatenated_sizes(child)) == len(
                owners
            ):
                part = owners[_part_slice(self._concatenated_sizes(child), argument)]
            elif operation_name(child) in _RESHAPES | _BROADCASTING and not _has_axis_of_size(
                parent, output, len(owners)
            ):
                continue  # This is a broadcast operand, or the input of a flatten.
            if operation_name(parent) in _SPLITS and _split_sizes(parent)[output] == len(part):
                part = _embed_part(part, _split_sizes(parent), output)
            yield part

    def _depth_multiplier(self, node: Node) -> int:
        """Return a depthwise convolution's output channels per input, or 1 for any other node."""
        if isinstance(self._trace.get_pruner_of_module(node.module), MultiplierPruner):
            return int(node.module.out_channels // node.module.in_channels)
        return 1

    def _concatenated_sizes(self, cat: Node) -> list[int]:
        """Return the number of channels that each input gives to the concatenation `cat`.

        The sizes are read from the gradient that `cat` passes to each input. They are all zero if
        its axis cannot be the channel axis.
        """
        if cat not in self._cat_sizes:
            dim = _axis_of(cat)
            with torch.no_grad():
                parts = cat.grad_fn(torch.zeros((), device="cpu").expand(shape_of(cat)))
            sizes = [part.shape[dim] if part.dim() > dim else 0 for part in _as_tuple(parts)]
            self._cat_sizes[cat] = sizes if _may_be_channel_axis(cat) else [0] * len(sizes)
        return self._cat_sizes[cat]


def _pixel_shuffle_ratio(node: Node) -> int:
    """Return how many input channels the PixelShuffle at `node` turns into one output channel."""
    return int(compat.saved_argument(node.grad_fn, "upscale_factor")) ** 2


def _as_tuple(parts: Any) -> tuple[Any, ...]:
    """Return `parts` if it is a tuple, and otherwise a tuple that holds it."""
    return parts if isinstance(parts, tuple) else (parts,)


def _axis_of(node: Node) -> int:
    """Return the axis along which `node` concatenates or splits, as a non-negative index."""
    dim = int(compat.saved_argument(node.grad_fn, "dim"))
    # Autograd reports a negative axis as an unsigned 64-bit integer.
    return dim - 2**64 + len(shape_of(node)) if dim >= 2**63 else dim % len(shape_of(node))


def _may_be_channel_axis(node: Node) -> bool:
    """Return whether a concatenation or split acts on axis 1 or the last, where channels lie."""
    return _axis_of(node) in (1, len(shape_of(node)) - 1)


def _split_sizes(split: Node) -> list[int]:
    """Return the size of each part of a split, or zeros if its axis cannot be the channel axis."""
    outputs = range(len(compat.output_shapes(split.grad_fn)))
    return [
        shape_of(split, i)[_axis_of(split)] if _may_be_channel_axis(split) else 0 for i in outputs
    ]


def _splits_channels(split: Node, count: int) -> bool:
    """Return whether `split` divides a possible channel axis that has exactly `count` entries."""
    return sum(_split_sizes(split)) == count


def _has_axis_of_size(node: Node, output: int, count: int) -> bool:
    """Return whether the given output of `node`, or its bare parameter, has an axis of `count`."""
    if isinstance(node.module, torch.Tensor):
        return count in node.module.shape
    return count in shape_of(node, output)


def _part_slice(sizes: list[int], part: int) -> slice:
    """Return the slice that part number `part` takes up when parts of `sizes` are concatenated."""
    offsets = [0, *accumulate(sizes)]
    return slice(offsets[part], offsets[part + 1])


def _embed_part(owners: Owners, sizes: list[int], part: int) -> Owners:
    """Return an array for parts of `sizes` end to end, with `owners` in `part`, -1 elsewhere."""
    embedded = np.full(sum(sizes), -1)
    embedded[_part_slice(sizes, part)] = owners
    return embedded


def _map_through_flatten(owners: Owners, reshape: Node) -> Owners:
    """Return the channel owners after `reshape`, which may fold the channels into the last axis.

    A channel's owner is the root layer's channel that it must be cut with. If the channels are the
    first or last of the axes that are flattened, each owner is repeated for all its positions.
    After any other reshape, `owners` is returned unchanged.
    """
    before, after = (
        tuple(compat.saved_argument(reshape.grad_fn, "self_sym_sizes")),
        shape_of(reshape),
    )
    last_axis = len(after) - 1
    if last_axis < 1 or len(before) <= len(after) or len(owners) in before[1:last_axis]:
        return owners
    if math.prod(before[last_axis:]) != after[-1]:
        return owners
    if before[last_axis] == len(owners):
        return np.repeat(owners, after[-1] // len(owners))
    if before[-1] == len(owners):
        return np.tile(owners, after[-1] // len(owners))
    return owners
