"""Checks that refuse an unsupported model or unusable inputs before any work is done."""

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

# This matches the error of a kernel that supports only half precision, such as FlashAttention.
_HALF_ONLY_ERROR = re.compile(
    r"(?i)\b(fp16|bf16|b?float16|half)\b.*\bonly|only\b.*\b(fp16|bf16|b?float16|half)"
)


def check_model(model: Any) -> None:
    """Raise an error with the cause and the remedy unless `model` is a supported eager module.

    Raises:
        ArgumentError: If `model` is not an `nn.Module`.
        ModelError: If the model is scripted, compiled, exported, quantized or wrapped for data
            parallelism; has lazy, meta or non-finite weights; or is on MPS or on several devices.
    """
    check_module("model", model)
    for name, module in model.named_modules():
        if (problem := _explain_unsupported(module)) is not None:
            subject = f"The layer {name!r}" if name else "The model"
            raise ModelError(f"{subject} {problem}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ModelError(f"{name!r} is lazy and has no values yet. Run the model once first.")
        if tensor.is_meta:
            raise ModelError(f"{name!r} is on the meta device. Load the model's weights first.")
        # Other buffers, such as attention masks, may legitimately contain infinities.
        if is_learnt(name, tensor) and tensor.is_floating_point() and not is_finite(tensor):
            raise ModelError(f"{name!r} holds NaN or infinity. Load a valid checkpoint.")
    if device_of(model).type == "mps":
        raise ModelError(
            "The model is on MPS, which has no float64 for the solvers. Prune `model.cpu()`."
        )
    if len(devices := sorted({str(parameter.device) for parameter in model.parameters()})) > 1:
        raise ModelError(
            f"The model is spread over {' and '.join(devices)}. Move all of it to one device."
        )


def run_and_check(run: Runner, batch: Any, *, finite: bool = True) -> Any:
    """Return the model's output for `batch`, or raise an error that explains what is wrong.

    Args:
        run: The runner of the model.
        batch: The inputs.
        finite: Whether to refuse an output that contains NaN, or nothing but infinities.

    Raises:
        DataError: If the model fails on the batch, or non-finite inputs give a non-finite output.
        ModelError: If a kernel needs half precision, or finite inputs give a non-finite output.
    """
    try:
        output = run(batch)
    except Exception as error:
        if type(error) not in (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            raise  # Any other type of exception comes from the user's code, so it is not wrapped.
        shapes = map_tensors(lambda tensor: f"{tuple(tensor.shape)} {tensor.dtype}", batch)
        if _HALF_ONLY_ERROR.search(str(error)) and "Float" not in str(error):
            raise ModelError(
                f"A kernel of the model takes half precision only ({first_line(error)}), and "
                "pruning works in float32. Use `scaled_dot_product_attention` while you prune."
            ) from error
        raise DataError(
            f"The model fails on inputs of {shapes}: {type(error).__name__}: {error}\nCheck their "
            "shapes and dtypes against the model's, or pass a `batch_fn` or a `forward_fn`."
        ) from error
    if finite and not all(map(_is_usable_output, tensors(output))):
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
    """Return whether `tensor` contains neither NaN nor infinity."""
    values = tensor.detach().to_dense()
    return values.numel() == 0 or all(end.isfinite() for end in values.aminmax())


def _is_usable_output(output: torch.Tensor) -> bool:
    """Return whether a model output is free of NaN and is not entirely infinite.

    Infinities among finite values are accepted, since they are a mask, such as of illegal actions.
    """
    if not output.is_floating_point() or is_finite(output):
        return True
    return not output.isnan().any() and bool(output.isfinite().any())


def _all_finite(tree: Any) -> bool:
    """Return whether all floating-point tensors in the nested structure `tree` are finite."""
    return all(is_finite(tensor) for tensor in tensors(tree) if tensor.is_floating_point())


def _explain_unsupported(module: nn.Module) -> str | None:
    """Return why `module` cannot be pruned and what to do, or None if it is supported.

    The text completes a sentence that starts with "The model" or "The layer ...".
    """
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
    has_8_bit_weights = any(p.dtype.itemsize == 1 for p in module.parameters(recurse=False))
    if ".quantized" in kind.__module__ or has_8_bit_weights:
        return "is quantized. Prune the floating-point model, then quantize it."
    return None
