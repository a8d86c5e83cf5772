"""The description of one of a model's outputs, and the table of rows that the output is seen as."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tp_mtlasso.model.outputs.entities import TagScheme
from tp_mtlasso.model.outputs.frames import FrameFormat
from tp_mtlasso.model.outputs.tensors import is_discrete
from tp_mtlasso.model.outputs.texts import TextFormat
from tp_mtlasso.model.outputs.units import Units

# The values of the public `task` keyword.
TaskName = Literal[
    "classes",
    "multilabel",
    "tokens",
    "embeddings",
    "regression",
    "ranking",
    "answers",
    "transcripts",
    "detections",
]


@dataclass(frozen=True)
class OutputInfo:
    """What is known of one output tensor of a model.

    Attributes:
        task_name: The name of the output's task, or None if nothing shows what the output is.
        axis: The axis of the columns: classes, features or quantities.
        centred: Whether the values are logits for a softmax, which ignores a shift of a whole row.
        probabilities: Whether the values are probabilities rather than logits.
        units: The groups in which the columns are judged, if they are quantities that need any.
        units_unknown: Whether too few rows were seen to look for such groups.
        tagging: What is known of the classes, if the output may give one to each token or pixel.
        text_format: How to find the texts in a batch, if the task's measures need them.
        frame_format: How to read the frames, if the output is that of a CTC model.
        detected_classes: The number of scores after each box, if the output is a detector's.
        joined: The names of the outputs that make one answer together, if this is one of them.
            They are judged as one, with their columns side by side in this order.
    """

    task_name: TaskName | None = None
    axis: int = -1
    centred: bool = False
    probabilities: bool = False
    units: Units | None = None
    units_unknown: bool = False
    tagging: TagScheme | None = None
    text_format: TextFormat | None = None
    frame_format: FrameFormat | None = None
    detected_classes: int = 0
    joined: tuple[str, ...] = ()

    def units_for(self, rows: Tensor) -> Units | None:
        """Return the groups of columns, or None if there are none or `rows` has another width.

        The number of columns can change from batch to batch.
        """
        fits = self.units is not None and len(self.units.groups) == rows.shape[-1]
        return self.units if fits else None


@dataclass(frozen=True)
class OutputRows:
    """One output for one batch, as a table with a row for each position that is not padding.

    Attributes:
        values: The output as rows × columns.
        samples: The index in the batch of the sample that each row belongs to.
        positions: The number of rows in each sample, or 1 if the positions of different samples
            do not correspond, as in padded sequences.
    """

    values: Tensor
    samples: Tensor
    positions: int

    @classmethod
    def of(
        cls, output: Tensor, axis: int, real: Tensor | None, *, aligned: bool = True
    ) -> OutputRows:
        """Flatten an output tensor to rows × columns, and drop its padded positions.

        Args:
            output: A tensor with the samples along its first axis. Floating-point values are
                promoted to single precision at least.
            axis: The axis of the columns.
            real: A mask that broadcasts to `output` and is false at padding, or None.
            aligned: Whether a position means the same in every sample, unlike a word in a text.
        """
        y = torch.view_as_real(output) if output.is_complex() else output
        if not is_discrete(y):
            y = y.to(torch.promote_types(y.dtype, torch.float32))
        if y.dim() < 2 or (real is not None and real.shape[axis] > 1):  # There is one column.
            y, axis = torch.atleast_1d(y)[..., None], -1
            real = None if real is None else real[..., None]
        y = y.movedim(axis, -1)
        positions = y.shape[1:-1].numel()
        samples = torch.arange(len(y), device=y.device).repeat_interleave(positions)
        values = y.reshape(len(samples), y.shape[-1])
        if real is None:
            return cls(values, samples, positions if aligned else 1)
        kept = real.movedim(axis, -1).expand(*y.shape[:-1], 1).flatten()
        return cls(values, samples, 1) if kept.all() else cls(values[kept], samples[kept], 1)

    def sum_by_sample(self, per_row: Tensor) -> Tensor:
        """Sum a tensor that has an entry for each row within each sample, and move it to CPU."""
        sums = per_row.new_zeros(int(self.samples.max()) + 1, *per_row.shape[1:])
        return sums.index_add_(0, self.samples, per_row).cpu()
