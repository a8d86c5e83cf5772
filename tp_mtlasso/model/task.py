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
from tp_mtlasso.model.outputs import is_discrete, logits_of, unmasked
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import named_tensors, tensors

TaskName = Literal["classes", "multilabel", "tokens", "embeddings", "regression"]

FEW_COLUMNS = 32  # more than these are the parts of one thing, such as an image's pixels
_ROWS = 256  # that are looked at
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
    spreads: Tensor | None = None  # of each column, where each has a unit of its own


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
        output, layers = _with_last_layers(run, batch)
        found = {n: y for n, y in named_tensors(output) if not is_discrete(y) and y.numel()}
        if (logits := logits_of(output)) is not None:
            found = {"logits": logits} | found
        heads: dict[str, Head] = {}
        for name, y in found.items():
            real = torch.view_as_real(y) if y.is_complex() else y
            evidence = _Evidence(run.model, name, real, layers, tensors(batch)[0])
            axis = evidence.columns[0] or -1
            rows = cls(padding, {name: Head(axis=axis)}).rows(name, y, batch).values
            heads[name] = evidence.head(rows, None if heads else stated, logits is not None)
        return cls(padding, heads)

    @property
    def scores_tokens(self) -> bool:
        """Then one sample tells as much as many would that have a single score."""
        return any(head.kind == "tokens" for head in self.heads.values())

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


def _with_last_layers(run: Runner, batch: Any) -> tuple[Any, list[_Layer]]:
    """The output, and the layers that were called, the last first."""
    layers: list[_Layer] = []
    names = {module: name for name, module in run.model.named_modules()}

    def note(module: nn.Module, _: Any, y: Any) -> None:
        if isinstance(y, Tensor) and y.dim() > 1:
            axis = 1 if isinstance(module, compat.Convolution) else -1
            layers.append(_Layer(names[module], axis, y.shape, _corner(y)))

    with tentatively(run.model):
        for module in names:
            if any(p.dim() > 1 for p in module.parameters(recurse=False)):
                module.register_forward_hook(note)
        return checked_run(run, batch, finite=False), layers[::-1]


@dataclass(frozen=True)
class _Evidence:
    model: nn.Module
    name: str
    y: Tensor
    layers: list[_Layer]
    x: Tensor  # the model's first input

    def head(self, rows: Tensor, stated: TaskName | None, has_logits: bool) -> Head:
        if not len(rows) or (self.y.dim() < 2 and stated != "multilabel"):
            return Head(stated or "regression")
        axis, maker = self.columns
        rows = unmasked(rows.detach()[:: len(rows) // _ROWS + 1].double())
        probabilities = rows.shape[1] > 1 and rows.min() >= 0 and _is_one(rows.sum(1))
        is_logits = has_logits and self.name == "logits"
        kind = stated or self._kind(rows, maker, is_logits or bool(probabilities))
        if kind == "multilabel":
            probabilities = bool(rows.min() >= 0 and rows.max() <= 1)
        centred = is_logits and kind in ("classes", "tokens") and axis is not None
        spreads = None
        if kind == "regression" and 1 < rows.shape[1] <= FEW_COLUMNS and len(rows) > 2:
            spreads = rows.std(0)
            spreads = spreads.where(spreads > 0, spreads.max()) if spreads.max() > 1e-30 else None
        return Head(kind, axis or -1, centred, bool(probabilities), spreads)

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

    def _kind(self, rows: Tensor, maker: _Layer | None, scores: bool) -> TaskName | None:
        columns, modules = rows.shape[1], list(self.model.modules())
        problems = [getattr(getattr(m, "config", None), "problem_type", type(m)) for m in modules]
        if columns == 1:
            return "regression"
        if (scores or maker) and (told := next(filter(None, map(_PROBLEMS.get, problems)), None)):
            return told
        words = [m.num_embeddings for m in modules if isinstance(m, nn.Embedding)]
        if columns in words and self.y.dim() == 3 and (scores or maker):
            return "tokens"
        if not scores and _has_units(rows, 30):
            return "regression"
        if scores or _is_one(rows.exp().sum(1)):
            return "classes"
        label = f"{self.name} {maker.name if maker else ''}".lower()
        if _is_one(rows.norm(dim=1)) or re.search("embed|hidden_state|pooler", label):
            return "embeddings"
        counted = any(getattr(m, "num_classes", None) == columns for m in modules)
        if counted or re.search("classif|logit", label):
            return "classes"
        if self.y.shape == self.x.shape or "regress" in label:
            return "regression"
        if columns > FEW_COLUMNS and maker is None and self.y.dim() < 4:
            return "embeddings"
        return _kind_by_values(rows)


def _kind_by_values(rows: Tensor) -> TaskName | None:
    if len(rows) < 8:
        return None
    spreads = rows.std(0)
    offset = rows.shape[1] <= FEW_COLUMNS and (rows.mean(0).abs() > 10 * spreads).any()
    if offset or _has_units(rows, 4):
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
