"""The tuned constants that trade memory against time and the quality of a fit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryTuning:
    """The constants that set the memory limit, divide it, and size each layer's regression."""

    # The default memory limit is this share of the memory that is free.
    share_of_free_memory: float = 0.6
    # The heap is trimmed once the process has grown by this much, however far away the limit is.
    growth_bytes_between_trims: int = 2 * 10**9
    # At most this share of the limit is used to cache the dense model's final outputs.
    max_output_cache_share: float = 1 / 8
    # A batch may cache the teacher's outputs at the next few layers in this share of the memory
    # that a paused pass would take. That avoids most reruns of the teacher's pass.
    teacher_cache_share: float = 0.25

    # A regression samples this many rows for each of its features, if the data has more positions.
    # The excess error of a fit is about the number of features divided by the number of rows.
    rows_per_feature: int = 24
    # A regression with few features still samples this many rows.
    min_row_quota: int = 12288
    # A regression is validated on at most this many held-out rows.
    max_held_out_rows: int = 4096
    # The rows themselves are kept, for a refit that allows for a ReLU, only if they contain at most
    # this many numbers.
    max_kept_numbers: int = 1 << 25


TUNING = MemoryTuning()
