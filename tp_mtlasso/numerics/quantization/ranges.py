"""The ranges of activations: equalising them, and predicting the error of rounding within them.

Dividing a channel by a constant, and multiplying the weights that read it by the same, changes no
output (Theorem 1). Here the constants give the channels similar ranges, since all the channels of a
tensor share one step in int8.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tp_mtlasso.numerics.quantization.rounding import find_weight_steps
from tp_mtlasso.numerics.quantization.tuning import TUNING

LEVELS = 255  # An activation is an unsigned byte, so its range has this many steps.
_TINY = 1e-12


@dataclass(frozen=True)
class Ranges:
    """The lowest and highest value of each channel of a tensor, as batches × channels."""

    lows: Tensor
    highs: Tensor

    @property
    def magnitudes(self) -> Tensor:
        """The largest absolute value of each channel over all batches."""
        return torch.maximum(-self.lows, self.highs).amax(0)

    def rescale(self, scales: Tensor) -> Ranges:
        """Return the ranges after each channel has been divided by its scale."""
        return Ranges(self.lows / scales, self.highs / scales)

    def clamp(self, low: float, high: float) -> Ranges:
        """Return the ranges after the tensor has been clipped to [low, high]."""
        return Ranges(self.lows.clamp(low, high), self.highs.clamp(low, high))

    def find_dynamic_step(self) -> float:
        """Return the typical step if each batch is rounded within its own range."""
        spans = self.highs.amax(1).clamp(min=0) - self.lows.amin(1).clamp(max=0)
        return float(spans.square().mean().sqrt()) / LEVELS

    def find_static_grid(self) -> tuple[float, int]:
        """Return the step, and the byte that stands for zero, of one grid for all the batches."""
        low, high = min(float(self.lows.min()), 0), max(float(self.highs.max()), 0)
        step = max((high - low) / LEVELS, _TINY)
        return step, round(-low / step)


def find_equalising_scales(magnitudes: Tensor, exponent: float) -> Tensor:
    """Return the number by which to divide each channel, so that their ranges become more alike.

    Args:
        magnitudes: The largest absolute value of each channel.
        exponent: How much of the inequality moves into the weights: 0 for none, 1 for all.
    """
    if not len(positive := magnitudes[magnitudes > _TINY]):
        return torch.ones_like(magnitudes)
    return (magnitudes / positive.median()).clamp(min=TUNING.min_range_share) ** exponent


def find_free_scales(magnitudes: Tensor) -> Tensor:
    """Return equalising scales for a tensor that is multiplied back before anything reads it.

    Its channels may be in different units, as a detector's boxes and scores are, so a narrow one
    is not taken to be idle.
    """
    shares = magnitudes / magnitudes.max().clamp(min=_TINY)
    return torch.where(shares > _TINY, shares**TUNING.free_exponent, 1)


def find_skew(rows: Tensor) -> float:
    """Return how many times as far a typical row reaches above zero as below, as after a GELU."""
    lows, highs = rows.aminmax(dim=-1)
    skew = float((highs / (-lows).clamp(min=_TINY)).median())
    return min(max(skew, 1 / TUNING.max_skew), TUNING.max_skew)


def find_token_steps(rows: Tensor, skew: float) -> Tensor:
    """Return each row's step, as rows × 1, if each row is first scaled to fit in [−1 / skew, 1]."""
    lows, highs = rows.aminmax(dim=-1, keepdim=True)
    magnitudes = torch.maximum(highs, -skew * lows).clamp(min=_TINY)
    low, high = (rows / magnitudes).aminmax()
    return magnitudes * (high.clamp(min=0) - low.clamp(max=0)) / LEVELS


def predict_errors(
    weights: Tensor, rows: Tensor, output_weights: Tensor, steps: Iterable[Tensor | float]
) -> list[float]:
    """Return a layer's weighted squared error in int8, for each way of rounding its input.

    Args:
        weights: The layer's weights, as groups × features × outputs.
        rows: A sample of its features, as groups × rows × features.
        output_weights: The weight of each output in the error.
        steps: The input's rounding steps to try, each a number or one for each row.
    """
    by_output = output_weights.view(len(weights), -1, 1)
    # The inputs' mean adds nothing to the weights' error, since the bias absorbs its effect.
    variance = TUNING.compensated_error_share * rows.var(1, correction=0).sum(1)
    of_weights = variance @ (find_weight_steps(weights).square() @ by_output).flatten() / 12
    by_feature = (weights.square() @ by_output)[..., 0]
    # An input's error is uniform within a step, but at most the value, since zero is on the grid.
    noises = (rows.square().clamp(max=step**2 / 12).mean(1) for step in steps)
    return [float(of_weights + (noise * by_feature).sum()) for noise in noises]
