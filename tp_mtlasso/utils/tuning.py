"""The tuned constants of the helpers, which trade time against memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UtilityTuning:
    """The sizes at which matrices are kept in half precision, and are processed in strips."""

    # Matrices stay in half precision only if they take more bytes than this in all. The float32
    # copy of a smaller model is no burden.
    min_half_precision_bytes: int = 2**29
    # How many weights of such a layer are converted to float32 at a time. This is the size of the
    # scratch buffer that all layers share.
    half_scratch_elements: int = 2**21
    # The rows in one strip of a blocked symmetric product or inverse. Narrower strips waste less
    # work below the diagonal, but multiply more slowly.
    symmetric_strip_rows: int = 192
    # How many columns of a half-precision matrix are converted to float32 at a time in a product,
    # so that the matrix is never copied in full.
    product_strip_columns: int = 1024


TUNING = UtilityTuning()
