"""Operations on a list of samples, whatever their kind."""

from typing import Any

from tp_mtlasso.data.holdout import split_samples
from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.errors import DataError
from tp_mtlasso.io.sources.inputs.base import DataRequest, Inputs
from tp_mtlasso.io.sources.tuning import TUNING
from tp_mtlasso.utils.trees import map_tensors, tensors


def read_enough_samples(inputs: Inputs, request: DataRequest) -> list[Any]:
    """Return samples of the user's data, or raise `DataError` if there are too few to prune on."""
    samples = inputs.read(request)
    if len(samples) < TUNING.min_samples:
        raise DataError(f"{request.path} gives {len(samples)} sample(s). Pruning needs hundreds.")
    return samples


def split_into_batches(
    inputs: Inputs, samples: list[Any], seed: int
) -> tuple[list[Any], list[Any]]:
    """Return the batches to fit on, and held-out batches that have no copy of a fitted sample."""
    fitted, held_out = split_samples(samples, TUNING.held_out_share, seed)
    return inputs.batch(fitted), inputs.batch(held_out)


def repeat_median_sample(samples: list[Any], batch_size: int) -> Any:
    """Return a batch of `batch_size` copies of the sample of median size."""
    sample = sorted(samples, key=volume_of)[len(samples) // 2]
    return map_tensors(lambda tensor: tensor.repeat_interleave(batch_size, 0), sample)


def find_value_range(samples: list[Any]) -> tuple[float, float] | None:
    """Return the smallest and largest floating-point value in the samples, or None if none."""
    ranges = [x.aminmax() for x in tensors(samples) if x.is_floating_point() and x.numel()]
    if not ranges:
        return None
    lows, highs = zip(*ranges, strict=True)
    return float(min(lows)), float(max(highs))
