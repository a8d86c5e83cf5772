"""Which columns of one output share a unit, so that large values cannot hide small ones.

A detector returns boxes in pixels beside scores near zero, and a table may hold prices beside
rates. Each group of columns of like scale is weighed and judged against its own variation.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

FEW_COLUMNS = 32  # more than these are usually the parts of one thing, such as an embedding
_ALIKE = 4  # standard deviations within this factor of each other are of like scale
_GAP = 10  # a step between sorted standard deviations that sets two units apart
_FAR_APART = 30  # the largest standard deviation over the median, where there is no such step
_MINORITY = 8  # fewer small columns than one in this many may just be idle
_NEGLIGIBLE = 1e-6  # of the largest standard deviation, as weight decay leaves a dead channel
_ROUNDING = 2e-7
_NEAR_ZERO = 0.05  # the median of a score that seldom fires
_PEAKED = 10  # the peak of such a score over its median


@dataclass(frozen=True)
class Units:
    """The groups of one output's columns. Both tensors have an entry for each column."""

    groups: Tensor  # numbered from zero
    spreads: Tensor  # the root mean square of the standard deviations in the column's group

    @classmethod
    def of(cls, groups: Tensor, spreads: Tensor) -> Units:
        """Pool the columns' own standard deviations within `groups`."""
        groups = groups.unique(return_inverse=True)[1]
        pooled = (sum_by_group(spreads.square(), groups) / groups.bincount()).sqrt()[groups]
        return cls(groups, pooled.where(pooled > 0, pooled.max()))

    @property
    def scales(self) -> Tensor:
        """What to divide the errors by, so that each group counts alike whatever its size."""
        sizes = self.groups.bincount().double()
        return self.spreads * (sizes / sizes.mean()).sqrt()[self.groups]

    @property
    def differ(self) -> bool:
        """Whether some groups are of unlike scale."""
        return bool(self.spreads.max() > _ALIKE * self.spreads.min())


def find_units(rows: Tensor, positions: int, *, stated: bool = False) -> Units | None:
    """Return the groups among the columns of `rows`, or None if they are best taken as one.

    Args:
        rows: The output as rows × columns, with `positions` consecutive rows for each sample.
        stated: Whether the columns are known to be quantities, so that a lone small one counts.
    """
    if rows.shape[1] < 2 or len(rows) < 3 or not rows.isfinite().all():
        return None
    spreads = _measure_spreads(rows, positions)
    if not spreads.max() > 1e-30:
        return None
    if rows.shape[1] <= FEW_COLUMNS:
        groups = torch.arange(len(spreads), device="cpu")
        if positions > 1:
            groups[_find_rare_scores(rows)] = -1
        return Units.of(groups, spreads)
    if not stated and positions == 1 and rows.min() >= 0 and rows.max() <= 1:
        return None  # the probabilities of a sample's labels
    # Features after a ReLU are mostly exact zeros where they are small.
    active = ((rows != 0).sum(0) > len(rows) / 2).cpu()
    scores = _find_rare_scores(rows)
    # Boxes given as fractions of the image are not much larger than the scores beside them.
    mostly_scores = positions > 1 and 2 * (scores & active).sum() > len(scores)
    if not mostly_scores and not hides_columns(spreads[active], stated=stated):
        return None
    groups = group_by_scale(spreads.masked_fill(scores, 0)).masked_fill(scores, -1)
    return Units.of(groups, spreads) if len(groups.unique()) > 1 else None


def hides_columns(spreads: Tensor, *, stated: bool = False) -> bool:
    """Return whether the standard deviations of many columns show that they differ in unit.

    A few nearly constant columns do not show it, since logits and embeddings have those too.
    """
    ordered = spreads[spreads > 0].sort().values
    if len(ordered) < 2:
        return False
    if ordered[-1] > _FAR_APART * ordered.median():
        return True
    steps = ordered[1:] > _GAP * ordered[:-1]
    if not stated:
        steps &= ordered[:-1] > _NEGLIGIBLE * ordered[-1]
        steps[: len(spreads) // _MINORITY] = False
    return bool(steps.any())


def group_by_scale(spreads: Tensor) -> Tensor:
    """Return a group for each column, starting from the largest. Constant ones are group zero."""
    groups, remaining = torch.zeros_like(spreads, dtype=torch.long), spreads > 0
    while remaining.any():
        alike = remaining & (spreads >= spreads[remaining].max() / _ALIKE)
        groups[alike] = int(groups.max()) + 1
        remaining &= ~alike
    return groups


def sum_by_group(values: Tensor, groups: Tensor) -> Tensor:
    """Sum over the columns of each group, which are along the last axis of `values`."""
    sums = values.new_zeros(*values.shape[:-1], int(groups.max()) + 1)
    return sums.index_add_(-1, groups.to(values.device), values)


def measure_contrast(rows: Tensor) -> float:
    """Return how many times the largest standard deviation is that of the small columns."""
    if len(rows) < 3:
        return 1.0
    spreads = rows.std(0)
    ordered = spreads[spreads > 0].sort().values
    return float(ordered[-1] / ordered[len(ordered) // _MINORITY]) if len(ordered) else 1.0


def _measure_spreads(rows: Tensor, positions: int) -> Tensor:
    """Return each column's standard deviation among the samples, as the signal error takes it.

    A box's centre differs far more between anchors than it does between images.
    """
    rows = rows.double()
    spreads = rows.std(0)
    if 1 < positions < len(rows):
        among_samples = rows.unflatten(0, (-1, positions)).var(0).mean(0).sqrt()
        spreads = among_samples.where(among_samples > _NEGLIGIBLE * spreads, spreads)
    return spreads.where(spreads > _ROUNDING * rows.mean(0).abs(), 0).cpu()


def _find_rare_scores(rows: Tensor) -> Tensor:
    """Return which columns are probabilities that are near zero in most rows.

    They share one unit however their sizes differ: a class that is absent from the data must not
    be held to its own tiny variation.
    """
    least, peak, median = rows.amin(0), rows.amax(0), rows.median(0).values
    scores = (least >= 0) & (peak <= 1) & (median < _NEAR_ZERO)
    peaked = scores & (peak > _PEAKED * median)
    return (scores if 2 * peaked.sum() > scores.sum() else peaked).cpu()
