"""All that has to be kept of one output, over many batches, to give its errors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.columns.units import FEW_COLUMNS, group_by_scale, hides_columns, sum_by_group
from tp_mtlasso.model.outputs import cache_sized, is_discrete, masked_entries
from tp_mtlasso.model.task import Head, Rows

_SAME_FILL = 2e-3  # of it: what a mask was added to may have changed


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
class ErrorSums:
    """All that is kept of one output."""

    apart: float = 0.0
    size: float = 0.0
    differing: float = 0.0  # integers that differ, or rows that are masked differently
    count: float = 0.0  # of those
    noise: float = 0.0
    samples: list[Tensor] = field(default_factory=list)  # each one's share of `apart` and `size`
    moments: _Moments | None = None
    # The same as samples × groups × 2, where groups of columns are of unlike scale.
    by_group: list[Tensor] = field(default_factory=list)

    def add(self, found: Tensor, expected: Rows, head: Head, noise: float) -> None:
        if is_discrete(dense := expected.values):
            self.differing += float((found != dense).sum())
            self.count += dense.numel()
            return
        self.noise, self.count, energies = noise, self.count + len(dense), []
        masked, units, grouped = masked_entries(dense), head.units_for(dense), []
        if not is_finite(found):
            masked = found.isinf() if masked is None else masked | found.isinf()
            self.apart += math.nan if found.isnan().any() else 0
        pair = (t.unflatten(0, (-1, expected.positions)) for t in (found, dense))
        for ours, theirs in zip(*map(cache_sized, pair), strict=True) if len(dense) else ():
            errors, counted = ours - theirs, None
            if masked is not None:
                counted = ~masked[: theirs.shape[:2].numel()].view_as(theirs)
                masked = masked[theirs.shape[:2].numel() :]
                alike = (ours == theirs) | (errors.abs() < _SAME_FILL * theirs.abs())
                self.differing += float((~(counted | alike)).any(-1).sum())
                errors, theirs = errors.where(counted, 0), theirs.where(counted, 0)
            if head.centred:
                errors, theirs = centred(errors, counted), centred(theirs, counted)
            energies.append(torch.stack([_squares(t, -1).flatten() for t in (errors, theirs)], 1))
            if units is not None and units.differ:
                squares = torch.stack([errors, theirs], -2).flatten(0, 1).double().square()
                grouped.append(sum_by_group(squares, units.groups).mT)
            moments = _Moments.of(theirs, errors, counted)
            self.moments = moments if self.moments is None else self.moments.merged(moments)
        if energies:
            self.note(_sum_by_sample(torch.cat(energies), expected.samples))
        if grouped:
            self.by_group.append(_sum_by_sample(torch.cat(grouped), expected.samples))

    def note(self, samples: Tensor, total: Sequence[float] | None = None) -> None:
        """Each sample's `apart` and `size`, and the `total` of both if that is not their sum."""
        apart, size = total or samples.sum(0).tolist()
        self.apart, self.size = self.apart + apart, self.size + size
        self.samples.append(samples)

    def merged(self, other: ErrorSums) -> ErrorSums:
        moments = [sums.moments for sums in (self, other) if sums.moments is not None]
        return ErrorSums(
            self.apart + other.apart,
            self.size + other.size,
            self.differing + other.differing,
            self.count + other.count,
            max(self.noise, other.noise),
            self.samples + other.samples,
            reduce(_Moments.merged, moments) if moments else None,
            self.by_group + other.by_group,
        )

    @property
    def error(self) -> float:
        relative = math.sqrt(ratio(self.apart, self.size))
        return max(relative, ratio(self.differing, self.count), key=nan_last)

    def signal_error(self, head: Head) -> float:
        """Return the error relative to the variation, in the worst group of columns."""
        if self.moments is None or not math.isfinite(self.error):
            return self.error
        return math.sqrt(float(self._unexplained(self.moments, head).max()))

    def signal_ceiling(self, head: Head) -> float:
        """Return an upper confidence bound on the signal error of groups of unlike scale, or 0.

        The bound on the output error sees only the large values, while the error of scores that
        seldom fire comes from a few samples.
        """
        if self.moments is None or not self.by_group or not math.isfinite(self.error):
            return 0.0
        apart, size = torch.cat(self.by_group).unbind(2)
        excess = apart - size * (apart.sum(0) / size.sum(0)).nan_to_num(0, 0)
        margins = ((2 * excess.norm(dim=0) + excess.amax(0)) / apart.sum(0)).nan_to_num(0, 0)
        unexplained = self._unexplained(self.moments, head).cpu()
        if len(unexplained) != len(margins):  # the number of columns changed between batches
            return 0.0
        return math.sqrt(float((unexplained * (1 + margins)).max()))

    def _unexplained(self, moments: _Moments, head: Head) -> Tensor:
        """Return the squared signal error of each group of columns."""
        moments = moments if moments.count.max() > 1 else moments.flat()
        size = (moments.variation + moments.count * moments.mean.square()).sum(0)
        rounding = self.noise**2 * size
        apart, variation = moments.apart.sum(0), moments.variation.sum(0)
        groups = _group_columns(head, variation)
        apart, variation, size, rounding = (
            sum_by_group(t, groups) for t in (apart, variation, size, rounding)
        )
        # What never varies, or was seen once, has only its size to go by.
        scale = variation.where(variation > 1e-4 * rounding, size.maximum(variation.mean()))
        return ((apart - rounding).clamp(min=0) / scale).nan_to_num(0, math.inf)

    def ceiling(self) -> float:
        """Of apart / size: two standard errors up, with one more sample like the worst."""
        if not self.samples:
            return 0.0
        apart, size = torch.cat(self.samples).nan_to_num(0).T
        excess = apart - size * ratio(float(apart.sum()), float(size.sum()))
        return ratio(self.apart + float(2 * excess.norm() + excess.max()), self.size)

    def carriers(self, head: Head | None = None) -> float:
        """Return the effective number of samples that the error of the worst group comes from."""
        if not self.samples or not self.apart > 0:
            return math.inf
        apart = torch.cat(self.samples)[:, 0]
        if head is not None and self.by_group and self.moments is not None:
            groups = torch.cat(self.by_group)[..., 0]
            worst = int(self._unexplained(self.moments, head).argmax())
            if worst < groups.shape[1] and groups[:, worst].any():
                apart = groups[:, worst]
        return float(apart.sum() / apart.norm()) ** 2


