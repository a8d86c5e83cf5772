"""Editing a model in place, so that any failure leaves it bit for bit as it was.

One rule makes that cheap: no tensor's memory is ever written to. `assign` points a tensor at new
memory, so a snapshot only has to hold references.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import evaluating

HALF_PRECISION = (torch.float16, torch.bfloat16)


def assign(tensor: Tensor, value: Tensor) -> None:
    """Give `tensor` a new value, keeping its identity, dtype and memory format."""
    tensor.data = torch.empty_like(tensor).copy_(value)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISION else tensor


def is_learnt(name: str, tensor: Tensor) -> bool:
    """Whether it is a parameter or a norm's statistic: all that pruning changes."""
    return isinstance(tensor, nn.Parameter) or "running_" in name


def _named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


@dataclass(frozen=True)
class _Undoing(AbstractContextManager[None]):
    """Not a generator: Ctrl-C can leave one suspended, to restore a stale state much later."""

    undo: Callable[[], None]

    def __exit__(self, *_: object) -> None:
        self.undo()


class Values:
    """What a model's parameters and buffers hold now."""

    def __init__(self, model: nn.Module) -> None:
        self._values = [(tensor, tensor.data) for _, tensor in _named_state(model)]

    def restore(self) -> None:
        _point(self._values)

    def active(self) -> AbstractContextManager[None]:
        """Bring these values back for the length of a `with` block."""
        current = [(tensor, tensor.data) for tensor, _ in self._values]
        self.restore()
        return _Undoing(lambda: _point(current))


def _point(values: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in values:
        tensor.data = value


class Snapshot:
    """All of a model's state: values, shapes, attributes, hooks, modes and gradients."""

    def __init__(self, model: nn.Module) -> None:
        self._values = Values(model)
        self._gradients = [(p, p.requires_grad, p.grad) for p in model.parameters()]
        # The dicts are refilled rather than replaced, because hook handles point at them.
        owners = [vars(module) for module in model.modules()]
        nested = [value for owner in owners for value in owner.values() if isinstance(value, dict)]
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = [
            (held, dict(held)) for held in owners + nested
        ]
        # A recurrent layer keeps its weights in a list too, which it updates in place.
        recurrent = (m._flat_weights for m in model.modules() if isinstance(m, nn.RNNBase))
        self._lists = [(held, list(held)) for held in recurrent]

    def restore(self) -> None:
        for held, content in self._dicts:
            if (held or content) and not _is_same(held, content):  # some dicts refuse changes
                held.clear()
                held.update(content)
        for weights, earlier in self._lists:
            weights[:] = earlier
        self._values.restore()
        for parameter, requires_grad, grad in self._gradients:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
            parameter.grad = grad


def _is_same(held: dict[Any, Any], content: dict[Any, Any]) -> bool:
    return list(held) == list(content) and all(map(operator.is_, held.values(), content.values()))


def tentatively(model: nn.Module) -> AbstractContextManager[None]:
    """Undo whatever is done to `model` inside."""
    return _Undoing(Snapshot(model).restore)


@dataclass(frozen=True)
class Workbench:
    """A model that is being edited, and what is to be given back to it."""

    model: nn.Module
    dtypes: dict[str, torch.dtype]  # of the tensors that are held in higher precision
    frozen: frozenset[Tensor]  # parameters to leave alone as long as their shape stays

    def round_off(self) -> None:
        """Round every value as it will be when the model has its own dtypes back."""
        for name, tensor in _named_state(self.model):
            if name in self.dtypes and is_learnt(name, tensor):
                tensor.data = tensor.data.to(self.dtypes[name]).float()


@contextmanager
def editing(model: nn.Module) -> Iterator[Workbench]:
    """A transaction on `model`, which inside is `evaluating`, frozen and in float32 or better."""
    before = Snapshot(model)
    try:
        with torch.inference_mode(False):
            _replace_inference_tensors(model)
            trainable = {name: p.requires_grad for name, p in _named_state(model)}
            gradients = [(p, p.grad) for p in model.parameters()]
            bench = _prepare(model)
            with evaluating(model):
                yield bench
            for name, tensor in _named_state(model):
                if name in bench.dtypes:
                    tensor.data = tensor.data.to(bench.dtypes[name])
                tensor.requires_grad_(trainable.get(name, False))
            for parameter, grad in gradients:
                if grad is not None and grad.dtype == parameter.dtype:
                    parameter.grad = grad
    except BaseException:
        before.restore()
        raise


def _prepare(model: nn.Module) -> Workbench:
    frozen = frozenset(p for p in model.parameters() if not p.requires_grad)
    if len(frozen) == len(list(model.parameters())):
        frozen = frozenset()  # freezing everything means "for inference", and singles out nothing
    dtypes = {name: t.dtype for name, t in _named_state(model) if t.dtype in HALF_PRECISION}
    for _, tensor in _named_state(model):
        tensor.requires_grad_(False)
        tensor.grad = None
        tensor.data = widened(tensor.data)
    return Workbench(model, dtypes, frozen)


def _replace_inference_tensors(model: nn.Module) -> None:
    """Autograd, and so tracing, refuses tensors that were made under `inference_mode`."""
    copies: dict[Tensor, Tensor] = {}
    for name, tensor in list(_named_state(model)):
        if tensor.is_inference():
            copy = tensor.detach().clone()
            if isinstance(tensor, nn.Parameter):
                copy = nn.Parameter(copy, tensor.requires_grad)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, copies.setdefault(tensor, copy))
