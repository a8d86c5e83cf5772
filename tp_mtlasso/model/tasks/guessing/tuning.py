"""The tuned thresholds by which an output's task is detected."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DetectionTuning:
    """Thresholds for telling class scores, embeddings and quantities apart."""

    # At most this many rows of an output are examined.
    max_rows: int = 256
    # Fewer rows than this say little about a column's standard deviation.
    min_rows: int = 8
    # Columns whose standard deviations differ by these factors are surely, or probably, quantities
    # in different units.
    sure_units_ratio: int = 30
    likely_units_ratio: int = 4
    # Such a factor along another axis outweighs a layer that has as many channels as the presumed
    # axis of the columns is long.
    overruling_ratio: int = 10


TUNING = DetectionTuning()
