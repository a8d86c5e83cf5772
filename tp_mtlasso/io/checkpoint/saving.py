"""Save a pruned model, and rebuild it from a dense one.

The file describes the slim model itself: its shapes, tied tensors and attributes. So loading
replays no cut and traces nothing, and does not depend on how any version of Torch-Pruning would
group the layers.
"""

import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError, FileError, MTLassoWarning
from tp_mtlasso.io.checkpoint.extra import (
    encode_extra_state,
    install_extra_state,
    modules_with_extra_state,
    restoring_extra_state,
)
from tp_mtlasso.io.checkpoint.file import Checkpoint, read_checkpoint, write_checkpoint
from tp_mtlasso.io.checkpoint.layout import (
    ModuleLayout,
    TensorLayout,
    attributes_of,
    module_mismatches,
    tensor_mismatches,
    widths_of,
)
from tp_mtlasso.io.checkpoint.replaced import describe_replacements, replace_modules
from tp_mtlasso.model.calling import ForwardFn, Runner, inference_state
from tp_mtlasso.model.checks import check_model, run_and_check
from tp_mtlasso.model.libraries.widths import updating_width_attributes
from tp_mtlasso.model.state import atomically, named_state, tentatively
from tp_mtlasso.utils.files import PathLike, as_path
from tp_mtlasso.utils.trees import map_tensors

Model = TypeVar("Model", bound=nn.Module)

_MISMATCHES_SHOWN = 3


