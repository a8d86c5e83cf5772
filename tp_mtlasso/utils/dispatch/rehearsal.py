"""Keeping a failed experiment from ending all work on an accelerator.

A CUDA kernel that meets an index out of range does not raise an exception that can be caught. It
trips a device-side assert, after which every call on that device fails until the process ends. The
CPU's kernels make the same checks and raise, so such operators are rehearsed on the CPU first.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import map_tensors, tensors

# These operators check only indices and masks, so their other values need not be copied.
_CHECKING_INDICES = frozenset(
    {
        *("index", "index_select", "gather", "take", "take_along_dim"),
        *("embedding", "embedding_renorm", "embedding_bag", "embedding_bag_forward_only"),
        *("index_put", "index_put_impl", "index_add", "index_copy", "index_fill", "index_reduce"),
        *("put", "scatter", "scatter_add", "scatter_reduce", "masked_scatter", "one_hot"),
        *("max_unpool2d", "max_unpool3d", "repeat_interleave"),
        *("nll_loss_forward", "nll_loss2d_forward", "cross_entropy_loss", "multi_margin_loss"),
    }
)
# These check probabilities or conditions, which a trial's rescaling can make invalid.
_CHECKING_VALUES = frozenset(
    {"multinomial", "bernoulli", "poisson", "binary_cross_entropy", "assert_async"}
)


def raising_device_asserts() -> AbstractContextManager[Any]:
    """Return a context in which an operator that would trip a device-side assert raises instead.

    The context covers torch's built-in operators, and costs nothing until an accelerator is in use.
    """
    if not _is_accelerator_in_use():
        return nullcontext()
    return _Rehearsal()  # type: ignore[no-untyped-call]


def _is_accelerator_in_use() -> bool:
    """Return whether this process has initialised an accelerator, such as a CUDA device."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return False
    backend = torch.get_device_module(device)
    return hasattr(backend, "is_initialized") and bool(backend.is_initialized())


class _Rehearsal(compat.DispatchMode):
    """A dispatch mode that first tries on the CPU each operator that may assert on the device."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run the operator `func`, first on the CPU if it could trip a device-side assert."""
        kwargs = kwargs or {}
        if _may_assert(func) and _is_on_accelerator((args, kwargs)):
            with suppress(NotImplementedError):  # The CPU may have no kernel for this dtype.
                _rehearse(func, args, kwargs)
        return func(*args, **kwargs)


def _base_name(func: Any) -> str:
    """Return the name that an operator shares with its in-place and internal variants."""
    return str(func.overloadpacket.__name__).strip("_")


def _may_assert(func: Any) -> bool:
    """Return whether the operator `func` checks its inputs with a device-side assert."""
    if getattr(func, "namespace", None) != "aten":
        return False
    return (name := _base_name(func)) in _CHECKING_INDICES or name in _CHECKING_VALUES


def _is_on_accelerator(arguments: Any) -> bool:
    """Return whether `arguments` has a tensor on an accelerator, and none sparse or nested."""
    operands = tensors(arguments)
    is_plain = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in operands)
    return is_plain and any(not tensor.is_cpu and not tensor.is_meta for tensor in operands)


def _rehearse(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Run the operator `func` on CPU substitutes for its tensors, so that invalid inputs raise.

    The real tensors and the shared random generators are left unchanged.
    """
    needs_values = _base_name(func) in _CHECKING_VALUES
    written = args[0] if func.overloadpacket.__name__.endswith("_") else kwargs.get("out")

    def to_cpu_substitute(tensor: Tensor) -> Tensor:
        """Return a CPU copy of `tensor`, or zeros of its shape if its values are not checked."""
        if needs_values or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.detach().to("cpu", copy=True)
        # An expanded zero takes no memory, however large a table is, but cannot be written to.
        zero = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        return zero.contiguous() if tensor is written else zero

    args, kwargs = map_tensors(to_cpu_substitute, (args, kwargs))
    if compat.takes_generator(func.overloadpacket):  # No shared generator may advance.
        kwargs["generator"] = torch.Generator()
    func(*args, **kwargs)
