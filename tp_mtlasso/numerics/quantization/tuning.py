"""The tuned constants of rounding and equalising."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantizationTuning:
    """Numbers that decide how accurate a layer is in int8."""

    # The covariance's diagonal is raised by this share, so that it can always be factorised.
    min_damping: float = 0.01
    # It is raised further by this times the features per row, since few rows show correlations
    # that new inputs do not have.
    damping_per_feature: float = 0.25
    # The inputs are rounded in blocks of this many, so that most of the work is matrix products.
    block_size: int = 64
    # Rounding with compensation leaves about this share of the squared error of plain rounding.
    compensated_error_share: float = 0.4
    # No channel's range counts as less than this share of the median. A channel that was almost
    # idle on the calibration data would otherwise be magnified, and overflow on new inputs.
    min_range_share: float = 0.1
    # The scales of a tensor that no weights read cost no accuracy, so they remove almost all of
    # its channels' inequality. The rest leaves the narrow channels some room for new inputs.
    free_exponent: float = 0.9
    # A grid for each token gives at least one part in this many to the side that is seldom used.
    max_skew: float = 16.0


TUNING = QuantizationTuning()