def save(pruner: tp.pruner.BasePruner, path: PathLike) -> Path:
    """Save a pruner's model, in its current state, to one safetensors file that `load` can read.

    The model may have been refitted or fine-tuned since it was cut. State from `get_extra_state` is
    saved too. If writing fails, any file that was at `path` is kept.

    Args:
        pruner: A `MultiTaskLassoPruner`, or any other Torch-Pruning pruner.
        path: Where to write the file.

    Returns:
        The path of the file.

    Raises:
        ArgumentError: `pruner` is not a pruner.
        ModelError: The model is not supported, or its extra state contains objects other than
            tensors and plain data.
        FileError: The file cannot be written.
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
    replaced = describe_replacements(pruner.model, pruner.layer_init_out_ch)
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
    """Turn a dense model, in place, into the pruned model that `save` wrote to a file.

    The model keeps its device, its train or eval mode and its frozen parameters, and takes the
    dtypes of the file. If loading fails, the model is left as it was.

    Args:
        dense_model: A model of the architecture that was pruned. Its weights do not matter, and may
            be on the meta device.
        path: The file that `save` wrote.
        example_inputs: One batch, as a tensor, a tuple of arguments or a dict of keyword arguments.
            The loaded model is run on it once, as a check.
        forward_fn: `forward_fn(model, batch)` calls the model, if it must be called in another way
            than with the batch as its arguments.
        strict: Whether `dense_model` must have the widths that the pruner began with. Pass False to
            accept a wider model, such as the original one after two pruners in a row.

    Returns:
        `dense_model` itself, which is now the pruned model.

    Raises:
        ArgumentError: `dense_model` is not a module.
        FileError: The file is missing, damaged, in a newer format, or from another architecture.
        DataError: The loaded model fails on `example_inputs`.

    Warns:
        MTLassoWarning: The model has extra state that the file does not contain.
    """
    if not isinstance(dense_model, nn.Module):
        raise ArgumentError(
            f"`dense_model` must be a torch.nn.Module, not a {type(dense_model).__name__}. The "
            "call is load(dense_model, path, example_inputs)."
        )
    dtype = _dtype_of(dense_model)
    with restoring_extra_state(dense_model), atomically(dense_model):
        load_untried(dense_model, path, strict=strict)
        _check_model_runs(Runner(dense_model, forward_fn), example_inputs, dtype)
    return dense_model


def load_untried(model: nn.Module, path: PathLike, *, strict: bool) -> None:
    """Load the checkpoint at `path` into `model`, in place, without running the model afterwards.

    Unlike `load`, this does not restore the model if it fails. `strict` is as for `load`.
    """
    checkpoint = read_checkpoint(path)
    with torch.inference_mode(False), updating_width_attributes(model):
        _match_structure(model, checkpoint, path, strict)
        _install_state(model, checkpoint)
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
    """Return the [input, output] channels that a linear or convolutional layer had before pruning.

    Return None for other modules, and for a layer outside the pruner's graph, such as attention's
    `out_proj` with one of Torch-Pruning's own pruners.
    """
    widths = [pruner.layer_init_in_ch.get(module), pruner.layer_init_out_ch.get(module)]
    return widths if widths_of(module) and all(widths) else None


def _strides(tensor: Tensor) -> list[int]:
    """Return the strides of a compact tensor with the same shape and memory format as `tensor`.

    They are saved because the memory format decides which kernel runs, and so the last bits of the
    outputs.
    """
    return list(torch.empty_like(tensor, device="meta").stride())


def _match_structure(
    model: nn.Module, checkpoint: Checkpoint, path: PathLike, strict: bool
) -> None:
    """Replace the modules of `model` that the checkpoint replaces, and check that the rest fits.

    Raises:
        FileError: The checkpoint was saved from another architecture.
    """
    saved = {name: checkpoint.values[layout.key] for name, layout in checkpoint.tensors.items()}
    mismatches = (
        list(replace_modules(model, checkpoint.replaced))
        or list(module_mismatches(model, checkpoint.modules, strict=strict))
        or list(tensor_mismatches(model, saved))
    )
    if mismatches:
        shown = "; ".join(mismatches[:_MISMATCHES_SHOWN])
        hidden = len(mismatches) - _MISMATCHES_SHOWN
        more = f"; and {hidden} more" if hidden > 0 else ""
        raise FileError(
            f"{path} was saved from another architecture: {shown}{more}. Build the dense model as "
            "it was built before pruning."
        )


def _install_state(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Give `model` the checkpoint's parameters, buffers and module attributes, in place.

    Tensors that were tied are tied again. Each tensor keeps its device and its `requires_grad`.
    """
    state = dict(named_state(model))
    created: dict[str, Tensor] = {}
    devices = {name: tensor.device for name, tensor in state.items() if not tensor.is_meta}
    default_device = next(iter(devices.values()), torch.device("cpu"))
    for name, layout in checkpoint.tensors.items():
        if layout.key not in created:
            value, device = checkpoint.values[layout.key], devices.get(name, default_device)
            tensor = torch.empty_strided(
                value.shape, layout.strides, dtype=value.dtype, device=device
            )
            tensor.copy_(value)
            if isinstance(old := state.get(name), nn.Parameter):
                tensor = nn.Parameter(tensor, old.requires_grad)
            created[layout.key] = tensor
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, created[layout.key])
    for name, module in model.named_modules():
        saved = checkpoint.modules[name].attributes
        for attribute, present in attributes_of(module).items():
            if (wanted := saved.get(attribute, present)) != present:
                as_tuple = isinstance(wanted, list) and isinstance(
                    getattr(module, attribute), tuple
                )
                setattr(module, attribute, tuple(wanted) if as_tuple else wanted)


def _dtype_of(model: nn.Module) -> torch.dtype | None:
    """Return the dtype of the model's first floating-point parameter, or None if it has none."""
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), None)


def _check_model_runs(run: Runner, example: Any, dense_dtype: torch.dtype | None) -> None:
    """Run the loaded model once on `example`, in eval mode, and raise if it fails.

    `dense_dtype` is the model's dtype before loading. Inputs of that dtype are cast to the new one.
    """
    if (dtype := _dtype_of(run.model)) != dense_dtype:
        example = map_tensors(lambda t: t.to(dtype) if t.dtype == dense_dtype else t, example)
    with tentatively(run.model), inference_state(run.model):
        run_and_check(run, example)
