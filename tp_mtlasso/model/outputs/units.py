"""Which columns of one output share a unit, so that large values cannot hide small ones.

A detector returns boxes in pixels beside scores near zero, and a table may hold prices beside
rates. Each group of columns of like scale is weighed and judged against its own variation.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.model.outputs.tuning import TUNING

_ROUNDING = 2e-7  # Variation below this share of a column's mean is rounding error.


@dataclass(frozen=True)
class Units:
    """The groups of like scale among one output's columns.

    Attributes:
        groups: Each column's group, numbered from zero.
        stds: For each column, the root mean square of the standard deviations in its group.
    """

    groups: Tensor
    stds: Tensor

    @classmethod
    def of(cls, groups: Tensor, stds: Tensor) -> Units:
        """Build the groups from each column's group label and standard deviation."""
        groups = groups.unique(return_inverse=True)[1]
        pooled = (sum_by_group(stds.square(), groups) / groups.bincount()).sqrt()[groups]
        return cls(groups, pooled.where(pooled > 0, pooled.max()))

    @property
    def scales(self) -> Tensor:
        """The divisor of each column's error, with which all groups count equally in a loss."""
        sizes = self.groups.bincount().double()
        return self.stds * (sizes / sizes.mean()).sqrt()[self.groups]

    @property
    def differ(self) -> bool:
        """Whether the groups' standard deviations differ too much to count as one scale."""
        return bool(self.stds.max() > TUNING.like_scale_ratio * self.stds.min())


def find_units(rows: Tensor, positions: int, *, stated: bool = False) -> Units | None:
    """Return the groups among the columns of `rows`, or None if they are best taken as one.

    Args:
        rows: The output as rows × columns, with each sample's rows together.
        positions: The number of rows in each sample.
        stated: Whether the columns are known to be quantities, so that a lone small one counts.
    """
    if rows.shape[1] < 2 or len(rows) < 3 or not rows.isfinite().all():
        return None
    stds = _measure_stds(rows, positions)
    if not stds.max() > 1e-30:
        return None
    if rows.shape[1] <= TUNING.few_columns:
        groups = torch.arange(len(stds), device="cpu")
        if positions > 1:
            groups[_find_rare_scores(rows)] = -1
        return Units.of(groups, stds)
    if not stated and positions == 1 and rows.min() >= 0 and rows.max() <= 1:
        return None  # These are the probabilities of a sample's labels.
    # Features after a ReLU are mostly exact zeros where they are small.
    active = ((rows != 0).sum(0) > len(rows) / 2).cpu()
    scores = _find_rare_scores(rows)
    # Boxes given as fractions of the image are not much larger than the scores beside them.
    mostly_scores = positions > 1 and 2 * (scores & active).sum() > len(scores)
    if not mostly_scores and not has_separate_scales(stds[active], stated=stated):
        return None
    groups = group_by_scale(stds.masked_fill(scores, 0)).masked_fill(scores, -1)
    return Units.of(groups, stds) if len(groups.unique()) > 1 else None


def has_separate_scales(stds: Tensor, *, stated: bool = False) -> bool:
    """Return whether the standard deviations of many columns show that they differ in unit.

    A few nearly constant columns do not show it, since logits and embeddings have those too. If
    the columns are `stated` to be quantities, even one small column counts.
    """
    ordered = stds[stds > 0].sort().values
    if len(ordered) < 2:
        return False
    if ordered[-1] > TUNING.outlier_ratio * ordered.median():
        return True
    steps = ordered[1:] > TUNING.unit_gap_ratio * ordered[:-1]
    if not stated:
        steps &= ordered[:-1] > TUNING.negligible_share * ordered[-1]
        steps[: len(stds) // TUNING.minority_divisor] = False
    return bool(steps.any())


def group_by_scale(stds: Tensor) -> Tensor:
    """Return a group number for each column, so that a group's standard deviations are similar.

    The largest are in group one, and constant columns in group zero.
    """
    groups, remaining = torch.zeros_like(stds, dtype=torch.long), stds > 0
    while remaining.any():
        similar = remaining & (stds >= stds[remaining].max() / TUNING.like_scale_ratio)
        groups[similar] = int(groups.max()) + 1
        remaining &= ~similar
    return groups


def sum_by_group(values: Tensor, groups: Tensor) -> Tensor:
    """Sum the last axis of `values` within groups, given each column's group number."""
    sums = values.new_zeros(*values.shape[:-1], int(groups.max()) + 1)
    return sums.index_add_(-1, groups.to(values.device), values)


def measure_contrast(rows: Tensor) -> float:
    """Return the ratio of the largest column's standard deviation to a small column's."""
    if len(rows) < 3:
        return 1.0
    stds = rows.std(0)
    ordered = stds[stds > 0].sort().values
    if not len(ordered):
        return 1.0
    return float(ordered[-1] / ordered[len(ordered) // TUNING.minority_divisor])


def _measure_stds(rows: Tensor, positions: int) -> Tensor:
    """Return each column's standard deviation among the samples, as the signal error takes it.

    It is zero for a constant column. It is measured at each position and then pooled, because a
    box's centre, for example, differs far more between anchors than it does between images.
    """
    rows = rows.double()
    stds = rows.std(0)
    if 1 < positions < len(rows):
        among_samples = rows.unflatten(0, (-1, positions)).var(0).mean(0).sqrt()
        stds = among_samples.where(among_samples > TUNING.negligible_share * stds, stds)
    return stds.where(stds > _ROUNDING * rows.mean(0).abs(), 0).cpu()


def _find_rare_scores(rows: Tensor) -> Tensor:
    """Return which columns are probabilities that are near zero in most rows.

    They share one unit however their sizes differ: a class that is absent from the data must not
    be held to its own tiny variation.
    """
    least, peak, median = rows.amin(0), rows.amax(0), rows.median(0).values
    scores = (least >= 0) & (peak <= 1) & (median < TUNING.rare_score_median)
    peaked = scores & (peak > TUNING.rare_score_peak_ratio * median)
    return (scores if 2 * peaked.sum() > scores.sum() else peaked).cpu()
