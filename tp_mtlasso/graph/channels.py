"""Following a layer's channels along the dependency graph.

Channels keep their numbers except at a concatenation, a split, a flatten, a pixel shuffle and a
depthwise convolution with a multiplier. What is worked out here is only a conjecture: `trials.py`
tries it on the model.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tp_mtlasso.graph.cutting import MultiplierPruner
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of
from tp_mtlasso.utils import compat

# For each channel at some node, the root's channel that it goes with, or -1.
Owners = NDArray[np.int64]

_BROADCASTING = {"Add", "Sub", "Mul", "Div"}
_RESHAPES = {"View", "UnsafeView", "ReshapeAlias"}
_SPLITS = {"Split", "SplitWithSizes", "UnsafeSplit"}


@dataclass
class Reach:
    """Everything that has to be cut along with a root's outputs: a Torch-Pruning group."""

    dependencies: dict[tuple[Node, Any], Any] = field(default_factory=dict)
    owners: dict[tuple[Node, Any], Owners] = field(default_factory=dict)
    splits: set[int] = field(default_factory=set)  # into how many parts the channels are split
    pairs: list[Owners] = field(default_factory=list)  # 2 × N of the root's channels that meet


class Channels:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._cat_sizes: dict[Node, list[int]] = {}

    def follow(self, root: Any, width: int) -> Reach:
        """All that the dependency `root` sets off, for each of its `width` channels."""
        reach = Reach()
        pending = [(root, np.arange(width))]
        while pending:
            dependency, owners = pending.pop()
            node = dependency.target
            known = reach.owners.get(key := (node, dependency.handler))
            if known is not None:
                if (
                    len(known) == len(owners)
                    and (meet := (known != owners) & (np.minimum(known, owners) >= 0)).any()
                ):
                    reach.pairs.append(np.stack([known[meet], owners[meet]]))
                if len(known) != len(owners) or not ((known < 0) & (owners >= 0)).any():
                    continue
                owners = np.where(known < 0, owners, known)
            reach.owners[key] = owners
            reach.dependencies.setdefault(key, dependency)
            if operation(node) in _SPLITS and _splits_channels(node, len(owners)):
                reach.splits.add(len(compat.output_shapes(node.grad_fn)))
            elif operation(node) == "Glu":
                reach.splits.add(2)
            for position, onward in enumerate(node.dependencies):
                if onward.is_triggered_by(dependency.handler):
                    cross = self._backward if position < len(node.inputs) else self._forward
                    crossed = cross(node, onward.target, owners)
                    pending.extend((onward, o) for o in crossed if (o >= 0).any())
        return reach

    def _links(self, parent: Node, child: Node) -> list[tuple[int, int]]:
        """Which argument of the operation `child` is which output of `parent`."""
        if not operation(child):
            return [(0, 0)]
        traced = [
            (argument, output)
            for argument, (source, output) in enumerate(child.grad_fn.next_functions)
            if source is not None
            and (not hasattr(source, "variable") or source.variable in self._trace.module2node)
        ]
        return [link for link, node in zip(traced, child.inputs, strict=True) if node is parent]

    def _forward(self, parent: Node, child: Node, owners: Owners) -> Iterator[Owners]:
        for argument, output in self._links(parent, child):
            part = owners
            if operation(parent) in _SPLITS and _splits_channels(parent, len(owners)):
                part = owners[_span(_split_sizes(parent), output)]
            if operation(child) == "Cat" and self._sizes(child)[argument] == len(part):
                part = _embedded(part, self._sizes(child), argument)
            elif operation(child) in _RESHAPES:
                part = _flattened(part, child)
            elif operation(child) == "Glu":
                part = part[: len(part) // 2]
            elif operation(child) == "PixelShuffle":
                part = part[:: _shuffled(child)]
            yield np.repeat(part, self._multiplier(child))

    def _backward(self, child: Node, parent: Node, owners: Owners) -> Iterator[Owners]:
        for argument, output in self._links(parent, child):
            part = owners[:: self._multiplier(child)]
            if operation(child) == "Glu":
                part = np.tile(owners, 2)
            elif operation(child) == "PixelShuffle":
                part = np.repeat(owners, _shuffled(child))
            elif operation(child) == "Cat" and sum(self._sizes(child)) == len(owners):
                part = owners[_span(self._sizes(child), argument)]
            elif operation(child) in _RESHAPES | _BROADCASTING and not _can_hold(
                parent, output, len(owners)
            ):
                continue  # a broadcast operand, or the far side of a flatten
            if operation(parent) in _SPLITS and _split_sizes(parent)[output] == len(part):
                part = _embedded(part, _split_sizes(parent), output)
            yield part

    def _multiplier(self, node: Node) -> int:
        if isinstance(self._trace.get_pruner_of_module(node.module), MultiplierPruner):
            return int(node.module.out_channels // node.module.in_channels)
        return 1

    def _sizes(self, cat: Node) -> list[int]:
        """The sizes of what `cat` joins, read off the gradient that it hands to each."""
        if cat not in self._cat_sizes:
            dim = _dim(cat)
            with torch.no_grad():
                parts = cat.grad_fn(torch.zeros((), device="cpu").expand(shape_of(cat)))
            sizes = [part.shape[dim] if part.dim() > dim else 0 for part in _as_tuple(parts)]
            self._cat_sizes[cat] = sizes if _may_be_channels(cat) else [0] * len(sizes)
        return self._cat_sizes[cat]


def _shuffled(node: Node) -> int:
    """How many channels a PixelShuffle makes one of."""
    return int(compat.saved(node.grad_fn, "upscale_factor")) ** 2


def _as_tuple(parts: Any) -> tuple[Any, ...]:
    return parts if isinstance(parts, tuple) else (parts,)


def _dim(node: Node) -> int:
    dim = int(compat.saved(node.grad_fn, "dim"))
    return dim - 2**64 + len(shape_of(node)) if dim >= 2**63 else dim % len(shape_of(node))


def _may_be_channels(node: Node) -> bool:
    return _dim(node) in (1, len(shape_of(node)) - 1)


def _split_sizes(split: Node) -> list[int]:
    outputs = range(len(compat.output_shapes(split.grad_fn)))
    return [shape_of(split, i)[_dim(split)] if _may_be_channels(split) else 0 for i in outputs]


def _splits_channels(split: Node, count: int) -> bool:
    return sum(_split_sizes(split)) == count


def _can_hold(node: Node, output: int, count: int) -> bool:
    if isinstance(node.module, torch.Tensor):
        return count in node.module.shape
    return count in shape_of(node, output)


def _span(sizes: list[int], part: int) -> slice:
    offsets = [0, *accumulate(sizes)]
    return slice(offsets[part], offsets[part + 1])


def _embedded(owners: Owners, sizes: list[int], part: int) -> Owners:
    whole = np.full(sum(sizes), -1)
    whole[_span(sizes, part)] = owners
    return whole


def _flattened(owners: Owners, reshape: Node) -> Owners:
    """The owners of the last axis if `reshape` folds the channels into it, first or last."""
    before, after = tuple(compat.saved(reshape.grad_fn, "self_sym_sizes")), shape_of(reshape)
    stay = len(after) - 1
    if stay < 1 or len(before) <= len(after) or len(owners) in before[1:stay]:
        return owners
    if math.prod(before[stay:]) != after[-1]:
        return owners
    if before[stay] == len(owners):
        return np.repeat(owners, after[-1] // len(owners))
    if before[-1] == len(owners):
        return np.tile(owners, after[-1] // len(owners))
    return owners
