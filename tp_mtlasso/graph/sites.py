"""The matrix layers that can be refitted, and what comes straight after each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tp_mtlasso.graph.adapters import Adapter, adapter_of
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.half import widened

_CHOICES = {"Index", "IndexSelect", "MaskedSelect"}
_RETURNS = {"IndexAdd", "IndexPut", "IndexPutImpl", "IndexCopy", "ScatterAdd", "MaskedScatter"}
_LARGEST_EXPERT = 100  # in nodes


@dataclass(frozen=True, eq=False)
class Site:
    """A linear or convolutional layer, as a regression from its inputs to its outputs."""

    name: str
    module: nn.Module
    calls: int = 1
    norm: compat.BatchNorm | None = None  # a BatchNorm with running statistics that alone reads it
    residual: bool = False  # whether all that happens next is a sum with a skip connection
    rectified: bool = False  # whether a ReLU alone reads the result of these
    routed: bool = False  # whether a router picks its rows, which then differ from the teacher's

    @property
    def adapter(self) -> Adapter:
        return adapter_of(self.module)

    def matrix(self) -> Tensor:
        """Its weight as groups × features × outputs, in float32 or better."""
        return widened(self.adapter.matrix(self.module))

    def gain(self) -> Tensor:
        """What the norm multiplies each output by."""
        if self.norm is None or self.norm.running_var is None:
            weight = self.adapter.weight(self.module)
            return widened(weight.new_ones(self.adapter.get_out_channels(self.module)))
        gain = torch.rsqrt(self.norm.running_var + self.norm.eps)
        return gain * self.norm.weight if self.norm.affine else gain

    def normalised(self, outputs: Tensor) -> Tensor:
        """Rows × channels of the layer's outputs, after the norm."""
        if self.norm is None or self.norm.running_mean is None:
            return outputs
        scaled = (outputs - self.norm.running_mean) * self.gain()
        return scaled if self.norm.bias is None else scaled + self.norm.bias


def find_sites(trace: Trace) -> dict[nn.Module, Site]:
    sites: dict[nn.Module, Site] = {}
    branches: dict[Node, list[Site]] = {}
    routed = _routed(trace)
    for module, calls in trace.calls.items():
        shared = trace.shared.intersection(module.parameters())
        if module not in trace.module2node or module in trace.irregular or shared:
            continue
        node = trace.module2node[module]
        norm = _norm_after(node) if calls == 1 else None
        # A subclass of BatchNorm may have an activation inside, as timm's has.
        linear = norm is None or type(norm.module).forward is compat.BatchNorm.forward
        rectified = calls == 1 and linear and _is_rectified(norm or node)
        site = Site(trace.name(node), module, calls, norm and norm.module, rectified=rectified)
        sites[module] = site = replace(site, routed=node in routed)
        if calls == 1 and linear and (total := _sum_after(norm or node)) is not None:
            branches.setdefault(total, []).append(site)
    # Where two layers meet in one sum, the one with more weights makes up for the other.
    for total, meeting in branches.items():
        site = max(meeting, key=lambda site: site.adapter.weight(site.module).numel())
        sites[site.module] = replace(site, residual=True, rectified=_is_rectified(total))
    return sites


def downstream(trace: Trace, modules: Iterable[nn.Module]) -> set[nn.Module]:
    """`modules` and every layer whose input depends on them."""
    pending = [trace.module2node[module] for module in modules]
    seen = set(pending)
    while pending:
        fresh = set(pending.pop().outputs) - seen
        seen |= fresh
        pending.extend(fresh)
    return {node.module for node in seen}


def _routed(trace: Trace) -> set[Node]:
    """The nodes between a choice of rows and their return to their places."""
    found: set[Node] = set()
    for start in (node for node in trace.nodes() if operation(node) in _CHOICES):
        between, pending, returns = set[Node](), [start], False
        while pending and len(between) < _LARGEST_EXPERT:
            if operation(node := pending.pop()) in _RETURNS:
                returns = True
            elif node not in between:
                between.add(node)
                pending += node.outputs
        found |= between if returns and not pending else set()
    return found


def _only_reader(node: Node) -> Node | None:
    while len(node.outputs) == 1:
        node = node.outputs[0]
        if operation(node) != "Clone":
            return node
    return None


def _is_rectified(node: Node) -> bool:
    return (reader := _only_reader(node)) is not None and operation(reader) == "Relu"


def _norm_after(node: Node) -> Node | None:
    reader = _only_reader(node)
    if reader is None or not isinstance(reader.module, compat.BatchNorm) or len(reader.inputs) > 1:
        return None
    axis = adapter_of(node.module).channel_axis(node.module) % len(shape_of(node))
    return reader if axis == 1 and reader.module.running_mean is not None else None


def _sum_after(node: Node) -> Node | None:
    reader = node.outputs[0] if len(node.outputs) == 1 else None
    if reader is None or operation(reader) != "Add" or len(reader.inputs) != 2:
        return None
    plain = compat.saved(reader.grad_fn, "alpha") == 1
    return reader if plain and shape_of(reader) == shape_of(node) else None
