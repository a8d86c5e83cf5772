"""The baseline: Torch-Pruning's magnitude criterion, at widths that are given."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role, cut
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.plugin.pruner import MultiTaskLassoPruner
from tp_mtlasso.reconstruction.candidates import Candidate, measure_candidate
from tp_mtlasso.reconstruction.sweep import SweepResult
from tp_mtlasso.regression.selection import Choice
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.search.context import Context
from tp_mtlasso.search.targets import GivenNeurons, Target
from tp_mtlasso.search.widths import Limits
from tp_mtlasso.utils import compat


@dataclass(frozen=True)
class Magnitude(Target):
    """Keeps the neurons that `GroupMagnitudeImportance` scores highest, and may refit."""

    widths: Mapping[str, int]
    refitted: bool

    def search(self, context: Context, limits: Limits) -> Candidate:
        student = context.student
        with tentatively(student.model):
            student.original.restore()  # magnitudes are those of the weights before rebalancing
            supports = {
                x: magnitudes(x).topk(self.widths[x.name] // x.unit).indices.sort().values
                for x in student.layers
            }
            layers = cut(student.model, student.layers, supports)
            result = SweepResult({layer: Choice(kept) for layer, kept in supports.items()})
            candidate = Candidate(Snapshot(student.model), layers, result, student.cost())
        if not self.refitted:
            return measure_candidate(candidate, student, context.validation)
        given = GivenNeurons({layer.name: kept for layer, kept in supports.items()})
        return given.search(context, limits)


class MagnitudeBaseline(MultiTaskLassoPruner):
    """It has the lasso's groups, samples and refit, so that only the choice of neurons differs."""

    def __init__(self, *args: Any, target: Magnitude, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._target = target

    def _warn_of(self, report: PruningReport) -> None:
        """A baseline's faults are no news, and the lasso has warned of the data's."""


def magnitudes(layer: HiddenLayer) -> Tensor:
    """The stock criterion's score for each neuron."""
    group = tp.Group()
    for port in layer.ports:
        group.add_dep(_known_to_stock(port), port.index.flatten().tolist())
        owners = torch.arange(layer.width, device="cpu").repeat_interleave(port.index.shape[1])
        group[-1].root_idxs = owners.tolist()
    scores: Tensor = tp.importance.GroupMagnitudeImportance()(group)
    return scores[: layer.width].cpu()


def _known_to_stock(port: Port) -> Any:
    """The criterion passes over other matrix layers, such as GPT-2's: show them as `nn.Linear`."""
    adapter = find_adapter(port.module)
    if adapter is None or isinstance(port.module, nn.Linear | compat.Convolution):
        return port.dependency
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.weight = nn.Parameter(adapter.matrix(port.module)[0].T)
    inward = port.role is Role.CONSUMER
    function = tp.prune_linear_in_channels if inward else tp.prune_linear_out_channels
    return SimpleNamespace(layer=linear, pruning_fn=function)
