"""Calling a model on a batch reproducibly, whatever the signature of its `forward` is."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.utils.attributes import Switch, overriding_attributes
from tp_mtlasso.utils.dispatch.noise import Noise
from tp_mtlasso.utils.dispatch.rehearsal import raising_device_asserts
from tp_mtlasso.utils.trees import map_tensors, tensors

T = TypeVar("T")
Inputs = tuple[Any, ...] | dict[str, Any]
ForwardFn = Callable[[nn.Module, Any], Any]


def as_arguments(batch: Any) -> Inputs:
    """Return a batch as positional arguments (a tuple) or keyword arguments (a dict), detached."""
    batch = map_tensors(Tensor.detach, batch)
    if isinstance(batch, Mapping):
        return dict(batch)
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,)


def named_arguments(model: nn.Module, batch: Any) -> dict[str, Any]:
    """Return the items of `batch` by the names of the `model.forward` arguments that they fill.

    A mapping keeps its keys. Positional items beyond the signature's parameters are dropped.
    """
    if isinstance(batch, Mapping):
        return dict(batch)
    inputs = batch if isinstance(batch, tuple | list) else (batch,)
    return dict(zip(inspect.signature(model.forward).parameters, inputs, strict=False))


def call(model: nn.Module, batch: Any, forward_fn: ForwardFn | None = None) -> Any:
    """Run `model` on `batch` and return its output, through `forward_fn(model, batch)` if given.

    The inputs are copied to the model's device, even if they are there already, because some models
    write to their inputs.
    """
    device = device_of(model)
    batch = map_tensors(lambda tensor: tensor.detach().to(device, copy=True), batch)
    if forward_fn is not None:
        return forward_fn(model, batch)
    inputs = as_arguments(batch)
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


@dataclass(frozen=True)
class Runner:
    """A callable that runs a model on a batch, with the same random numbers in every run.

    Attributes:
        model: The model to run.
        forward_fn: The user's function of `(model, batch)`, or None to pass the batch as the
            arguments.
        noise: The source of any random numbers that the model draws.
    """

    model: nn.Module
    forward_fn: ForwardFn | None = None
    noise: Noise = field(default_factory=Noise, compare=False)

    def __call__(self, batch: Any) -> Any:
        """Return the model's output, retrying with contiguous inputs if a `view` fails."""
        try:
            return self.run_without_retry(batch)
        except RuntimeError as error:
            # Images may be channels-last, and a rarely taken branch may call `view`, which fails.
            is_contiguous = all(tensor.is_contiguous() for tensor in tensors(batch))
            if is_contiguous or "view size is not compatible" not in str(error):
                raise
        return self.run_without_retry(map_tensors(Tensor.contiguous, batch))

    def run_without_retry(self, batch: Any) -> Any:
        """Return the model's output for `batch`, with the noise reset to its seed and no retry."""
        self.noise.restart()
        with self.noise.active():
            output = call(self.model, batch, self.forward_fn)
        self.noise.never_draws = not self.noise.generators
        return output


def result_or_error(experiment: Callable[[], T]) -> T | Exception:
    """Run `experiment`, and return its result or the exception that it raises.

    A failed experiment is run a second time. If it then succeeds, the error was transient and is
    raised. Anything that may fail should run through here, so that a failure leaves an accelerator
    usable.
    """
    with raising_device_asserts():
        try:
            return experiment()
        except Exception as error:
            try:
                experiment()
            except Exception:
                return error
            raise


def find_failing(items: list[T], passes: Callable[[list[T]], bool]) -> list[T]:
    """Return the `items` that fail a test, found by bisection.

    `passes` tests a list of items together. Returning False or raising counts as a failure.
    """
    if not items or result_or_error(lambda: passes(items)) is True:
        return []
    if len(items) == 1:
        return items
    middle = len(items) // 2
    return find_failing(items[:middle], passes) + find_failing(items[middle:], passes)


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a layer's first input from a hook's arguments, whether positional or by keyword."""
    return args[0] if args else next(iter(kwargs.values()))


def device_of(model: nn.Module) -> torch.device:
    """Return the device of the model's first parameter, or the CPU if it has none."""
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def rounding_tolerance(model: nn.Module) -> float:
    """Return the relative error that rounding alone may cause in the model's outputs.

    The tolerance is larger on an accelerator, which may use TensorFloat-32.
    """
    return 1e-4 if device_of(model).type == "cpu" else 5e-3


