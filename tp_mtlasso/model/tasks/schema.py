"""The description of all of a model's outputs: what each means, and where it is padded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.outputs.description import OutputInfo, OutputRows, TaskName
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.base import BaseTask
from tp_mtlasso.model.tasks.guessing.evidence import describe_outputs
from tp_mtlasso.model.tasks.registry import find_main_task


@dataclass(frozen=True)
class OutputSchema:
    """What each of a model's outputs means, and which of its positions are padding.

    Attributes:
        padding: The model's padding masks.
        outputs: The description of each floating-point output, by name. Any logits come first.
    """

    padding: Padding = field(default_factory=Padding)
    outputs: Mapping[str, OutputInfo] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Runner, batch: Any, padding: Padding, stated: TaskName | None) -> OutputSchema:
        """Detect what a model's outputs mean from one run on `batch`.

        `stated` is the user's `task` keyword, which applies to the first output only.
        """
        return cls(padding, describe_outputs(run, batch, padding, stated))

    @property
    def scores_tokens(self) -> bool:
        """Whether the model outputs logits for each token, so that one sample gives many scores."""
        return any(self.task_of(name).scores_tokens for name in self.outputs)

    @property
    def mixes_units(self) -> bool:
        """Whether some output holds quantities of very different scales."""
        return any(info.units is not None and info.units.differ for info in self.outputs.values())

    def describe(self, name: str) -> OutputInfo:
        """Return the description of the output `name`, which is blank if it was never seen."""
        return self.outputs.get(name, OutputInfo())

    def task_of(self, name: str) -> BaseTask:
        """Return the main task of the output `name`."""
        return find_main_task(self.describe(name))

    def to_rows(self, name: str, y: Tensor, batch: Any) -> OutputRows:
        """Return `y`, the output `name` on `batch`, as rows × columns without padded positions."""
        return self.task_of(name).to_rows(name, y, batch, self.padding)
