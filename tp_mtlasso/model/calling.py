"""Calling a model on a batch, whatever shape its signature has."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.utils.dispatch.rehearsal import raising_device_asserts
from tp_mtlasso.utils.noise import Noise
from tp_mtlasso.utils.trees import map_tensors, tensors

T = TypeVar("T")
Inputs = tuple[Any, ...] | dict[str, Any]
ForwardFn = Callable[[nn.Module, Any], Any]
Switch = tuple[object, str, object]  # an owner, one of its attributes, and a value for that


def arguments(batch: Any) -> Inputs:
    """A batch as positional arguments (a tuple) or keyword arguments (a dict)."""
    batch = map_tensors(Tensor.detach, batch)
    if isinstance(batch, Mapping):
        return dict(batch)
    return tuple(batch) if isinstance(batch, tuple | list) else (batch,)


def named_arguments(model: nn.Module, batch: Any) -> dict[str, Any]:
    """A batch's items under the names that `model.forward` gives them, as far as it has names."""
    if isinstance(batch, Mapping):
        return dict(batch)
    inputs = batch if isinstance(batch, tuple | list) else (batch,)
    return dict(zip(inspect.signature(model.forward).parameters, inputs, strict=False))


def call(model: nn.Module, batch: Any, forward_fn: ForwardFn | None = None) -> Any:
    """The model's output. It gets copies of the inputs, since some models write to theirs."""
    device = device_of(model)
    batch = map_tensors(lambda tensor: tensor.detach().to(device, copy=True), batch)
    if forward_fn is not None:
        return forward_fn(model, batch)
    inputs = arguments(batch)
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


@dataclass(frozen=True)
class Runner:
    """A model and the way to call it. Any noise that it draws is the same in every run."""

    model: nn.Module
    forward_fn: ForwardFn | None = None
    noise: Noise = field(default_factory=Noise, compare=False)

    def __call__(self, batch: Any) -> Any:
        try:
            return self.once(batch)
        except RuntimeError as error:
            # Images may be channels-last, and a route that few of them take may not allow that.
            plain = all(tensor.is_contiguous() for tensor in tensors(batch))
            if plain or "view size is not compatible" not in str(error):
                raise
        return self.once(map_tensors(Tensor.contiguous, batch))

    def once(self, batch: Any) -> Any:
        self.noise.restart()
        with self.noise.supplied():
            output = call(self.model, batch, self.forward_fn)
        self.noise.is_needless = not self.noise.generators
        return output


def result_or_error(experiment: Callable[[], T]) -> T | Exception:
    """Return what `experiment` returns or raises. An error that does not recur goes up instead.

    Whatever may fail runs through here, so that a failure leaves an accelerator usable.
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


def failing(items: list[T], passes: Callable[[list[T]], bool]) -> list[T]:
    """Those that fail an experiment, or make it raise, found by bisection."""
    if not items or result_or_error(lambda: passes(items)) is True:
        return []
    if len(items) == 1:
        return items
    middle = len(items) // 2
    return failing(items[:middle], passes) + failing(items[middle:], passes)


def only_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The input of a layer, as a hook sees it, whether it came by position or by keyword."""
    return args[0] if args else next(iter(kwargs.values()))


def device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def rounding_tolerance(model: nn.Module) -> float:
    """How far apart two ways of computing the same outputs may be. GPUs may use TensorFloat-32."""
    return 1e-4 if device_of(model).type == "cpu" else 5e-3


def global_modes(model: nn.Module) -> tuple[object, ...]:
    """The settings that a `with` block in its forward pass may change for all other code too."""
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
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run `model` in the same way whatever the caller's modes are, and put them all back.

    Inside, the model is in eval mode, without gradients, autocast, fused attention (which skips
    hooks) or a key-value cache, and what it writes to its buffers is undone. Nothing that other
    threads could see is changed.
    """
    device = device_of(model)
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        ExitStack() as undo,
    ):
        for tensor in _self_written(model):
            own, scratch = tensor.data, tensor.data.clone()
            undo.callback(_take_back, tensor, scratch, own)
            tensor.data = scratch
        undo.callback(_set_modes, model, {module: module.training for module in model.modules()})
        model.eval()
        undo.enter_context(switched(plain_switches(model)))
        yield


@contextmanager
def switched(switches: Iterable[Switch]) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def plain_switches(model: nn.Module) -> Iterator[Switch]:
    """The attributes that turn a cache or a fused path off, with the values that do so."""
    for module in model.modules():
        if getattr(config := getattr(module, "config", None), "use_cache", None) is True:
            yield config, "use_cache", False
        if isinstance(module, nn.TransformerEncoder):
            yield module, "use_nested_tensor", False
        if isinstance(module, nn.TransformerEncoderLayer):
            yield module, "activation_relu_or_gelu", 0


def _self_written(model: nn.Module) -> set[Tensor]:
    """The tensors that a model may change in place even in eval mode.

    Observers and counters write to buffers, an embedding with `max_norm` to its weight, and a
    low-rank adapter merges itself into its weight on `eval()`.
    """
    found = set(model.buffers())
    for module in model.modules():
        if getattr(module, "max_norm", None) is not None or _has_own_train(module):
            found.update(module.parameters(recurse=False))
    plain = (tensor for tensor in found if not nn.parameter.is_lazy(tensor))
    return {t for t in plain if t.layout == torch.strided and not t.is_inference()}


def _take_back(tensor: Tensor, scratch: Tensor, own: Tensor) -> None:
    if tensor.untyped_storage() is scratch.untyped_storage():  # or else it was edited on purpose
        tensor.data = own


def _has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train


def _set_modes(model: nn.Module, modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():  # parents first
        if _has_own_train(module) and module.training != training:
            module.train(training)
        module.training = training
    for parent in model.modules():
        for new in (child for child in parent.children() if child not in modes):
            new.training = parent.training