def global_modes(model: nn.Module) -> tuple[object, ...]:
    """Return torch's current global settings, such as autocast and grad mode, for comparison.

    These are the settings that a `with` block in a forward pass may change for all other code too.
    `model` only determines the device whose autocast state is read.
    """
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        torch.is_autocast_enabled(device_of(model).type),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.are_deterministic_algorithms_enabled(),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        (cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, torch.backends.mkldnn.enabled),
        (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
    )


@contextmanager
def inference_state(model: nn.Module) -> Iterator[None]:
    """Put `model` in a plain inference state inside the block, and restore all modes afterwards.

    Inside, the model is in eval mode, without gradients, autocast, fused attention (which skips
    hooks) or a key-value cache, whatever the caller's modes are. What the model writes to its
    buffers is undone. No global setting that other threads could see is changed.
    """
    device = device_of(model)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        ExitStack() as undo,
    ):
        for tensor in _find_self_modified_tensors(model):
            original, scratch = tensor.data, tensor.data.clone()
            undo.callback(_restore_data, tensor, scratch, original)
            tensor.data = scratch
        undo.callback(
            _restore_training_modes, model, {module: module.training for module in model.modules()}
        )
        model.eval()
        undo.enter_context(overriding_attributes(plain_forward_overrides(model)))
        yield


def plain_forward_overrides(model: nn.Module) -> Iterator[Switch]:
    """Yield the `(object, attribute, value)` overrides that turn off caches and fused paths.

    These are transformers' key-value cache and the fast paths of torch's transformer encoder.
    """
    for module in model.modules():
        if getattr(config := getattr(module, "config", None), "use_cache", None) is True:
            yield config, "use_cache", False
        if isinstance(module, nn.TransformerEncoder):
            yield module, "use_nested_tensor", False
        if isinstance(module, nn.TransformerEncoderLayer):
            yield module, "activation_relu_or_gelu", 0


def _find_self_modified_tensors(model: nn.Module) -> set[Tensor]:
    """Return the tensors that `model` may change in place even in eval mode.

    Observers and counters write to buffers, an embedding with `max_norm` writes to its weight, and
    a low-rank adapter merges itself into its weight on `eval()`.
    """
    written = set(model.buffers())
    for module in model.modules():
        if getattr(module, "max_norm", None) is not None or _overrides_train(module):
            written.update(module.parameters(recurse=False))
    initialised = (tensor for tensor in written if not nn.parameter.is_lazy(tensor))
    return {t for t in initialised if t.layout == torch.strided and not t.is_inference()}


def _restore_data(tensor: Tensor, scratch: Tensor, original: Tensor) -> None:
    """Point `tensor` back at its `original` data, if it still uses the temporary copy `scratch`.

    A tensor that points elsewhere was given a new value on purpose, and keeps that value.
    """
    if tensor.untyped_storage() is scratch.untyped_storage():
        tensor.data = original


def _overrides_train(module: nn.Module) -> bool:
    """Return whether the module's class overrides `nn.Module.train`."""
    return type(module).train is not nn.Module.train


def _restore_training_modes(model: nn.Module, modes: dict[nn.Module, bool]) -> None:
    """Restore each module's `training` flag from `modes`. A new module gets its parent's flag."""
    for module, training in modes.items():  # Parents come first, since `train` recurses.
        if _overrides_train(module) and module.training != training:
            module.train(training)
        module.training = training
    for parent in model.modules():
        for new in (child for child in parent.children() if child not in modes):
            new.training = parent.training
