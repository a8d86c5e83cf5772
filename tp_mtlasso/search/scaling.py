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
from tp_mtlasso.calibration.validation import Validation
from tp_mtlasso.data.samples import leading
from tp_mtlasso.graph.factors import Factorable
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.calling import only_input
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.reconstruction.fitting import write
from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.regression.refit import Refit
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors

Layer = HiddenLayer | Factorable
Change = list[tuple[Tensor, Tensor]]  # tensors of the model, and what to add to each

_TRIAL_SAMPLES = 64
_STRETCHES = 3  # of the layers of one kind, between the first and the last
_RUINOUS = 1e6


class Scaling:
    """The squared output error for each unit of a layer's loss, in `found`."""

    def __init__(self, layers: Sequence[Layer], student: Student, validation: Validation) -> None:
        self._student, self._validation = student, validation
        self._groups = {layer: group for group in _sharing_trials(layers) for layer in group}
        self._waiting: dict[Layer, tuple[float, Change]] = {}
        self.found: dict[Layer, float] = {}

    def add(self, layer: Layer, loss: float, refits: Iterable[tuple[Site, Refit]]) -> None:
        """A trial cut that loses `loss`. It is run once the rest of its group has come."""
        self._waiting[layer] = loss, [part for refit in refits for part in self._change(*refit)]
        if all(member in self._waiting for member in self._groups[layer]):
            self._try(self._groups[layer])

    def _change(self, site: Site, refit: Refit) -> Change:
        owners = (site.module, site.norm)
        own = [t for m in owners if m is not None for t in (*m.parameters(), *m.buffers())]
        before = [tensor.data for tensor in own]
        with tentatively(self._student.model):
            write(site, refit, self._student.frozen)
            pairs = zip(own, before, strict=True)
            return [(t, t.data - old) for t, old in pairs if t.data_ptr() != old.data_ptr()]

    def _try(self, group: list[Layer]) -> None:
        losses, changes = zip(*map(self._waiting.pop, group), strict=True)
        with tentatively(self._student.model):
            for tensor, step in (part for change in changes for part in change):
                assign(tensor, tensor + step / math.sqrt(len(group)))  # together, as much as one
            error = trial_error(self._validation)
        loss = sum(losses) / len(group)
        self.found |= dict.fromkeys(group, error**2 / loss if loss > 0 else 0.0)


def trial_error(validation: Validation) -> float:
    """The output error of the model as it stands, on a few samples."""
    error = validation.distance(leading(validation.samples.measured, _TRIAL_SAMPLES)).held
    return error if error < _RUINOUS else _RUINOUS  # NaN included


def _sharing_trials(layers: Sequence[Layer]) -> Iterable[list[Layer]]:
    kinds: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers:
        kinds[type(layer), re.sub(r"\d+(?=\.)|\b\d+$", "", layer.name)].append(layer)
    for first, *others in kinds.values():
        stretches = np.array_split(np.arange(max(len(others) - 1, 0)), _STRETCHES)
        yield from ([first], others[-1:], *([others[i] for i in own] for own in stretches))


def block_losses(block: Block, student: Student, validation: Validation) -> Tensor:
    """Without the block and with it. The trial leaves its mean, which any refit would restore."""
    last, stand_in = list(block.stand_ins.items())[-1]
    convolved = any(isinstance(part, compat.Convolution) for part in block.parts)

    def without(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        y = tensors(output)[0]
        rest = torch.zeros_like(y) if stand_in.zeros else only_input(args, kwargs)
        others = [axis for axis in range(y.dim()) if axis != (1 if convolved else y.dim() - 1)]
        y = rest + (y - rest).mean(others, keepdim=True)
        return y if isinstance(output, Tensor) else (y, *output[1:])

    with tentatively(student.model):
        last.register_forward_hook(without, with_kwargs=True)
        return torch.tensor([trial_error(validation) ** 2, 0], dtype=torch.float64, device="cpu")
