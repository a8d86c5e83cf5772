"""The baseline: Torch-Pruning's magnitude criterion, at widths that are given."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role, cut
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.pipeline import Job
from tp_mtlasso.plugin.pruner import MultiTaskLassoPruner
from tp_mtlasso.reconstruction.candidates import Outcome, judged
from tp_mtlasso.reconstruction.sweep import Swept
from tp_mtlasso.regression.selection import Choice
from tp_mtlasso.search.sensitivity import Survey
from tp_mtlasso.search.targets import follow


class MagnitudeBaseline(MultiTaskLassoPruner):
    """Keeps the neurons that `GroupMagnitudeImportance` scores highest, and may refit.

    It has the lasso's groups, samples and refit, so that only the choice of neurons differs.
    """

    def __init__(
        self, *args: Any, widths: Mapping[str, int], refitted: bool, **keywords: Any
    ) -> None:
        super().__init__(*args, **keywords)
        self._widths, self._refitted = widths, refitted

    def _pursue(self, job: Job) -> tuple[Outcome, Survey]:
        with tentatively(job.model):
            job.original.restore()  # magnitudes are those of the weights before rebalancing
            supports = {
                layer: magnitudes(layer)
                .topk(self._widths[layer.name] // layer.unit)
                .indices.sort()
                .values
                for layer in job.layers
            }
            layers = cut(job.model, job.layers, supports)
            swept = Swept({layer: Choice(kept) for layer, kept in supports.items()})
            outcome = Outcome(Snapshot(job.model), layers, swept, job.cost())
        if self._refitted:
            return follow(job, {layer.name: kept for layer, kept in supports.items()})
        return judged(job, outcome), Survey()


def magnitudes(layer: HiddenLayer) -> Tensor:
    """The stock criterion's score for each neuron."""
    group = tp.Group()
    for port in layer.ports:
        group.add_dep(_known_to_stock(port), port.index.flatten().tolist())
        owners = torch.arange(layer.width).repeat_interleave(port.index.shape[1])
        group[-1].root_idxs = owners.tolist()
    scores: Tensor = tp.importance.GroupMagnitudeImportance()(group)
    return scores[: layer.width].cpu()


def _known_to_stock(port: Port) -> Any:
    """The criterion passes over other matrix layers, such as GPT-2's: show them as `nn.Linear`."""
    adapter = find_adapter(port.module)
    if adapter is None or isinstance(port.module, nn.Linear | nn.modules.conv._ConvNd):
        return port.dependency
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.weight = nn.Parameter(adapter.matrix(port.module)[0].T)
    inward = port.role is Role.CONSUMER
    function = tp.prune_linear_in_channels if inward else tp.prune_linear_out_channels
    return SimpleNamespace(layer=linear, pruning_fn=function)
