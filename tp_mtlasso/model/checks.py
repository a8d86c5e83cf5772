"""Models that cannot be handled, refused before any work is done."""

from typing import Any

import torch
from torch import nn

from tp_mtlasso.errors import DataError, ModelError
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import is_learnt
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.arguments import check_module
from tp_mtlasso.utils.trees import map_tensors, tensors


def check_model(model: Any) -> None:
    """Raise, naming the cause and the remedy, unless `model` is an ordinary eager module."""
    check_module("model", model)
    for name, module in model.named_modules():
        if (problem := _problem_with(module)) is not None:
            raise ModelError(f"{f'The layer {name!r}' if name else 'The model'} {problem}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ModelError(f"{name!r} is lazy and has no values yet. Run the model once first.")
        if tensor.is_meta:
            raise ModelError(f"{name!r} is on the meta device. Load the model's weights first.")
        # Infinities are at home in other buffers, such as attention masks.
        if is_learnt(name, tensor) and tensor.is_floating_point() and not is_finite(tensor):
            raise ModelError(f"{name!r} holds NaN or infinity. Load a sound checkpoint.")
    if len(devices := sorted({str(parameter.device) for parameter in model.parameters()})) > 1:
        raise ModelError(
            f"The model is spread over {' and '.join(devices)}. Move all of it to one device."
        )


def checked_run(run: Runner, batch: Any) -> Any:
    """The dense model's output, or an error that says what is wrong with the batch or the model."""
    try:
        output = run(batch)
    except Exception as error:
        if type(error) not in (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            raise  # the user's own
        shapes = map_tensors(lambda tensor: f"{tuple(tensor.shape)} {tensor.dtype}", batch)
        raise DataError(
            f"The model fails on inputs of {shapes}: {type(error).__name__}: {error}\nCheck their "
            "shapes and dtypes against the model's, or pass a `batch_fn` or a `forward_fn`."
        ) from error
    if not _all_finite(output):
        if not _all_finite(batch):
            raise DataError(
                "The inputs hold NaN or infinity, and so does the model's output. Pass finite "
                "`example_inputs` and data."
            )
        raise ModelError(
            "The model's output holds NaN or infinity. Check that its inputs are prepared as they "
            "were in training."
        )
    return output


def is_finite(tensor: torch.Tensor) -> bool:
    values = tensor.detach().to_dense()
    return values.numel() == 0 or all(end.isfinite() for end in values.aminmax())


def _all_finite(tree: Any) -> bool:
    return all(is_finite(tensor) for tensor in tensors(tree) if tensor.is_floating_point())


def _problem_with(module: nn.Module) -> str | None:
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript, whose shapes are fixed. Prune the eager model, then script it."
    if compat.is_compiled(module):
        return "is compiled. Prune the uncompiled model (`._orig_mod`), then compile it again."
    if hasattr(vars(module).get("forward"), "get_compiler_config"):
        return "has a compiled `forward`. Prune the uncompiled model, then compile it again."
    if isinstance(module, torch.fx.GraphModule) and "eval" in vars(module):
        return "is exported, so its layers are gone. Prune the eager model, then export it."
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return (
            f"is wrapped in {kind.__name__}, which holds on to the old parameters. Prune its "
            "`.module`, then wrap that again."
        )
    packed = any(p.dtype.itemsize == 1 for p in module.parameters(recurse=False))
    if ".quantized" in kind.__module__ or packed:
        return "is quantized. Prune the floating-point model, then quantize it."
    return None