def _sum_by_sample(rows: Tensor, samples: Tensor) -> Tensor:
    rows, samples = rows.cpu(), samples.cpu()
    return rows.new_zeros(int(samples.max()) + 1, *rows.shape[1:]).index_add_(0, samples, rows)


def _group_columns(head: Head, variation: Tensor) -> Tensor:
    """Return the group that each column is judged in, given its sum of squared deviations."""
    if (units := head.units_for(variation)) is not None:
        return units.groups
    if head.kind in (None, "regression") and len(variation) <= FEW_COLUMNS:
        return torch.arange(len(variation), device=variation.device)
    if head.units_unknown and hides_columns(variation.sqrt()):
        groups: Tensor = group_by_scale(variation.sqrt()).unique(return_inverse=True)[1]
        return groups
    return torch.zeros_like(variation, dtype=torch.long)


def centred(values: Tensor, counted: Tensor | None = None) -> Tensor:
    """Less the mean of each row's entries, or of those that are `counted`."""
    if counted is None:
        return values - values.mean(-1, keepdim=True)
    mean = values.sum(-1, keepdim=True) / counted.sum(-1, keepdim=True).clamp(min=1)
    return (values - mean) * counted


def _squares(values: Tensor, axis: int) -> Tensor:
    sums = values.square().sum(axis).double()
    # Beyond these, squares vanish or overflow in single precision.
    return sums if 1e-24 < sums.max() < math.inf else values.double().square().sum(axis)


def ratio(apart: float, size: float) -> float:
    if apart == 0:
        return 0.0
    return apart / size if size else apart * math.inf


def nan_last(error: float) -> tuple[bool, float]:
    """A key by which NaN is the largest."""
    return math.isnan(error), error
