"""The dense model, which can be queried whatever has become of the student."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.cost import Decayed, weight_decay_cost
from tp_mtlasso.model.state import Snapshot, Values, tentatively


@dataclass(frozen=True)
class Teacher:
    """A model as it was at one moment. Nothing writes to its tensors, so it holds no copy of them.

    It runs in the model's own modules, which take its state for the length of a call. Copies of
    the modules would not do: hooks and closures that name a layer would still reach the student.
    """

    run: Runner
    state: Snapshot
    layer_weights: Values  # the same function, with each hidden layer in the student's scale
    cost: float
    balanced_cost: float
    kept_outputs: Mapping[str, Tensor] = field(default_factory=dict)  # where the student has fewer

    @classmethod
    def of(cls, run: Runner, decayed: Decayed) -> Teacher:
        cost = weight_decay_cost(run.model, decayed=decayed)
        return cls(run, Snapshot(run.model), Values(run.model), cost, cost)

    def rebalanced(self, decayed: Decayed) -> Teacher:
        """The teacher of a student that has just been rebalanced, and is otherwise as it was."""
        cost = weight_decay_cost(self.run.model, decayed=decayed)
        return replace(self, layer_weights=Values(self.run.model), balanced_cost=cost)

    def __call__(self, batch: Any) -> Any:
        """The dense model's output."""
        with self.active() as run:
            return checked_run(run, batch)

    @contextmanager
    def active(self) -> Iterator[Runner]:
        """Inside, the runner's model is the dense one, for hooks to look into."""
        with tentatively(self.run.model), torch.no_grad():
            self.state.restore()
            yield self.run
