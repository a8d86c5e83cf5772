"""Putting a model into the state that pruning needs, and restoring its settings afterwards."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tp_mtlasso.model.calling import (
    inference_state,
    plain_forward_overrides,
    result_or_error,
)
from tp_mtlasso.model.libraries.transformers import eager_attention_overrides
from tp_mtlasso.model.packing import finalise_modules
from tp_mtlasso.model.replacement.names import dense_name
from tp_mtlasso.model.state import (
    atomically,
    is_learnt,
    named_state,
    tentatively,
)
from tp_mtlasso.utils.attributes import Switch, overriding_attributes
from tp_mtlasso.utils.half import HALF_PRECISION, HalfLayers, to_float32

OptimizerT = TypeVar("OptimizerT", bound=Optimizer)


@dataclass(frozen=True)
class Transaction:
    """A model that is being changed, with a record of the settings to restore at the end.

    Attributes:
        model: The model, which is changed in place.
        dtypes: The original dtype of each half-precision tensor, by its name in the dense model.
        frozen: The parameters that the user froze, which stay unchanged as long as their shapes do.
            This is empty if the user froze all of them.
        frozen_names: The names of those parameters.
        original_attributes: The user's values of the overridden attributes, such as `use_cache`.
        half: The layers whose weights stay in half precision, because the model is large.
    """

    model: nn.Module
    dtypes: dict[str, torch.dtype]
    frozen: frozenset[Tensor]
    frozen_names: frozenset[str]
    original_attributes: list[Switch]
    half: HalfLayers

    @contextmanager
    def lending_model(self) -> Iterator[nn.Module]:
        """Yield the model in the form that the user would get it, and undo all changes afterwards.

        The model has its original dtypes and settings, repacked modules, and copies of its tensors.
        So a user's function, such as `evaluate`, may do anything to it.
        """
        with tentatively(self.model), overriding_attributes(self.original_attributes):
            for name, tensor in named_state(self.model):
                dtype = self.dtypes.get(dense_name(name), tensor.dtype)
                tensor.data = tensor.data.to(dtype, copy=True)
            self.half.uninstall()  # `tentatively` installs the overrides again on exit.
            finalise_modules(self.model)
            yield self.model

    def round_off(self) -> None:
        """Round the upcast weights and norm statistics to their original half precision.

        Their dtype stays as it is, but they have the values that the user will get.
        """
        for name, tensor in named_state(self.model):
            if (dtype := self.dtypes.get(dense_name(name))) and is_learnt(name, tensor):
                tensor.data = tensor.data.to(dtype).to(tensor.dtype)

    @contextmanager
    def training(
        self, make_optimizer: Callable[[list[Tensor]], OptimizerT]
    ) -> Iterator[OptimizerT]:
        """Enable gradients inside the block, and yield an optimizer that is safe for snapshots.

        The parameters move to new memory before each optimizer step, and the buffers before each
        forward pass, so that no snapshot or teacher sees an update.

        Args:
            make_optimizer: Builds the optimizer from the floating-point parameters that are not
                frozen. Only the parameters that it takes get gradients.
        """
        trainable = (
            p for name, p in self.model.named_parameters() if name not in self.frozen_names
        )
        optimizer = make_optimizer([p for p in trainable if p.is_floating_point()])
        parameters = [p for group in optimizer.param_groups for p in group["params"]]

        def move_to_new_memory(tensors: Iterable[Tensor]) -> None:
            for tensor in tensors:
                tensor.data = tensor.data.clone()

        optimizer.register_step_pre_hook(lambda *_: move_to_new_memory(parameters))
        hook = self.model.register_forward_pre_hook(
            lambda model, _: move_to_new_memory(model.buffers())
        )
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
    """Prepare `model` for pruning inside the block, and roll back all changes on an exception.

    Inside, the model is in eval mode, needs no gradients, and is in float32 or better. On success
    it keeps its new weights, and gets back its dtypes, modes and `requires_grad` flags.

    Args:
        model: The model to change in place.
        trial: A function that runs the model. If one is given, a large model's half-precision
            matrices are not upcast, provided that the trial succeeds that way.
    """
    with atomically(model), torch.inference_mode(False):
        _replace_inference_tensors(model)
        trainable = {name: p.requires_grad for name, p in named_state(model)}
        gradients = [(p, p.grad) for p in model.parameters()]
        current = _begin_transaction(model, HalfLayers.of(model) if trial else HalfLayers())
        with (
            inference_state(model),
            overriding_attributes(eager_attention_overrides(model)),
            ExitStack() as undo,
        ):
            current.half.install(undo)
            if trial and current.half and _trial_fails(model, trial):
                undo.close()
                for weight in current.half.weights:
                    weight.data = to_float32(weight.data)
                current = replace(current, half=HalfLayers())
            yield current
        for name, tensor in named_state(model):
            tensor.data = tensor.data.to(current.dtypes.get(dense_name(name), tensor.dtype))
            tensor.requires_grad_(trainable.get(name, trainable.get(dense_name(name), False)))
        for parameter, grad in gradients:
            if grad is not None and grad.dtype == parameter.dtype:
                parameter.grad = grad


def allow_recurrent_backward(model: nn.Module) -> None:
    """Put the recurrent layers in training mode, without dropout. The caller must undo this.

    Their outputs stay the same. This is needed because cuDNN refuses a backward pass through them
    in eval mode.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.training, module.dropout = True, 0.0


def _trial_fails(model: nn.Module, trial: Callable[[], object]) -> bool:
    """Return whether `trial` raises an exception, and undo whatever it does to `model`.

    This detects models that cannot keep half-precision weights, because they cast to a weight's
    dtype or use a weight outside its layer. A failure with another cause will recur later.
    """
    with tentatively(model):
        return isinstance(result_or_error(trial), Exception)


def _begin_transaction(model: nn.Module, half: HalfLayers) -> Transaction:
    """Turn off the model's gradients, upcast half precision, and record how to undo both.

    The weights of the layers in `half` keep their dtype.
    """
    frozen = frozenset(p for p in model.parameters() if not p.requires_grad)
    if len(frozen) == len(list(model.parameters())):
        # A fully frozen model was frozen for inference, and not to protect particular layers.
        frozen = frozenset()
    dtypes = {
        dense_name(name): t.dtype for name, t in named_state(model) if t.dtype in HALF_PRECISION
    }
    half_weights = half.weights
    for _, tensor in named_state(model):
        tensor.requires_grad_(False)
        tensor.grad = None
        if tensor not in half_weights:
            tensor.data = to_float32(tensor.data)
    names = frozenset(name for name, p in model.named_parameters() if p in frozen)
    changed = (*plain_forward_overrides(model), *eager_attention_overrides(model))
    switches = [(owner, name, getattr(owner, name)) for owner, name, _ in changed]
    return Transaction(model, dtypes, frozen, names, switches, half)


def _replace_inference_tensors(model: nn.Module) -> None:
    """Replace parameters and buffers that were made under `inference_mode` with normal copies.

    Autograd, and therefore tracing, refuses inference tensors. Tied tensors stay tied.
    """
    copies: dict[Tensor, Tensor] = {}
    for name, tensor in list(named_state(model)):
        if tensor.is_inference():
            copy = tensor.detach().clone()
            if isinstance(tensor, nn.Parameter):
                copy = nn.Parameter(copy, tensor.requires_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copies.setdefault(tensor, copy))
