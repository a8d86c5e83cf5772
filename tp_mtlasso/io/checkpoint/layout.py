"""Describe a model's modules and tensors for a checkpoint, and check that another model fits.

The field names of the layout classes are keys of the saved format, and must not change.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.model.state import named_state
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.utils import compat

# The attributes of torch.nn's layers that a cut may change.
_WIDTH_ATTRIBUTES = {
    *("in_features", "out_features", "in_channels", "out_channels", "groups"),
    *("num_features", "normalized_shape", "num_channels", "num_groups", "num_parameters"),
    *("embed_dim", "head_dim", "kdim", "vdim", "num_heads"),
    *("embedding_dim", "input_size", "hidden_size", "unflattened_size"),
}
# These attributes are not saved, so a loaded model keeps its own.
_TRAINING_ATTRIBUTES = frozenset(("training", "p", "dropout", "momentum", "inplace", "drop_prob"))


@dataclass(frozen=True)
class ModuleLayout:
    """What a checkpoint records about one module, other than its tensors.

    Attributes:
        kind: The name of the module's class.
        attributes: Its plain attributes, as JSON values.
        dense_widths: The numbers of input and output channels before any cut. It is None if they
            are unknown, or if the module is not a linear or convolutional layer.
    """

    kind: str
    attributes: dict[str, Any]
    dense_widths: list[int] | None


@dataclass(frozen=True)
class TensorLayout:
    """What a checkpoint records about one parameter or buffer, other than its values.

    Attributes:
        key: The key under which the file stores the values. Tied tensors have the same key.
        strides: The tensor's strides, which preserve its memory format.
    """

    key: str
    strides: list[int]


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Return the plain attributes of `module` that a checkpoint records, as JSON values.

    These are public numbers and lists of integers, and for torch.nn's own classes also bools and
    strings. Settings that matter only in training are left out.
    """
    attributes: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name.startswith("_") or name in _TRAINING_ATTRIBUTES:
            continue
        if isinstance(value, tuple | list) and value and all(type(v) is int for v in value):
            attributes[name] = list(value)
        elif type(value) in (int, float) or (
            _is_torch_class(module) and type(value) in (bool, str)
        ):
            attributes[name] = value
    return attributes


def widths_of(module: nn.Module) -> list[int] | None:
    """Return a linear or convolutional layer's [input, output] channels; None for other modules."""
    adapter = find_adapter(module)
    return adapter and [adapter.get_in_channels(module), adapter.get_out_channels(module)]


def module_mismatches(
    model: nn.Module, saved: Mapping[str, ModuleLayout], *, strict: bool
) -> Iterator[str]:
    """Yield a message for each way in which the modules of `model` differ from the saved ones.

    Names, classes and settings are compared. With `strict`, a layer must also have the widths that
    the saved one had before it was cut.
    """
    modules = dict(model.named_modules())
    for name in {**saved, **modules}:
        label = repr(name) if name else "the model"
        if name not in modules:
            yield f"the file has a {saved[name].kind} {label}, which the model lacks"
        elif name not in saved:
            yield f"the model has a {type(modules[name]).__name__} {label}, which the file lacks"
        elif (kind := type(modules[name]).__name__) != saved[name].kind:
            yield f"{label} is a {kind}, but a {saved[name].kind} in the file"
        else:
            yield from _setting_mismatches(label, modules[name], saved[name], strict)


def _setting_mismatches(
    label: str, module: nn.Module, saved: ModuleLayout, strict: bool
) -> Iterator[str]:
    """Yield a message for each setting of `module`, such as a stride, that differs from `saved`.

    Only the settings of torch.nn's own classes are compared, and not those that a cut changes. With
    `strict`, the module's widths must be the saved dense widths. `label` names the module in the
    messages.
    """
    # A library's own layer has no known widths on the meta device, where it cannot be tried out.
    widths = widths_of(module)
    if strict and saved.dense_widths and widths not in (None, saved.dense_widths):
        yield (
            f"{label} has [inputs, outputs] {widths}, but had {saved.dense_widths} before the "
            "file's cuts (if an earlier pruner had narrowed it, pass strict=False)"
        )
    for name, value in attributes_of(module).items() if _is_torch_class(module) else ():
        if name not in _WIDTH_ATTRIBUTES and saved.attributes.get(name, value) != value:
            yield f"{label} has {name}={value}, but {saved.attributes[name]} in the file"


def tensor_mismatches(model: nn.Module, saved: Mapping[str, Tensor]) -> Iterator[str]:
    """Yield a message for each tensor that only one side has, or that no cut turns into the saved.

    Buffers that are not persistent are ignored.
    """
    state, ignored = dict(named_state(model)), _non_persistent_buffer_names(model)
    for name in {**saved, **state}:
        if name in ignored:
            continue
        if name not in state:
            yield f"the file has a tensor {name!r}, which the model lacks"
        elif name not in saved:
            yield f"the model has a tensor {name!r}, which the file lacks"
        elif not _can_be_cut_to(state[name], saved[name]):
            yield (
                f"{name!r} is {list(state[name].shape)} {state[name].dtype}, which no cut turns "
                f"into the file's {list(saved[name].shape)} {saved[name].dtype}"
            )


def _non_persistent_buffer_names(model: nn.Module) -> set[str]:
    """Return the names of the model's non-persistent buffers.

    Such buffers are often caches, which may be unset or may grow as the model runs.
    """
    return {
        f"{name}.{buffer}" if name else buffer
        for name, module in model.named_modules(remove_duplicate=False)
        for buffer in compat.non_persistent_buffers(module)
    }


def _can_be_cut_to(dense: Tensor, slim: Tensor) -> bool:
    """Return whether removing channels from `dense` could give a tensor like `slim`.

    Both must have as many axes, none longer in `slim`, and both or neither must be floating-point.
    """
    return (
        dense.is_floating_point() == slim.is_floating_point()
        and dense.dim() == slim.dim()
        and all(before >= after for before, after in zip(dense.shape, slim.shape, strict=True))
    )


def _is_torch_class(module: nn.Module) -> bool:
    """Return whether the class of `module` is one of torch.nn's own, and not a subclass of one."""
    return type(module).__module__.startswith("torch.nn.")
