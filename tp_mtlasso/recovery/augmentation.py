"""More inputs from the few that there are. The teacher labels each, so none has to be natural."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.libraries.transformers import special_tokens
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.recovery.tuning import TUNING
from tp_mtlasso.utils.noise import Noise
from tp_mtlasso.utils.process import seeded_python
from tp_mtlasso.utils.trees import map_tensors, named_tensors, tensors, with_tensors

Augment = Callable[[Any], Any] | Literal[False] | None

_IMAGE_CHANNELS = (1, 3, 4)


def default_augmentation(run: Runner, batches: list[Any]) -> Callable[[Any], Any] | None:
    """For inputs that are clearly images or text. It draws from torch's random state."""
    first, *others = tensors(batches[0])
    if not first.is_floating_point():
        place, words = _vocabulary(run, batches[0])
        if words < TUNING.min_vocabulary:
            return None
        markers = _markers([tensors(batch)[place] for batch in batches], special_tokens(run.model))
        return partial(_reworded, place, words, markers)
    is_image = first.dim() == 4 and first.shape[1] in _IMAGE_CHANNELS
    return (
        _moved
        if is_image and min(first.shape[2:]) >= TUNING.min_image_side and not others
        else None
    )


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
    grid = torch.stack(
        [flip.sign() * x + 2 * TUNING.image_shift * across, y + 2 * TUNING.image_shift * down], 3
    )
    moved = F.grid_sample(images, grid, "nearest", "reflection", align_corners=True)
    pasted = torch.maximum((x - left).abs(), (y - top).abs()) < TUNING.image_patch * size
    moved = torch.where(pasted[:, None], moved.roll(1, 0), moved)
    return with_tensors(batch, [torch.empty_like(images).copy_(moved)])


def _vocabulary(run: Runner, batch: Any) -> tuple[int, int]:
    """Which of the batch's tensors is looked up in the largest table, and that table's size."""
    found = [(0, 0)]

    def note(table: nn.Embedding, args: Any) -> None:
        for place, ids in enumerate(tensors(batch)):
            if args and ids.dim() == 2 and args[0].cpu().equal(ids):
                found.append((place, table.num_embeddings))

    with tentatively(run.model):
        for module in run.model.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_pre_hook(note)
        run(batch)
    return max(found, key=itemgetter(1))


def _markers(texts: list[Tensor], stated: list[int]) -> Tensor:
    """The tokens that mark a start, an end or padding: often first or last, or in every text."""
    ends = torch.cat([ids[:, [0, -1]] for ids in texts])
    inside = torch.cat([row.unique() for ids in texts for row in ids])
    (at_ends, often), (anywhere, rows) = (t.unique(return_counts=True) for t in (ends, inside))
    found = at_ends[often > len(ends) / 4], anywhere[rows == len(ends)], ends.new_tensor(stated)
    return torch.cat(found)


def _reworded(place: int, words: int, markers: Tensor, batch: Any) -> Any:
    """Each text with a stretch of another, and a few tokens drawn from the whole vocabulary."""
    ids = (inputs := tensors(batch))[place]
    start, length = torch.rand(2, len(ids), 1, device="cpu")
    along, drawn = torch.linspace(0, 1, ids.shape[1], device="cpu"), torch.randint_like(ids, words)
    changed = ids.roll(1, 0).where((along >= start) & (along < start + length / 2), ids)
    changed = drawn.where(torch.rand(ids.shape, device="cpu") < TUNING.random_token_share, changed)
    inputs[place] = ids.where(torch.isin(ids, markers) | torch.isin(changed, markers), changed)
    return with_tensors(batch, inputs)
