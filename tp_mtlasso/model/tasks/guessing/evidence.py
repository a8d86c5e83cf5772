"""What a model's outputs mean: class scores, tokens, embeddings or quantities.

There are no labels to say so. It is read from the configuration, the last layer and the values.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.outputs.description import OutputInfo, OutputRows, TaskName
from tp_mtlasso.model.outputs.entities import TagScheme, read_labels, read_padding_id
from tp_mtlasso.model.outputs.tensors import is_discrete, logits_of, zero_masked_entries
from tp_mtlasso.model.outputs.tuning import TUNING as COLUMNS
from tp_mtlasso.model.outputs.units import Units, find_units, measure_contrast
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.base import Clues
from tp_mtlasso.model.tasks.guessing.layers import LayerCall, locate_columns, record_layer_calls
from tp_mtlasso.model.tasks.guessing.tuning import TUNING
from tp_mtlasso.model.tasks.guessing.values import (
    guess_task_from_values,
    has_unlike_scales,
    is_near_one,
    subsample_rows,
)
from tp_mtlasso.model.tasks.registry import find_main_task, recognise_task
from tp_mtlasso.utils.trees import named_tensors, tensors

# The task that a transformers `problem_type`, or a loss module inside the model, declares.
_DECLARED_TASKS: dict[object, TaskName] = {
    "regression": "regression",
    "multi_label_classification": "multilabel",
    nn.MSELoss: "regression",
    nn.L1Loss: "regression",
    nn.BCEWithLogitsLoss: "multilabel",
}


def describe_outputs(
    run: Runner, batch: Any, padding: Padding, stated: TaskName | None
) -> dict[str, OutputInfo]:
    """Run the model on `batch`, and return a description of each floating-point output, by name.

    Any logits come first. `stated` is the user's `task` keyword, and applies to the first output.
    A task that recognises the model counts as stated. The first output's task has the last word.
    """
    output, calls, norm = record_layer_calls(run, batch)
    outputs = {n: y for n, y in named_tensors(output) if not is_discrete(y) and y.numel()}
    if (logits := logits_of(output)) is not None:
        outputs = {"logits": logits} | outputs
    if not outputs:
        return {}
    clues = Clues(run, batch, padding, outputs)
    stated = stated or recognise_task(clues)
    described: dict[str, OutputInfo] = {}
    for name, y in outputs.items():
        values = torch.view_as_real(y) if y.is_complex() else y
        is_logits = logits is not None and name == "logits"
        axis, producer = locate_columns(values, calls)
        x = tensors(batch)[0]
        evidence = _Evidence(run.model, name, x, values, is_logits, axis, producer, norm)
        real = padding.at_output(batch, name, y)
        by_axis = {axis: OutputRows.of(y.detach(), axis, real) for axis in evidence.possible_axes()}
        described[name] = evidence.describe(by_axis, None if described else stated)
    first_task = find_main_task(next(iter(described.values())))
    return described | first_task.describe_outputs(clues, described)


@dataclass(frozen=True)
class _Evidence:
    """Everything that hints at the meaning of one output.

    Attributes:
        name: The output's name.
        x: The model's first input.
        y: The output.
        is_logits: Whether the model itself calls the output "logits".
        axis: The axis of the columns, if a layer or the shape shows it.
        producer: The layer call whose unchanged result the output is, if there is one.
        norm: The norm that runs after the model's last weighted layer, if there is one.
    """

    model: nn.Module
    name: str
    x: Tensor
    y: Tensor
    is_logits: bool
    axis: int | None
    producer: LayerCall | None
    norm: nn.Module | None

    def possible_axes(self) -> list[int]:
        """Return the axes that may hold the output's columns, the likelier first."""
        likely = self.axis or -1
        is_settled = self.producer or self.y.dim() < 3 or self.is_logits
        return [likely] if is_settled else [likely, -likely]

    def describe(self, by_axis: dict[int, OutputRows], stated: TaskName | None) -> OutputInfo:
        """Return the output's description, given its rows for each possible axis of the columns."""
        (axis, rows), *others = by_axis.items()
        if not len(rows.values) or (self.y.dim() < 2 and stated not in ("classes", "multilabel")):
            return OutputInfo(stated or "regression")
        info = self._describe_along(axis, rows, stated)
        known = stated or self._find_known_task(subsample_rows(rows), info.probabilities)
        if not others or known not in (None, "regression"):
            return info
        # No layer shows the axis along which boxes and scores were joined, but their scales do.
        ((other_axis, other_rows),) = others
        contrast, other_contrast = (
            measure_contrast(zero_masked_entries(r.values)) for r in (rows, other_rows)
        )
        needed = TUNING.likely_units_ratio if self.axis is None else TUNING.overruling_ratio
        if other_contrast > max(2 * contrast, needed):
            transposed = self._describe_along(other_axis, other_rows, stated)
            return transposed if transposed.units is not None else info
        return info

    def _describe_along(self, axis: int, rows: OutputRows, stated: TaskName | None) -> OutputInfo:
        """Return the output's description, supposing that its columns lie along `axis`."""
        subset = subsample_rows(rows)
        columns = subset.shape[1]
        probabilities = columns > 1 and bool(subset.min() >= 0) and is_near_one(subset.sum(1))
        is_scores = self.is_logits or probabilities
        known = stated or self._find_known_task(subset, is_scores)
        kind = known or self._guess_task(subset)
        rests_on_names = known in ("classes", "embeddings") and not (stated or is_scores)
        if (known is None or rests_on_names) and has_unlike_scales(subset, TUNING.sure_units_ratio):
            kind, known = "regression", None  # Such scales outweigh whatever the names say.
        # Many columns of unknown meaning are quantities only if their scales show it.
        is_wide = columns > COLUMNS.few_columns
        may_have_units = (
            not self._comes_from_norm(subset) if is_wide and not known else kind == "regression"
        )
        units = None
        if may_have_units:
            if is_wide and len(rows.values) < TUNING.min_rows:
                return OutputInfo(kind, axis, probabilities=probabilities, units_unknown=True)
            units = find_units(
                zero_masked_entries(rows.values), rows.positions, stated=known is not None
            )
            kind = kind if units is None else "regression"
        has_sigmoid = kind == "multilabel" or (kind == "classes" and columns == 1)
        if has_sigmoid:
            probabilities = bool(subset.min() >= 0 and subset.max() <= 1)
        has_softmax = kind in ("classes", "tokens") and not has_sigmoid
        centred = self.is_logits and has_softmax and self.axis is not None
        tagging = self._find_tag_scheme(subset, kind, units) if known in (None, "classes") else None
        return OutputInfo(kind, axis, centred, probabilities, units, tagging=tagging)

    def _comes_from_norm(self, rows: Tensor) -> bool:
        """Return whether `rows` are a final norm's features, of which a few are often huge."""
        weight = getattr(self.norm, "weight", None)
        return isinstance(weight, Tensor) and weight.shape == rows.shape[1:]

    def _find_tag_scheme(
        self, rows: Tensor, kind: TaskName | None, units: Units | None
    ) -> TagScheme | None:
        """Return what is known of the tags, or None unless each token or pixel may get a class."""
        columns, reads_tokens = rows.shape[1], is_discrete(self.x)
        is_flattened = reads_tokens and self.x.dim() > 1 and len(self.x) < len(self.y)
        has_positions = self.y.shape[1:].numel() > columns or is_flattened
        if not has_positions or not 1 < columns <= COLUMNS.max_tags or kind == "embeddings":
            return None
        if kind != "classes" and columns > COLUMNS.few_columns and self._comes_from_norm(rows):
            return None  # In a feature map, one channel is often the largest everywhere.
        if kind == "regression":  # That is only a guess, and an offset is enough to suggest it.
            scales_differ = units is not None and units.differ
            if reads_tokens:  # The scores of rare tags vary far less than the background's.
                scales_differ = has_unlike_scales(rows, TUNING.sure_units_ratio)
            is_grouped = units is not None and bool(units.groups.bincount().max() > 1)
            if scales_differ or is_grouped or self._resembles_input():
                return None
        labels = read_labels(self.model, columns)
        return TagScheme(kind == "classes" or "O" in labels, labels, read_padding_id(self.model))

    def _resembles_input(self) -> bool:
        """Return whether the output is correlated with the input, as a restored image is."""
        if self.y.shape != self.x.shape:
            return False
        both = torch.stack([t.detach().real.flatten().float().cpu() for t in (self.x, self.y)])
        return bool(both.corrcoef()[0, 1] > 0.5)

    def _find_known_task(self, rows: Tensor, is_scores: bool) -> TaskName | None:
        """Return the task that the configuration, a name or an exact property of `rows` shows.

        `is_scores` says whether the output is known to hold logits or probabilities.
        """
        columns, modules = rows.shape[1], list(self.model.modules())
        if columns == 1:
            return "regression"
        is_prediction = is_scores or self.producer is not None
        problems = [getattr(getattr(m, "config", None), "problem_type", type(m)) for m in modules]
        if is_prediction:
            for problem in problems:
                if problem in _DECLARED_TASKS:
                    return _DECLARED_TASKS[problem]
        table_sizes = [m.num_embeddings for m in modules if isinstance(m, nn.Embedding)]
        # A tagger may have as many labels as its encoder has token types.
        is_vocabulary = columns in table_sizes and not read_labels(self.model, columns)
        if is_vocabulary and self.y.dim() == 3 and is_prediction:
            return "tokens"
        if is_scores or is_near_one(rows.exp().sum(1)):
            return "classes"
        names = f"{self.name} {self.producer.name if self.producer else ''}".lower()
        if is_near_one(rows.norm(dim=1)) or re.search("embed|hidden_state|pooler", names):
            return "embeddings"
        counts_classes = any(getattr(m, "num_classes", None) == columns for m in modules)
        if counts_classes or re.search("classif|logit", names):
            return "classes"
        return "regression" if "regress" in names else None

    def _guess_task(self, rows: Tensor) -> TaskName | None:
        """Return the task that the output's shape and values suggest, or None if they do not."""
        if has_unlike_scales(rows, TUNING.sure_units_ratio) or self.y.shape == self.x.shape:
            return "regression"
        if rows.shape[1] > COLUMNS.few_columns and self.producer is None and self.y.dim() < 4:
            return "embeddings"
        return guess_task_from_values(rows)
