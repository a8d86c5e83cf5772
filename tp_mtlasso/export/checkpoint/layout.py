"""What a checkpoint says about a model besides its values, and whether another model fits that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.model.state import named_state
from tp_mtlasso.utils import compat

# The attributes of torch.nn's layers that a cut may change.
_WIDTHS = {
    *("in_features", "out_features", "in_channels", "out_channels", "groups"),
    *("num_features", "normalized_shape", "num_channels", "num_groups", "num_parameters"),
    *("embed_dim", "head_dim", "kdim", "vdim", "num_heads"),
    *("embedding_dim", "input_size", "hidden_size", "unflattened_size"),
}
_FOR_TRAINING = frozenset(("training", "p", "dropout", "momentum", "inplace", "drop_prob"))


@dataclass(frozen=True)
class ModuleLayout:
    kind: str  # the name of its class
    attributes: dict[str, Any]  # plain ones, as JSON has them
    dense_widths: list[int] | None  # a matrix layer's inputs and outputs before the cuts


@dataclass(frozen=True)
class TensorLayout:
    key: str  # of its values in the file; tied tensors have the same
    strides: list[int]


def attributes_of(module: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in vars(module).items():
        if name.startswith("_") or name in _FOR_TRAINING:
            continue
        if isinstance(value, tuple | list) and value and all(type(v) is int for v in value):
            found[name] = list(value)
        elif type(value) in (int, float) or (_is_stock(module) and type(value) in (bool, str)):
            found[name] = value
    return found


def widths_of(module: nn.Module) -> list[int] | None:
    adapter = find_adapter(module)
    return adapter and [adapter.get_in_channels(module), adapter.get_out_channels(module)]


def module_mismatches(
    model: nn.Module, saved: Mapping[str, ModuleLayout], *, strict: bool
) -> Iterator[str]:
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
    if strict and saved.dense_widths and (widths := widths_of(module)) != saved.dense_widths:
        yield (
            f"{label} has [inputs, outputs] {widths}, but had {saved.dense_widths} before the "
            "file's cuts (if an earlier pruner had narrowed it, pass strict=False)"
        )
    for name, value in attributes_of(module).items() if _is_stock(module) else ():
        if name not in _WIDTHS and saved.attributes.get(name, value) != value:
            yield f"{label} has {name}={value}, but {saved.attributes[name]} in the file"


def tensor_mismatches(model: nn.Module, saved: Mapping[str, Tensor]) -> Iterator[str]:
    state, caches = dict(named_state(model)), _caches(model)
    for name in {**saved, **state}:
        if name in caches:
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


def _caches(model: nn.Module) -> set[str]:
    """The buffers that are not persistent. They may be unset, or grow as the model runs."""
    return {
        f"{name}.{buffer}" if name else buffer
        for name, module in model.named_modules(remove_duplicate=False)
        for buffer in compat.non_persistent_buffers(module)
    }


def _can_be_cut_to(dense: Tensor, slim: Tensor) -> bool:
    return (
        dense.is_floating_point() == slim.is_floating_point()
        and dense.dim() == slim.dim()
        and all(before >= after for before, after in zip(dense.shape, slim.shape, strict=True))
    )


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")
