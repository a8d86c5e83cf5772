"""The tuned constants for finding homogeneous layers and balancing them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BalanceTuning:
    """The numbers that trade the reliability of rebalancing against its running time."""

    # Without data, homogeneity is tested on the example plus noise of this amplitude. It is strong
    # because ReLU6 and ELU behave like ReLU over part of their range.
    noise_amplitude: float = 30.0
    # This many draws of noise are tried, each with both signs.
    noise_draws: int = 3
    # A layer of at most this width is also tested with its neurons negated, because so few neurons
    # may all be on the same side of the activation by chance.
    max_negation_width: int = 16
    # Balancing stops after this many passes over the layers, even if it has not converged.
    max_passes: int = 2000
    # A layer that feeds itself, as a residual stream does, moves only this fraction of the way to
    # balance in a step. Its neurons share weights, so a full step would overshoot.
    self_feeding_step: float = 0.5


TUNING = BalanceTuning()
