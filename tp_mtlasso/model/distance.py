"""The output error and the signal error: how far one model's outputs are from another's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.outputs import cache_sized, is_discrete, main_outputs, masked_entries
from tp_mtlasso.model.task import FEW_COLUMNS, Head, Rows, Task
from tp_mtlasso.utils.noise import Noise
from tp_mtlasso.utils.trees import shaped_like, tensors

ErrorFn = Callable[[Any, Any], float | Tensor]
Pick = Callable[[Any], dict[str, Tensor]]
Gather = Callable[[Any], list[Any]]

SIGNAL_SLACK = 3.0  # a tolerance holds the signal error to this multiple of itself
_ROUNDING = 1e-4
_NEARLY_ONE = 0.999
_NOISE = 1e-5  # of an output's size: single precision, after a network's worth of sums
_SLICES = 64  # of a batch, on which an `error_fn` shows its spread


@dataclass(frozen=True)
class Distance:
    """Between two models, over some samples. A NaN in their outputs makes the errors NaN."""

    error: float = math.nan  # the output error, or the mean of an `error_fn`
    signal_error: float = math.nan
    held: float = math.nan  # what a tolerance bounds: the error, or the signal's share if larger
    ceiling: float = math.nan  # that the error is unlikely to exceed on new samples
    carriers: float = math.inf  # the effective number of samples that the error comes from
    worst: str = ""  # the output with the largest signal error


class OutputError:
    """Gathers a `Distance` batch by batch, for the outputs that `pick` names."""

    def __init__(
        self, task: Task | None = None, error_fn: ErrorFn | None = None, pick: Pick = main_outputs
    ) -> None:
        self.task, self._error_fn, self._pick = task or Task(), error_fn, pick
        self._sums: dict[str, _Sums] = defaultdict(_Sums)
        self._own = _Sums()  # of the `error_fn`

    def add(self, slim: Any, dense: Any, batch: Any = None, *, spread: bool = False) -> None:
        """With `spread`, an `error_fn` is also called on parts of the batch."""
        if self._error_fn is not None:
            self._own.add_own(self._error_fn, slim, dense, spread=spread)
            if all(map(is_discrete, tensors(dense))):
                return
        ours = self._pick(slim)
        for name, y in self._pick(dense).items():
            if name not in ours or ours[name].shape != y.shape:
                self._sums[name].differing = math.inf
            elif y.numel():
                found, expected = (
                    self.task.rows(name, t.to(y.device), batch) for t in (ours[name], y)
                )
                noise = 0.0 if is_discrete(y) else max(_NOISE, 2 * torch.finfo(y.dtype).eps)
                self._sums[name].add(found.values, expected, self.task.head(name), noise)

    def distance(self, gather: Gather = lambda part: [part]) -> Distance:
        """Over the batches of all processes, whose sums `gather` brings together."""
        parts = gather((dict(self._sums), self._own))
        names = sorted({name for sums, _ in parts for name in sums})
        outputs = {n: reduce(_Sums.merged, (s[n] for s, _ in parts if n in s)) for n in names}
        signals = {name: sums.signal_error(self.task.head(name)) for name, sums in outputs.items()}
        worst = max(signals, key=lambda name: _order(signals[name]), default="")
        signal = signals.get(worst, 0.0)
        if self._error_fn is not None:
            own = reduce(_Sums.merged, (own for _, own in parts))
            mean = _ratio(own.apart, own.size)
            return Distance(mean, signal, mean, own.ceiling(), own.carriers(), worst)
        top = max(outputs.values(), key=lambda sums: _order(sums.error), default=_Sums())
        held = max(top.error, signal / SIGNAL_SLACK, key=_order)
        ceiling = max((math.sqrt(sums.ceiling()) for sums in outputs.values()), default=0.0)
        return Distance(top.error, signal, held, ceiling, top.carriers(), worst)


@dataclass(frozen=True)
class _Moments:
    """Of each entry of a sample's output, as positions × columns."""

    count: Tensor
    mean: Tensor
    variation: Tensor  # the sum of squares about the mean
    apart: Tensor  # the sum of squared errors

    @classmethod
    def of(cls, dense: Tensor, errors: Tensor, counted: Tensor | None) -> _Moments:
        """From samples × positions × columns, which hold zeros where they are not `counted`."""
        count = dense.new_full(dense.shape[1:], len(dense)) if counted is None else counted.sum(0)
        deviations = dense - (mean := dense.sum(0) / count.clamp(min=1))
        deviations = deviations if counted is None else deviations.mul_(counted)
        return cls(count.double(), mean.double(), _squares(deviations, 0), _squares(errors, 0))

    def merged(self, other: _Moments) -> _Moments:
        """Samples of unequal sizes have only their columns in common."""
        both = (self, other) if self.mean.shape == other.mean.shape else (self.flat(), other.flat())
        if both[0].mean.shape != both[1].mean.shape:
            both = (self.flat(0, 1), other.flat(0, 1))
        stacked = (
            torch.stack(pair) for pair in zip(*(vars(m).values() for m in both), strict=True)
        )
        return _Moments(*(part[0] for part in vars(_Moments(*stacked).flat()).values()))

    def flat(self, *axes: int) -> _Moments:
        """Pooled over `axes`, or over the first."""
        axes = axes or (0,)
        count, apart = (part.sum(axes, keepdim=True) for part in (self.count, self.apart))
        mean = (self.count * self.mean).sum(axes, keepdim=True) / count.clamp(min=1)
        between = self.count * (self.mean - mean).square()
        return _Moments(count, mean, (self.variation + between).sum(axes, keepdim=True), apart)


