"""Trial cuts that convert a layer's local loss into the model's output error.

The losses are already weighted by their influence on the output, so the trials only need to find
how far the errors at different positions add up. That changes slowly with depth, so repeated layers
share a trial.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.compression.reconstruction.fitting import write_refit
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.reconstruction.sweep import Sweep
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.model.calling import only_input
from tp_mtlasso.model.replacement.stand_ins import bypassing
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.numerics.regression.linear_part import linear_part
from tp_mtlasso.numerics.regression.refit import Refit
from tp_mtlasso.structure.blocks import Block
from tp_mtlasso.structure.graph.factors import Factorable
from tp_mtlasso.structure.graph.layer import HiddenLayer, Supports
from tp_mtlasso.structure.graph.sites import Site
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.half import to_float32
from tp_mtlasso.utils.trees import tensors

Layer = HiddenLayer | Factorable
# A change lists tensors of the model, each with the difference to add to it.
Change = list[tuple[Tensor, Tensor]]

_MAX_TRIAL_ERROR = 1e6  # A larger or NaN trial error is replaced by this one.


class Scaling:
    """A measurement, by trial cuts, of how each layer's local loss shows in the output.

    Attributes:
        factors: The squared output error per unit of local loss, for each layer whose trial has
            run.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        student: Student,
        calibration: Calibration,
        validation: Validation,
        sweep: Sweep,
    ) -> None:
        """Group `layers` into shared trials, and choose the batches that the trials run on."""
        self._student, self._validation, self._sweep = student, validation, sweep
        is_expensive = calibration.schema.scores_tokens
        max_groups = TUNING.max_trial_groups_for_tokens if is_expensive else TUNING.max_trial_groups
        self._groups = {x: group for group in _group_for_trials(layers, max_groups) for x in group}
        self._batches = trial_batches(calibration, len(set(map(id, self._groups.values()))))
        self._waiting: dict[Layer, tuple[float, Change]] = {}
        self.factors: dict[Layer, float] = {}

    def add(
        self,
        layer: Layer,
        loss: float,
        refits: Iterable[tuple[Site, Refit]],
        masks: Supports | None = None,
    ) -> None:
        """Queue a trial cut of `layer`, and run the trial once its whole group is queued.

        Args:
            layer: The layer that is cut.
            loss: The local loss of the cut.
            refits: The new weights of each site (linear or convolutional layer) that the cut
                changes.
            masks: The neurons that stay in each layer whose norms must be masked for the trial.
        """
        self._waiting[layer] = (
            loss,
            [part for refit in refits for part in self._compute_change(*refit)],
        )
        if all(member in self._waiting for member in self._groups[layer]):
            self._run_trial(self._groups[layer], masks or {})

    def _compute_change(self, site: Site, refit: Refit) -> Change:
        """Return each tensor that `refit` would alter in a layer and its norm, with the difference.

        The model is left unchanged.
        """
        owners = (site.module, site.norm)
        weights = [t for m in owners if m is not None for t in (*m.parameters(), *m.buffers())]
        before = [tensor.data for tensor in weights]
        with tentatively(nn.ModuleList(filter(None, owners))):
            write_refit(site, refit, self._student.frozen)
            pairs = zip(weights, before, strict=True)
            return [
                (t, to_float32(t.data) - old) for t, old in pairs if t.data_ptr() != old.data_ptr()
            ]

    def _run_trial(self, group: list[Layer], masks: Supports) -> None:
        """Apply the queued cuts of `group` temporarily, and record the error per unit of loss."""
        losses, changes = zip(*map(self._waiting.pop, group), strict=True)
        with tentatively(self._student.model), bypassing(self._sweep.mask_norms(masks)):
            for tensor, step in (part for change in changes for part in change):
                # With this scale, independent cuts add up to the squared error of one.
                assign(tensor, tensor + step / math.sqrt(len(group)))
            error = _measure_trial_error(self._validation, self._batches)
        loss = sum(losses) / len(group)
        self.factors |= dict.fromkeys(group, error**2 / loss if loss > 0 else 0.0)


def trial_batches(calibration: Calibration, trials: int) -> list[Any]:
    """Return the batches on which each of `trials` trial cuts is measured.

    More trials get fewer samples each. A model that scores every token gets a fixed number of
    tokens.
    """
    samples = calibration.samples
    if calibration.schema.scores_tokens:
        parts = [
            part
            for batch in samples.measured
            for part in samples.split_batch(batch, TUNING.trial_tokens)
        ]
        return take_first_batches(parts, TUNING.trial_tokens, lambda part: tensors(part)[0].numel())
    count = TUNING.trial_passes * sum(map(count_samples, samples.fit)) / max(trials, 1)
    count = min(max(round(count), TUNING.min_trial_samples), TUNING.max_trial_samples)
    return take_first_batches(samples.measured, count)


def _measure_trial_error(validation: Validation, batches: list[Any]) -> float:
    """Return the student's current output error on `batches`, capped if it is huge or NaN."""
    error = validation.measure_distance(batches).bounded_error
    return error if error < _MAX_TRIAL_ERROR else _MAX_TRIAL_ERROR  # NaN fails the comparison too.


def _group_for_trials(layers: Sequence[Layer], max_groups: int) -> Iterable[list[Layer]]:
    """Yield groups of layers that share one trial cut. A group may be empty.

    Layers whose names differ only in their indices are of one kind. The first and last of a kind
    are tried alone, and those between them in at most `max_groups` consecutive groups. A residual
    stream is always tried alone.
    """
    kinds: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        pattern = re.sub(r"\d+(?=\.)|\b\d+$", "", layer.name)
        kinds[layer if getattr(layer, "stream", False) else type(layer), pattern].append(layer)
    for first, *others in kinds.values():
        count = min(
            max(len(others) // TUNING.layers_per_trial, TUNING.min_trial_groups), max_groups
        )
        stretches = np.array_split(np.arange(max(len(others) - 1, 0)), count)
        yield from ([first], others[-1:], *([others[i] for i in stretch] for stretch in stretches))


def block_losses(
    block: Block, student: Student, validation: Validation, batches: list[Any]
) -> Tensor:
    """Return the squared output error with `block` removed and with it kept, as `[error², 0]`.

    The trial keeps what a refit would restore: the block's mean output, and in a convolutional
    network the part that is linear in its input, since the next convolutions read that input too.
    """
    last, stand_in = list(block.stand_ins.items())[-1]
    convolved = any(isinstance(part, compat.Convolution) for part in block.parts)

    def without(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        y = tensors(output)[0]
        rest = torch.zeros_like(y) if stand_in.zeros else only_input(args, kwargs)
        if convolved and TUNING.keep_linear_part_of_convolutions:
            y = rest + linear_part(rest, y - rest)
        else:
            y = rest + (y - rest).mean(list(range(y.dim() - 1)), keepdim=True)
        return y if isinstance(output, Tensor) else (y, *output[1:])

    with tentatively(student.model):
        last.register_forward_hook(without, with_kwargs=True)
        return torch.tensor(
            [_measure_trial_error(validation, batches) ** 2, 0], dtype=torch.float64, device="cpu"
        )
