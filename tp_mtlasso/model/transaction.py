"""The state in which a model is worked on, and giving it back as it came."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tp_mtlasso.libraries.transformers import plain_attention
from tp_mtlasso.model.calling import Switch, evaluating, plain_switches, result_or_error, switched
from tp_mtlasso.model.delivery import settle
from tp_mtlasso.model.state import (
    atomically,
    is_learnt,
    named_state,
    tentatively,
)
from tp_mtlasso.replacement.names import dense_name
from tp_mtlasso.utils.half import HALF_PRECISION, HalfLayers, widened

Stepper = TypeVar("Stepper", bound=Optimizer)


@dataclass(frozen=True)
class Transaction:
    """A model that is being edited, and what is to be given back to it."""

    model: nn.Module
    dtypes: dict[str, torch.dtype]  # of the tensors that came in half precision
    frozen: frozenset[Tensor]  # parameters to leave alone as long as their shape stays
    frozen_names: frozenset[str]
    switches: list[Switch]  # as the user had them
    half: HalfLayers

    @contextmanager
    def lent(self) -> Iterator[nn.Module]:
        """The model as the user would get it, for a function of theirs that may do anything."""
        with tentatively(self.model), switched(self.switches):
            for name, tensor in named_state(self.model):
                dtype = self.dtypes.get(dense_name(name), tensor.dtype)
                tensor.data = tensor.data.to(dtype, copy=True)
            self.half.uninstall()  # until `tentatively` puts the modules back
            settle(self.model)
            yield self.model

    def round_off(self) -> None:
        """Round every value as it will be when the model has its own dtypes back."""
        for name, tensor in named_state(self.model):
            if (dtype := self.dtypes.get(dense_name(name))) and is_learnt(name, tensor):
                tensor.data = tensor.data.to(dtype).to(tensor.dtype)

    @contextmanager
    def training(self, make_optimizer: Callable[[list[Tensor]], Stepper]) -> Iterator[Stepper]:
        """An optimizer of those it takes of the free parameters. Only inside do they get gradients.

        They move to new memory before each step, as buffers do before each call, so that no
        snapshot or teacher sees an update.
        """
        free = (p for name, p in self.model.named_parameters() if name not in self.frozen_names)
        optimizer = make_optimizer([p for p in free if p.is_floating_point()])
        parameters = [p for group in optimizer.param_groups for p in group["params"]]

        def move(held: Iterable[Tensor]) -> None:
            for tensor in held:
                tensor.data = tensor.data.clone()

        optimizer.register_step_pre_hook(lambda *_: move(parameters))
        hook = self.model.register_forward_pre_hook(lambda model, _: move(model.buffers()))
        try:
            for parameter in parameters:
                parameter.requires_grad_(True)
            with torch.enable_grad():
                yield optimizer
        finally:
            hook.remove()
            for parameter in parameters:
                parameter.requires_grad_(False).grad = None


@contextmanager
def transaction(
    model: nn.Module, trial: Callable[[], object] | None = None
) -> Iterator[Transaction]:
    """Inside, `model` is `evaluating`, frozen and in float32 or better. An exception undoes all.

    With a `trial` that runs it, a large model's matrices stay in half precision if that works.
    """
    with atomically(model), torch.inference_mode(False):
        _replace_inference_tensors(model)
        trainable = {name: p.requires_grad for name, p in named_state(model)}
        gradients = [(p, p.grad) for p in model.parameters()]
        edit = _prepare(model, HalfLayers.of(model) if trial else HalfLayers())
        with evaluating(model), switched(plain_attention(model)), ExitStack() as undo:
            edit.half.install(undo)
            if trial and edit.half and _fails(model, trial):
                undo.close()
                for weight in edit.half.weights:
                    weight.data = widened(weight.data)
                edit = replace(edit, half=HalfLayers())
            yield edit
        for name, tensor in named_state(model):
            tensor.data = tensor.data.to(edit.dtypes.get(dense_name(name), tensor.dtype))
            tensor.requires_grad_(trainable.get(name, trainable.get(dense_name(name), False)))
        for parameter, grad in gradients:
            if grad is not None and grad.dtype == parameter.dtype:
                parameter.grad = grad


def allow_recurrent_backward(model: nn.Module) -> None:
    """Put the recurrent layers in training mode, without dropout. The caller must undo this.

    Their outputs stay the same, and cuDNN refuses a backward pass through them in eval mode.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.training, module.dropout = True, 0.0


def _fails(model: nn.Module, trial: Callable[[], object]) -> bool:
    """Some models go by a weight's dtype, or use it bare. Any other fault will recur."""
    with tentatively(model):
        return isinstance(result_or_error(trial), Exception)


def _prepare(model: nn.Module, half: HalfLayers) -> Transaction:
    frozen = frozenset(p for p in model.parameters() if not p.requires_grad)
    if len(frozen) == len(list(model.parameters())):
        frozen = frozenset()  # freezing everything means "for inference", and singles out nothing
    dtypes = {
        dense_name(name): t.dtype for name, t in named_state(model) if t.dtype in HALF_PRECISION
    }
    staying = half.weights
    for _, tensor in named_state(model):
        tensor.requires_grad_(False)
        tensor.grad = None
        if tensor not in staying:
            tensor.data = widened(tensor.data)
    names = frozenset(name for name, p in model.named_parameters() if p in frozen)
    changed = (*plain_switches(model), *plain_attention(model))
    switches = [(owner, name, getattr(owner, name)) for owner, name, _ in changed]
    return Transaction(model, dtypes, frozen, names, switches, half)


def _replace_inference_tensors(model: nn.Module) -> None:
    """Autograd, and so tracing, refuses tensors that were made under `inference_mode`."""
    copies: dict[Tensor, Tensor] = {}
    for name, tensor in list(named_state(model)):
        if tensor.is_inference():
            copy = tensor.detach().clone()
            if isinstance(tensor, nn.Parameter):
                copy = nn.Parameter(copy, tensor.requires_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copies.setdefault(tensor, copy))
