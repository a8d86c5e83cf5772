"""The autograd graph of one run, and which part of it each module made.

A set of nodes is an integer, with one bit for each.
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
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.replacement.stand_ins import StandIn
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors


@dataclass(frozen=True)
class Call:
    nodes: int  # between its first input and its first output
    output: Any  # the node of that
    passing: StandIn | None  # that gives its input, in the form of its output
    shapes: tuple[Any, Any]  # of its input and its output

    @property
    def stand_in(self) -> StandIn | None:
        return self.passing if self.shapes[0] == self.shapes[1] else None


class Flow:
    def __init__(self, run: Runner, probe: Any) -> None:
        self.model = run.model
        self.names = {module: name for name, module in run.model.named_modules()}
        seen, ends = _watched(run, probe)
        self._inputs: dict[Any, list[Any]] = {}
        while ends:
            if (node := ends.pop()) is not None and node not in self._inputs:
                self._inputs[node] = [n for n, _ in node.next_functions if n is not None]
                ends += self._inputs[node]
        order = list(TopologicalSorter(self._inputs).static_order())
        self._bits = {node: 1 << place for place, node in enumerate(order)}
        self._ancestors: dict[Any, int] = defaultdict(int)  # each one included
        self._readers: dict[Any, int] = defaultdict(int)
        for node in order:
            self._ancestors[node] = self._bits[node]
            for source in self._inputs[node]:
                self._ancestors[node] |= self._ancestors[source]
                self._readers[source] |= self._bits[node]
        leaves = ((getattr(node, "variable", None), bit) for node, bit in self._bits.items())
        self._leaves = {leaf: bit for leaf, bit in leaves if isinstance(leaf, nn.Parameter)}
        self._sources = {node: bit for node, bit in self._bits.items() if not self._inputs[node]}
        made = sorted(self._bits.keys() - self._sources.keys(), key=compat.sequence_number)
        earlier = accumulate((self._bits[node] for node in made), operator.or_)
        self._earlier = defaultdict(int, zip(made, earlier, strict=True))
        self.sums = [node for node in order if node.name().startswith("AddBackward")]
        # Of the modules that ran once, in the order in which they finished.
        self.calls = {
            module: Call(self._between(first, last), last, *rest)
            for module, [(first, last, *rest), *again] in seen.items()
            if not again
        }

    def bit(self, node: Any) -> int:
        return self._bits[node]

    def parameters(self, nodes: int) -> frozenset[Tensor]:
        return frozenset(leaf for leaf, bit in self._leaves.items() if bit & nodes)

    def branch(self, total: Any) -> int:
        """The nodes of a sum's residual branch, if its other term has no weights of its own."""
        terms = [node for node, _ in total.next_functions]
        for skip, branch in (terms, terms[::-1]) if len(terms) == 2 else ():
            nodes = self._between(skip, branch)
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
        """Whether anything made from the parameters among `parts` leaves other than by `last`."""
        own = sum(bit for leaf, bit in self._leaves.items() if leaf in parts)
        end = self.calls[last].output
        before = self._ancestors[end]
        return any(
            self._readers[node] & ~before
            for node, bit in self._bits.items()
            if bit & before and self._ancestors[node] & own and node is not end
        )

    def _between(self, first: Any, last: Any) -> int:
        """Less what was computed before `first`, as an encoder is before the decoder's layers."""
        nodes: int = self._ancestors[last] & ~self._ancestors[first] & ~self._earlier[first]
        unread = sum(bit for leaf, bit in self._sources.items() if not self._readers[leaf] & nodes)
        return nodes & ~(unread & ~self._bits.get(last, 0))


def _watched(run: Runner, probe: Any) -> tuple[dict[nn.Module, list[Any]], list[Any]]:
    """Each module's calls, and the nodes of the model's outputs."""
    calls: dict[nn.Module, list[Any]] = defaultdict(list)
    entered: dict[nn.Module, Any] = {}
    results: list[tuple[list[Any], Tensor, int]] = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        x = only_input(args, kwargs) if args or kwargs else None
        entered[module] = getattr(x, "grad_fn", None)  # which a write in place would change

    def leave(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        x = only_input(args, kwargs) if args or kwargs else None
        y, *others = output if type(output) is tuple and output else (output,)
        if not isinstance(x, Tensor) or not isinstance(y, Tensor):
            calls[module].append((None, None, None, (None, None)))
            return
        nones = len(others) if type(output) is tuple else None
        passing = StandIn(nones=nones, plain=len(args) == 1 and not kwargs)
        calls[module].append([entered[module], y.grad_fn, passing, (x.shape, y.shape)])
        results.append((calls[module][-1], y, compat.version(y)))

    def follow_input(_: nn.Module, args: Any) -> Any:
        """The first block's skip connection may be the input itself."""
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
        ends = [y.grad_fn for y in tensors(run(probe))]
    for call, y, version in results:
        if compat.version(y) != version:  # through `nn.Identity`, that write would reach the input
            call[2] = replace(call[2], plain=False)
    return calls, ends
