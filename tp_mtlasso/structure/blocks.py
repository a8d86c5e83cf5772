"""Code that finds residual blocks in the autograd graph, and tests that they can be removed."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import (
    Runner,
    find_failing,
    only_input,
    result_or_error,
    rounding_tolerance,
)
from tp_mtlasso.model.comparison.distance import output_error
from tp_mtlasso.model.libraries.transformers import close_gaps, has_fixed_slot
from tp_mtlasso.model.replacement.modules import is_looked_into
from tp_mtlasso.model.replacement.stand_ins import StandIn, remove
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.autograd_flow import AutogradGraph
from tp_mtlasso.structure.graph.factors import Factorable
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.trials import enter_train_mode
from tp_mtlasso.utils.trees import tensors

# A transformer layer has at most three residual sums: attention, cross-attention and feed-forward.
# A module with more is a stage of several layers.
_MAX_SUMS_PER_LAYER = 3


@dataclass(frozen=True, eq=False)
class Block:
    """A removable block: a module with its skip connection inside, or one residual branch.

    Attributes:
        name: The module's qualified name. A branch is named after its largest module.
        stand_ins: What replaces each of the block's modules, in the order in which they are called.
        width: Always 1. The search treats a block as a width of 1 if kept, and 0 if removed.
    """

    name: str
    stand_ins: Mapping[nn.Module, StandIn]
    width: int = 1

    @cached_property
    def parts(self) -> frozenset[Any]:
        """All modules and parameters that are removed with the block."""
        return frozenset(x for m in self.stand_ins for x in (*m.modules(), *m.parameters()))

    def contains(self, other: "HiddenLayer | Factorable | Block") -> bool:
        """Return whether `other` lies inside this block, and so disappears when it is removed.

        A hidden layer counts if all its consumers are inside. A block does not contain itself.
        """
        if isinstance(other, Block):
            return other.parts < self.parts
        if isinstance(other, Factorable):
            return other.site.module in self.parts
        return all(port.module in self.parts for port in other.consumers)


def stand_ins_of(blocks: Iterable[Block]) -> dict[nn.Module, StandIn]:
    """Return the stand-in that replaces each module when all of `blocks` are removed."""
    return {module: new for block in blocks for module, new in block.stand_ins.items()}


def find_blocks(
    run: Runner, probe: Any, excluded: Collection[Any]
) -> tuple[list[Block], dict[str, str]]:
    """Find the model's residual blocks, and test which of them can be removed.

    Args:
        run: The runner that calls the model, which is left as it was.
        probe: A small batch on which to trace and test the model.
        excluded: The modules and parameters that must stay as they are.

    Returns:
        The removable blocks, and the reason for each other block, by name.
    """
    flow, blocks, reasons = AutogradGraph(run, probe), [], {}
    for block in _find_candidate_blocks(flow):
        if reason := _reason_to_keep(block, flow, excluded):
            reasons[block.name] = reason
        else:
            blocks.append(block)
    for together in _group_for_trials(blocks):
        for block in find_failing(together, partial(_can_remove, run, probe)):
            reasons[block.name] = (
                "the model does more with it than call it, and a trial removal failed"
            )
    removable = [block for block in blocks if block.name not in reasons]
    return removable, {name: f"the block is kept, because {why}" for name, why in reasons.items()}


def _find_candidate_blocks(flow: AutogradGraph) -> Iterable[Block]:
    """Return the residual blocks that the autograd graph shows, before any is tested.

    A module is a block if it contains a residual sum and has only the parameters of that sum's
    branch, or if it is a numbered layer with all its matrices in a few branches. Any other branch
    that does not enclose further blocks gives a block of the modules in it.
    """
    branches = {sum_node: nodes for sum_node in flow.sums if (nodes := flow.branch(sum_node))}
    weights = [flow.parameters(nodes) for nodes in branches.values()]
    blocks: dict[frozenset[Tensor], Block] = {}
    for module, call in flow.calls.items():  # The innermost modules come first.
        parameters = frozenset[Tensor](module.parameters())
        pairs = zip(branches, weights, strict=True)
        sums = [
            used
            for sum_node, used in pairs
            if call.nodes & flow.bit(sum_node) and used <= parameters
        ]
        is_layer = (
            flow.names[module].rpartition(".")[2].isdigit() and len(sums) <= _MAX_SUMS_PER_LAYER
        )
        is_layer &= not isinstance(module, nn.Sequential)
        # With a matrix outside the branches, the output channels would not be the input channels.
        is_layer = is_layer and not _matrices(flow.parameters(call.nodes) & parameters).difference(
            *sums
        )
        if sums and call.stand_in and flow.names[module] and (parameters in weights or is_layer):
            blocks.setdefault(parameters, Block(flow.names[module], {module: call.stand_in}))
    for nodes, parameters in zip(branches.values(), weights, strict=True):
        encloses_blocks = any(nodes & flow.bit(sum_node) for sum_node in branches)
        block = (
            None if parameters in blocks or encloses_blocks else _build_branch_block(flow, nodes)
        )
        # The block must have all the branch's matrices, or some would stay in the model unused.
        if block and _matrices(parameters) <= block.parts:
            blocks[parameters] = block
    return blocks.values()


def _matrices(parameters: Iterable[Tensor]) -> set[Tensor]:
    """Return those of `parameters` that have more than one axis: weight matrices and kernels."""
    return {parameter for parameter in parameters if parameter.dim() > 1}


def _build_branch_block(flow: AutogradGraph, nodes: int) -> Block | None:
    """Return the block of the modules in a residual branch, or None if they cannot be replaced.

    `nodes` is the branch, as a bit set of autograd nodes. Its outermost modules with parameters get
    stand-ins that pass their input on, except the last, whose stand-in gives zeros.
    """
    inside = [m for m, call in flow.calls.items() if call.nodes and not call.nodes & ~nodes]
    nested = {part for module in inside for part in list(module.modules())[1:]}
    outer = [m for m in inside if m not in nested and any(True for _ in m.parameters())]
    stand_ins = {
        module: stand_in for module in outer if (stand_in := flow.calls[module].pass_through)
    }
    if not outer or len(stand_ins) < len(outer):
        return None
    if flow.calls[outer[0]].shapes[0] != flow.calls[outer[-1]].shapes[1]:
        return None  # The branch changes the shape, so the skip connection pools or pads.
    stand_ins[outer[-1]] = replace(stand_ins[outer[-1]], zeros=True)
    largest = max(outer, key=lambda module: sum(p.numel() for p in module.parameters()))
    return Block(flow.names[largest], stand_ins)


def _reason_to_keep(block: Block, flow: AutogradGraph, excluded: Collection[Any]) -> str | None:
    """Return why `block` must be kept, or None if it may go on to a trial removal.

    `excluded` has the modules and parameters that must stay as they are.
    """
    model, last = flow.model, list(block.stand_ins)[-1]
    if block.parts.intersection(excluded):
        return "part of it is frozen or in `ignored_layers`"
    if flow.is_read_elsewhere(block.parts, last):
        return "its weights or its inner results are used elsewhere too"
    if any(is_looked_into(model, flow.names[module]) for module in block.stand_ins):
        return "its parent reads its attributes"
    if block.stand_ins[last].zeros and any(has_fixed_slot(model, m) for m in block.stand_ins):
        return "the model's cache has a fixed slot for it; only its whole layer can be removed"
    return None


def _group_for_trials(blocks: list[Block]) -> Iterator[list[Block]]:
    """Yield the blocks in four groups, each of which is removed in one trial.

    Outermost blocks are separated from nested ones. Neighbours go in different groups, so that
    neither hides the other's fault.
    """
    inner = [block for block in blocks if any(other.contains(block) for other in blocks)]
    for level in ([block for block in blocks if block not in inner], inner):
        yield from (level[::2], level[1::2])


def _can_remove(run: Runner, probe: Any, blocks: list[Block]) -> bool:
    """Return whether removing `blocks` gives the same outputs as running and then ignoring them.

    The model must also still run in train mode, if it did before. It is left as it was.
    """

    def discard_result(stand_in: StandIn, _: nn.Module, args: Any, kwargs: Any, y: Any) -> Any:
        """Replace a module's output `y` by its input, or by zeros if it ends a branch."""
        first = (
            torch.zeros_like(tensors(y)[0]) if stand_in.zeros else only_input(args, kwargs).clone()
        )
        return first if isinstance(y, Tensor) else (first, *y[1:])

    with tentatively(run.model):
        for block in blocks:
            last, stand_in = list(block.stand_ins.items())[-1]
            last.register_forward_hook(partial(discard_result, stand_in), with_kwargs=True)
        expected = run(probe)
    with tentatively(run.model):
        remove(run.model, stand_ins_of(blocks))
        close_gaps(run.model)
        if not output_error(run, probe, expected) <= rounding_tolerance(run.model):
            return False
        if _runs_in_train_mode(run, probe):
            return True
    return not _runs_in_train_mode(
        run, probe
    )  # Some models need labels in train mode, and fail there anyway.


def _runs_in_train_mode(run: Runner, probe: Any) -> bool:
    """Return whether the model's forward pass on `probe` runs in train mode without raising."""
    with tentatively(run.model):
        return not isinstance(result_or_error(partial(enter_train_mode(run), probe)), Exception)
