"""From one call of a site to rows of its regression."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.calibration.streams import Sighting
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.lasso.moments import Rows

_MUTED = 0.1  # a norm's gain, relative to its others, below which errors there are let be


@dataclass(frozen=True)
class Sampling:
    """Which positions of one batch to take, and what each is worth."""

    share: float
    seed: int
    real: Tensor | None  # true where a position is not padding
    influence: Tensor | None  # of each position

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Flat indices among `count` positions, and their weights."""
        rows = torch.arange(count) if self.real is None else self.real.flatten().nonzero().flatten()
        wanted = math.ceil(self.share * count)
        weights = torch.ones(len(rows), dtype=torch.float64)
        if wanted < len(rows):
            # One from each stretch: more even than a random subset, and in order.
            generator = torch.Generator().manual_seed(self.seed)
            picks = torch.arange(wanted) + torch.rand(wanted, generator=generator).double()
            weights = weights[:wanted] * len(rows) / wanted
            rows = rows[(picks * weights).long()]
        if self.influence is not None and len(self.influence) == count:
            weights *= self.influence[rows]
        return rows, weights


def rows_of(
    slim: Sighting, dense: Sighting, sampling: Sampling, kept: Tensor | None, *, less_bias: bool
) -> Rows:
    """The slim site's features, and the targets that would bring the dense result back.

    `kept` are the dense site's outputs that the slim one still has, if not all.
    """
    site = slim.site
    assert dense.y is not None
    positions = site.adapter.positions(site.module, dense.y)
    rows, weights = (values.to(slim.x.device) for values in sampling.draw(positions.numel()))
    features = site.adapter.features(site.module, slim.x, positions, rows)

    def at_rows(tensor: Tensor) -> Tensor:
        return site.adapter.outputs(site.module, tensor, rows)

    def grouped(values: Tensor) -> Tensor:
        return (
            values.reshape(len(values), len(features), values.shape[1] // len(features))
            .transpose(0, 1)
            .to(features)
        )

    targets = at_rows(dense.y) if kept is None else at_rows(dense.y)[:, kept]
    skip: Tensor | float = 0.0
    if dense.skip is not None and slim.skip is not None and dense.skip.shape == dense.y.shape:
        # The branch makes up for what the skip connection has lost.
        skip = at_rows(slim.skip)
        lost = (at_rows(dense.skip) if kept is None else at_rows(dense.skip)[:, kept]) - skip
        targets += lost.mul_(_inverse_gain(site))
    slack = None
    if site.rectified and site.residual == isinstance(skip, Tensor):
        slack = grouped((site.normalised(targets) + skip).clamp_(max=0).mul_(-_inverse_gain(site)))
    if less_bias and (bias := site.adapter.bias(site.module)) is not None:
        targets -= bias
    return Rows(features, grouped(targets), weights.to(features), slack)


def _inverse_gain(site: Site) -> Tensor | float:
    if site.norm is None:
        return 1.0
    gain = site.gain()
    return (gain / (gain.square() + _MUTED**2 * gain.square().mean())).nan_to_num(0)
