"""What one forward pass leaves outside its own frames, kept apart from the passes that run between.

A model may note a mask or a shape on `self` for its later layers, and may draw noise. A pass that
goes on must find its own notes there, and the random state where it left it.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from tp_mtlasso.model.calling import Runner

T = TypeVar("T")
Table = dict[Any, Any]

_ABSENT = object()


class SharedState:
    """The places that all passes of a model share."""

    def __init__(self, run: Runner) -> None:
        # Torch's own layers note nothing, and looking through them would double the time.
        written = (m for m in run.model.modules() if not type(m).__module__.startswith("torch.nn."))
        owners = [vars(module) for module in written]
        nested = [value for owner in owners for value in owner.values() if type(value) is dict]
        self.tables: list[Table] = list({id(table): table for table in owners + nested}.values())
        self.noise = run.noise
        self._settled: list[Table] | None = None

    def copies(self) -> list[Table]:
        """Of the tables, as they are between the passes' turns."""
        return self._settled or list(map(dict.copy, self.tables))

    @contextmanager
    def settled(self) -> Iterator[None]:
        """Only passes may change the model inside, so one copy of the tables serves every turn."""
        self._settled = self.copies()
        try:
            yield
        finally:
            self._settled = None


class PassState:
    """One pass's changes to the shared state, which are in place only while it runs."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._entries: list[tuple[Table, Any, Any]] = []
        self._random: dict[torch.device, Tensor] = {}

    @property
    def values(self) -> list[Any]:
        return [value for _, _, value in self._entries]

    def during(self, turn: Callable[[], T]) -> T:
        tables, noise = self._shared.tables, self._shared.noise
        before = self._shared.copies()
        try:
            for table, key, value in self._entries:
                _put(table, key, value)
            noise.restart(self._random)
            with noise.supplied():  # here, since modes belong to the thread and not to the pass
                return turn()
        finally:
            self._random = noise.states()
            self._entries = _taken_back(tables, before)


def _taken_back(tables: list[Table], before: list[Table]) -> list[tuple[Table, Any, Any]]:
    """Undo the changes to `tables`, and return them."""
    same_sizes = list(map(len, tables)) == list(map(len, before))
    if same_sizes and all(map(operator.is_, _values(tables), _values(before))):
        return []
    changes = []
    for table, old in zip(tables, before, strict=True):
        for key in old | table:
            if (value := table.get(key, _ABSENT)) is not (earlier := old.get(key, _ABSENT)):
                changes.append((table, key, value))
                _put(table, key, earlier)
    return changes


def _values(tables: list[Table]) -> Iterable[Any]:
    return chain.from_iterable(map(dict.values, tables))


def _put(table: Table, key: Any, value: Any) -> None:
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value
