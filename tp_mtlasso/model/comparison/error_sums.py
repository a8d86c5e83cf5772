"""Running sums from which one output's errors over many batches are computed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.outputs.description import OutputInfo, OutputRows
from tp_mtlasso.model.outputs.tensors import cache_sized, centre_rows, is_discrete, masked_entries
from tp_mtlasso.model.outputs.tuning import TUNING
from tp_mtlasso.model.outputs.units import group_by_scale, has_separate_scales, sum_by_group
from tp_mtlasso.model.tasks.registry import find_main_task

# Fill values this close, relatively, are the same mask: what it was added to may have changed.
_SAME_FILL = 2e-3


@dataclass(frozen=True)
class _Moments:
    """Statistics over the samples for each entry of an output, as positions × columns."""

    count: Tensor
    mean: Tensor  # of the dense values
    variation: Tensor  # their sum of squares about the mean
    squared_error: Tensor  # the sum of the slim model's squared errors

    @classmethod
    def of(cls, dense: Tensor, errors: Tensor, counted: Tensor | None) -> _Moments:
        """Compute the statistics of one batch, given as samples × positions × columns.

        `dense` and `errors` must be zero wherever the mask `counted` is false.
        """
        count = dense.new_full((), len(dense)) if counted is None else counted.sum(0)
        mean = dense.sum(0) / count.clamp(min=1)
        deviations = dense - mean
        deviations = deviations if counted is None else deviations.mul_(counted)
        # A view saves memory, since a language model's output has millions of entries.
        count = count.double().expand_as(mean)
        return cls(count, mean.double(), _sum_squares(deviations, 0), _sum_squares(errors, 0))

    def merge(self, other: _Moments) -> _Moments:
        """Return the statistics of the samples of both `self` and `other`.

        If their shapes differ, the positions are pooled first, and then the columns if need be.
        """
        both = (self, other) if self.mean.shape == other.mean.shape else (self.pool(), other.pool())
        if both[0].mean.shape != both[1].mean.shape:
            both = (self.pool(0, 1), other.pool(0, 1))
        stacked = (
            torch.stack(pair) for pair in zip(*(vars(m).values() for m in both), strict=True)
        )
        return _Moments(*(part[0] for part in vars(_Moments(*stacked).pool()).values()))

    def pool(self, *axes: int) -> _Moments:
        """Return the statistics pooled over `axes`, by default the positions, keeping the axes."""
        axes = axes or (0,)
        count, squared_error = (
            part.sum(axes, keepdim=True) for part in (self.count, self.squared_error)
        )
        mean = (self.count * self.mean).sum(axes, keepdim=True) / count.clamp(min=1)
        between = self.count * (self.mean - mean).square()
        return _Moments(
            count, mean, (self.variation + between).sum(axes, keepdim=True), squared_error
        )


@dataclass
class ErrorSums:
    """The running sums for one output, from which its output error and signal error follow.

    Attributes:
        squared_error: The sum of the slim model's squared errors.
        squared_norm: The sum of the squared dense values.
        differing: The number of integers that differ, or of rows that are masked differently.
        count: The number of integers or rows that were compared.
        noise: The relative rounding error that the signal error forgives.
        samples: For each batch, every sample's squared error and squared norm, as samples × 2.
        moments: The statistics of each position and column, or None before any are added.
        by_group: Like `samples`, but as samples × groups × 2. It is filled only if the output has
            groups of columns of unlike scale.
    """

    squared_error: float = 0.0
    squared_norm: float = 0.0
    differing: float = 0.0
    count: float = 0.0
    noise: float = 0.0
    samples: list[Tensor] = field(default_factory=list)
    moments: _Moments | None = None
    by_group: list[Tensor] = field(default_factory=list)

    def add(self, slim: Tensor, expected: OutputRows, info: OutputInfo, noise: float) -> None:
        """Add one batch: the slim values as rows × columns, and the dense model's rows.

        `noise` is the relative rounding error that the signal error forgives.
        """
        dense = expected.values
        if is_discrete(dense):
            self.differing += float((slim != dense).sum())
            self.count += dense.numel()
            return
        self.noise = noise
        self.count += len(dense)
        masked, units = masked_entries(dense), info.units_for(dense)
        row_sums, group_sums = [], []
        if not is_finite(slim):
            masked = slim.isinf() if masked is None else masked | slim.isinf()
            self.squared_error += math.nan if slim.isnan().any() else 0
        if not len(dense):
            return
        by_sample = (t.unflatten(0, (-1, expected.positions)) for t in (slim, dense))
        for slim_part, target in zip(*map(cache_sized, by_sample), strict=True):
            errors, counted = slim_part - target, None
            if masked is not None:
                rows = target.shape[:2].numel()
                counted, masked = ~masked[:rows].view_as(target), masked[rows:]
                same_fill = (slim_part == target) | (errors.abs() < _SAME_FILL * target.abs())
                self.differing += float((~(counted | same_fill)).any(-1).sum())
                errors, target = errors.where(counted, 0), target.where(counted, 0)
            if info.centred:
                errors, target = centre_rows(errors, counted), centre_rows(target, counted)
            sums = [_sum_squares(t, -1).flatten() for t in (errors, target)]
            row_sums.append(torch.stack(sums, 1))
            if units is not None and units.differ:
                squares = torch.stack([errors, target], -2).flatten(0, 1).double().square()
                group_sums.append(sum_by_group(squares, units.groups).mT)
            moments = _Moments.of(target, errors, counted)
            self.moments = moments if self.moments is None else self.moments.merge(moments)
        self.add_samples(_sum_by_sample(torch.cat(row_sums), expected.samples))
        if group_sums:
            self.by_group.append(_sum_by_sample(torch.cat(group_sums), expected.samples))

    def add_samples(self, samples: Tensor, total: Sequence[float] | None = None) -> None:
        """Add each sample's squared error and squared norm, given as samples × 2.

        `total` gives the batch's two totals, if they are not the sums over `samples`.
        """
        squared_error, squared_norm = total or samples.sum(0).tolist()
        self.squared_error += squared_error
        self.squared_norm += squared_norm
        self.samples.append(samples)

    def merge(self, other: ErrorSums) -> ErrorSums:
        """Return the sums over the batches of both `self` and `other`."""
        moments = [sums.moments for sums in (self, other) if sums.moments is not None]
        return ErrorSums(
            self.squared_error + other.squared_error,
            self.squared_norm + other.squared_norm,
            self.differing + other.differing,
            self.count + other.count,
            max(self.noise, other.noise),
            self.samples + other.samples,
            reduce(_Moments.merge, moments) if moments else None,
            self.by_group + other.by_group,
        )

    @property
    def error(self) -> float:
        """The output error: ‖slim − dense‖ / ‖dense‖, or the share that differs if larger."""
        relative = math.sqrt(safe_ratio(self.squared_error, self.squared_norm))
        return max(relative, safe_ratio(self.differing, self.count), key=nan_last)

    def signal_error(self, info: OutputInfo) -> float:
        """Return the error relative to the dense values' variation, in the worst column group."""
        if self.moments is None or not math.isfinite(self.error):
            return self.error
        return math.sqrt(float(self._squared_signal_errors(self.moments, info).max()))

    def signal_upper_bound(self, info: OutputInfo) -> float:
        """Return an upper confidence bound on the signal error of groups of unlike scale, or 0.

        The bound on the output error sees only the large values, while the error of scores that
        seldom fire comes from a few samples.
        """
        if self.moments is None or not self.by_group or not math.isfinite(self.error):
            return 0.0
        errors, norms = torch.cat(self.by_group).unbind(2)
        excess = errors - norms * (errors.sum(0) / norms.sum(0)).nan_to_num(0, 0)
        margins = ((2 * excess.norm(dim=0) + excess.amax(0)) / errors.sum(0)).nan_to_num(0, 0)
        unexplained = self._squared_signal_errors(self.moments, info).cpu()
        if len(unexplained) != len(margins):  # The number of columns changed between batches.
            return 0.0
        return math.sqrt(float((unexplained * (1 + margins)).max()))

    def _squared_signal_errors(self, moments: _Moments, info: OutputInfo) -> Tensor:
        """Return the squared signal error of each group of columns."""
        moments = moments if moments.count.max() > 1 else moments.pool()
        squared_norm = (moments.variation + moments.count * moments.mean.square()).sum(0)
        rounding = self.noise**2 * squared_norm
        squared_error, variation = moments.squared_error.sum(0), moments.variation.sum(0)
        groups = _group_columns(info, variation)
        squared_error, variation, squared_norm, rounding = (
            sum_by_group(t, groups) for t in (squared_error, variation, squared_norm, rounding)
        )
        # A group that never varies, or was seen once, is judged against its norm instead.
        scale = variation.where(variation > 1e-4 * rounding, squared_norm.maximum(variation.mean()))
        return ((squared_error - rounding).clamp(min=0) / scale).nan_to_num(0, math.inf)

    def upper_bound(self) -> float:
        """Return an upper confidence bound on the ratio of squared error to squared norm.

        It is two standard errors up, and allows for one more sample like the worst.
        """
        if not self.samples:
            return 0.0
        errors, norms = torch.cat(self.samples).nan_to_num(0).T
        excess = errors - norms * safe_ratio(float(errors.sum()), float(norms.sum()))
        margin = float(2 * excess.norm() + excess.max())
        return safe_ratio(self.squared_error + margin, self.squared_norm)

    def effective_samples(self, info: OutputInfo | None = None) -> float:
        """Return the effective number of samples that the error comes from.

        It is 1 if one sample has all the error, and infinite if there is none. With `info`, only
        the error in the worst group of columns counts.
        """
        if not self.samples or not self.squared_error > 0:
            return math.inf
        squared_error = torch.cat(self.samples)[:, 0]
        if info is not None and self.by_group and self.moments is not None:
            groups = torch.cat(self.by_group)[..., 0]
            worst = int(self._squared_signal_errors(self.moments, info).argmax())
            if worst < groups.shape[1] and groups[:, worst].any():
                squared_error = groups[:, worst]
        return float(squared_error.sum() / squared_error.norm()) ** 2


