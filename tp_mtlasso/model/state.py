"""Editing a model in place, so that any failure leaves it bit for bit as it was.

One rule makes that cheap: no tensor's memory is ever written to. `assign` points a tensor at new
memory, so a snapshot only has to hold references.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.utils import compat


def assign(tensor: Tensor, value: Tensor) -> None:
    """Give `tensor` a new value, keeping its identity, dtype and memory format."""
    tensor.data = torch.empty_like(tensor).copy_(value)


def is_learnt(name: str, tensor: Tensor) -> bool:
    """Whether it is a parameter or a norm's statistic: all that pruning changes."""
    return isinstance(tensor, nn.Parameter) or "running_" in name


def named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """All parameters and buffers, under all their names."""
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
        self._values = [(tensor, tensor.data) for _, tensor in named_state(model)]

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
        recurrent = (compat.flat_weights(m) for m in model.modules() if isinstance(m, nn.RNNBase))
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


@contextmanager
def atomically(model: nn.Module) -> Iterator[None]:
    """Undo whatever is done to `model` inside, if that ends in an exception."""
    before = Snapshot(model)
    try:
        yield
    except BaseException:
        before.restore()
        raise
