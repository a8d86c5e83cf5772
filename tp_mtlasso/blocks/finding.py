"""Residual blocks: found in the autograd graph, and proved removable by experiment."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.blocks.flow import Flow
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.trials import in_training
from tp_mtlasso.libraries.transformers import close_gaps, has_fixed_slot
from tp_mtlasso.model.calling import (
    Runner,
    failing,
    only_input,
    result_or_error,
    rounding_tolerance,
)
from tp_mtlasso.model.distance import output_error
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.replacement.modules import is_looked_into
from tp_mtlasso.replacement.stand_ins import StandIn, remove
from tp_mtlasso.utils.trees import tensors

_MOST_SUMS = 3  # in one layer: attention, cross-attention and feed-forward. More make a stage


@dataclass(frozen=True, eq=False)
class Block:
    """A module with its skip connection inside, or the modules of one residual branch."""

    name: str
    stand_ins: Mapping[nn.Module, StandIn]  # in the order in which they are called
    width: int = 1  # it is kept whole, or goes

    @cached_property
    def parts(self) -> frozenset[Any]:
        """All modules and parameters that go with it."""
        return frozenset(x for m in self.stand_ins for x in (*m.modules(), *m.parameters()))

    def holds(self, other: "HiddenLayer | Factorable | Block") -> bool:
        if isinstance(other, Block):
            return other.parts < self.parts
        if isinstance(other, Factorable):
            return other.site.module in self.parts
        return all(port.module in self.parts for port in other.consumers)


def stand_ins_of(blocks: Iterable[Block]) -> dict[nn.Module, StandIn]:
    return {module: new for block in blocks for module, new in block.stand_ins.items()}


def find_blocks(
    run: Runner, probe: Any, left: Collection[Any]
) -> tuple[list[Block], dict[str, str]]:
    """Those that can go, and the reasons for the others. `left` is to stay as it is."""
    flow, blocks, reasons = Flow(run, probe), [], {}
    for block in _candidates(flow):
        if reason := _objection(block, flow, left):
            reasons[block.name] = reason
        else:
            blocks.append(block)
    for together in _disjoint(blocks):
        for block in failing(together, partial(_can_go, run, probe)):
            reasons[block.name] = "the model does more with it than to call it"
    found = [block for block in blocks if block.name not in reasons]
    return found, {name: f"the block stays, since {why}" for name, why in reasons.items()}


def _candidates(flow: Flow) -> Iterable[Block]:
    branches = {total: nodes for total in flow.sums if (nodes := flow.branch(total))}
    weights = [flow.parameters(nodes) for nodes in branches.values()]
    found: dict[frozenset[Tensor], Block] = {}
    for module, call in flow.calls.items():  # the innermost first
        own = frozenset[Tensor](module.parameters())
        pairs = zip(branches, weights, strict=True)
        sums = [used for total, used in pairs if call.nodes & flow.bit(total) and used <= own]
        is_layer = flow.names[module].rpartition(".")[2].isdigit() and len(sums) <= _MOST_SUMS
        is_layer &= not isinstance(module, nn.Sequential)
        # A matrix outside the branches would part the channels that enter from those that leave.
        is_layer = is_layer and not _matrices(flow.parameters(call.nodes) & own).difference(*sums)
        if sums and call.stand_in and flow.names[module] and (own in weights or is_layer):
            found.setdefault(own, Block(flow.names[module], {module: call.stand_in}))
    for nodes, own in zip(branches.values(), weights, strict=True):
        is_long = any(nodes & flow.bit(total) for total in branches)  # it goes around other blocks
        block = None if own in found or is_long else _branch(flow, nodes)
        if block and _matrices(own) <= block.parts:  # or else some would stay, and go unread
            found[own] = block
    return found.values()


def _matrices(parameters: Iterable[Tensor]) -> set[Tensor]:
    return {parameter for parameter in parameters if parameter.dim() > 1}


def _branch(flow: Flow, nodes: int) -> Block | None:
    """Its outermost modules pass their input on, and the last gives zeros."""
    inside = [m for m, call in flow.calls.items() if call.nodes and not call.nodes & ~nodes]
    nested = {part for module in inside for part in list(module.modules())[1:]}
    outer = [m for m in inside if m not in nested and any(True for _ in m.parameters())]
    stand_ins = {module: new for module in outer if (new := flow.calls[module].passing)}
    if not outer or len(stand_ins) < len(outer):
        return None
    if flow.calls[outer[0]].shapes[0] != flow.calls[outer[-1]].shapes[1]:
        return None  # the skip connection pools or pads
    stand_ins[outer[-1]] = replace(stand_ins[outer[-1]], zeros=True)
    largest = max(outer, key=lambda module: sum(p.numel() for p in module.parameters()))
    return Block(flow.names[largest], stand_ins)


def _objection(block: Block, flow: Flow, left: Collection[Any]) -> str | None:
    model, last = flow.model, list(block.stand_ins)[-1]
    if block.parts.intersection(left):
        return "part of it is frozen or in ignored_layers"
    if flow.is_read_elsewhere(block.parts, last):
        return "its weights or its inner results are used elsewhere too"
    if any(is_looked_into(model, flow.names[module]) for module in block.stand_ins):
        return "its parent reads its attributes"
    if block.stand_ins[last].zeros and any(has_fixed_slot(model, m) for m in block.stand_ins):
        return "the cache has a slot of its kind; the whole layer may go"
    return None


def _disjoint(blocks: list[Block]) -> Iterator[list[Block]]:
    """Groups to try together. Neighbours are apart, so that neither hides the other's fault."""
    inner = [block for block in blocks if any(other.holds(block) for other in blocks)]
    for level in ([block for block in blocks if block not in inner], inner):
        yield from (level[::2], level[1::2])


def _can_go(run: Runner, probe: Any, blocks: list[Block]) -> bool:
    """Whether the model without them computes what it does with their results set aside."""

    def set_aside(new: StandIn, _: nn.Module, args: Any, kwargs: Any, y: Any) -> Any:
        first = torch.zeros_like(tensors(y)[0]) if new.zeros else only_input(args, kwargs).clone()
        return first if isinstance(y, Tensor) else (first, *y[1:])

    with tentatively(run.model):
        for block in blocks:
            last, new = list(block.stand_ins.items())[-1]
            last.register_forward_hook(partial(set_aside, new), with_kwargs=True)
        expected = run(probe)
    with tentatively(run.model):
        remove(run.model, stand_ins_of(blocks))
        close_gaps(run.model)
        if not output_error(run, probe, expected) <= rounding_tolerance(run.model):
            return False
        if _trains(run, probe):
            return True
    return not _trains(run, probe)  # some models need labels for that


def _trains(run: Runner, probe: Any) -> bool:
    with tentatively(run.model):
        return not isinstance(result_or_error(partial(in_training(run), probe)), Exception)