def _sum_by_sample(rows: Tensor, samples: Tensor) -> Tensor:
    """Sum `rows` within each sample on the CPU, given the sample index of every row."""
    rows, samples = rows.cpu(), samples.cpu()
    return rows.new_zeros(int(samples.max()) + 1, *rows.shape[1:]).index_add_(0, samples, rows)


def _group_columns(info: OutputInfo, variation: Tensor) -> Tensor:
    """Return the group that each column is judged in, given its sum of squared deviations."""
    if (units := info.units_for(variation)) is not None:
        return units.groups
    if find_main_task(info).judges_each_column and len(variation) <= TUNING.few_columns:
        return torch.arange(len(variation), device=variation.device)
    if info.units_unknown and has_separate_scales(variation.sqrt()):
        groups: Tensor = group_by_scale(variation.sqrt()).unique(return_inverse=True)[1]
        return groups
    return torch.zeros_like(variation, dtype=torch.long)


def _sum_squares(values: Tensor, axis: int) -> Tensor:
    """Return the sum of squares along `axis` in double precision, at any scale of the values."""
    sums = values.square().sum(axis).double()
    # Outside this range, squares vanish or overflow in single precision.
    if 1e-24 < sums.max() < math.inf or not values.any():
        return sums
    return values.double().square().sum(axis)


def safe_ratio(numerator: float, denominator: float) -> float:
    """Divide two numbers, where 0 / 0 is 0 and anything else over 0 is infinite."""
    if numerator == 0:
        return 0.0
    return numerator / denominator if denominator else numerator * math.inf


def nan_last(error: float) -> tuple[bool, float]:
    """Return a sort key under which NaN is larger than any number."""
    return math.isnan(error), error
