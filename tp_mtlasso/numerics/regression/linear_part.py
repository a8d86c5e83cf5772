"""The part of one feature map that a single convolution of another can predict."""

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.tuning import TUNING


def linear_part(x: Tensor, y: Tensor) -> Tensor:
    """Fit a convolution from `x` to `y` by least squares, and return its estimate of `y`.

    Both tensors have the shape (samples, channels, ...), with the same spatial sizes. The kernel
    has size 3 on each axis if there are enough positions to fit it, and otherwise size 1. If there
    are too few even for that, the estimate is the mean of each channel of `y`. Only half of the
    samples are fitted, so that overfitting on them is offset by the error on the other half.
    """
    axes, channels = x.dim() - 2, x.shape[1]
    grid = ((len(x) + 1) // 2, *x.shape[2:])
    positions = torch.Size(grid).numel()
    count = min(positions, TUNING.linear_part_max_rows)
    non_channel_axes = [0, *range(2, y.dim())]
    mean = y.mean(non_channel_axes, keepdim=True)
    sizes = [k for k in (3, 1) if TUNING.linear_part_rows_per_input * channels * k**axes <= count]
    if not (0 < axes <= 3 and sizes):
        return mean.expand_as(y)
    size = sizes[0]
    patches = padded = torch.constant_pad_nd(x, [size // 2] * 2 * axes)
    for axis in range(2, x.dim()):
        patches = patches.unfold(axis, size, 1)
    rows = torch.unravel_index(torch.arange(count, device=x.device) * positions // count, grid)
    features = patches.movedim(1, axes + 1)[rows].flatten(1).double()
    features -= features.mean(0)
    gram = features.T @ features
    gram.diagonal().add_(
        TUNING.linear_part_ridge * gram.diagonal().mean() + torch.finfo(gram.dtype).tiny
    )
    weights, _ = torch.linalg.solve_ex(gram, features.T @ y.movedim(1, -1)[rows].double())
    kernel = weights.T.reshape(-1, channels, *[size] * axes).to(x)
    estimate = (torch.conv1d, torch.conv2d, torch.conv3d)[axes - 1](padded, kernel)
    return estimate - estimate.mean(non_channel_axes, keepdim=True) + mean
