"""More inputs from the few that there are. The teacher labels each, so none has to be natural."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_mtlasso.config import Augment
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.utils.noise import Noise
from tp_mtlasso.utils.process import seeded_python
from tp_mtlasso.utils.trees import map_tensors, named_tensors, tensors, with_tensors

_SHIFT = 1 / 8  # of an image's side
_PATCH = 1.2  # of an image's side at most, before it is cut off at the edges
_IMAGE_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 16


def default_augmentation(batch: Any) -> Callable[[Any], Any] | None:
    """For inputs that are clearly images. It draws from torch's random state."""
    first, *others = tensors(batch)
    is_image = first.is_floating_point() and first.dim() == 4 and first.shape[1] in _IMAGE_CHANNELS
    return _moved if is_image and min(first.shape[2:]) >= _LEAST_SIDE and not others else None


def augmented(augment: Augment, batch: Any, seed: int) -> Any:
    """What `augment` makes of a copy of `batch`, with random states of its own."""
    if not augment:
        return batch
    with Noise(seed).supplied(), seeded_python(seed % 2**32):
        made = augment(map_tensors(Tensor.clone, batch))
    before, after = ([(n, t.dim(), t.dtype) for n, t in named_tensors(b)] for b in (batch, made))
    if sorted(before, key=str) != sorted(after, key=str) or not tensors(made)[0].numel():
        raise ArgumentError(
            "`augment` must return a batch like the one that it is given: the same tensors, with "
            "the same dtypes and number of axes, and no labels."
        )
    return made


def _moved(batch: Any) -> Any:
    """Each image shifted and maybe flipped, and every other one with a patch of another."""
    (images,) = tensors(batch)
    draws = (2 * torch.rand(6, len(images), 1, 1, device="cpu") - 1).to(images)
    flip, across, down, left, top, size = draws
    axes = (torch.linspace(-1, 1, side, device=images.device) for side in images.shape[2:])
    y, x = torch.meshgrid(*axes, indexing="ij")
    grid = torch.stack([flip.sign() * x + 2 * _SHIFT * across, y + 2 * _SHIFT * down], 3)
    moved = F.grid_sample(images, grid, "nearest", "reflection", align_corners=True)
    pasted = torch.maximum((x - left).abs(), (y - top).abs()) < _PATCH * size
    moved = torch.where(pasted[:, None], moved.roll(1, 0), moved)
    return with_tensors(batch, [torch.empty_like(images).copy_(moved)])
