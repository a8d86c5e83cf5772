"""The private names of torch, Torch-Pruning and transformers that the package needs.

No other file uses one, and each has a test that fails if a new release changes it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils._python_dispatch import TorchDispatchMode

BatchNorm = _BatchNorm
InstanceNorm = _InstanceNorm
ChannelNorm = _NormBase  # either of those
Convolution = _ConvNd
OutputOperation = tp.ops._OutputOp
ATTENTION_KERNEL = "_attn_implementation_internal"  # of a transformers configuration
EXPERTS_KERNEL = "_experts_implementation_internal"


class DispatchMode(TorchDispatchMode):
    """Sees every operator that runs inside it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the compiler is imported, which takes seconds


class DependencyGraph(tp.DependencyGraph):  # type: ignore[misc]
    """Torch-Pruning's graph, with the names of its parts and a say in how they are linked."""

    def name_of(self, part: nn.Module | nn.Parameter) -> str:
        names = self._param_to_name if isinstance(part, nn.Parameter) else self._module2name
        return str(names.get(part, ""))

    def link(self, nodes: dict[Any, Any], stock: Callable[[dict[Any, Any]], None]) -> None:
        """Add the dependencies between `nodes`, which is what `stock` does."""
        stock(nodes)

    def _build_dependency(self, module2node: dict[Any, Any]) -> None:
        self.link(module2node, super()._build_dependency)


def share_history(graph: tp.DependencyGraph, history: list[Any]) -> None:
    """Make `graph` record its cuts in `history`."""
    graph._pruning_history = history


def output_shapes(grad_fn: Any) -> list[tuple[int, ...]]:
    """The shapes of the results of the operation that `grad_fn` differentiates."""
    return [tuple(metadata.shape) for metadata in grad_fn._input_metadata]


def sequence_number(grad_fn: Any) -> int:
    """It rises with each operation that a thread runs."""
    return int(grad_fn._sequence_nr())


def saved(grad_fn: Any, name: str) -> Any:
    """An argument that the operation has kept for its backward pass, such as "dim"."""
    return getattr(grad_fn, f"_saved_{name}")


def takes_generator(operator: Any) -> bool:
    """Whether any overload of `operator`, such as `aten.rand`, does."""
    return any(a.name == "generator" for s in operator._schemas.values() for a in s.arguments)


def arguments_of(overload: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those given to an operator, by name."""
    return dict(zip((a.name for a in overload._schema.arguments), args, strict=False)) | kwargs


def version(tensor: Tensor) -> int:
    """A count that rises with each write to the tensor's memory."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def padding_of(convolution: _ConvNd, axis: int) -> tuple[int, int]:
    """The padding at the start and at the end of one spatial axis, also for padding="same"."""
    end, start = convolution._reversed_padding_repeated_twice[::-1][2 * axis : 2 * axis + 2]
    return start, end


def flat_weights(recurrent: nn.RNNBase) -> list[Any]:
    """The list in which a recurrent layer holds its weights a second time."""
    return recurrent._flat_weights


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or `model` itself."""
    return getattr(model, "_orig_mod", model)


def is_compiled(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None