@dataclass
class _Sums:
    """All that is kept of one output."""

    apart: float = 0.0
    size: float = 0.0
    differing: float = 0.0  # integers that differ, or rows that are masked differently
    count: float = 0.0  # of those
    noise: float = 0.0
    samples: list[Tensor] = field(default_factory=list)  # each one's share of `apart` and `size`
    moments: _Moments | None = None

    def add(self, found: Tensor, expected: Rows, head: Head, noise: float) -> None:
        if is_discrete(dense := expected.values):
            self.differing += float((found != dense).sum())
            self.count += dense.numel()
            return
        self.noise, self.count, energies = noise, self.count + len(dense), []
        masked = masked_entries(dense)
        pair = (t.unflatten(0, (-1, expected.positions)) for t in (found, dense))
        for ours, theirs in zip(*map(cache_sized, pair), strict=True) if len(dense) else ():
            errors, counted = ours - theirs, None
            if masked is not None:
                counted = ~masked[: theirs.shape[:2].numel()].view_as(theirs)
                masked = masked[theirs.shape[:2].numel() :]
                alike = (ours == theirs) | (errors.abs() < theirs.abs() / 2)
                alike &= ours.isinf() == theirs.isinf()
                self.differing += float((~(counted | alike)).any(-1).sum())
                errors, theirs = errors.where(counted, 0), theirs.where(counted, 0)
            if head.centred:
                errors, theirs = centred(errors, counted), centred(theirs, counted)
            energies.append(torch.stack([_squares(t, -1).flatten() for t in (errors, theirs)], 1))
            moments = _Moments.of(theirs, errors, counted)
            self.moments = moments if self.moments is None else self.moments.merged(moments)
        if energies:
            rows, samples = torch.cat(energies).cpu(), expected.samples.cpu()
            self._note(rows.new_zeros(int(samples.max()) + 1, 2).index_add_(0, samples, rows))

    def add_own(self, error_fn: ErrorFn, slim: Any, dense: Any, *, spread: bool) -> None:
        count = next((len(tensor) for tensor in tensors(dense) if tensor.dim()), 1)
        parts = [(count * _applied(error_fn, slim, dense), count)]
        self.apart, self.size = self.apart + parts[0][0], self.size + count
        if spread:
            with suppress(Exception):  # it may need the whole batch
                sliced = torch.arange(count, device="cpu").tensor_split(min(count, _SLICES))
                parts = [
                    (
                        len(rows) * _applied(error_fn, _part(slim, rows), _part(dense, rows)),
                        len(rows),
                    )
                    for rows in sliced
                ]
        self.samples.append(torch.tensor(parts, dtype=torch.float64, device="cpu"))

    def _note(self, samples: Tensor) -> None:
        apart, size = samples.sum(0).tolist()
        self.apart, self.size = self.apart + apart, self.size + size
        self.samples.append(samples)

    def merged(self, other: _Sums) -> _Sums:
        moments = [sums.moments for sums in (self, other) if sums.moments is not None]
        return _Sums(
            self.apart + other.apart,
            self.size + other.size,
            self.differing + other.differing,
            self.count + other.count,
            max(self.noise, other.noise),
            self.samples + other.samples,
            reduce(_Moments.merged, moments) if moments else None,
        )

    @property
    def error(self) -> float:
        relative = math.sqrt(_ratio(self.apart, self.size))
        return max(relative, _ratio(self.differing, self.count), key=_order)

    def signal_error(self, head: Head) -> float:
        if (moments := self.moments) is None or not math.isfinite(self.error):
            return self.error
        moments = moments if moments.count.max() > 1 else moments.flat()
        size = (moments.variation + moments.count * moments.mean.square()).sum(0)
        rounding = self.noise**2 * size
        apart, variation = moments.apart.sum(0), moments.variation.sum(0)
        if head.kind not in (None, "regression") or len(apart) > FEW_COLUMNS:
            apart, variation, size, rounding = (t.sum() for t in (apart, variation, size, rounding))
        # What never varies, or was seen once, has only its size to go by.
        scale = variation.where(variation > 1e-4 * rounding, size.maximum(variation.mean()))
        ratios = ((apart - rounding).clamp(min=0) / scale).nan_to_num(0, math.inf)
        return math.sqrt(float(ratios.max()))

    def ceiling(self) -> float:
        """Of apart / size: two standard errors up, with one more sample like the worst."""
        if not self.samples:
            return 0.0
        apart, size = torch.cat(self.samples).nan_to_num(0).T
        excess = apart - size * _ratio(float(apart.sum()), float(size.sum()))
        return _ratio(self.apart + float(2 * excess.norm() + excess.max()), self.size)

    def carriers(self) -> float:
        if not self.samples or not self.apart > 0:
            return math.inf
        apart = torch.cat(self.samples)[:, 0]
        return float(apart.sum() / apart.norm()) ** 2


