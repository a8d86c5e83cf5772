"""The model that is being pruned, with what is known of its structure."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.balance.layers import balance, neuron_norms
from tp_mtlasso.errors import ModelError
from tp_mtlasso.graph.factors import Factorable, factorise
from tp_mtlasso.graph.layer import HiddenLayer, Supports, cut
from tp_mtlasso.graph.size import Sizes
from tp_mtlasso.graph.tracing import Trace
from tp_mtlasso.graph.trials import rounding_tolerance
from tp_mtlasso.model.calling import Runner, device_of, result_or_error
from tp_mtlasso.model.cost import Decayed, decayed_set, weight_decay_cost
from tp_mtlasso.model.distance import output_error
from tp_mtlasso.model.state import Snapshot
from tp_mtlasso.model.transaction import Transaction


@dataclass(frozen=True)
class Student:
    run: Runner
    edit: Transaction
    decayed: Decayed
    trace: Trace
    layers: list[HiddenLayer]  # those that may be narrowed, in the order of the forward pass
    skipped: dict[str, str]  # the reasons for the other groups
    sizes: Sizes
    original: Snapshot  # from before it was rebalanced
    factorable: list[Factorable]
    whole: dict[str, str]  # the reasons for the layers that are not
    retrace: Callable[[], list[HiddenLayer]]  # the hidden layers of the model as it then is

    @property
    def choosable(self) -> list[HiddenLayer | Factorable]:
        """All that has a width for a search to choose."""
        return [*self.layers, *self.factorable]

    @property
    def model(self) -> nn.Module:
        return self.run.model

    @property
    def frozen(self) -> frozenset[Tensor]:
        return self.edit.frozen

    def cost(self) -> float:
        return weight_decay_cost(self.model, decayed=self.decayed)

    def rebalance(self, layers: Iterable[HiddenLayer]) -> None:
        balance(layers, decayed_set(self.model, self.decayed), self.frozen)

    def in_norms(self, layer: HiddenLayer) -> Tensor:
        """Each neuron's ‖wₖ‖. Penalising ‖wₖ‖‖vₖ‖ is the lasso on unit-norm in-weights."""
        if not layer.homogeneous:
            return torch.ones(layer.width, dtype=torch.float64, device=device_of(self.model))
        norms = neuron_norms(layer, decayed_set(self.model, self.decayed))[0]
        return norms.clamp(min=1e-12 * float(norms.max()) or 1.0)

    def factorise(self, ranks: Mapping[Factorable, int], probe: Any) -> None:
        """Split the layers whose weights have those ranks, and rebalance with the new neurons."""
        before = self.run(probe)
        for layer, rank in ranks.items():
            factorise(self.model, layer, rank, self.frozen)
        self.rebalance(self.retrace())
        if not (apart := output_error(self.run, probe, before)) <= 10 * rounding_tolerance(
            self.model
        ):
            raise ModelError(
                f"Factorised, the model is off by {apart:.2g}, although the trial went well. Put "
                "the layers that it treats specially in `ignored_layers`, or leave `factorize` out."
            )

    def cut(self, layers: list[HiddenLayer], supports: Supports, probe: Any) -> list[HiddenLayer]:
        """Cut what has been masked, rebalance, and make sure that neither changed the outputs."""
        masked = self.run(probe)
        layers = cut(self.model, layers, supports)
        self.rebalance(layers)
        apart = result_or_error(lambda: output_error(self.run, probe, masked))
        if isinstance(apart, Exception) or not apart <= 10 * rounding_tolerance(self.model):
            widths = {layer.name: len(kept) * layer.unit for layer, kept in supports.items()}
            what = f"fails ({apart})" if isinstance(apart, Exception) else f"is off by {apart:.2g}"
            raise ModelError(
                f"Cut to the widths {widths}, the model {what}, although trial cuts went well. Its "
                "forward may depend on a width, as `squeeze()` does at one: set "
                "`max_pruning_ratio` or `round_to`, or put the layer in `ignored_layers`."
            )
        return layers
