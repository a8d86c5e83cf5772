"""The teacher: the dense model, which can still be run after the student has been pruned."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.cost import Decayed, weight_decay_cost
from tp_mtlasso.model.state import Snapshot, Values, tentatively


@dataclass(frozen=True)
class Teacher:
    """A frozen view of the model before pruning, which can be called like the dense model.

    Nothing writes to the model's tensors in place, so the teacher holds references and no copies.
    It runs in the model's modules, which take its state for the duration of a call. Copies of the
    modules would not work: hooks and closures that refer to a layer would still reach the student.

    Attributes:
        run: The runner of the model that the teacher and the student share.
        state: The complete state of the dense model.
        layer_weights: Weights that compute the dense model's function, but with each hidden layer's
            neurons scaled as in the student.
        cost: The dense model's weight-decay cost.
        balanced_cost: The weight-decay cost after rebalancing, or `cost` if there was none.
        kept_outputs: For each layer that has fewer outputs in the student, by name, the indices of
            the dense outputs that remain.
    """

    run: Runner
    state: Snapshot
    layer_weights: Values
    cost: float
    balanced_cost: float
    kept_outputs: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Runner, decayed: Decayed) -> Teacher:
        """Capture the current state of the runner's model as a teacher.

        `decayed` selects the parameters that count towards the weight-decay cost.
        """
        cost = weight_decay_cost(run.model, decayed=decayed)
        return cls(run, Snapshot(run.model), Values(run.model), cost, cost)

    def with_current_weights(self, decayed: Decayed) -> Teacher:
        """Return a copy whose `layer_weights` and `balanced_cost` are the model's current ones.

        Call this right after the model has been rebalanced, and before any other change to it.
        """
        cost = weight_decay_cost(self.run.model, decayed=decayed)
        return replace(self, layer_weights=Values(self.run.model), balanced_cost=cost)

    def __call__(self, batch: Any) -> Any:
        """Return the dense model's output for `batch`, without gradients."""
        with self.active() as run:
            return run_and_check(run, batch)

    @contextmanager
    def active(self) -> Iterator[Runner]:
        """Put the model in its dense state inside the block, and yield its runner.

        Gradients are off. The student's state comes back afterwards, and any hooks that were added
        inside the block are removed.
        """
        with tentatively(self.run.model), torch.no_grad():
            self.state.restore()
            yield self.run
