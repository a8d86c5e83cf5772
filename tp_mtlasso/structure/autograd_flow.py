"""The autograd graph of one forward pass, and the part of it that each module created.

A set of nodes is stored as a *bit set*: an integer with one bit for each node.
"""

import operator
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.replacement.stand_ins import StandIn
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module, as the autograd graph shows it.

    Attributes:
        nodes: The bit set of the nodes between the module's first input and its first output.
        output: The node of that output.
        pass_through: A stand-in that returns the module's input in the form of its output, such as
            a tuple. It is None unless the input and the output are tensors.
        shapes: The shapes of that input and that output.
    """

    nodes: int
    output: Any
    pass_through: StandIn | None
    shapes: tuple[Any, Any]

    @property
    def stand_in(self) -> StandIn | None:
        """The stand-in that can replace the whole module, or None if the module changes shape."""
        return self.pass_through if self.shapes[0] == self.shapes[1] else None


class AutogradGraph:
    """The autograd graph of a model's forward pass on the small batch `probe`.

    Sets of nodes are bit sets: integers with one bit for each node.

    Attributes:
        model: The model that was run.
        names: The qualified name of each module.
        sums: The nodes of all additions, in topological order.
        calls: The call of each module that ran exactly once, in the order in which they finished.
    """

    def __init__(self, run: Runner, probe: Any) -> None:
        """Run the model once on `probe`, and index the resulting graph."""
        self.model = run.model
        self.names = {module: name for name, module in run.model.named_modules()}
        # The outputs are kept, since in torch 2.10 only they keep a custom function's node alive.
        module_calls, self._outputs = _record_calls(run, probe)
        pending = [y.grad_fn for y in self._outputs]
        self._inputs: dict[Any, list[Any]] = {}
        while pending:
            if (node := pending.pop()) is not None and node not in self._inputs:
                self._inputs[node] = [n for n, _ in node.next_functions if n is not None]
                pending += self._inputs[node]
        order = list(TopologicalSorter(self._inputs).static_order())
        self._bits = {node: 1 << place for place, node in enumerate(order)}
        self._ancestors: dict[Any, int] = defaultdict(int)  # A node is its own ancestor.
        self._readers: dict[Any, int] = defaultdict(int)
        for node in order:
            self._ancestors[node] = self._bits[node]
            for source in self._inputs[node]:
                self._ancestors[node] |= self._ancestors[source]
                self._readers[source] |= self._bits[node]
        leaves = ((getattr(node, "variable", None), bit) for node, bit in self._bits.items())
        self._leaves = {leaf: bit for leaf, bit in leaves if isinstance(leaf, nn.Parameter)}
        self._sources = {node: bit for node, bit in self._bits.items() if not self._inputs[node]}
        # `_earlier` maps each operation to itself and all operations that ran before it.
        operations = sorted(self._bits.keys() - self._sources.keys(), key=compat.sequence_number)
        earlier = accumulate((self._bits[node] for node in operations), operator.or_)
        self._earlier = defaultdict(int, zip(operations, earlier, strict=True))
        self.sums = [node for node in order if node.name().startswith("AddBackward")]
        self.calls = {
            module: ModuleCall(self._nodes_between(first, last), last, *rest)
            for module, [(first, last, *rest), *again] in module_calls.items()
            if not again
        }

    def bit(self, node: Any) -> int:
        """Return the bit set that contains only `node`."""
        return self._bits[node]

    def parameters(self, nodes: int) -> frozenset[Tensor]:
        """Return the parameters whose leaf nodes are in the bit set `nodes`."""
        return frozenset(leaf for leaf, bit in self._leaves.items() if bit & nodes)

    def branch(self, sum_node: Any) -> int:
        """Return the bit set of the nodes in an addition's residual branch, or 0 if it has none.

        A term is a residual branch if it contains a weight matrix and forks from the other term,
        the skip connection, which must have no parameters of its own.
        """
        terms = [node for node, _ in sum_node.next_functions]
        for skip, branch in (terms, terms[::-1]) if len(terms) == 2 else ():
            nodes = self._nodes_between(skip, branch)
            has_matrix = any(p.dim() > 1 for p in self.parameters(nodes))
            forks = self._ancestors[skip] & self._ancestors[branch]
            if (
                forks
                and has_matrix
                and not self.parameters(self._ancestors[skip] & ~self._ancestors[branch])
            ):
                return nodes
        return 0

    def is_read_elsewhere(self, parts: Collection[Any], last: nn.Module) -> bool:
        """Return whether a block's parameters or intermediate results are used outside the block.

        `parts` has the block's modules and parameters. The output of its module `last` is the only
        way by which anything computed from those parameters may leave.
        """
        parameter_nodes = sum(bit for leaf, bit in self._leaves.items() if leaf in parts)
        end = self.calls[last].output
        before = self._ancestors[end]
        return any(
            self._readers[node] & ~before
            for node, bit in self._bits.items()
            if bit & before and self._ancestors[node] & parameter_nodes and node is not end
        )

    def _nodes_between(self, first: Any, last: Any) -> int:
        """Return the bit set of the nodes that lead to `last` and come after `first`.

        It includes `last` and the leaves that these nodes read. It excludes all that was computed
        before `first`, as an encoder is before the decoder's layers.
        """
        nodes: int = self._ancestors[last] & ~self._ancestors[first] & ~self._earlier[first]
        unread = sum(bit for leaf, bit in self._sources.items() if not self._readers[leaf] & nodes)
        return nodes & ~(unread & ~self._bits.get(last, 0))


def _record_calls(run: Runner, probe: Any) -> tuple[dict[nn.Module, list[Any]], list[Any]]:
    """Run the model on `probe` with gradients on, and record every call of every module.

    Returns:
        The calls of each module, and the model's output tensors. A call is its
        input's node, its output's node, a stand-in that passes the input on, and the pair of their
        shapes. All these are None unless the input and the output are tensors.
    """
    calls: dict[nn.Module, list[Any]] = defaultdict(list)
    entered: dict[nn.Module, Any] = {}
    results: list[tuple[list[Any], Tensor, int]] = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        """Note the autograd node of a module's input, before an in-place write can change it."""
        x = only_input(args, kwargs) if args or kwargs else None
        entered[module] = getattr(x, "grad_fn", None)

    def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Record a module's finished call, and the version counter of its output."""
        x = only_input(args, kwargs) if args or kwargs else None
        y, *others = output if type(output) is tuple and output else (output,)
        if not isinstance(x, Tensor) or not isinstance(y, Tensor):
            calls[module].append((None, None, None, (None, None)))
            return
        nones = len(others) if type(output) is tuple else None
        pass_through = StandIn(nones=nones, plain=len(args) == 1 and not kwargs)
        calls[module].append([entered[module], y.grad_fn, pass_through, (x.shape, y.shape)])
        results.append((calls[module][-1], y, compat.version(y)))

    def follow_input(_: nn.Module, args: Any) -> Any:
        """Put the model's input in the graph, since it may be the first skip connection."""
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            return args[0].detach().requires_grad_().clone(), *args[1:]
        return args

    with tentatively(run.model), torch.enable_grad():
        run.model.register_forward_pre_hook(follow_input)
        for parameter in run.model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        for module in run.model.modules():
            module.register_forward_pre_hook(enter, with_kwargs=True)
            module.register_forward_hook(leave, with_kwargs=True)
        outputs = tensors(run(probe))
    for call, y, version in results:
        # The output was later written in place. Through `nn.Identity`, that would change the input.
        if compat.version(y) != version:
            call[2] = replace(call[2], plain=False)
    return calls, outputs