def centred(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """Less the mean of each row's entries, or of those that are `counted`."""
    if counted is None:
        return values - values.mean(-1, keepdim=True)
    mean = values.sum(-1, keepdim=True) / counted.sum(-1, keepdim=True).clamp(min=1)
    return (values - mean) * counted


def output_error(run: Runner, batch: Any, expected: Any) -> float:
    """How far the model's output on one batch is from `expected`."""
    error = OutputError()
    error.add(run(batch), expected)
    return error.distance().error


def check_error_fn(error_fn: ErrorFn, output: Any) -> None:
    """Try it on the dense model's `output`, so that it fails now and not after the work."""
    if _NEARLY_ONE < (error := _applied(error_fn, output, output)) < 2 - _NEARLY_ONE:
        raise ArgumentError(
            f"`error_fn` gives {error:.3g} for two equal outputs, as a similarity would. "
            "It must be a distance, which is least for those."
        )


def _part(output: Any, rows: Tensor) -> Any:
    return shaped_like(output, [y[rows] if y.dim() else y for y in tensors(output)])


def _applied(error_fn: ErrorFn, slim: Any, dense: Any) -> float:
    with Noise().supplied():
        value = error_fn(slim, dense)
    try:
        distance = float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)
        raise ArgumentError(f"`error_fn` must return one number, not {found}.") from error
    if distance < -_ROUNDING:
        raise ArgumentError(
            f"`error_fn` returned {distance:.3g}. It must be a distance: 0 or more."
        )
    return distance


def _squares(values: Tensor, axis: int) -> Tensor:
    sums = values.square().sum(axis).double()
    # Beyond these, squares vanish or overflow in single precision.
    return sums if 1e-24 < sums.max() < math.inf else values.double().square().sum(axis)


def _ratio(apart: float, size: float) -> float:
    if apart == 0:
        return 0.0
    return apart / size if size else apart * math.inf


def _order(error: float) -> tuple[bool, float]:
    """A key by which NaN is the largest."""
    return math.isnan(error), error
