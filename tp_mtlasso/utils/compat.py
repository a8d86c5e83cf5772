"""Wrappers for the private names of torch, Torch-Pruning and transformers that the package needs.

No other file uses a private name of another package. Each name has a test that fails if a new
release changes it.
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
ChannelNorm = _NormBase  # The base class of both BatchNorm and InstanceNorm.
Convolution = _ConvNd
OutputOperation = tp.ops._OutputOp
# These attributes of a transformers configuration select the attention and the experts' kernels.
ATTENTION_KERNEL = "_attn_implementation_internal"
EXPERTS_KERNEL = "_experts_implementation_internal"


class DispatchMode(TorchDispatchMode):
    """A context manager whose `__torch_dispatch__` intercepts every operator run inside it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Tell torch not to wrap this mode in its guard against `torch.compile`."""
        return False  # Otherwise torch imports its compiler, which takes seconds.


class DependencyGraph(tp.DependencyGraph):  # type: ignore[misc]
    """Torch-Pruning's dependency graph, with a name lookup and a hook for adding the edges."""

    def name_of(self, part: nn.Module | nn.Parameter) -> str:
        """Return the dotted name of a module or parameter, or "" if the graph has none for it."""
        names = self._param_to_name if isinstance(part, nn.Parameter) else self._module2name
        return str(names.get(part, ""))

    def link(self, nodes: dict[Any, Any], stock: Callable[[dict[Any, Any]], None]) -> None:
        """Add the dependencies between the graph's nodes. Subclasses override this method.

        Args:
            nodes: The node of each module or operation.
            stock: Torch-Pruning's implementation, which is all that runs by default.
        """
        stock(nodes)

    def _build_dependency(self, module2node: dict[Any, Any]) -> None:
        """Route Torch-Pruning's private step that adds the graph's edges through `link`."""
        self.link(module2node, super()._build_dependency)


def share_history(graph: tp.DependencyGraph, history: list[Any]) -> None:
    """Make `graph` append the cuts that it makes to the list `history`."""
    graph._pruning_history = history


def output_shapes(grad_fn: Any) -> list[tuple[int, ...]]:
    """Return the shapes of the outputs of the forward operation behind an autograd node."""
    return [tuple(metadata.shape) for metadata in grad_fn._input_metadata]


def sequence_number(grad_fn: Any) -> int:
    """Return an autograd node's sequence number, which rises with each operation in a thread."""
    return int(grad_fn._sequence_nr())


def saved_argument(grad_fn: Any, name: str) -> Any:
    """Return the argument `name`, such as "dim", that an autograd node saved for backward."""
    return getattr(grad_fn, f"_saved_{name}")


def takes_generator(operator: Any) -> bool:
    """Return whether any overload of `operator`, such as `aten.rand`, takes a `generator`."""
    return any(a.name == "generator" for s in operator._schemas.values() for a in s.arguments)


def arguments_of(overload: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the positional and keyword arguments of a call to an ATen operator, by name."""
    return dict(zip((a.name for a in overload._schema.arguments), args, strict=False)) | kwargs


def version(tensor: Tensor) -> int:
    """Return the tensor's version counter, which rises with each in-place write to its memory."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that `tensor` is a view of, or None if it is not a view."""
    return tensor._base


def has_storage(tensor: Tensor) -> bool:
    """Return whether `tensor` has an ordinary storage. A sparse tensor, for example, has none."""
    return torch._C._has_storage(tensor)


def padding_of(convolution: _ConvNd, axis: int) -> tuple[int, int]:
    """Return a convolution's padding at the start and at the end of one spatial axis.

    This also works for `padding="same"`, where the two may differ.
    """
    end, start = convolution._reversed_padding_repeated_twice[::-1][2 * axis : 2 * axis + 2]
    return start, end


def flat_weights(recurrent: nn.RNNBase) -> list[Any]:
    """Return the internal list in which a recurrent layer also keeps its weights."""
    return recurrent._flat_weights


def non_persistent_buffers(module: nn.Module) -> set[str]:
    """Return the names of the module's direct buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    """Return whether a forward, pre-forward or backward hook is registered on `module` itself."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def unwrap_compiled(model: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` wrapped, or `model` if it is not a wrapper."""
    return getattr(model, "_orig_mod", model)


def is_compiled(module: nn.Module) -> bool:
    """Return whether `module` came from `torch.compile`, or was compiled with `.compile()`."""
    return type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None


def has_cpu_bfloat16() -> bool:
    """Return whether the processor multiplies bfloat16 numbers with instructions of its own."""
    return bool(torch.cpu._is_avx512_bf16_supported())
