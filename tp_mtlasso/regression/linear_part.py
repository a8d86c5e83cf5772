"""How much of one feature map a single convolution of another can give."""

import torch
from torch import Tensor

_MOST_ROWS, _ROWS_PER_INPUT = 4096, 4
_RIDGE = 1e-3


def linear_part(x: Tensor, y: Tensor) -> Tensor:
    """The least-squares estimate of `y` by a convolution of `x`, both (samples, channels, ...).

    The kernel has three taps on each axis, or one, or none, as the rows allow. It is fitted on half
    of the samples, so that what it learns by heart there is made up for on the others.
    """
    axes, channels = x.dim() - 2, x.shape[1]
    grid = ((len(x) + 1) // 2, *x.shape[2:])
    count = min(positions := torch.Size(grid).numel(), _MOST_ROWS)
    mean = y.mean(others := [0, *range(2, y.dim())], keepdim=True)
    sizes = [k for k in (3, 1) if _ROWS_PER_INPUT * channels * k**axes <= count]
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
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean() + torch.finfo(gram.dtype).tiny)
    weights, _ = torch.linalg.solve_ex(gram, features.T @ y.movedim(1, -1)[rows].double())
    kernel = weights.T.reshape(-1, channels, *[size] * axes).to(x)
    estimate = (torch.conv1d, torch.conv2d, torch.conv3d)[axes - 1](padded, kernel)
    return estimate - estimate.mean(others, keepdim=True) + mean
