"""The model that is being pruned, with what is known of its structure."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tp_mtlasso.balance.layers import balance, neuron_norms
from tp_mtlasso.blocks.finding import Block, stand_ins_of
from tp_mtlasso.errors import ModelError
from tp_mtlasso.graph.factors import Factorable, factorise, factorise_anyhow
from tp_mtlasso.graph.layer import HiddenLayer, Supports, cut
from tp_mtlasso.graph.norms import masked_norms
from tp_mtlasso.graph.tracing import Trace
from tp_mtlasso.model.calling import Runner, device_of, result_or_error, rounding_tolerance
from tp_mtlasso.model.cost import Decayed, decayed_set, weight_decay_cost
from tp_mtlasso.model.distance import output_error
from tp_mtlasso.model.state import Snapshot
from tp_mtlasso.model.transaction import Transaction
from tp_mtlasso.replacement.stand_ins import bypassing, remove
from tp_mtlasso.size.counts import Sizes
from tp_mtlasso.size.size import Flags, Widths


@dataclass(frozen=True)
class Student:
    run: Runner
    edit: Transaction
    decayed: Decayed
    trace: Trace
    layers: list[HiddenLayer]  # those that may be narrowed, in the order of the forward pass
    skipped: dict[str, str]  # the reasons for the other groups
    members: dict[str, list[Any]]  # of all groups
    sizes: Sizes
    original: Snapshot  # from before it was rebalanced
    factorable: list[Factorable]
    blocks: list[Block]
    whole: dict[str, str]  # the reasons for the layers that stay in one piece, and the blocks
    example: Any
    retrace: Callable[[], list[HiddenLayer]]  # the hidden layers of the model as it then is

    @property
    def choosable(self) -> list[HiddenLayer | Factorable | Block]:
        """All that has a width for a search to choose."""
        return [*self.layers, *self.factorable, *self.blocks]

    @cached_property
    def held(self) -> Flags:
        """Blocks × `choosable`: what goes with each."""
        rows = [[block.holds(other) for other in self.choosable] for block in self.blocks]
        return np.array(rows, dtype=bool).reshape(len(self.blocks), len(self.choosable))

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

    @cached_property
    def leaders(self) -> Widths:
        """For each of `choosable`, the place of the one that decides its width."""
        places = {layer.name: place for place, layer in enumerate(self.layers)}
        hidden = [places[layer.leader or layer.name] for layer in self.layers]
        return np.array([*hidden, *range(len(hidden), len(self.choosable))], dtype=int)

    def shape_at(
        self, widths: Widths
    ) -> tuple[dict[HiddenLayer, int], dict[Factorable, int], list[Block]]:
        """The widths of the layers that are left, the ranks that gain, and the blocks that go."""
        widths = self._with_emptied_blocks(widths[self.leaders])
        macs = self.sizes.macs
        gone = self.held[widths[macs.blocks] == 0].any(0)
        left = {x: int(w) for x, w, g in zip(self.choosable, widths, gone, strict=True) if not g}
        gaining = compress(self.factorable, macs.gains(widths))
        return (
            {layer: left[layer] for layer in self.layers if layer in left},
            {layer: left[layer] for layer in gaining if layer in left},
            [block for block in self.blocks if left.get(block) == 0],
        )

    def _with_emptied_blocks(self, widths: Widths) -> Widths:
        """A layer that has lost both halves goes whole, which a configuration can describe."""
        widths, size = widths.copy(), self.sizes.parameters
        widths[size.blocks] *= size.items(widths) @ size.inside > 0
        return widths

    def take_shape(self, widths: Widths) -> None:
        """Give the model those widths, with whatever weights: enough to time it."""
        layers, ranks, blocks = self.shape_at(widths)
        cut(self.model, (), {x: torch.arange(width, device="cpu") for x, width in layers.items()})
        remove(self.model, stand_ins_of(blocks))
        for layer, rank in ranks.items():
            factorise_anyhow(self.model, layer, rank)

    def restructure(
        self, ranks: Mapping[Factorable, int], blocks: Sequence[Block], probe: Any
    ) -> None:
        """Split the layers whose weights have those ranks, remove the blocks, and rebalance."""
        with bypassing(stand_ins_of(blocks)):
            before = self.run(probe)
        remove(self.model, stand_ins_of(blocks))
        for layer, rank in ranks.items():
            factorise(self.model, layer, rank, self.frozen)
        fault = self._rebalance_and_check(self.retrace(), probe, before)
        if fault:
            raise ModelError(
                f"With modules replaced, the model {fault}, although the trials went "
                "well. Put the layers that it treats specially in `ignored_layers`, or leave "
                "`factorize` and `prune_blocks` out."
            )

    def cut(self, layers: list[HiddenLayer], supports: Supports, probe: Any) -> list[HiddenLayer]:
        """Cut what has been masked, rebalance, and make sure that neither changed the outputs."""
        with bypassing(masked_norms(supports)):
            masked = self.run(probe)
        layers = cut(self.model, layers, supports)
        fault = self._rebalance_and_check(layers, probe, masked)
        if fault:
            widths = {layer.name: len(kept) * layer.unit for layer, kept in supports.items()}
            raise ModelError(
                f"Cut to the widths {widths}, the model {fault}, although trial cuts went well. "
                "Its forward may depend on a width, as `squeeze()` does at one: set "
                "`max_pruning_ratio` or `round_to`, or put the layer in `ignored_layers`."
            )
        return layers

    def _rebalance_and_check(self, layers: list[HiddenLayer], probe: Any, expected: Any) -> str:
        """Rebalance, and say what is wrong if the model does not give the `expected` output."""
        if not self.edit.half:
            self.rebalance(layers)
        apart = result_or_error(lambda: output_error(self.run, probe, expected))
        if self.edit.half:  # only now, since it rounds
            self.rebalance(layers)
        if isinstance(apart, Exception):
            return f"fails ({apart})"
        return "" if apart <= 10 * rounding_tolerance(self.model) else f"is off by {apart:.2g}"
