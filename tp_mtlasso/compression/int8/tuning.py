"""The tuned constants that decide how much data int8 uses, and how it trades error for time."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tp_mtlasso.model.outputs.description import TaskName


@dataclass(frozen=True)
class Int8Tuning:
    """Numbers that trade an int8 file's accuracy against its speed and the time to make it."""

    # --- Data ---
    # Ranges are measured on this many samples, and the effect of errors on the output on a part of
    # them. A model that scores every token needs the given numbers of tokens instead.
    range_samples: int = 128
    range_tokens: int = 2048
    gradient_share: float = 0.4
    sampled_rows: int = 256  # Each layer keeps this many of its inputs, to predict errors on.
    sampled_outputs: int = 1024  # The errors of a wider layer are predicted on this many outputs.
    # A layer's covariance is estimated from this many rows for each feature, within the bounds.
    rows_per_feature: int = 3
    min_rows: int = 4096
    max_rows: int = 8192

    # --- Equalising ---
    # The share of the channels' inequality that moves into a convolution's weights.
    # More leaves rarely active channels too little room for new inputs, which are then clipped.
    convolution_exponent: float = 0.5
    # A linear layer's input is divided by its range to the first power, and multiplied by its
    # weights' range to the second, as in SmoothQuant. The pair with the least error is taken.
    product_exponents: tuple[tuple[float, float], ...] = ((0.25, 0.25), (0.5, 0.0), (0.7, 0.4))
    # This many of a layer's input channels can stay in float32. A few hold most of the range.
    outlier_channels: int = 8

    # --- Error against time ---
    # The percentage of the time that one percent of signal error is worth, by task. A model that
    # picks an answer loses almost nothing by a small error, whereas embeddings lose about a point
    # of their nearest neighbours for each percent.
    prices: Mapping[TaskName | None, float] = field(
        default_factory=lambda: {
            **dict.fromkeys(("classes", "multilabel", "answers", "transcripts"), 4.0),
            **dict.fromkeys(("tokens", "ranking"), 6.0),
        }
    )
    default_price: float = 21.0
    negligible_error: float = 0.015  # No time is spent to get below this signal error.
    # Float32 is priced at least this many times as high as int8. A file may be served on a
    # processor with faster integer products than this one.
    min_float_price: float = 1.5


TUNING = Int8Tuning()
