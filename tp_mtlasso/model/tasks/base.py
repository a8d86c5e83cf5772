"""The interface of a task."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.tally import Tally
from tp_mtlasso.model.outputs.description import OutputInfo, TaskName
from tp_mtlasso.model.outputs.tensors import centre_rows, masked_entries

# Every output has an R², so any task can fall back on it.
R2 = Criterion("r2", 0.99, 0.9, "follows the dense outputs with an R² of {value}")


class BaseTask:
    """The rules by which one output of a slim model is judged and distilled.

    To add a task, subclass this and list the class in `registry.TASKS`. A task that users can
    state also needs its name in `TaskName`. Most subclasses set `name` and `criteria`, and
    override `make_tallies`. Instances hold nothing but the output's description.

    Attributes:
        name: The value of the `task` keyword that selects this class.
        criteria: The limits and the wording of the task's measures, the deciding one first.
        scores_tokens: Whether the output scores the vocabulary at each position of a text.
        judges_each_column: Whether each of a few columns is held to its own variance, rather than
            all of them to their pooled variance.
        squared_error_weight: The weight of the squared error in the distillation loss.
    """

    name: ClassVar[TaskName | None] = None
    criteria: ClassVar[tuple[Criterion, ...]] = (R2,)
    scores_tokens: ClassVar[bool] = False
    judges_each_column: ClassVar[bool] = False
    squared_error_weight: ClassVar[float] = 1.0

    def __init__(self, info: OutputInfo) -> None:
        self.info = info

    @classmethod
    def applies_to(cls, info: OutputInfo) -> bool:
        """Return whether the output that `info` describes is judged by this task."""
        return info.task_name == cls.name

    def make_tallies(self) -> list[Tally[Any]]:
        """Return new accumulators for the task's measures. R² needs none."""
        return []

    def choose_measures(
        self, available: Mapping[str, Measure], earlier: tuple[Measure, ...]
    ) -> tuple[Measure, ...]:
        """Return the measures to report, with the one that decides the grade first.

        Args:
            available: All that the tallies measured, and "r2", by name.
            earlier: The choice of the tasks before this one in the registry that apply to the
                same output. It is empty except for a task that refines another, as tagging does.
        """
        names = [criterion.name for criterion in self.criteria if criterion.name in available]
        return tuple(available[name] for name in names or ["r2"])

    @classmethod
    def find_doubts(cls, measures: Sequence[Measure]) -> list[str]:
        """Return a message for each reason why this task's `measures` cannot show closeness."""
        return []

    def estimate_temperature(self, dense: Tensor) -> float:
        """Return the distillation temperature, given the dense values as rows × columns."""
        return 1.0

    def sum_losses(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the squared error and the divergence of rows × columns, each summed over rows.

        The squared error leaves out masked entries and any shift that a softmax ignores, and
        weighs each group of columns by its own scale.
        """
        errors = slim - dense
        if (masked := masked_entries(dense)) is not None:
            errors = errors.masked_fill(masked, 0).nan_to_num(0, 0, 0)
        if self.info.centred:
            errors = centre_rows(errors, None if masked is None else ~masked)
        if (units := self.info.units_for(errors)) is not None:
            errors = errors / units.scales.to(errors)
        divergence = self.sum_divergence(slim, dense, temperature)
        return torch.stack([errors.square().sum(), divergence])

    def sum_divergence(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the task's own distillation loss beside the squared error, or zero if none."""
        return slim.new_zeros(())
