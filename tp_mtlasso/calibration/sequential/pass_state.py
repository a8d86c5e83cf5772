"""Isolate the side effects of forward passes that are paused and resumed in turns.

A model may store a mask or a shape on `self` for its later layers, and may draw random numbers. A
pass that resumes must find its own values there, and the random state as it left it.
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
    """The mutable state that all forward passes of one model share.

    Attributes:
        tables: The attribute dicts of the model's custom modules, and the plain dicts in those.
        noise: The model's source of random numbers.
    """

    def __init__(self, run: Runner) -> None:
        # Torch's own layers store nothing in a forward pass, and checking them would double the
        # time.
        custom = (m for m in run.model.modules() if not type(m).__module__.startswith("torch.nn."))
        owners = [vars(module) for module in custom]
        nested = [value for owner in owners for value in owner.values() if type(value) is dict]
        self.tables: list[Table] = list({id(table): table for table in owners + nested}.values())
        self.noise = run.noise
        self._cached_copies: list[Table] | None = None

    def copy_tables(self) -> list[Table]:
        """Return shallow copies of the shared attribute dicts, as they are between passes."""
        return self._cached_copies or list(map(dict.copy, self.tables))

    @contextmanager
    def sharing_one_copy(self) -> Iterator[None]:
        """Reuse one copy of the shared attribute dicts for all passes in the `with` block.

        Inside the block, nothing but the passes may change the model.
        """
        self._cached_copies = self.copy_tables()
        try:
            yield
        finally:
            self._cached_copies = None


class PassState:
    """One forward pass's changes to the shared state, which are applied only while it runs."""

    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._changes: list[tuple[Table, Any, Any]] = []
        self._random_states: dict[torch.device, Tensor] = {}

    @property
    def values(self) -> list[Any]:
        """The values that this pass has stored in the model's attributes."""
        return [value for _, _, value in self._changes]

    def run_in_state(self, turn: Callable[[], T]) -> T:
        """Call `turn` with this pass's attribute changes and random state, and return its result.

        Afterwards all of the pass's changes are undone, and are remembered for its next turn.
        """
        tables, noise = self._shared.tables, self._shared.noise
        before = self._shared.copy_tables()
        try:
            for table, key, value in self._changes:
                _set_or_remove(table, key, value)
            noise.restart(self._random_states)
            # This is entered on every turn, since modes belong to the thread and not to the pass.
            with noise.active():
                return turn()
        finally:
            self._random_states = noise.states()
            self._changes = _undo_changes(tables, before)


def _undo_changes(tables: list[Table], before: list[Table]) -> list[tuple[Table, Any, Any]]:
    """Restore the dicts in `tables` to their copies in `before`, and return the undone changes.

    Each change is a dict, a key and the value that it had been given, or `_ABSENT` if deleted.
    """
    same_sizes = list(map(len, tables)) == list(map(len, before))
    if same_sizes and all(map(operator.is_, _all_values(tables), _all_values(before))):
        return []
    changes = []
    for table, old in zip(tables, before, strict=True):
        for key in old | table:
            if (value := table.get(key, _ABSENT)) is not (earlier := old.get(key, _ABSENT)):
                changes.append((table, key, value))
                _set_or_remove(table, key, earlier)
    return changes


def _all_values(tables: list[Table]) -> Iterable[Any]:
    """Iterate over the values of all the dicts in `tables`."""
    return chain.from_iterable(map(dict.values, tables))


def _set_or_remove(table: Table, key: Any, value: Any) -> None:
    """Set `table[key]` to `value`, or remove the key if `value` is `_ABSENT`."""
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value
