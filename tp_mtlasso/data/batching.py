"""Finding the batch size and memory layout that suit a model, by trying it on a few samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.pieces import Piece, group_by_kind, join_pieces, pick_distinct, volume_of
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.model.calling import Runner, device_of, result_or_error, rounding_tolerance
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.outputs.tensors import zero_masked_entries
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.trees import tensors, with_tensors

_ACTIVATION = TUNING.activation_values  # Tests lower this to get many small batches.


@dataclass(frozen=True)
class Batching:
    """The way in which samples are joined into batches for one model.

    Attributes:
        volume: The number of input values that a batch should hold.
        probe_samples: The number of samples that suits the probe, the batch used for experiments.
        channels_last: Whether images are put in the channels-last memory format.
    """

    volume: int = 1
    probe_samples: int = 1
    channels_last: bool = False

    def make_batches(self, pieces: list[Piece]) -> list[Any]:
        """Join `pieces` into batches of about `volume` input values, keeping kinds separate."""
        batches = []
        for same_kind in group_by_kind(pieces):
            # The batches get equal sizes. A batch of one sample is avoided where possible, since
            # some models `squeeze()` its first axis away.
            count = math.ceil(len(same_kind) * volume_of(same_kind[0].batch) / self.volume)
            count = max(min(count, len(same_kind) // 2), 1)
            edges = [len(same_kind) * i // count for i in range(count + 1)]
            layout = _to_channels_last if self.channels_last else _keep_layout
            batches += [layout(join_pieces(same_kind[start:end])) for start, end in pairwise(edges)]
        return batches


def find_batching(run: Runner, pieces: list[Piece]) -> Batching | None:
    """Return the batch size and layout for the model, or None if batches cannot be re-formed.

    Batches can be re-formed only if their first axis holds independent samples. To test that, the
    model is run on three samples, and must then give the same outputs for two of them in another
    order.
    """
    distinct = pick_distinct(pieces, 3)
    three = [distinct[i % len(distinct)] for i in range(3)]
    result = result_or_error(lambda: _run_and_measure(run, join_pieces(three)))
    if isinstance(result, Exception):
        return None
    outputs, sizes = result
    rtol = max(rounding_tolerance(run.model), 1e-3)

    def reproduces(picks: list[int], layout: Callable[[Any], Any] = _keep_layout) -> bool:
        """Return whether a batch of the samples `picks` gets the outputs that they got before."""
        batch = layout(join_pieces([three[i] for i in picks]))
        return (
            result_or_error(
                lambda: _matches_picked_rows(
                    outputs, picks, tensors(run.run_without_retry(batch)), rtol
                )
            )
            is True
        )

    channels_last = _takes_images(run.model, pieces) and reproduces([2, 0], _to_channels_last)
    if not channels_last and not reproduces([2, 0]):
        return None
    activation_limit = _ACTIVATION * (
        1 if device_of(run.model).type == "cpu" else TUNING.accelerator_batch_factor
    )
    volume = max(
        activation_limit
        * volume_of(join_pieces(three))
        // max(*sizes, sum(sizes) // TUNING.activations_per_batch),
        1,
    )
    # The probe is run some twenty times, so it should be small. A single sample that fills a
    # batch has enough positions.
    sample_volume = volume_of(distinct[0].batch)
    is_one_enough = sample_volume > volume and reproduces([0])
    return Batching(
        volume,
        1 if is_one_enough else max(volume // TUNING.probes_per_batch // sample_volume, 2),
        channels_last,
    )


def _run_and_measure(run: Runner, batch: Any) -> tuple[list[Tensor], list[int]]:
    """Run the model, and return its output tensors and the sizes of its activations.

    The sizes are numbers of values: first of the input, then of each module's output tensors.
    """
    sizes = [volume_of(batch)]
    with tentatively(run.model):
        for module in run.model.modules():
            module.register_forward_hook(
                lambda _, __, y: sizes.extend(map(torch.numel, tensors(y)))
            )
        output = run_and_check(run, batch)
    return tensors(output), sizes


def _matches_picked_rows(
    outputs: list[Tensor], picks: list[int], picked_outputs: list[Tensor], rtol: float
) -> bool:
    """Return whether `picked_outputs` equal the rows `picks` of the three-sample `outputs`.

    Only floating-point outputs with a batch axis are compared, within the relative error `rtol`.
    """
    return all(
        len(reference) == 3 and _are_close(picked, reference[picks], rtol)
        for reference, picked in zip(outputs, picked_outputs, strict=True)
        if reference.dim() and reference.is_floating_point()
    )


def _are_close(actual: Tensor, expected: Tensor, rtol: float) -> bool:
    """Return whether two tensors have one shape and a relative difference of at most `rtol`.

    This overwrites `expected`, since a language model's logits are too large to copy again.
    """
    actual, expected = zero_masked_entries(actual), zero_masked_entries(expected)
    return actual.shape == expected.shape and bool(
        rtol * expected.norm() >= expected.sub_(actual).norm()
    )


def _takes_images(model: nn.Module, pieces: list[Piece]) -> bool:
    """Return whether the pieces are images of one shape for a `Conv2d` of a model on the CPU."""
    shape = tensors(pieces[0].batch)[0].shape
    channels = {module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)}
    one_kind = device_of(model).type == "cpu" and len(group_by_kind(pieces)) == 1
    return one_kind and len(shape) == 4 and shape[1] in channels


def _to_channels_last(batch: Any) -> Any:
    """Return `batch` with its first tensor in the channels-last memory format.

    Convolutions run faster in this layout, and their patches are gathered without a copy.
    """
    images, *others = tensors(batch)
    return with_tensors(batch, [images.to(memory_format=torch.channels_last), *others])


def _keep_layout(batch: Any) -> Any:
    """Return `batch` unchanged."""
    return batch
