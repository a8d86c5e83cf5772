"""Finding a layer's adapter: a built-in one, a registered one, or one found by experiment."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.structure.graph.adapters.base import Adapter, Conv1DAdapter
from tp_mtlasso.structure.graph.adapters.convolution import ConvAdapter
from tp_mtlasso.structure.graph.adapters.discovery import discover_adapter, may_be_matrix_layer
from tp_mtlasso.structure.graph.cutting import NormPruner, is_frozen_norm
from tp_mtlasso.utils import compat


def _qualified_name(kind: type) -> str:
    """Return the name of a class, prefixed by the module that defines it."""
    return f"{kind.__module__}.{kind.__qualname__}"


_TORCH_LAYERS = (nn.Linear, compat.Convolution)
# Types of other libraries are listed by their qualified names, so that they need no import.
_ADAPTERS: dict[type | str, Adapter] = {
    nn.Linear: Adapter(),
    compat.Convolution: ConvAdapter(),
    "transformers.pytorch_utils.Conv1D": Conv1DAdapter(),
}
# What the experiments found for each layer of a library's own class, which may be nothing.
_DISCOVERED: WeakKeyDictionary[nn.Module, Adapter | None] = WeakKeyDictionary()
# The axis on which each such layer's weight takes its inputs. It outlasts the findings above,
# because a layer that has since been cut to a single weight would fit any layout.
_IN_AXES: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def register_adapter(layer_type: type[nn.Module], adapter: Adapter) -> None:
    """Register an adapter, so that layers of a custom type can be pruned and refitted.

    The registration lasts for the whole process, and replaces any earlier one for that type.

    Args:
        layer_type: The class of the layers. Its subclasses use the adapter too, unless they have
            one registered for themselves.
        adapter: An instance of an `Adapter` subclass that describes the type.

    Raises:
        ArgumentError: If `layer_type` is not a subclass of `nn.Module`, or `adapter` is not an
            instance of `Adapter`.
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise ArgumentError(f"`layer_type` must be a subclass of nn.Module, not {layer_type!r}.")
    if not isinstance(adapter, Adapter):
        raise ArgumentError(f"`adapter` must be an instance of Adapter, not {adapter!r}.")
    _ADAPTERS[layer_type] = adapter


def find_adapter(layer: object) -> Adapter | None:
    """Return the adapter that describes `layer`, or None if it is not a matrix layer.

    An adapter for the layer's type or a base class comes first, unless that is one of PyTorch's
    layers and the subclass has a `forward` of its own. Other layers are tried out.
    """
    kind, listed = _find_listed_adapter(type(layer))
    origin = getattr(getattr(type(layer), "forward", None), "__module__", None) or "torch."
    if not isinstance(layer, nn.Module) or origin.startswith("torch."):
        return listed
    if listed is not None and kind not in _TORCH_LAYERS:
        return listed
    if layer not in _DISCOVERED:
        if not may_be_matrix_layer(layer):  # A lazy layer may become one later.
            return listed
        _DISCOVERED[layer] = None  # The layer's hooks may ask again during the experiment.
        if (found := discover_adapter(layer, _IN_AXES.get(layer))) is not None:
            _DISCOVERED[layer], _IN_AXES[layer] = found, found.in_axis
    return _DISCOVERED[layer] or listed


def forget_discoveries(model: nn.Module) -> None:
    """Have the model's layers tried out afresh, since their constants may have been changed."""
    for layer in model.modules():
        _DISCOVERED.pop(layer, None)


def _find_listed_adapter(layer_type: type) -> tuple[type | None, Adapter | None]:
    """Return the nearest base class of `layer_type` that has an adapter, and that adapter."""
    for kind in layer_type.__mro__:
        if (adapter := _ADAPTERS.get(kind) or _ADAPTERS.get(_qualified_name(kind))) is not None:
            return kind, adapter
    return None, None


def adapter_of(layer: nn.Module) -> Adapter:
    """Return the adapter of a layer that is known to have one."""
    adapter = find_adapter(layer)
    assert adapter is not None, f"{type(layer).__name__} has no adapter"
    return adapter


def pruning_functions(model: nn.Module) -> dict[type, Any]:
    """Return pruning functions, by type, for the layers in `model` that Torch-Pruning lacks.

    These are frozen BatchNorms, and types with an adapter that do not derive from PyTorch's linear
    layers and convolutions. The result suits Torch-Pruning's `customized_pruners`.
    """
    functions: dict[type, Any] = {}
    for layer in model.modules():
        adapter = find_adapter(layer)
        if is_frozen_norm(layer):
            functions[type(layer)] = NormPruner()
        elif adapter is not None and _find_listed_adapter(type(layer))[0] not in _TORCH_LAYERS:
            functions[type(layer)] = adapter
    return functions
