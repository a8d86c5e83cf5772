"""The tuned constants of the expected loss. docs/benchmarks.md compares it with true losses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MetricTuning:
    """Numbers that decide how the expected loss of a classifier is estimated."""

    leading_classes: int = 10  # The other classes hardly ever become the answer.
    # The dense model's logits are scaled until its mean confidence is within these bounds. The
    # lower one is high, since small logits would otherwise make every flip look like a near tie.
    confidence_bounds: tuple[float, float] = (0.85, 0.92)
    # Among more classes than this, good models are right less often, and rightly less sure.
    many_classes: int = 100
    least_confidence_among_many: float = 0.65
    max_temperature: float = 1000.0  # Its reciprocal is the lowest.
    # Each sample is judged with this many random offsets of this standard deviation, in logits.
    offset_draws: int = 256
    offset_scale: float = 1.0
    # Even an exact tie that flips loses this share of the two classes' probability. Near ties lose
    # more on new data than the dense model's probabilities say.
    min_flip_cost: float = 0.1
    # Where there are no probabilities to go by, this share of the changed answers counts as lost.
    # For classes it measures between a fifth and two fifths.
    labels_share_lost: float = 1 / 3
    entities_share_lost: float = 1 / 2
    # With fewer samples, a fault that affects one input in a hundred may well not show at all.
    samples_for_a_point: int = 300


TUNING = MetricTuning()
