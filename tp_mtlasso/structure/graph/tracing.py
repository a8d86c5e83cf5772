"""Code that builds Torch-Pruning's dependency graph, whatever state the model is in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.errors import ModelError
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.replacement.experts import is_stack_of_experts
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.graph.adapters import (
    Adapter,
    find_adapter,
    forget_discoveries,
    pruning_functions,
)
from tp_mtlasso.structure.graph.cutting import (
    JointNormPruner,
    find_replacement_pruner,
    is_joint_norm,
)
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.process import suppressing_warnings
from tp_mtlasso.utils.trees import tensors

Node = Any  # This is Torch-Pruning's graph node, which has no type annotations.

# An adapter is checked against its layer's real output at this many positions.
_CHECKED_POSITIONS = 13
# The relative error allowed in that check is loose enough for TensorFloat-32, which GPUs use for
# convolutions by default.
_ADAPTER_TOLERANCE = 5e-3


@dataclass(frozen=True)
class TraceOptions:
    """The arguments that are passed on to Torch-Pruning for tracing.

    Attributes:
        output_transform: A function of the model's output, whose tensors count as outputs too.
        customized_pruners: The user's pruning functions, by layer type or layer.
        unwrapped_parameters: Bare parameters, each with the axis along which it is cut.
    """

    output_transform: Callable[[Any], Any] | None = None
    customized_pruners: Mapping[Any, Any] = field(default_factory=dict)
    unwrapped_parameters: Iterable[tuple[nn.Parameter, int]] = ()


class _Opaque(torch.autograd.Function):
    """An autograd function that makes a whole layer one node of the graph.

    The layer then has its node even if it is frozen, or followed by an in-place operation.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, *parents: Tensor) -> Tensor:
        """Return a copy of `output` that autograd records as computed from `parents`."""
        return output.clone()


