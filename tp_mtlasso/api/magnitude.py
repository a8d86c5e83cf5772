"""The baseline for `compare`: Torch-Pruning's magnitude criterion at given widths."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.api.pruner import MultiTaskLassoPruner
from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import Candidate, measure_candidate
from tp_mtlasso.compression.reconstruction.sweep import SweepResult
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.compression.search.targets import GivenNeurons, Target
from tp_mtlasso.compression.search.widths import Limits
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.numerics.regression.selection import Choice
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port, Role, cut
from tp_mtlasso.utils import compat


@dataclass(frozen=True)
class Magnitude(Target):
    """A target that keeps the neurons which `GroupMagnitudeImportance` scores highest.

    Attributes:
        widths: The width to keep in each hidden layer, by name, as a report gives it.
        refitted: Whether the model is refitted after the cut.
    """

    widths: Mapping[str, int]
    refitted: bool

    def search(self, context: Context, limits: Limits) -> Candidate:
        """Return the candidate that keeps each layer's largest neurons, refitted if `refitted`."""
        student = context.student
        with tentatively(student.model):
            # Magnitudes are taken from the original weights, before rebalancing.
            student.original.restore()
            supports = {
                x: score_by_magnitude(x).topk(self.widths[x.name] // x.unit).indices.sort().values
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
    """A pruner that chooses neurons by weight magnitude, as a baseline for the lasso.

    It uses the lasso pruner's groups, samples and refit, so only the choice of neurons differs.
    """

    def __init__(self, *args: Any, target: Magnitude, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._target = target

    def _issue_warnings(self, report: PruningReport) -> None:
        """Issue no warnings, unlike the lasso pruner.

        A baseline is expected to be poor, and the lasso's run has already warned about the data.
        """


def score_by_magnitude(layer: HiddenLayer) -> Tensor:
    """Return Torch-Pruning's `GroupMagnitudeImportance` score for each neuron, on the CPU."""
    group = tp.Group()
    for port in layer.ports:
        group.add_dep(_as_stock_dependency(port), port.index.flatten().tolist())
        neuron_of_channel = torch.arange(layer.width, device="cpu").repeat_interleave(
            port.index.shape[1]
        )
        group[-1].root_idxs = neuron_of_channel.tolist()
    scores: Tensor = tp.importance.GroupMagnitudeImportance()(group)
    return scores[: layer.width].cpu()


def _as_stock_dependency(port: Port) -> Any:
    """Return a dependency that lets the stock magnitude criterion read a module's weights.

    `port` is a hidden layer's channels in that module. The criterion skips matrix layers that it
    does not know, such as GPT-2's `Conv1D`, so these are presented as an `nn.Linear`.
    """
    adapter = find_adapter(port.module)
    if adapter is None or isinstance(port.module, nn.Linear | compat.Convolution):
        return port.dependency
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.weight = nn.Parameter(adapter.matrix(port.module)[0].T)
    inward = port.role is Role.CONSUMER
    function = tp.prune_linear_in_channels if inward else tp.prune_linear_out_channels
    return SimpleNamespace(layer=linear, pruning_fn=function)
