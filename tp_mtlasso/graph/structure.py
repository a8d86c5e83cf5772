"""All that is known of a model's structure: its hidden layers, and why other groups are none."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.attention import attention_groups
from tp_mtlasso.graph.grouping import OUTPUTS, CandidateGroup, candidate_groups, source_guesses
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.sites import Site, find_sites
from tp_mtlasso.graph.tracing import Node, Trace, TraceOptions, operation
from tp_mtlasso.graph.trials import Trials
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.cost import Decayed, decayed_set
from tp_mtlasso.replacement.attention import Attention
from tp_mtlasso.replacement.experts import Experts
from tp_mtlasso.replacement.names import dense_name
from tp_mtlasso.replacement.recurrent import Unrolled
from tp_mtlasso.replacement.unpacked import Unpacked

_PRODUCT = re.compile("(?i)mm|convolution")
_VIEWS = {"T", "Transpose", "Permute", "Select", "Expand", "View"}


@dataclass(frozen=True)
class Scope:
    """Which groups are wanted."""

    ignored: Collection[nn.Module | nn.Parameter] = ()
    root_types: tuple[type, ...] = (nn.Module,)
    num_heads: Mapping[nn.Module, int] | None = None  # None leaves attention alone
    homogeneous_only: bool = False
    decayed: Decayed = "all"
    tracing: TraceOptions = field(default_factory=TraceOptions)
    factorize: bool = False
    prune_blocks: bool = False
    prune_hidden_size: bool = False
    stock: bool = False
    unpack: bool = True

    @property
    def unpacking(self) -> list[type[Unpacked]]:
        """What takes the place of modules whose weights could not be cut otherwise."""
        attention = self.num_heads is not None or self.prune_hidden_size
        return [Unrolled, Experts, *[Attention] * attention] if self.unpack else []


@dataclass(frozen=True)
class Structure:
    trace: Trace
    layers: list[HiddenLayer]  # in the order in which the model computes them
    skipped: dict[str, str]
    sites: dict[nn.Module, Site]
    members: dict[str, list[Any]]  # of each group: the modules and parameters that would be cut


def find_structure(run: Runner, example: Any, probe: Any, scope: Scope) -> Structure:
    """Trace the model on `example`, and try each of its groups on the batch `probe`."""
    trace = Trace(run, example, scope.tracing)
    attention = list(attention_groups(trace, scope.num_heads))
    taken = {member for candidate in attention for member in candidate.members}
    order = {trace.name_of(module): position for position, module in enumerate(trace.calls)}
    groups = sorted(
        [*attention, *candidate_groups(trace, taken, streams=scope.prune_hidden_size)],
        key=lambda group: order[group.name],
    )
    members = {group.name: group.members for group in groups}
    groups = [_scoped(group, scope) for group in groups if group.reason != OUTPUTS]

    trials = Trials(run, probe)
    layers, skipped = _tried(groups, trials)
    layers = trials.homogeneous({layer: source_guesses(layer) for layer in layers})
    decayed = decayed_set(run.model, scope.decayed)
    layers = [
        layer if _has_balance(layer, decayed) else replace(layer, sources=()) for layer in layers
    ]
    if scope.homogeneous_only:
        reason = "it is not homogeneous, and homogeneous_only is set"
        skipped |= {layer.name: reason for layer in layers if not layer.homogeneous}
        layers = [layer for layer in layers if layer.homogeneous]
    skipped = {group.name: skipped[group.name] for group in groups if group.name in skipped}
    return Structure(trace, layers, skipped | _unseen(trace), find_sites(trace), members)


def unseen_readers(trace: Trace, layers: Iterable[HiddenLayer]) -> Iterator[str]:
    """A warning if layers that were never called, such as a second head, could read `layers`."""
    sizes = {port.size for layer in layers for port in layer.consumers}
    idle = [
        name
        for name, module in trace.model.named_modules()
        if (adapter := find_adapter(module)) is not None
        and module not in trace.calls
        and name == dense_name(name)
        and not isinstance(
            trace.model.get_submodule(name.rpartition(".")[0]), nn.MultiheadAttention
        )
        and adapter.get_in_channels(module) in sizes
    ]
    if idle:
        yield (
            f"{', '.join(idle[:3])} did not run on `example_inputs`, and is as wide as a layer "
            "that was changed. If it reads that layer, it is now wrong: start again with a "
            "`forward_fn` that runs every head."
        )


def _scoped(group: CandidateGroup, scope: Scope) -> CandidateGroup:
    ignored = {id(item) for item in scope.ignored}
    modules = [member for member in group.members if isinstance(member, nn.Module)]
    parts = [*group.members, *(p for module in modules for p in module.parameters())]
    if any(id(part) in ignored for part in parts):
        return replace(
            group, layers=(), reason="it is in ignored_layers, or coupled to one that is"
        )
    if not any(isinstance(module, scope.root_types) for module in modules):
        return replace(group, layers=(), reason="its type is not in root_module_types")
    return group


def _tried(
    groups: list[CandidateGroup], trials: Trials
) -> tuple[list[HiddenLayer], dict[str, str]]:
    """Each group as the first of its layers that can be cut, and the reasons for the others."""
    skipped = {group.name: group.reason for group in groups if not group.layers}
    found: dict[str, HiddenLayer] = {}
    for guesses in zip_longest(*(group.layers for group in groups)):
        tried = [layer for layer in guesses if layer is not None and layer.name not in found]
        failed = trials.uncuttable(tried)
        found |= {layer.name: layer for layer in tried if layer not in failed}
        skipped = {layer.name: reason for layer, reason in failed.items()} | skipped
    skipped = {name: reason for name, reason in skipped.items() if name not in found}
    return [found[group.name] for group in groups if group.name in found], skipped


def _has_balance(layer: HiddenLayer, decayed: set[Tensor]) -> bool:
    """With one side free of decay, the cost would fall for ever."""
    return all(port.parameters()[0] in decayed for port in layer.source_ports + layer.consumers)


def _unseen(trace: Trace) -> dict[str, str]:
    """Reasons for the layers that the trace did not show."""
    unseen = {
        trace.name(node): "it is a bare parameter in a matrix product; see register_adapter"
        for node in trace.nodes()
        if isinstance(node.module, nn.Parameter) and node.module.dim() > 1 and _is_multiplied(node)
    }
    for name, module in trace.model.named_modules():
        if module in trace.packed_macs:
            unseen[name] = (
                "its weights are packed, and it is ignored, frozen, hooked or of another form"
            )
        if find_adapter(module) is None or module in trace.module2node:
            continue
        parent = name.rpartition(".")[0]
        if module in trace.calls:
            unseen[name] = (
                "autograd does not lead from it to an output: its result is unused, detached or "
                "computed under no_grad"
            )
        elif isinstance(trace.model.get_submodule(parent), nn.MultiheadAttention):
            unseen[parent] = (
                "it is nn.MultiheadAttention; prune_num_heads=True drops whole heads of one that "
                "has no hooks, no extra keys and inputs of one width"
            )
        elif not trace.shared.intersection(module.parameters()):
            unseen[name] = (
                "it did not run on `example_inputs` in eval(); if other inputs take that route, "
                "add one of them to the example"
            )
        else:
            unseen[name] = f"this {type(module).__name__} is not called as a module in eval()"
    return unseen


def _is_multiplied(node: Node) -> bool:
    return any(
        _PRODUCT.search(kind := operation(reader)) or (kind in _VIEWS and _is_multiplied(reader))
        for reader in node.outputs
    )
