"""The analysis of a whole model: its hidden layers, and why its other groups are skipped."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.cost import Decayed, decayed_set
from tp_mtlasso.model.replacement.attention import Attention
from tp_mtlasso.model.replacement.experts import Experts
from tp_mtlasso.model.replacement.names import dense_name
from tp_mtlasso.model.replacement.recurrent import Unrolled
from tp_mtlasso.model.replacement.unpacked import Unpacked
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.attention import find_attention_groups
from tp_mtlasso.structure.graph.grouping import (
    OUTPUTS,
    CandidateGroup,
    find_candidate_groups,
    guess_source_ports,
)
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.sites import Site, find_sites
from tp_mtlasso.structure.graph.tracing import Node, Trace, TraceOptions, operation_name
from tp_mtlasso.structure.graph.trials import Trials

_PRODUCT = re.compile("(?i)mm|convolution")
_VIEWS = {"T", "Transpose", "Permute", "Select", "Expand", "View"}


@dataclass(frozen=True, kw_only=True)
class Scope:
    """The options that decide which parts of a model may be cut.

    Attributes:
        ignored: The modules and parameters whose outputs must not be cut.
        root_types: A group is cut only if a module of one of these types loses outputs in it.
        num_heads: The head counts that the user gave, by module. None leaves attention alone.
        homogeneous_only: Whether to skip the hidden layers that cannot be rescaled.
        decayed: Which parameters count in the weight-decay cost.
        tracing: Torch-Pruning's arguments for tracing.
        factorize: Whether layers may be replaced by two low-rank factors.
        prune_blocks: Whether residual blocks may be removed.
        prune_hidden_size: Whether a transformer's residual width may be cut.
        stock: Whether to allow only cuts that the model's configuration can describe.
        unpack: Whether modules with packed weights are turned into plain layers for pruning.
    """

    ignored: Collection[nn.Module | nn.Parameter] = ()
    root_types: tuple[type, ...] = (nn.Module,)
    num_heads: Mapping[nn.Module, int] | None = None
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
        """The classes that stand in for modules whose packed weights could not be cut otherwise."""
        if not self.unpack:
            return []
        if self.num_heads is not None or self.prune_hidden_size:
            return [Unrolled, Experts, Attention]
        return [Unrolled, Experts]


@dataclass(frozen=True)
class Structure:
    """What can be cut and refitted in a model.

    Attributes:
        trace: The model's dependency graph.
        layers: The hidden layers that can be cut, in the order in which the model computes them.
        skipped: The reason for each group or layer that is left alone, by name.
        sites: The linear and convolutional layers that can be refitted, by module.
        members: The modules and bare parameters that would lose outputs in each group, by the
            group's name.
    """

    trace: Trace
    layers: list[HiddenLayer]
    skipped: dict[str, str]
    sites: dict[nn.Module, Site]
    members: dict[str, list[Any]]


def find_structure(run: Runner, example: Any, probe: Any, scope: Scope) -> Structure:
    """Find the model's hidden layers and refittable layers, within the limits of `scope`.

    The model is traced on `example`. Each group of coupled channels is then cut and rescaled as a
    test on the small batch `probe`. The model is left as it was.
    """
    trace = Trace(run, example, scope.tracing)
    attention = list(find_attention_groups(trace, scope.num_heads))
    taken = {member for candidate in attention for member in candidate.members}
    order = {trace.name_of(module): position for position, module in enumerate(trace.calls)}
    groups = sorted(
        [*attention, *find_candidate_groups(trace, taken, streams=scope.prune_hidden_size)],
        key=lambda group: order[group.name],
    )
    members = {group.name: group.members for group in groups}
    groups = [_apply_scope(group, scope) for group in groups if group.reason != OUTPUTS]

    trials = Trials(run, probe)
    layers, skipped = _select_cuttable_layers(groups, trials)
    layers = trials.mark_homogeneous({layer: guess_source_ports(layer) for layer in layers})
    decayed = decayed_set(run.model, scope.decayed)
    layers = [
        layer if _is_decayed_on_both_sides(layer, decayed) else replace(layer, sources=())
        for layer in layers
    ]
    if scope.homogeneous_only:
        reason = "it is not homogeneous, and `homogeneous_only` is set"
        skipped |= {layer.name: reason for layer in layers if not layer.homogeneous}
        layers = [layer for layer in layers if layer.homogeneous]
    skipped = {group.name: skipped[group.name] for group in groups if group.name in skipped}
    return Structure(
        trace, layers, skipped | _explain_untraced_layers(trace), find_sites(trace), members
    )


def unseen_readers(trace: Trace, layers: Iterable[HiddenLayer]) -> Iterator[str]:
    """Yield a warning if a layer that never ran, such as a second head, might read `layers`.

    Such a layer is suspected if its input is as wide as that of a consumer of `layers`, which are
    the hidden layers that were changed.
    """
    sizes = {port.size for layer in layers for port in layer.consumers}
    uncalled = [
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
    if uncalled:
        yield (
            f"{', '.join(uncalled[:3])} did not run on `example_inputs`, and its input is as "
            "wide as a layer that was changed. If it reads that layer, its output is now wrong. "
            "Start again with a `forward_fn` that runs every head."
        )


def _apply_scope(group: CandidateGroup, scope: Scope) -> CandidateGroup:
    """Return `group`, as skipped if `ignored_layers` or `root_module_types` excludes it."""
    ignored = {id(item) for item in scope.ignored}
    modules = [member for member in group.members if isinstance(member, nn.Module)]
    parts = [*group.members, *(p for module in modules for p in module.parameters())]
    if any(id(part) in ignored for part in parts):
        return replace(
            group, layers=(), reason="it is in `ignored_layers`, or coupled to one that is"
        )
    if not any(isinstance(module, scope.root_types) for module in modules):
        return replace(group, layers=(), reason="its type is not in `root_module_types`")
    return group


def _select_cuttable_layers(
    groups: list[CandidateGroup], trials: Trials
) -> tuple[list[HiddenLayer], dict[str, str]]:
    """Test each group's guesses in order, and keep the first hidden layer that can be cut.

    Returns:
        The hidden layers that passed, in the order of `groups`, and the reason for each other
        group, by name. A group whose guesses all fail gets the reason of its first.
    """
    skipped = {group.name: group.reason for group in groups if not group.layers}
    cuttable: dict[str, HiddenLayer] = {}
    for guesses in zip_longest(*(group.layers for group in groups)):
        tried = [layer for layer in guesses if layer is not None and layer.name not in cuttable]
        failed = trials.find_uncuttable(tried)
        cuttable |= {layer.name: layer for layer in tried if layer not in failed}
        skipped = {layer.name: reason for layer, reason in failed.items()} | skipped
    skipped = {name: reason for name, reason in skipped.items() if name not in cuttable}
    return [cuttable[group.name] for group in groups if group.name in cuttable], skipped


def _is_decayed_on_both_sides(layer: HiddenLayer, decayed: set[Tensor]) -> bool:
    """Return whether the layer's in-weights and out-weights are all among the `decayed` tensors.

    If one side were free of weight decay, rescaling could lower the cost without end.
    """
    return all(port.parameters()[0] in decayed for port in layer.source_ports + layer.consumers)


def _explain_untraced_layers(trace: Trace) -> dict[str, str]:
    """Return a skip reason, by name, for each weight that is not a layer of the traced graph.

    These are bare parameters in matrix products, modules with packed weights, and layers that were
    not called or do not lead to an output.
    """
    reasons = {
        trace.name(node): "it is a bare parameter in a matrix product; see `register_adapter`"
        for node in trace.nodes()
        if isinstance(node.module, nn.Parameter) and node.module.dim() > 1 and _is_multiplied(node)
    }
    for name, module in trace.model.named_modules():
        if module in trace.packed_macs:
            reasons[name] = (
                "its weights are packed into one kernel, and it cannot be unpacked because it is "
                "ignored, frozen, hooked or of an unsupported form"
            )
        if find_adapter(module) is None or module in trace.module2node:
            continue
        parent = name.rpartition(".")[0]
        if module in trace.calls:
            reasons[name] = (
                "autograd does not lead from it to an output: its result is unused, detached or "
                "computed under no_grad"
            )
        elif isinstance(trace.model.get_submodule(parent), nn.MultiheadAttention):
            reasons[parent] = (
                "it is nn.MultiheadAttention; `prune_num_heads=True` drops whole heads of one that "
                "has no hooks, no extra keys and inputs of one width"
            )
        elif not trace.shared.intersection(module.parameters()):
            reasons[name] = (
                "it did not run on `example_inputs` in eval(); if other inputs take that route, "
                "add one of them to the example"
            )
        else:
            reasons[name] = (
                f"this {type(module).__name__} is not called as a module in eval(), and only its "
                "weight is used; call the layer itself"
            )
    return reasons


def _is_multiplied(node: Node) -> bool:
    """Return whether `node` feeds a matrix product or convolution, directly or through views."""
    return any(
        _PRODUCT.search(kind := operation_name(reader))
        or (kind in _VIEWS and _is_multiplied(reader))
        for reader in node.outputs
    )
