"""Save and load extra state: whatever a state dict contains besides parameters and buffers.

It is stored as JSON that refers to tensors in the same file, so that loading unpickles nothing. A
value of a type that JSON lacks is written as `{"tuple": [...]}`, `{"tensor": key}` and so on.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tp_mtlasso.errors import FileError, ModelError, first_line
from tp_mtlasso.model.calling import device_of
from tp_mtlasso.model.state import named_state

# In a state dict, the key of the result of `get_extra_state` ends with this.
_SUFFIX = "_extra_state"
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def encode_extra_state(model: nn.Module) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the extra state as JSON data by state dict key, and the tensors that it refers to.

    Raises:
        ModelError: The extra state contains an object that only a pickle could store.
    """
    state = dict(named_state(model))
    values: dict[str, Tensor] = {}
    known = set(map(id, state.values()))  # A hook may list a parameter under another key.
    encoded = {
        key: _encode(value, key, values)
        for key, value in model.state_dict(keep_vars=True).items()
        if key not in state and (key.endswith(_SUFFIX) or id(value) not in known)
    }
    return encoded, values


def install_extra_state(
    model: nn.Module, encoded: Mapping[str, Any], values: Mapping[str, Tensor]
) -> None:
    """Decode saved extra state and load it into `model`, with its tensors on the model's device.

    Args:
        encoded: The JSON data from `encode_extra_state`, by state dict key.
        values: The checkpoint's tensors, to which `encoded` refers.

    Raises:
        FileError: The model rejects the state, or has no place for it.
    """
    device = device_of(model)
    try:
        extra = {key: _decode(value, values, device) for key, value in encoded.items()}
        # A module's own loading code may expect its parameters beside the extra state.
        result = model.load_state_dict(dict(named_state(model)) | extra, strict=False)
    except Exception as error:
        raise FileError(
            f"The model refuses the file's extra state ({first_line(error)}). Build the dense "
            "model as it was built before pruning."
        ) from error
    if refused := [key for key in result.unexpected_keys if key in extra]:
        raise FileError(
            f"The file has the extra state {refused[0]!r}, which the model does not take. Give "
            "that module a `set_extra_state` method."
        )


def modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that define `set_extra_state`, by their key in the state dict."""
    return {
        f"{name}.{_SUFFIX}".removeprefix("."): module
        for name, module in model.named_modules()
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }


@contextmanager
def restoring_extra_state(model: nn.Module) -> Iterator[None]:
    """Restore the extra state of the model's modules if the `with` block raises an exception.

    A snapshot of the model is not enough for this, because it misses changes that are made in
    place.
    """
    before = []
    for module in modules_with_extra_state(model).values():
        with suppress(Exception):  # A model that was just built may have no such state yet.
            before.append((module, copy.deepcopy(module.get_extra_state())))
    try:
        yield
    except BaseException:
        for module, state in before:
            with suppress(Exception):  # The first error is the one to report.
                module.set_extra_state(state)
        raise


def _encode(value: Any, where: str, values: dict[str, Tensor]) -> Any:
    """Return `value` as JSON data, and add any tensors and arrays in it to `values`.

    `where` names the value in the `ModelError` that is raised if its type is not supported.
    """
    kind = type(value)  # Subclasses are not accepted, since they would load as their base class.
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _COLLECTIONS.values():
        return {kind.__name__: [_encode(v, f"{where}[{i}]", values) for i, v in enumerate(value)]}
    if kind in _MAPPINGS.values():
        pairs = [[_encode(x, f"{where}[{k!r}]", values) for x in (k, v)] for k, v in value.items()]
        return {kind.__name__: pairs}
    if kind is torch.dtype:
        return {"dtype": str(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        stored = _store_tensor(torch.from_numpy(np.array(value, order="C")), values)
        return {"array" if kind is np.ndarray else "scalar": stored}
    is_dense = kind in (Tensor, nn.Parameter) and value.layout == torch.strided
    if is_dense and not value.is_quantized and not value.is_meta:
        return {"tensor": _store_tensor(value, values)}
    raise ModelError(
        f"The extra state {where} is a {kind.__name__} that cannot be saved without a pickle. Let "
        "`get_extra_state` return dense tensors, arrays, numbers, strings and None, or lists, "
        "tuples, sets and dicts of those."
    )


def _store_tensor(tensor: Tensor, values: dict[str, Tensor]) -> str:
    """Add a contiguous CPU copy of `tensor` to `values` under a new key, and return that key."""
    key = f".extra.{len(values)}"  # No parameter's name begins with a dot, so this is unique.
    values[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return key


def _decode(encoded: Any, values: Mapping[str, Tensor], device: torch.device) -> Any:
    """Rebuild a value from its JSON encoding, with its tensors from `values` put on `device`."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind]([_decode(item, values, device) for item in content])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]([_decode(x, values, device) for x in pair] for pair in content)
    if kind == "dtype":
        return _DTYPES[content]
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "tensor":
        return values[content].to(device, copy=True)
    array = values[content].numpy()
    return array if kind == "array" else array[()]
