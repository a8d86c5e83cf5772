"""The tuned thresholds by which an output's columns are grouped and its classes are weighed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ColumnTuning:
    """Thresholds for finding groups of like scale, backgrounds and dominant answers."""

    # More columns than this are usually the parts of one thing, such as an embedding.
    few_columns: int = 32
    # Standard deviations within this factor of each other are of like scale.
    like_scale_ratio: int = 4
    # A step of this factor between sorted standard deviations separates two units.
    unit_gap_ratio: int = 10
    # Without such a step, the largest standard deviation must be this many times the median.
    outlier_ratio: int = 30
    # If fewer than one column in this many is small, the small ones may just be idle.
    minority_divisor: int = 8
    # Below this share of the largest standard deviation, a column is like the dead channels that
    # weight decay leaves.
    negligible_share: float = 1e-6
    # A score that seldom fires has a median below this, and a peak this many times its median.
    rare_score_median: float = 0.05
    rare_score_peak_ratio: int = 10
    # An output with more classes than this scores a vocabulary, and not tags.
    max_tags: int = 1024
    # The share of all positions from which the most frequent tag is a background. An output that
    # is not known to hold class scores needs more, since one channel of any image is often the
    # largest.
    background_share: float = 2 / 3
    uncertain_background_share: float = 0.8
    # The share of a classifier's answers from which one answer dominates, and the least that its
    # lower confidence bound may be, so that a few samples of a balanced one do not pass by chance.
    dominant_share: float = 0.9
    dominant_share_bound: float = 0.85


TUNING = ColumnTuning()