class Trace(compat.DependencyGraph):
    """The dependency graph of one forward pass, with what each layer did during that pass.

    A *matrix layer* is one with an adapter, such as a linear layer or a convolution.

    Attributes:
        calls: How often each matrix layer was called, in the order of the first calls.
        macs: The multiply-accumulates of each matrix layer, for the whole example batch.
        packed_macs: The same for modules with fused kernels: recurrent layers and stacked experts.
        shapes: The input and output shape of each call of each matrix layer.
        irregular: The layers that compute more than their adapter describes, and the norms that
            take further arguments or do not map a tensor to a tensor.
        shared: The parameters that are tied, or used outside the call of their own layer.
    """

    def __init__(self, run: Runner, example: Any, options: TraceOptions) -> None:
        """Trace the model on the batch `example`, and leave the model as it was.

        Raises:
            ModelError: If the model cannot be traced.
        """
        super().__init__()
        self.calls: Counter[nn.Module] = Counter()
        self.macs: Counter[nn.Module] = Counter()
        self.packed_macs: Counter[nn.Module] = Counter()
        self.shapes: dict[nn.Module, list[tuple[torch.Size, torch.Size]]] = defaultdict(list)
        self.irregular: set[nn.Module] = set()
        self._replacement_pruners: dict[Any, Any] = {}
        model = run.model
        forget_discoveries(model)
        norms = {type(m): JointNormPruner() for m in model.modules() if is_joint_norm(m)}
        with tentatively(model), torch.enable_grad(), suppressing_warnings():
            for parameter in model.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
            for module in model.modules():
                if isinstance(module, nn.RNNBase) or is_stack_of_experts(module):
                    module.register_forward_pre_hook(self._record_packed_macs)
                is_norm = is_joint_norm(module) or isinstance(module, compat.ChannelNorm)
                if find_adapter(module) or is_norm or isinstance(module, nn.PReLU):
                    module.register_forward_hook(self._observe_layer, with_kwargs=True)
            self.build_dependency(
                model,
                example,
                forward_fn=lambda _, batch: run_and_check(run, batch),
                output_transform=lambda output: _clone_outputs(output, options.output_transform),
                unwrapped_parameters=list(options.unwrapped_parameters),
                customized_pruners={
                    **pruning_functions(model),
                    **norms,
                    **options.customized_pruners,
                },
                verbose=False,
            )
        self.shared = self._find_shared_parameters()

    def name(self, node: Node) -> str:
        """Return the qualified name of the node's module or parameter, or else its operation's."""
        return self.name_of(node.module) or operation_name(node)

    def nodes(self) -> list[Node]:
        """Return all nodes of the graph: layers, bare parameters and operations."""
        return list(self.module2node.values())

    def get_pruner_of_module(self, module: Any) -> Any:
        """Return the pruning function for `module`: a corrected one, or else Torch-Pruning's."""
        return self._replacement_pruners.get(module) or super().get_pruner_of_module(module)

    def is_in_channel_pruning_fn(self, fn: Any) -> bool:
        """Return whether `fn`, a bound method of a pruning function, cuts input channels."""
        return bool(fn == fn.__self__.prune_in_channels)

    def is_out_channel_pruning_fn(self, fn: Any) -> bool:
        """Return whether `fn`, a bound method of a pruning function, cuts output channels."""
        return bool(fn == fn.__self__.prune_out_channels)

    def _observe_layer(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """Record one call of a layer as a forward hook, and return its output as one graph node.

        If the call does not map one tensor to one tensor, the layer is marked irregular and its
        output is returned unchanged.

        Raises:
            ModelError: If an `nn.Linear` returns something other than a tensor.
        """
        x = only_input(args, kwargs)
        if isinstance(module, nn.Linear) and not isinstance(output, Tensor):
            raise ModelError(
                f"{type(module).__name__} is an nn.Linear that does not return a plain tensor, "
                "which Torch-Pruning cannot trace. Rewrite it as a module that contains an "
                "nn.Linear."
            )
        if not isinstance(output, Tensor) or not isinstance(x, Tensor):
            self.irregular.add(module)
            return output
        if (adapter := find_adapter(module)) is not None:
            with torch.no_grad():
                self._record_call(module, adapter, x, output)
        elif is_joint_norm(module) and len(args) + len(kwargs) > 1:
            self.irregular.add(module)  # The norm also takes a gate, or a residual to add.
            return output
        # The anchor makes autograd record the node even if the input needs no gradient.
        anchor = torch.zeros((), requires_grad=True, device="cpu")
        return _Opaque.apply(output.detach(), x.clone(), anchor)

    def _record_call(self, layer: nn.Module, adapter: Adapter, x: Tensor, y: Tensor) -> None:
        """Record the shapes and MACs of one call of `layer`, with input `x` and output `y`.

        The layer is marked irregular if `y` is not what its adapter predicts.
        """
        transposed = getattr(layer, "transposed", False)
        self.calls[layer] += 1
        self.shapes[layer].append((x.shape, y.shape))
        self.macs[layer] += (
            adapter.positions(layer, x if transposed else y).numel() * adapter.weight(layer).numel()
        )
        if not _matches_adapter(layer, adapter, x, y):
            self.irregular.add(layer)

    def _record_packed_macs(self, module: nn.Module, args: Any) -> None:
        """Add the MACs of one call of a recurrent layer or of stacked experts, as a pre-hook."""
        weights = [parameter for parameter in module.parameters() if parameter.dim() > 1]
        if isinstance(module, nn.RNNBase) and args:
            steps = tensors(args)[0].shape[:-1].numel()
            self.packed_macs[module] += steps * sum(weight.numel() for weight in weights)
        elif routes := [t.numel() for t in tensors(args) if not t.is_floating_point()]:
            self.packed_macs[module] += routes[0] * sum(
                w[0].numel() for w in weights if w.dim() == 3
            )

    def link(self, nodes: dict[Any, Node], stock: Callable[[dict[Any, Node]], None]) -> None:
        """Add the dependencies between `nodes`, with corrected pruning functions.

        `stock` is Torch-Pruning's own method for adding them. Its index mappings are turned off.
        """
        self._replacement_pruners = {
            module: find_replacement_pruner(module, reads_layer=bool(node.inputs))
            for module, node in nodes.items()
            if type(module) not in self.CUSTOMIZED_PRUNERS
        }
        stock(nodes)
        # Torch-Pruning guesses offsets and strides from the layers nearby, sometimes wrongly or in
        # an endless loop. `channels.py` reads them from the tensors' shapes instead, and marking
        # every operation as elementwise turns the guessing off.
        for node in nodes.values():
            if operation_name(node):
                node.type = tp.ops.OPTYPE.ELEMENTWISE

    def _find_shared_parameters(self) -> set[Tensor]:
        """Return the parameters that are tied, or used outside the call of their own layer."""
        owners = Counter(p for m in self.model.modules() for p in m.parameters(recurse=False))
        shared: set[Tensor] = {parameter for parameter, count in owners.items() if count > 1}
        for node in self.nodes():
            for parent, _ in getattr(node.grad_fn, "next_functions", ()):
                if hasattr(parent, "variable") and parent.variable not in self.module2node:
                    shared.add(parent.variable)
        return shared


def saving_shapes() -> AbstractContextManager[None]:
    """Return a context in which autograd saves only the shapes of tensors, not their values.

    A trace is never differentiated, so one that is made in this context need keep no activations.
    """

    def shape_only(tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape) if compat.has_storage(tensor) else tensor

    return torch.autograd.graph.saved_tensors_hooks(shape_only, lambda tensor: tensor)


def operation_name(node: Node) -> str:
    """Return autograd's name for the operation at `node`, such as "Add".

    The name is "Output" for an output of the model, and empty for a layer or a bare parameter.
    """
    if type(node.module).__module__ != tp.ops.__name__:
        return ""
    if isinstance(node.module, compat.OutputOperation):
        return "Output"
    return str(node.grad_fn.name()).partition("Backward")[0]


def shape_of(node: Node, output: int = 0) -> tuple[int, ...]:
    """Return the shape of the tensor that `node` computes, or of its result number `output`."""
    return compat.output_shapes(node.grad_fn)[output]


def find_weight(node: Node) -> Tensor | None:
    """Return the parameter by which the operation at `node` multiplies, outside any layer.

    The result is None unless `node` is a matrix product or a convolution whose second operand is
    computed from parameters alone. If there are several, the largest is returned.
    """
    place = {"Mm": 1, "Convolution": 1, "Addmm": 2}.get(operation_name(node))
    pending = [] if place is None else [node.grad_fn.next_functions[place][0]]
    seen, found = set(), []
    while pending:
        if (step := pending.pop()) is None or step in seen:
            continue
        if step.name().startswith(_Opaque.__name__):
            return None
        seen.add(step)
        found += [step.variable] if hasattr(step, "variable") else []
        pending += [parent for parent, _ in step.next_functions]
    return max(found, key=Tensor.numel, default=None)


def _clone_outputs(output: Any, transform: Callable[[Any], Any] | None) -> list[Tensor]:
    """Return clones of the model's differentiable outputs, including those that `transform` gives.

    Cloning gives each output a graph node of its own, which shows the layers that produce outputs.

    Raises:
        ModelError: If no output requires a gradient.
    """
    outputs = tensors(output) + (tensors(transform(output)) if transform else [])
    clones = [tensor.clone() for tensor in outputs if tensor.requires_grad]
    if not clones:
        raise ModelError(
            "No output of the model depends on its parameters through autograd, so it cannot be "
            "traced. Remove `no_grad` or `detach` from its forward, or pass a `forward_fn` that "
            "returns its floating-point scores."
        )
    return clones


def _matches_adapter(layer: nn.Module, adapter: Adapter, x: Tensor, y: Tensor) -> bool:
    """Return whether the layer's output `y` on input `x` is what `adapter` predicts.

    The prediction is features times matrix plus bias, and is compared at a few positions. A weight
    that is not a plain parameter never matches.
    """
    if not isinstance(adapter.weight(layer), nn.Parameter):
        return False
    positions = adapter.positions(layer, y)
    if positions.numel() == 0:
        return True
    rows = (
        torch.linspace(
            0, positions.numel() - 1, _CHECKED_POSITIONS, dtype=torch.float64, device="cpu"
        )
        .long()
        .to(y.device)
    )
    try:
        expected = adapter.predict(layer, x, positions, rows)
        if (intercept := adapter.intercept(layer)) is not None:
            expected = expected + intercept
        error = (adapter.outputs(layer, y, rows) - expected).norm()
    except (RuntimeError, IndexError):
        return False
    return not error > _ADAPTER_TOLERANCE * expected.norm()
