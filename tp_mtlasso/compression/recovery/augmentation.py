"""Data augmentation for distillation.

The teacher labels every input, so augmented inputs do not have to look natural.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.libraries.transformers import special_tokens
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.dispatch.noise import Noise
from tp_mtlasso.utils.process import seeding_python
from tp_mtlasso.utils.trees import map_tensors, named_tensors, tensors, with_tensors

Augment = Callable[[Any], Any] | Literal[False] | None

_IMAGE_CHANNELS = (1, 3, 4)


def default_augmentation(run: Runner, batches: list[Any]) -> Callable[[Any], Any] | None:
    """Return a function that augments a batch, or None unless `batches` are images or text.

    The function draws from torch's global random state.
    """
    first, *others = tensors(batches[0])
    if not first.is_floating_point():
        position, vocabulary_size = _find_token_input(run, batches[0])
        if vocabulary_size < TUNING.min_vocabulary:
            return None
        markers = _find_marker_tokens(
            [tensors(batch)[position] for batch in batches], special_tokens(run.model)
        )
        return partial(_augment_text, position, vocabulary_size, markers)
    is_image = first.dim() == 4 and first.shape[1] in _IMAGE_CHANNELS
    return (
        _augment_images
        if is_image and min(first.shape[2:]) >= TUNING.min_image_side and not others
        else None
    )


def augment_batch(augment: Augment, batch: Any, seed: int) -> Any:
    """Return `augment` applied to a copy of `batch`, with random states seeded by `seed`.

    If `augment` is None or False, the result is `batch` itself.

    Raises:
        ArgumentError: The augmented batch is empty, or differs in its tensors' names, dtypes or
            number of axes.
    """
    if not augment:
        return batch
    with Noise(seed).active(), seeding_python(seed % 2**32):
        result = augment(map_tensors(Tensor.clone, batch))
    before, after = ([(n, t.dim(), t.dtype) for n, t in named_tensors(b)] for b in (batch, result))
    if sorted(before, key=str) != sorted(after, key=str) or not tensors(result)[0].numel():
        raise ArgumentError(
            "`augment` must return a batch like the one that it is given: the same tensors, with "
            "the same dtypes and number of axes, and no labels."
        )
    return result


def _augment_images(batch: Any) -> Any:
    """Randomly shift and flip each image, and paste a patch of another into about half of them."""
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


def _find_token_input(run: Runner, batch: Any) -> tuple[int, int]:
    """Return the index of the batch's tensor of token ids, and the size of its vocabulary.

    That is the tensor which the model looks up in the largest embedding table. The result is (0, 0)
    if it looks up none.
    """
    lookups = [(0, 0)]

    def record_lookup(table: nn.Embedding, args: Any) -> None:
        for position, ids in enumerate(tensors(batch)):
            if args and ids.dim() == 2 and args[0].cpu().equal(ids):
                lookups.append((position, table.num_embeddings))

    with tentatively(run.model):
        for module in run.model.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_pre_hook(record_lookup)
        run(batch)
    return max(lookups, key=itemgetter(1))


def _find_marker_tokens(texts: list[Tensor], known_markers: list[int]) -> Tensor:
    """Return the ids of the tokens that seem to mark a start, an end or padding.

    These are the tokens that are often first or last in `texts`, those that occur in every text,
    and `known_markers`.
    """
    ends = torch.cat([ids[:, [0, -1]] for ids in texts])
    inside = torch.cat([row.unique() for ids in texts for row in ids])
    (at_ends, end_counts), (anywhere, text_counts) = (
        t.unique(return_counts=True) for t in (ends, inside)
    )
    markers = (
        at_ends[end_counts > len(ends) / 4],
        anywhere[text_counts == len(ends)],
        ends.new_tensor(known_markers),
    )
    return torch.cat(markers)


def _augment_text(position: int, vocabulary_size: int, markers: Tensor, batch: Any) -> Any:
    """Splice a span of another text into each text, and replace a few tokens with random ones.

    `position` is the index of the token ids among the batch's tensors. The `markers` are neither
    replaced nor inserted.
    """
    inputs = tensors(batch)
    ids = inputs[position]
    start, length = torch.rand(2, len(ids), 1, device="cpu")
    along = torch.linspace(0, 1, ids.shape[1], device="cpu")
    drawn = torch.randint_like(ids, vocabulary_size)
    changed = ids.roll(1, 0).where((along >= start) & (along < start + length / 2), ids)
    changed = drawn.where(torch.rand(ids.shape, device="cpu") < TUNING.random_token_share, changed)
    inputs[position] = ids.where(torch.isin(ids, markers) | torch.isin(changed, markers), changed)
    return with_tensors(batch, inputs)
