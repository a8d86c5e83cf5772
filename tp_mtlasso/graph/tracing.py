"""Building Torch-Pruning's dependency graph, whatever state the model is in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.errors import ModelError
from tp_mtlasso.graph.adapters import Adapter, find_adapter, pruning_functions
from tp_mtlasso.graph.cutting import JointNormPruner, correction, is_joint_norm
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.replacement.experts import is_stack_of_experts
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.linalg import product
from tp_mtlasso.utils.process import quietly
from tp_mtlasso.utils.trees import tensors

Node = Any  # Torch-Pruning has no type annotations


@dataclass(frozen=True)
class TraceOptions:
    """Torch-Pruning's own arguments for tracing."""

    output_transform: Callable[[Any], Any] | None = None
    customized_pruners: Mapping[Any, Any] = field(default_factory=dict)
    unwrapped_parameters: Iterable[tuple[nn.Parameter, int]] = ()


class _Opaque(torch.autograd.Function):
    """Stands for a whole layer, so that it is one node even if frozen or followed in place."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *parents: Tensor) -> Tensor:
        return output.clone()


class Trace(compat.DependencyGraph):
    """The dependency graph of one run, and what was seen of each matrix layer during it."""

    def __init__(self, run: Runner, example: Any, options: TraceOptions) -> None:
        super().__init__()
        self.calls: Counter[nn.Module] = Counter()  # in the order of their first calls
        self.macs: Counter[nn.Module] = Counter()
        self.packed_macs: Counter[nn.Module] = Counter()  # of fused kernels
        self.shapes: dict[nn.Module, list[tuple[torch.Size, torch.Size]]] = defaultdict(list)
        self.irregular: set[nn.Module] = set()  # layers that do more than their adapter says
        self._corrections: dict[Any, Any] = {}
        model = run.model
        norms = {type(m): JointNormPruner() for m in model.modules() if is_joint_norm(m)}
        with tentatively(model), torch.enable_grad(), quietly():
            for parameter in model.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
            for module in model.modules():
                if isinstance(module, nn.RNNBase) or is_stack_of_experts(module):
                    module.register_forward_pre_hook(self._count_packed)
                is_norm = is_joint_norm(module) or isinstance(module, compat.ChannelNorm)
                if find_adapter(module) or is_norm or isinstance(module, nn.PReLU):
                    module.register_forward_hook(self._watch, with_kwargs=True)
            self.build_dependency(
                model,
                example,
                forward_fn=lambda _, batch: checked_run(run, batch),
                output_transform=lambda output: _ends(output, options.output_transform),
                unwrapped_parameters=list(options.unwrapped_parameters),
                customized_pruners={
                    **pruning_functions(model),
                    **norms,
                    **options.customized_pruners,
                },
                verbose=False,
            )
        self.shared = self._shared_parameters()

    def name(self, node: Node) -> str:
        return self.name_of(node.module) or operation(node)

    def nodes(self) -> list[Node]:
        return list(self.module2node.values())

    def get_pruner_of_module(self, module: Any) -> Any:
        return self._corrections.get(module) or super().get_pruner_of_module(module)

    def is_in_channel_pruning_fn(self, fn: Any) -> bool:
        return bool(fn == fn.__self__.prune_in_channels)

    def is_out_channel_pruning_fn(self, fn: Any) -> bool:
        return bool(fn == fn.__self__.prune_out_channels)

    def _watch(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        x = only_input(args, kwargs)
        if isinstance(module, nn.Linear) and not isinstance(output, Tensor):
            raise ModelError(
                f"{type(module).__name__} is an nn.Linear that returns no plain tensor, which "
                "Torch-Pruning cannot trace. Make it a module that holds an nn.Linear."
            )
        if not isinstance(output, Tensor) or not isinstance(x, Tensor):
            self.irregular.add(module)
            return output
        if (adapter := find_adapter(module)) is not None:
            with torch.no_grad():
                self._count(module, adapter, x, output)
        elif is_joint_norm(module) and len(args) + len(kwargs) > 1:
            self.irregular.add(module)  # it has a gate, or a residual to add
            return output
        anchor = torch.zeros((), requires_grad=True, device="cpu")
        return _Opaque.apply(output.detach(), x.clone(), anchor)

    def _count(self, layer: nn.Module, adapter: Adapter, x: Tensor, y: Tensor) -> None:
        transposed = getattr(layer, "transposed", False)
        self.calls[layer] += 1
        self.shapes[layer].append((x.shape, y.shape))
        self.macs[layer] += (
            adapter.positions(layer, x if transposed else y).numel() * adapter.weight(layer).numel()
        )
        if not _is_as_described(layer, adapter, x, y):
            self.irregular.add(layer)

    def _count_packed(self, module: nn.Module, args: Any) -> None:
        weights = [parameter for parameter in module.parameters() if parameter.dim() > 1]
        if isinstance(module, nn.RNNBase) and args:
            steps = tensors(args)[0].shape[:-1].numel()
            self.packed_macs[module] += steps * sum(weight.numel() for weight in weights)
        elif routes := [t.numel() for t in tensors(args) if not t.is_floating_point()]:
            self.packed_macs[module] += routes[0] * sum(
                w[0].numel() for w in weights if w.dim() == 3
            )

    def link(self, nodes: dict[Any, Node], stock: Callable[[dict[Any, Node]], None]) -> None:
        self._corrections = {
            module: correction(module, reads_layer=bool(node.inputs))
            for module, node in nodes.items()
            if type(module) not in self.CUSTOMIZED_PRUNERS
        }
        stock(nodes)
        # Torch-Pruning guesses offsets and strides from the layers nearby, at times wrongly or
        # without end. `channels.py` reads them from the tensors' shapes, so this turns that off.
        for node in nodes.values():
            if operation(node):
                node.type = tp.ops.OPTYPE.ELEMENTWISE

    def _shared_parameters(self) -> set[Tensor]:
        """Parameters that are tied, or that are used outside the call of their own layer."""
        owners = Counter(p for m in self.model.modules() for p in m.parameters(recurse=False))
        shared: set[Tensor] = {parameter for parameter, count in owners.items() if count > 1}
        for node in self.nodes():
            for parent, _ in getattr(node.grad_fn, "next_functions", ()):
                if hasattr(parent, "variable") and parent.variable not in self.module2node:
                    shared.add(parent.variable)
        return shared


def saving_shapes() -> AbstractContextManager[None]:
    """A trace that is made inside keeps no activations, since it is never differentiated."""

    def shape_only(tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape) if compat.has_storage(tensor) else tensor

    return torch.autograd.graph.saved_tensors_hooks(shape_only, lambda tensor: tensor)


def operation(node: Node) -> str:
    """Autograd's name for the operation at `node`, such as "Add"; empty for a layer."""
    if type(node.module).__module__ != tp.ops.__name__:
        return ""
    if isinstance(node.module, compat.OutputOperation):
        return "Output"
    return str(node.grad_fn.name()).partition("Backward")[0]


