"""From a layer's own loss to the model's output error, by trial cuts.

The losses are weighed by their influence already, so what is left to find is how far the errors at
different positions add up. That changes slowly with depth, and repeated layers share a trial.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tp_mtlasso.blocks.finding import Block
from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.samples import leading
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer, Supports
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.calling import only_input
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.reconstruction.fitting import write
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.reconstruction.sweep import Sweep
from tp_mtlasso.regression.linear_part import linear_part
from tp_mtlasso.regression.refit import Refit
from tp_mtlasso.replacement.stand_ins import bypassing
from tp_mtlasso.search.tuning import TUNING
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.half import widened
from tp_mtlasso.utils.trees import tensors

Layer = HiddenLayer | Factorable
Change = list[tuple[Tensor, Tensor]]  # tensors of the model, and what to add to each

_RUINOUS = 1e6


class Scaling:
    """The squared output error for each unit of a layer's loss, in `found`."""

    def __init__(
        self,
        layers: Sequence[Layer],
        student: Student,
        calibration: Calibration,
        validation: Validation,
        sweep: Sweep,
    ) -> None:
        self._student, self._validation, self._sweep = student, validation, sweep
        is_expensive = calibration.task.scores_tokens
        most = TUNING.max_trial_groups_for_tokens if is_expensive else TUNING.max_trial_groups
        self._groups = {x: group for group in _sharing_trials(layers, most) for x in group}
        self._batches = trial_batches(calibration, len(set(map(id, self._groups.values()))))
        self._waiting: dict[Layer, tuple[float, Change]] = {}
        self.found: dict[Layer, float] = {}

    def add(
        self,
        layer: Layer,
        loss: float,
        refits: Iterable[tuple[Site, Refit]],
        masks: Supports | None = None,
    ) -> None:
        """A trial cut that loses `loss`. It is run once the rest of its group has come."""
        self._waiting[layer] = loss, [part for refit in refits for part in self._change(*refit)]
        if all(member in self._waiting for member in self._groups[layer]):
            self._try(self._groups[layer], masks or {})

    def _change(self, site: Site, refit: Refit) -> Change:
        owners = (site.module, site.norm)
        own = [t for m in owners if m is not None for t in (*m.parameters(), *m.buffers())]
        before = [tensor.data for tensor in own]
        with tentatively(nn.ModuleList(filter(None, owners))):
            write(site, refit, self._student.frozen)
            pairs = zip(own, before, strict=True)
            return [
                (t, widened(t.data) - old) for t, old in pairs if t.data_ptr() != old.data_ptr()
            ]

    def _try(self, group: list[Layer], masks: Supports) -> None:
        losses, changes = zip(*map(self._waiting.pop, group), strict=True)
        with tentatively(self._student.model), bypassing(self._sweep.mask_norms(masks)):
            for tensor, step in (part for change in changes for part in change):
                assign(tensor, tensor + step / math.sqrt(len(group)))  # together, as much as one
            error = _trial_error(self._validation, self._batches)
        loss = sum(losses) / len(group)
        self.found |= dict.fromkeys(group, error**2 / loss if loss > 0 else 0.0)


def trial_batches(calibration: Calibration, trials: int) -> list[Any]:
    """The fewer samples, the more trials there are."""
    samples = calibration.samples
    if calibration.task.scores_tokens:
        parts = [
            part for batch in samples.measured for part in samples.parts(batch, TUNING.trial_tokens)
        ]
        return leading(parts, TUNING.trial_tokens, lambda part: tensors(part)[0].numel())
    count = TUNING.trial_passes * sum(map(count_of, samples.fit)) / max(trials, 1)
    count = min(max(round(count), TUNING.min_trial_samples), TUNING.max_trial_samples)
    return leading(samples.measured, count)


def _trial_error(validation: Validation, batches: list[Any]) -> float:
    error = validation.distance(batches).held
    return error if error < _RUINOUS else _RUINOUS  # NaN included


def _sharing_trials(layers: Sequence[Layer], most: int) -> Iterable[list[Layer]]:
    kinds: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        pattern = re.sub(r"\d+(?=\.)|\b\d+$", "", layer.name)
        kinds[layer if getattr(layer, "stream", False) else type(layer), pattern].append(layer)
    for first, *others in kinds.values():
        count = min(max(len(others) // TUNING.layers_per_trial, TUNING.min_trial_groups), most)
        stretches = np.array_split(np.arange(max(len(others) - 1, 0)), count)
        yield from ([first], others[-1:], *([others[i] for i in own] for own in stretches))


def block_losses(
    block: Block, student: Student, validation: Validation, batches: list[Any]
) -> Tensor:
    """Without the block and with it.

    The trial leaves what a refit would restore: the block's mean, and in a convolutional network
    what is linear in its input, since the next convolutions read that input too.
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
            [_trial_error(validation, batches) ** 2, 0], dtype=torch.float64, device="cpu"
        )
