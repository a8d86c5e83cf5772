"""Saving a pruned model, and rebuilding it from a dense one.

The file describes the slim model itself: shapes, ties and attributes. So loading replays no cut
and traces nothing, and does not depend on how any version of Torch-Pruning would group layers.
"""

import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError, FileError, MTLassoWarning
from tp_mtlasso.export.checkpoint.extra import (
    encode_extra_state,
    install_extra_state,
    modules_with_extra_state,
    restoring_extra_state,
)
from tp_mtlasso.export.checkpoint.file import Checkpoint, read_checkpoint, write_checkpoint
from tp_mtlasso.export.checkpoint.layout import (
    ModuleLayout,
    TensorLayout,
    attributes_of,
    module_mismatches,
    tensor_mismatches,
    widths_of,
)
from tp_mtlasso.export.checkpoint.replaced import replace_modules, replacements
from tp_mtlasso.libraries.widths import following_widths
from tp_mtlasso.model.calling import ForwardFn, Runner, evaluating
from tp_mtlasso.model.checks import check_model, checked_run
from tp_mtlasso.model.state import atomically, named_state, tentatively
from tp_mtlasso.utils.files import PathLike, as_path
from tp_mtlasso.utils.trees import map_tensors

Model = TypeVar("Model", bound=nn.Module)

_MISMATCHES_SHOWN = 3


def save(pruner: tp.pruner.BasePruner, path: PathLike) -> Path:
    """Write `pruner.model` as it now is to one safetensors file, and return its path.

    `pruner` is a `MultiTaskLassoPruner` or any stock pruner. The model may have been refitted or
    fine-tuned since the cut. If writing fails, whatever was at `path` stays. State from
    `get_extra_state` is saved too.

    Raises:
        ModelError: The extra state holds other objects than tensors and plain data.
    """
    if not isinstance(pruner, tp.pruner.BasePruner):
        raise ArgumentError(
            f"`save` takes the pruner, which knows the cuts, not a {type(pruner).__name__}."
        )
    check_model(pruner.model)
    modules = {
        name: ModuleLayout(
            type(module).__name__, attributes_of(module), _dense_widths(pruner, module)
        )
        for name, module in pruner.model.named_modules()
    }
    keys: dict[Tensor, str] = {}
    tensors = {
        name: TensorLayout(keys.setdefault(tensor, name), _strides(tensor))
        for name, tensor in named_state(pruner.model)
    }
    extra, extra_values = encode_extra_state(pruner.model)
    values = {
        key: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for tensor, key in keys.items()
    }
    cuts = [[name, bool(out), list(map(int, cut))] for name, out, cut in pruner.pruning_history()]
    replaced = replacements(pruner.model, pruner.layer_init_out_ch)
    write_checkpoint(
        Checkpoint(cuts, modules, tensors, values | extra_values, replaced, extra), path
    )
    return as_path(path)


def load(
    dense_model: Model,
    path: PathLike,
    example_inputs: Any,
    *,
    forward_fn: ForwardFn | None = None,
    strict: bool = True,
) -> Model:
    """Turn `dense_model`, in place, into the model that `save` wrote to `path`, and return it.

    Its weights do not matter, and may be on the meta device. It keeps its device, mode and
    frozen parameters, and takes the file's dtypes. If the file is refused, it stays as it was.

    Args:
        example_inputs: what the model is called with. The slim model is tried on them.
        strict: False accepts a dense model that is wider than the one the pruner began with, as
            the original is after two pruners in a row.
    """
    if not isinstance(dense_model, nn.Module):
        raise ArgumentError(
            f"`dense_model` must be a torch.nn.Module, not a {type(dense_model).__name__}. The "
            "call is load(dense_model, path, example_inputs)."
        )
    dtype = _dtype_of(dense_model)
    with restoring_extra_state(dense_model), atomically(dense_model):
        load_untried(dense_model, path, strict=strict)
        _try_out(Runner(dense_model, forward_fn), example_inputs, dtype)
    return dense_model


def load_untried(model: nn.Module, path: PathLike, *, strict: bool) -> None:
    checkpoint = read_checkpoint(path)
    with torch.inference_mode(False), following_widths(model):
        _reshape(model, checkpoint, path, strict)
        _install(model, checkpoint)
        if checkpoint.extra:
            install_extra_state(model, checkpoint.extra, checkpoint.values)
    if missing := [key for key in modules_with_extra_state(model) if key not in checkpoint.extra]:
        warnings.warn(
            f"{path} does not hold the extra state {missing[0]!r}, which formats before version 4 "
            "left out. The model keeps its own: set it again if it should differ.",
            MTLassoWarning,
            stacklevel=3,
        )


def _dense_widths(pruner: Any, module: nn.Module) -> list[int] | None:
    """Unknown for a layer outside a stock pruner's graph, such as attention's `out_proj`."""
    widths = [pruner.layer_init_in_ch.get(module), pruner.layer_init_out_ch.get(module)]
    return widths if widths_of(module) and all(widths) else None


def _strides(tensor: Tensor) -> list[int]:
    """The memory format decides which kernel runs, and so the last bits of the outputs."""
    return list(torch.empty_like(tensor, device="meta").stride())


def _reshape(model: nn.Module, checkpoint: Checkpoint, path: PathLike, strict: bool) -> None:
    """Replace the modules that the file has others for, and check that all else fits."""
    saved = {name: checkpoint.values[layout.key] for name, layout in checkpoint.tensors.items()}
    found = list(replace_modules(model, checkpoint.replaced))
    found = found or list(module_mismatches(model, checkpoint.modules, strict=strict))
    if found := found or list(tensor_mismatches(model, saved)):
        more = f"; and {len(found) - _MISMATCHES_SHOWN} more" * (len(found) > _MISMATCHES_SHOWN)
        raise FileError(
            f"{path} was saved from another architecture: {'; '.join(found[:_MISMATCHES_SHOWN])}"
            f"{more}. Build the dense model as it was built before pruning."
        )


def _install(model: nn.Module, checkpoint: Checkpoint) -> None:
    state, made = dict(named_state(model)), dict[str, Tensor]()
    devices = {name: tensor.device for name, tensor in state.items() if not tensor.is_meta}
    usual = next(iter(devices.values()), torch.device("cpu"))
    for name, layout in checkpoint.tensors.items():
        if layout.key not in made:
            value, device = checkpoint.values[layout.key], devices.get(name, usual)
            tensor = torch.empty_strided(
                value.shape, layout.strides, dtype=value.dtype, device=device
            )
            tensor.copy_(value)
            if isinstance(old := state.get(name), nn.Parameter):
                tensor = nn.Parameter(tensor, old.requires_grad)
            made[layout.key] = tensor
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[layout.key])
    for name, module in model.named_modules():
        saved = checkpoint.modules[name].attributes
        for attribute, present in attributes_of(module).items():
            if (wanted := saved.get(attribute, present)) != present:
                as_tuple = isinstance(wanted, list) and isinstance(
                    getattr(module, attribute), tuple
                )
                setattr(module, attribute, tuple(wanted) if as_tuple else wanted)


def _dtype_of(model: nn.Module) -> torch.dtype | None:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), None)


def _try_out(run: Runner, example: Any, dense_dtype: torch.dtype | None) -> None:
    if (dtype := _dtype_of(run.model)) != dense_dtype:
        example = map_tensors(lambda t: t.to(dtype) if t.dtype == dense_dtype else t, example)
    with tentatively(run.model), evaluating(run.model):
        checked_run(run, example)