def shape_of(node: Node, output: int = 0) -> tuple[int, ...]:
    return compat.output_shapes(node.grad_fn)[output]


def _ends(output: Any, transform: Callable[[Any], Any] | None) -> list[Tensor]:
    """The outputs, each behind a node of its own so that the layers making them can be told."""
    found = tensors(output) + (tensors(transform(output)) if transform else [])
    ends = [tensor.clone() for tensor in found if tensor.requires_grad]
    if not ends:
        raise ModelError(
            "No output of the model depends on its parameters through autograd, so it cannot be "
            "traced. Remove `no_grad` or `detach` from its forward, or pass a `forward_fn` that "
            "returns its floating-point scores."
        )
    return ends


def _is_as_described(layer: nn.Module, adapter: Adapter, x: Tensor, y: Tensor) -> bool:
    """Whether the layer's output really is its features times its matrix, plus its bias."""
    if not isinstance(adapter.weight(layer), nn.Parameter):
        return False
    positions = adapter.positions(layer, y)
    if positions.numel() == 0:
        return True
    rows = (
        torch.linspace(0, positions.numel() - 1, 13, dtype=torch.float64, device="cpu")
        .long()
        .to(y.device)
    )
    try:
        features, matrix = adapter.features(layer, x, positions, rows), adapter.matrix(layer)
        expected = product(features, matrix).transpose(0, 1).flatten(1)
        if (bias := adapter.bias(layer)) is not None:
            expected = expected + bias
        apart = (adapter.outputs(layer, y, rows) - expected).norm()
    except (RuntimeError, IndexError):
        return False
    # Loose enough for TensorFloat-32, which GPUs use for convolutions by default.
    return not apart > 5e-3 * expected.norm()
