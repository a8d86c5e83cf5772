"""Sites: the linear and convolutional layers that can be refitted, and what follows each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tp_mtlasso.structure.graph.adapters import Adapter, adapter_of
from tp_mtlasso.structure.graph.tracing import Node, Trace, operation_name, shape_of
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.half import to_float32

_GATHER_OPERATIONS = {"Index", "IndexSelect", "MaskedSelect"}
_SCATTER_OPERATIONS = {
    "IndexAdd",
    "IndexPut",
    "IndexPutImpl",
    "IndexCopy",
    "ScatterAdd",
    "MaskedScatter",
}
# A region between a gather and a scatter counts as an expert only up to this many graph nodes.
_MAX_EXPERT_NODES = 100


@dataclass(frozen=True, eq=False)
class Site:
    """A linear or convolutional layer, seen as a regression from its inputs to its outputs.

    Attributes:
        name: The layer's qualified name.
        module: The layer.
        calls: How often one forward pass calls it.
        norm: The BatchNorm with running statistics that is the only reader of its output, if any.
        residual: Whether its output, after any norm, goes only into a sum with a skip connection.
        rectified: Whether a ReLU is the only reader of its output, after any norm and sum.
        routed: Whether a router picks its input rows, which may then differ from the teacher's.
    """

    name: str
    module: nn.Module
    calls: int = 1
    norm: compat.BatchNorm | None = None
    residual: bool = False
    rectified: bool = False
    routed: bool = False

    @property
    def adapter(self) -> Adapter:
        """The adapter that presents the layer's weights and inputs as matrices."""
        return adapter_of(self.module)

    def matrix(self) -> Tensor:
        """Return the layer's weight as groups × features × outputs, in at least float32."""
        return to_float32(self.adapter.matrix(self.module))

    def gain(self) -> Tensor:
        """Return the factor by which the following BatchNorm scales each output, or else ones."""
        if self.norm is None or self.norm.running_var is None:
            weight = self.adapter.weight(self.module)
            return to_float32(weight.new_ones(self.adapter.get_out_channels(self.module)))
        gain = torch.rsqrt(self.norm.running_var + self.norm.eps)
        return gain * self.norm.weight if self.norm.affine else gain

    def apply_norm(self, outputs: Tensor) -> Tensor:
        """Apply the following BatchNorm, if any, in eval mode to `outputs` of rows × channels."""
        if self.norm is None or self.norm.running_mean is None:
            return outputs
        scaled = (outputs - self.norm.running_mean) * self.gain()
        return scaled if self.norm.bias is None else scaled + self.norm.bias


def find_sites(trace: Trace) -> dict[nn.Module, Site]:
    """Return a `Site` for each linear or convolutional layer that can be refitted, by module.

    Layers are left out if they do not lead to an output, share their weights, or compute something
    other than their adapter describes.
    """
    sites: dict[nn.Module, Site] = {}
    branches: dict[Node, list[Site]] = {}
    routed = _find_routed_nodes(trace)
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
        if calls == 1 and linear and (sum_node := _sum_after(norm or node)) is not None:
            branches.setdefault(sum_node, []).append(site)
    # Where two layers feed one sum, the one with more weights is fitted to correct the other.
    for sum_node, summands in branches.items():
        site = max(summands, key=lambda site: site.adapter.weight(site.module).numel())
        sites[site.module] = replace(site, residual=True, rectified=_is_rectified(sum_node))
    return sites


def find_downstream(trace: Trace, modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Return `modules` and every module whose input depends on their outputs."""
    pending = [trace.module2node[module] for module in modules]
    seen = set(pending)
    while pending:
        fresh = set(pending.pop().outputs) - seen
        seen |= fresh
        pending.extend(fresh)
    return {node.module for node in seen}


def _find_routed_nodes(trace: Trace) -> set[Node]:
    """Return the nodes that lie between a gather of rows and the scatter that puts them back.

    That pattern marks the experts in a mixture of experts.
    """
    routed: set[Node] = set()
    for start in (node for node in trace.nodes() if operation_name(node) in _GATHER_OPERATIONS):
        between, pending, is_scattered = set[Node](), [start], False
        while pending and len(between) < _MAX_EXPERT_NODES:
            if operation_name(node := pending.pop()) in _SCATTER_OPERATIONS:
                is_scattered = True
            elif node not in between:
                between.add(node)
                pending += node.outputs
        if is_scattered and not pending:
            routed |= between
    return routed


def _only_reader(node: Node) -> Node | None:
    """Return the one node that reads `node`, looking past clones, or None unless there is one."""
    while len(node.outputs) == 1:
        node = node.outputs[0]
        if operation_name(node) != "Clone":
            return node
    return None


def _is_rectified(node: Node) -> bool:
    """Return whether a ReLU is the only reader of the output of `node`."""
    return (reader := _only_reader(node)) is not None and operation_name(reader) == "Relu"


def _norm_after(node: Node) -> Node | None:
    """Return the node of the BatchNorm that alone reads the layer at `node`, or None.

    The norm must have running statistics, read nothing else, and act on the layer's channel axis.
    """
    reader = _only_reader(node)
    if reader is None or not isinstance(reader.module, compat.BatchNorm) or len(reader.inputs) > 1:
        return None
    axis = adapter_of(node.module).channel_axis(node.module) % len(shape_of(node))
    return reader if axis == 1 and reader.module.running_mean is not None else None


def _sum_after(node: Node) -> Node | None:
    """Return the addition that alone reads `node`, or None.

    The addition must have two traced terms and no `alpha`, and must not broadcast the node's
    output.
    """
    reader = node.outputs[0] if len(node.outputs) == 1 else None
    if reader is None or operation_name(reader) != "Add" or len(reader.inputs) != 2:
        return None
    plain = compat.saved_argument(reader.grad_fn, "alpha") == 1
    return reader if plain and shape_of(reader) == shape_of(node) else None
