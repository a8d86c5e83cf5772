"""What a model's outputs mean: class scores, tokens, embeddings or quantities.

There are no labels to say so. It is read from the configuration, the last layer and the values.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.columns.entities import MOST_TAGS, Tagging, read_labels, read_padding_id
from tp_mtlasso.model.columns.units import FEW_COLUMNS, Units, find_units, measure_contrast
from tp_mtlasso.model.outputs import is_discrete, logits_of, unmasked
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import named_tensors, tensors

TaskName = Literal["classes", "multilabel", "tokens", "embeddings", "regression"]

_ROWS = 256  # that are looked at
_FEW_ROWS = 8  # fewer than these say little about a column's standard deviation
# Ratios between the standard deviations of columns.
_SURELY_UNITS = 30
_LIKELY_UNITS = 4
_OVERRULES_LAYER = 10  # which outweighs a layer that has as many channels as another axis is long
_NORM = re.compile("(Layer|RMS|Batch|Group)Norm")
_PROBLEMS: dict[object, TaskName] = {
    "regression": "regression",
    "multi_label_classification": "multilabel",
    nn.MSELoss: "regression",
    nn.L1Loss: "regression",
    nn.BCEWithLogitsLoss: "multilabel",
}


@dataclass(frozen=True)
class Head:
    """One output."""

    kind: TaskName | None = None  # None if nothing shows what it is
    axis: int = -1  # of its classes or columns
    centred: bool = False  # logits before a softmax, which ignores a shift of them all
    probabilities: bool = False
    units: Units | None = None  # where its columns are quantities that are judged in groups
    units_unknown: bool = False  # whether too few rows were seen to look for such groups
    tagging: Tagging | None = None  # where it may give a class to each token or pixel

    def units_for(self, rows: Tensor) -> Units | None:
        """Return the units, unless the number of columns changes from batch to batch."""
        fits = self.units is not None and len(self.units.groups) == rows.shape[-1]
        return self.units if fits else None


@dataclass(frozen=True)
class Rows:
    """One output for one batch, without its padded positions."""

    values: Tensor  # rows × columns
    samples: Tensor  # the one that each row belongs to
    positions: int  # rows to a sample, or 1 where those differ


@dataclass(frozen=True)
class Task:
    padding: Padding = field(default_factory=Padding)
    heads: Mapping[str, Head] = field(default_factory=dict)

    @classmethod
    def of(cls, run: Runner, batch: Any, padding: Padding, stated: TaskName | None) -> Task:
        """From one run on `batch`. `stated` is what the user says of the first output."""
        output, layers, norm = _with_last_layers(run, batch)
        found = {n: y for n, y in named_tensors(output) if not is_discrete(y) and y.numel()}
        if (logits := logits_of(output)) is not None:
            found = {"logits": logits} | found
        heads: dict[str, Head] = {}
        for name, y in found.items():
            real = torch.view_as_real(y) if y.is_complex() else y
            evidence = _Evidence(run.model, name, real, layers, norm, tensors(batch)[0])
            rows = {
                axis: cls(padding, {name: Head(axis=axis)}).rows(name, y.detach(), batch)
                for axis in evidence.possible_axes(logits is not None)
            }
            heads[name] = evidence.head(rows, None if heads else stated, logits is not None)
        return cls(padding, heads)

    @property
    def scores_tokens(self) -> bool:
        """Then one sample tells as much as many would that have a single score."""
        return any(head.kind == "tokens" for head in self.heads.values())

    @property
    def mixes_units(self) -> bool:
        """Whether some output holds quantities of unlike scale."""
        return any(head.units is not None and head.units.differ for head in self.heads.values())

    def head(self, name: str) -> Head:
        return self.heads.get(name, Head())

    def rows(self, name: str, y: Tensor, batch: Any) -> Rows:
        real, axis = self.padding.at_output(batch, name, y), self.head(name).axis
        y = torch.view_as_real(y) if y.is_complex() else y
        if not is_discrete(y):
            y = y.to(torch.promote_types(y.dtype, torch.float32))
        if y.dim() < 2 or (real is not None and real.shape[axis] > 1):  # no axis of columns
            y, axis, real = torch.atleast_1d(y)[..., None], -1, _unsqueezed(real)
        y = y.movedim(axis, -1)
        positions = y.shape[1:-1].numel()
        samples = torch.arange(len(y), device=y.device).repeat_interleave(positions)
        values = y.reshape(len(samples), y.shape[-1])
        if real is None:
            return Rows(values, samples, 1 if self.head(name).kind == "tokens" else positions)
        kept = real.movedim(axis, -1).expand(*y.shape[:-1], 1).flatten()
        return Rows(values, samples, 1) if kept.all() else Rows(values[kept], samples[kept], 1)


def _unsqueezed(real: Tensor | None) -> Tensor | None:
    return None if real is None else real[..., None]


@dataclass(frozen=True)
class _Layer:
    """A call of a linear or convolutional layer."""

    name: str
    axis: int  # of its channels
    shape: torch.Size
    corner: Tensor  # the start of its output, since all of a head's may be large


def _corner(y: Tensor) -> Tensor:
    return y[(slice(3),) * y.dim()].clone()


def _with_last_layers(run: Runner, batch: Any) -> tuple[Any, list[_Layer], nn.Module | None]:
    """Return the output, the layers that were called, the last first, and any norm after them."""
    layers: list[_Layer] = []
    norms: list[nn.Module] = []
    names = {module: name for name, module in run.model.named_modules()}

    def note(module: nn.Module, _: Any, y: Any) -> None:
        if isinstance(y, Tensor) and y.dim() > 1:
            axis = 1 if isinstance(module, compat.Convolution) else -1
            layers.append(_Layer(names[module], axis, y.shape, _corner(y)))
            norms.clear()

    with tentatively(run.model):
        for module in names:
            if any(p.dim() > 1 for p in module.parameters(recurse=False)):
                module.register_forward_hook(note)
            elif _NORM.search(type(module).__name__):
                module.register_forward_hook(lambda norm, _, __: norms.append(norm))
        output = checked_run(run, batch, finite=False)
    return output, layers[::-1], norms[-1] if norms else None


@dataclass(frozen=True)
class _Evidence:
    model: nn.Module
    name: str
    y: Tensor
    layers: list[_Layer]
    norm: nn.Module | None  # that is called after the last layer
    x: Tensor  # the model's first input

    def possible_axes(self, has_logits: bool) -> list[int]:
        """Return the axes that may be those of the columns, the likelier first."""
        axis, maker = self.columns
        likely = axis or -1
        is_settled = maker or self.y.dim() < 3 or (has_logits and self.name == "logits")
        return [likely] if is_settled else [likely, -likely]

    def head(self, by_axis: dict[int, Rows], stated: TaskName | None, has_logits: bool) -> Head:
        """Return what the output is, from its rows along each of the possible axes."""
        (axis, rows), *others = by_axis.items()
        if not len(rows.values) or (self.y.dim() < 2 and stated not in ("classes", "multilabel")):
            return Head(stated or "regression")
        head = self._head_along(axis, rows, stated, has_logits)
        known = stated or self._known_kind(_thinned(rows), head.probabilities)
        if not others or known not in (None, "regression"):
            return head
        # No layer shows the axis along which boxes and scores were joined, but their scales do.
        ((other_axis, other_rows),) = others
        own, other = (measure_contrast(unmasked(r.values)) for r in (rows, other_rows))
        if other > max(2 * own, _LIKELY_UNITS if self.columns[0] is None else _OVERRULES_LAYER):
            turned = self._head_along(other_axis, other_rows, stated, has_logits)
            return turned if turned.units is not None else head
        return head

    def _head_along(self, axis: int, rows: Rows, stated: TaskName | None, has_logits: bool) -> Head:
        few = _thinned(rows)
        probabilities = few.shape[1] > 1 and bool(few.min() >= 0) and _is_one(few.sum(1))
        is_logits = has_logits and self.name == "logits"
        scores = is_logits or probabilities
        known = stated or self._known_kind(few, scores)
        kind, units = known or self._guess_kind(few), None
        is_wide = few.shape[1] > FEW_COLUMNS
        is_open = known is None or (known in ("classes", "embeddings") and not (stated or scores))
        if is_open and _has_units(few, _SURELY_UNITS):
            kind, known = "regression", None  # whatever the names say
        # Many columns of unknown kind are quantities only if their scales show it.
        may_differ = not self._is_normalised(few) if is_wide and not known else kind == "regression"
        if may_differ:
            if is_wide and len(rows.values) < _FEW_ROWS:
                return Head(kind, axis, probabilities=probabilities, units_unknown=True)
            units = find_units(unmasked(rows.values), rows.positions, stated=known is not None)
            kind = kind if units is None else "regression"
        is_binary = kind == "classes" and few.shape[1] == 1  # one score, for a sigmoid
        if kind == "multilabel" or is_binary:
            probabilities = bool(few.min() >= 0 and few.max() <= 1)
        has_softmax = kind in ("classes", "tokens") and not is_binary
        centred = is_logits and has_softmax and self.columns[0] is not None
        tagging = self._find_tagging(few, kind, units) if known in (None, "classes") else None
        return Head(kind, axis, centred, probabilities, units, tagging=tagging)

    def _is_normalised(self, rows: Tensor) -> bool:
        """Return whether these are features from a norm, of which a few are often very large."""
        weight = getattr(self.norm, "weight", None)
        return isinstance(weight, Tensor) and weight.shape == rows.shape[1:]

    def _find_tagging(
        self, rows: Tensor, kind: TaskName | None, units: Units | None
    ) -> Tagging | None:
        """Return what is known of the classes, if each token or pixel may get one."""
        reads_tokens = is_discrete(self.x)
        is_flattened = reads_tokens and self.x.dim() > 1 and len(self.x) < len(self.y)
        has_positions = self.y.shape[1:].numel() > rows.shape[1] or is_flattened
        if not has_positions or not 1 < rows.shape[1] <= MOST_TAGS or kind == "embeddings":
            return None
        if kind != "classes" and rows.shape[1] > FEW_COLUMNS and self._is_normalised(rows):
            return None  # a feature map, in which one channel is often the largest everywhere
        if kind == "regression":  # which is only a guess, and an offset is enough to suggest it
            differ = units is not None and units.differ
            if reads_tokens:  # the scores of rare tags vary far less than the background's
                differ = _has_units(rows, _SURELY_UNITS)
            grouped = units is not None and bool(units.groups.bincount().max() > 1)
            if differ or grouped or self._follows_input():
                return None
        labels = read_labels(self.model, rows.shape[1])
        return Tagging(kind == "classes" or "O" in labels, labels, read_padding_id(self.model))

    def _follows_input(self) -> bool:
        """Return whether the output resembles the input, as a restored image does."""
        if self.y.shape != self.x.shape:
            return False
        both = torch.stack([t.detach().real.flatten().float().cpu() for t in (self.x, self.y)])
        return bool(both.corrcoef()[0, 1] > 0.5)

    @cached_property
    def columns(self) -> tuple[int | None, _Layer | None]:
        """The axis of the columns if it shows, and the layer whose very output this is."""
        if (y := self.y).dim() < 2:
            return None, None
        for layer in self.layers:
            for axis in (layer.axis, -layer.axis):  # or moved to the other end
                moved = y.movedim(axis, layer.axis)
                if moved.shape == layer.shape and _corner(moved).equal(layer.corner):
                    return axis, layer
        for layer in self.layers[:4]:  # it may have been masked, scaled, pooled or interpolated
            for axis in (layer.axis, -layer.axis):
                if y.shape[axis] == layer.shape[layer.axis]:
                    return axis, None
        return {2: -1, 3: None}.get(y.dim(), 1), None

    @property
    def _label(self) -> str:
        """The names of the output and of the layer that makes it."""
        maker = self.columns[1]
        return f"{self.name} {maker.name if maker else ''}".lower()

    def _known_kind(self, rows: Tensor, scores: bool) -> TaskName | None:
        """Return the kind that the configuration, a name or an exact property of `rows` shows."""
        columns, modules, maker = rows.shape[1], list(self.model.modules()), self.columns[1]
        problems = [getattr(getattr(m, "config", None), "problem_type", type(m)) for m in modules]
        if columns == 1:
            return "regression"
        if (scores or maker) and (told := next(filter(None, map(_PROBLEMS.get, problems)), None)):
            return told
        words = [m.num_embeddings for m in modules if isinstance(m, nn.Embedding)]
        # A tagger may have as many labels as its encoder has token types.
        is_vocabulary = columns in words and not read_labels(self.model, columns)
        if is_vocabulary and self.y.dim() == 3 and (scores or maker):
            return "tokens"
        if scores or _is_one(rows.exp().sum(1)):
            return "classes"
        if _is_one(rows.norm(dim=1)) or re.search("embed|hidden_state|pooler", self._label):
            return "embeddings"
        counted = any(getattr(m, "num_classes", None) == columns for m in modules)
        if counted or re.search("classif|logit", self._label):
            return "classes"
        return "regression" if "regress" in self._label else None

    def _guess_kind(self, rows: Tensor) -> TaskName | None:
        """Return the kind that the shape and the values suggest."""
        if _has_units(rows, _SURELY_UNITS) or self.y.shape == self.x.shape:
            return "regression"
        if rows.shape[1] > FEW_COLUMNS and self.columns[1] is None and self.y.dim() < 4:
            return "embeddings"
        return _kind_by_values(rows)


def _thinned(rows: Rows) -> Tensor:
    """Return a few evenly spaced rows, with zeros in place of their masked entries."""
    return unmasked(rows.values[:: len(rows.values) // _ROWS + 1].double())


def _kind_by_values(rows: Tensor) -> TaskName | None:
    if len(rows) < _FEW_ROWS:
        return None
    spreads = rows.std(0)
    offset = rows.shape[1] <= FEW_COLUMNS and (rows.mean(0).abs() > 10 * spreads).any()
    if offset or _has_units(rows, _LIKELY_UNITS):
        return "regression"
    # The gradient of a cross-entropy sums to zero over the classes, so training leaves the sum be.
    level = rows.sum(1).var() < 0.1 * spreads.square().sum()
    return "classes" if level and spreads.mean() > 1 else None


def _has_units(rows: Tensor, factor: float) -> bool:
    """Whether a few columns differ in their spreads by more than `factor`."""
    few = len(rows) > 2 and rows.shape[1] <= FEW_COLUMNS
    return few and bool(rows.std(0).max() > factor * rows.std(0).min())


def _is_one(values: Tensor) -> bool:
    return bool(((values - 1).abs() < 1e-2).all())
