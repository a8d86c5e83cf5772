"""Estimates from samples, each with a 95% confidence interval."""

import math
from dataclasses import dataclass

from torch import Tensor

_Z = 1.96  # the normal quantile for a two-sided interval of 95%


@dataclass(frozen=True)
class Measure:
    """One measure of how well the slim model agrees with the dense one.

    Attributes:
        name: What is measured: "agreement", "kl" or "r2", for example.
        value: The estimate.
        low: The lower end of its 95% confidence interval.
        high: The upper end.
        before: The dense model's own value, if it has one, as it has a perplexity.
    """

    name: str
    value: float
    low: float
    high: float
    before: float | None = None

    @property
    def is_vacuous(self) -> bool:
        """Whether this is a share of nothing, which is 1 with an interval of all from 0 to 1."""
        return (self.value, self.low, self.high) == (1, 0, 1)


def estimate_mean(name: str, sums: Tensor, rows: Tensor) -> Measure:
    """Return the mean over all rows of a non-negative quantity, with its confidence interval.

    `sums` holds each sample's total, and `rows` its number of rows. The interval treats samples as
    independent, but not the rows within one.
    """
    value, count = float(sums.sum() / rows.sum()), len(rows)
    if count < 2:
        return Measure(name, value, 0.0, math.inf)
    error = float((sums - value * rows).norm() / rows.sum()) * math.sqrt(count / (count - 1))
    quantile = _Z + 2.5 / (count - 1) + 7.5 / (count - 1) ** 2  # This approximates Student's t.
    margin = quantile * error
    return Measure(name, value, max(value - margin, 0.0), value + margin)


def estimate_share(name: str, hits: Tensor, trials: Tensor) -> Measure:
    """Return the share of trials that are hits, with Wilson's confidence interval.

    `hits` and `trials` hold one count for each sample. Where a sample has several trials, they are
    not independent, so the interval is widened to cover that of `estimate_mean`.
    """
    mean = estimate_mean(name, hits, trials)
    prior = _Z**2 / float(trials.sum())
    centre = (mean.value + prior / 2) / (1 + prior)
    margin = math.sqrt(prior * (mean.value * (1 - mean.value) + prior / 4)) / (1 + prior)
    low, high = centre - margin, centre + margin
    if trials.max() > 1:
        low, high = min(low, mean.low), max(high, mean.high)
    return Measure(name, mean.value, max(min(low, mean.value), 0), min(max(high, mean.value), 1))


def estimate_rank_correlation(name: str, slim: Tensor, dense: Tensor) -> Measure:
    """Return Spearman's correlation of two vectors, with Bonett and Wright's confidence interval.

    `dense` must vary. If `slim` is constant or holds a NaN, it keeps no order, and the result is 0.
    """
    from scipy.stats import spearmanr

    value = float(spearmanr(slim, dense).statistic) if slim.max() > slim.min() else 0.0
    if len(dense) <= 3:
        return Measure(name, value, -1.0, 1.0)
    # This adds a margin to atanh(value) by the formula for tanh of a sum, which also holds at ±1.
    margin = math.tanh(_Z * math.sqrt((1 + value**2 / 2) / (len(dense) - 3)))
    low, high = ((value + step) / (1 + value * step) for step in (-margin, margin))
    return Measure(name, value, low, high)


def estimate_r2(signal_error: float, effective_samples: float) -> Measure:
    """Return R² against the dense outputs, 1 − signal_error², with its confidence interval."""
    unexplained = signal_error**2
    factor = math.exp(_Z * math.sqrt(2 / effective_samples))
    return Measure("r2", 1 - unexplained, 1 - unexplained * factor, 1 - unexplained / factor)
