"""The batches that suit a model, found by trying it on a few samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.pieces import Piece, by_kind, joined, varied, volume_of
from tp_mtlasso.model.calling import Runner, device_of, result_or_error, rounding_tolerance
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.outputs import unmasked
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.trees import tensors, with_tensors

_ACTIVATION = 1 << 21  # numbers in a batch's largest activation: about what a CPU's cache holds
_DEPTH = 64  # such activations in all, which a backward pass must keep


@dataclass(frozen=True)
class Batching:
    volume: int = 1  # of a good batch
    probe_samples: int = 1
    channels_last: bool = False

    def batches(self, pieces: list[Piece]) -> list[Any]:
        batches = []
        for alike in by_kind(pieces):
            # Even sizes, and none of one if that can be helped: some models `squeeze()` it away.
            count = math.ceil(len(alike) * volume_of(alike[0].batch) / self.volume)
            count = max(min(count, len(alike) // 2), 1)
            edges = [len(alike) * i // count for i in range(count + 1)]
            layout = _channels_last if self.channels_last else _unchanged
            batches += [layout(joined(alike[a:b])) for a, b in pairwise(edges)]
        return batches


def batching_for(run: Runner, pieces: list[Piece]) -> Batching | None:
    """None unless the first axis holds independent samples."""
    some = varied(pieces, 3)
    three = [some[i % len(some)] for i in range(3)]
    if isinstance(first := result_or_error(lambda: _first_run(run, joined(three))), Exception):
        return None
    (outputs, sizes), rtol = first, max(rounding_tolerance(run.model), 1e-3)

    def reproduces(picks: list[int], layout: Callable[[Any], Any] = _unchanged) -> bool:
        batch = layout(joined([three[i] for i in picks]))
        return (
            result_or_error(lambda: _is_part_of(outputs, picks, tensors(run.once(batch)), rtol))
            is True
        )

    faster = _takes_images(run.model, pieces) and reproduces([2, 0], _channels_last)
    if not faster and not reproduces([2, 0]):
        return None
    room = _ACTIVATION * (1 if device_of(run.model).type == "cpu" else 16)
    volume = max(room * volume_of(joined(three)) // max(*sizes, sum(sizes) // _DEPTH), 1)
    # The probe is run some twenty times. If one sample fills a batch, it has positions enough.
    sample = volume_of(some[0].batch)
    alone = sample > volume and reproduces([0])
    return Batching(volume, 1 if alone else max(volume // 8 // sample, 2), faster)


def _first_run(run: Runner, batch: Any) -> tuple[list[Tensor], list[int]]:
    """The model's outputs, and the sizes of its activations."""
    sizes = [volume_of(batch)]
    with tentatively(run.model):
        for module in run.model.modules():
            module.register_forward_hook(
                lambda _, __, y: sizes.extend(map(torch.numel, tensors(y)))
            )
        output = checked_run(run, batch)
    return tensors(output), sizes


def _is_part_of(outputs: list[Tensor], picks: list[int], found: list[Tensor], rtol: float) -> bool:
    """Whether `found` is the rows `picks` of the outputs for three samples."""
    return all(
        len(whole) == 3 and _agree(part, whole[picks], rtol)
        for whole, part in zip(outputs, found, strict=True)
        if whole.dim() and whole.is_floating_point()
    )


def _agree(found: Tensor, copy: Tensor, rtol: float) -> bool:
    """This overwrites `copy`, since a language model's logits are too large to copy again."""
    found, copy = unmasked(found), unmasked(copy)
    return found.shape == copy.shape and bool(rtol * copy.norm() >= copy.sub_(found).norm())


def _takes_images(model: nn.Module, pieces: list[Piece]) -> bool:
    """Whether all pieces have one shape, which a convolution on the CPU reads."""
    shape = tensors(pieces[0].batch)[0].shape
    channels = {module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)}
    one_kind = device_of(model).type == "cpu" and len(by_kind(pieces)) == 1
    return one_kind and len(shape) == 4 and shape[1] in channels


def _channels_last(batch: Any) -> Any:
    """Convolutions run faster in this layout, and their patches are gathered without a copy."""
    images, *others = tensors(batch)
    return with_tensors(batch, [images.to(memory_format=torch.channels_last), *others])


def _unchanged(batch: Any) -> Any:
    return batch
