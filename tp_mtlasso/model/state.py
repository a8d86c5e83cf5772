"""Snapshots that let a model be changed in place, and restored bit for bit after any failure.

One rule makes this cheap: no tensor's memory is ever written to. `assign` points a tensor at new
memory instead, so a snapshot only has to hold references.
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
    """Point `tensor` at a new copy of `value`, keeping its identity, dtype and memory format.

    The old memory is not written to, so snapshots stay valid.
    """
    tensor.data = torch.empty_like(tensor).copy_(value)


def is_learnt(name: str, tensor: Tensor) -> bool:
    """Return whether `tensor` is a parameter, or by its `name` a norm's running statistic.

    These are the only tensors that pruning changes.
    """
    return isinstance(tensor, nn.Parameter) or "running_" in name


def named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and tensor of every parameter and buffer, a tied one under each name."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


@dataclass(frozen=True)
class _UndoOnExit(AbstractContextManager[None]):
    """A context manager that calls `undo` on exit.

    This is a class because Ctrl-C can leave a generator suspended, and that would restore a stale
    state much later.
    """

    undo: Callable[[], None]

    def __exit__(self, *_: object) -> None:
        self.undo()


class Values:
    """A record of the current data of a model's parameters and buffers, held by reference."""

    def __init__(self, model: nn.Module) -> None:
        self._values = [(tensor, tensor.data) for _, tensor in named_state(model)]

    def restore(self) -> None:
        """Point every parameter and buffer back at its recorded data."""
        _set_data(self._values)

    def active(self) -> AbstractContextManager[None]:
        """Restore the recorded values now, and return a context that reverts this on exit."""
        current = [(tensor, tensor.data) for tensor, _ in self._values]
        self.restore()
        return _UndoOnExit(lambda: _set_data(current))


def _set_data(values: list[tuple[Tensor, Tensor]]) -> None:
    """Set `tensor.data = value` for each pair in `values`, without copying."""
    for tensor, value in values:
        tensor.data = value


class Snapshot:
    """A record of all of a model's state: values, shapes, attributes, hooks, modes and gradients.

    Tensors are held by reference, so a snapshot is cheap.
    """

    def __init__(self, model: nn.Module) -> None:
        self._values = Values(model)
        self._gradients = [(p, p.requires_grad, p.grad) for p in model.parameters()]
        # The dicts are refilled rather than replaced, because hook handles point at them.
        owners = [vars(module) for module in model.modules()]
        nested = [value for owner in owners for value in owner.values() if isinstance(value, dict)]
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = [
            (live, dict(live)) for live in owners + nested
        ]
        # A recurrent layer keeps its weights in a list too, which it updates in place.
        recurrent = (compat.flat_weights(m) for m in model.modules() if isinstance(m, nn.RNNBase))
        self._lists = [(live, list(live)) for live in recurrent]

    def restore(self) -> None:
        """Put the model back, in place, in the state that it had when the snapshot was taken."""
        for live, saved in self._dicts:
            # An unchanged dict is skipped, because some subclasses refuse to be modified.
            if (live or saved) and not _has_same_entries(live, saved):
                live.clear()
                live.update(saved)
        for weights, earlier in self._lists:
            weights[:] = earlier
        self._values.restore()
        for parameter, requires_grad, grad in self._gradients:
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(requires_grad)
            parameter.grad = grad


def _has_same_entries(live: dict[Any, Any], saved: dict[Any, Any]) -> bool:
    """Return whether two dicts have the same keys in the same order, with identical objects."""
    return list(live) == list(saved) and all(map(operator.is_, live.values(), saved.values()))


def tentatively(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context that undoes all changes to `model` on exit, whether or not it raised."""
    return _UndoOnExit(Snapshot(model).restore)


@contextmanager
def atomically(model: nn.Module) -> Iterator[None]:
    """Keep the block's changes to `model` if it succeeds, and undo them all if it raises."""
    before = Snapshot(model)
    try:
        yield
    except BaseException:
        before.restore()
        raise
