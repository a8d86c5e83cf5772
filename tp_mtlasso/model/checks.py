"""Models that cannot be handled, refused before any work is done."""

import re
from typing import Any

import torch
from torch import nn

from tp_mtlasso.errors import DataError, ModelError, first_line
from tp_mtlasso.model.calling import Runner, device_of
from tp_mtlasso.model.state import is_learnt
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.arguments import check_module
from tp_mtlasso.utils.trees import map_tensors, tensors

_WANTS_HALF = re.compile(
    r"(?i)\b(fp16|bf16|b?float16|half)\b.*\bonly|only\b.*\b(fp16|bf16|b?float16|half)"
)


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
    if device_of(model).type == "mps":
        raise ModelError(
            "The model is on MPS, which has no float64 for the solvers. Prune `model.cpu()`."
        )
    if len(devices := sorted({str(parameter.device) for parameter in model.parameters()})) > 1:
        raise ModelError(
            f"The model is spread over {' and '.join(devices)}. Move all of it to one device."
        )


def checked_run(run: Runner, batch: Any, *, finite: bool = True) -> Any:
    """The dense model's output, or an error that says what is wrong with the batch or the model."""
    try:
        output = run(batch)
    except Exception as error:
        if type(error) not in (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            raise  # the user's own
        shapes = map_tensors(lambda tensor: f"{tuple(tensor.shape)} {tensor.dtype}", batch)
        if _WANTS_HALF.search(str(error)) and "Float" not in str(error):
            raise ModelError(
                f"A kernel of the model takes half precision only ({first_line(error)}), and "
                "pruning works in float32. Use `scaled_dot_product_attention` while you prune."
            ) from error
        raise DataError(
            f"The model fails on inputs of {shapes}: {type(error).__name__}: {error}\nCheck their "
            "shapes and dtypes against the model's, or pass a `batch_fn` or a `forward_fn`."
        ) from error
    if finite and not all(map(_is_usable, tensors(output))):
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


def _is_usable(output: torch.Tensor) -> bool:
    """Infinities among other values are a mask, such as of illegal actions."""
    if not output.is_floating_point() or is_finite(output):
        return True
    return not output.isnan().any() and bool(output.isfinite().any())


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
