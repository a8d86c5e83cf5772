"""A simulated accelerator: it computes on the CPU, and refuses what CUDA refuses.

Its tensors are plain ones on torch's spare device type, so views, `.data` and autograd are torch's
own. As on CUDA, a kernel that meets a bad index or probability trips an assert, and all later calls
fail. `install` cannot be undone: call it in a process of its own. Unlike CUDA, it unties shared
parameters in `Module.to`, and has no kernels for recurrent layers.
"""

import functools
import re

import torch
from torch import Tensor
from torch.utils import backend_registration

DEVICE = "simulated:0"
IS_POSSIBLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = ("index", "index_put_", "_index_put_impl_")
# These have no kernel of the CPU's own, yet do not reduce to operators that have one.
_COMPOSITES = ["copy_", "convolution", "convolution_backward"]
# What the CPU's kernels say of values, which CUDA's can only check on the device.
_ASSERTED = re.compile(
    r"out of (DATA )?bounds|index out of range|out of range: tried|invalid max index"
    r"|probability tensor|p_in >= 0|between 0 and 1|Number of elements of source"
)

tripped_asserts = []  # a test clears this in place of starting a new process


@functools.cache
def install():
    backend_registration._setup_privateuseone_for_python_backend("simulated")
    torch.simulated.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    # The device has no allocator, which copying or moving a storage would ask for.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda s: _lent(clone(s.host)) if hasattr(s, "host") else clone(s)
    torch.UntypedStorage.to = lambda s, *, device: s.cpu() if device.type == "cpu" else _lent(s)
    library = torch.library.Library("aten", "IMPL")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    for name in [n.removeprefix("aten::") for n in names if n.startswith("aten::")] + _COMPOSITES:
        base, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        if op.is_view or base == "set_":  # these touch no values
            library.impl(op, functools.partial(op.redispatch, _CPU_KERNEL), "PrivateUse1")
        else:
            library.impl(op, functools.partial(_compute, op), "PrivateUse1")
    return library  # the cache keeps it, and so the kernels, alive


def _compute(op, *args, **keywords):
    if tripped_asserts:
        raise RuntimeError(f"device-side assert triggered: {tripped_asserts[0]}")
    originals = {}

    def to_host(value):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{op}: a CPU generator cannot draw on the device")
        if not isinstance(value, Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if value.is_cpu:
            _check(op, value, args, keywords)
        host = value if value.is_cpu else _on_host(value)
        originals[id(host)] = value
        return host

    def to_device(value):
        if not isinstance(value, Tensor):
            return value
        if (given := originals.get(id(value))) is None:
            return _point(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        return given if _layout(given) == _layout(value) else _point(given, value)  # it was resized

    hosted = _map(to_host, args), {key: _map(to_host, value) for key, value in keywords.items()}
    # Python numbers arrive as such even where the schema has a tensor.
    is_bare = any(isinstance(args[place], int | float) for place in _tensor_places(op))
    try:
        return _map(to_device, (op.overloadpacket if is_bare else op)(*hosted[0], **hosted[1]))
    except (IndexError, RuntimeError) as error:
        if _ASSERTED.search(str(error)):
            tripped_asserts.append(f"{op}: {error}")
        raise


def _check(op, stray, args, keywords):
    """A CPU tensor may take part in a copy, as an advanced index, or as a scalar that is read."""
    name = op.overloadpacket.__name__
    is_index = name in _INDEXING and any(stray is index for index in args[1])
    takes_scalars = torch.Tag.pointwise in op.tags or name in _INDEXING or "fill" in name
    is_written = stray is (args[0] if name.endswith("_") else keywords.get("out"))
    if not (name == "copy_" or is_index or (stray.ndim == 0 and takes_scalars and not is_written)):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")


@functools.cache
def _tensor_places(op):
    arguments = enumerate(op._schema.arguments)
    return [place for place, a in arguments if str(a.type) == "Tensor" and not a.kwarg_only]


def _map(function, value):
    if isinstance(value, tuple | list):
        return type(value)([_map(function, item) for item in value])
    return function(value)


def _on_host(tensor):
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if tensor.numel() == 0:
        return host.new_empty_strided(tensor.shape, tensor.stride())
    return host.set_(tensor.untyped_storage().host, *_layout(tensor))


def _point(tensor, host):
    """Make `tensor`, which is on the device, a view of the memory of `host`."""
    point = torch.ops.aten.set_.source_Storage_storage_offset
    return point.redispatch(_CPU_KERNEL, tensor, _lent(host.untyped_storage()), *_layout(host))


def _lent(memory):
    address, size = memory.data_ptr(), memory.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(DEVICE), size)
    storage.host = memory  # freed with the last tensor that views it
    return storage


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()
