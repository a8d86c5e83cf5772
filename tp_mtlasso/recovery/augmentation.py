"""More inputs from the few that there are. The teacher labels each, so none has to be natural."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.trees import tensors, with_tensors

_SHIFT = 1 / 8  # of an image's side
_PATCH = 1.2  # of an image's side at most, before it is cut off at the edges
_REPLACED = 0.2  # of the tokens
_SKEW = 0.25
_IMAGE_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 16


def default_augmentation(run: Runner, padding: Padding, batch: Any) -> Callable[[Any], Any] | None:
    """For inputs that are clearly images or tokens. It draws from torch's random state."""
    first, *others = tensors(batch)
    if first.is_floating_point():
        is_image = first.dim() == 4 and first.shape[1] in _IMAGE_CHANNELS
        return _moved if is_image and min(first.shape[2:]) >= _LEAST_SIDE and not others else None
    words = _vocabulary(run, batch) if first.dim() == 2 else None
    return None if words is None else partial(_reworded, words, padding)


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


def _vocabulary(run: Runner, batch: Any) -> int | None:
    """The size of the embedding that reads the first input, if one does."""
    ids, sizes = tensors(batch)[0], []

    def note(module: Any, args: Any, kwargs: Any) -> None:
        if isinstance(x := only_input(args, kwargs), Tensor) and x.cpu().equal(ids):
            sizes.append(module.num_embeddings)

    with tentatively(run.model):
        for module in run.model.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_pre_hook(note, with_kwargs=True)
        run(batch)
    return min(sizes, default=None)


def _reworded(words: int, padding: Padding, batch: Any) -> Any:
    """Some tokens replaced by any of the vocabulary, of which the data shows little.

    The first and the last real token stay, since they are often special ones.
    """
    ids, *others = tensors(batch)
    real = next((mask for _, mask in padding.real(batch) if mask.shape == ids.shape), None)
    real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
    place = real.cumsum(1)
    inner = real & (place > 1) & (place < place[:, -1:])
    chosen = inner & (torch.rand(ids.shape, device="cpu") < _REPLACED)
    # Evenly on a log scale, since vocabularies list their common words first.
    drawn = (words ** torch.rand(ids.shape, device="cpu").pow(_SKEW)).to(ids).clamp(max=words - 1)
    return with_tensors(batch, [torch.where(chosen, drawn, ids), *others])
