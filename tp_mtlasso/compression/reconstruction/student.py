"""The model that is being pruned, with what is known of its structure."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tp_mtlasso.errors import ModelError
from tp_mtlasso.model.calling import Runner, device_of, result_or_error, rounding_tolerance
from tp_mtlasso.model.comparison.distance import output_error
from tp_mtlasso.model.cost import Decayed, decayed_set, weight_decay_cost
from tp_mtlasso.model.replacement.stand_ins import bypassing, remove
from tp_mtlasso.model.state import Snapshot
from tp_mtlasso.model.transaction import Transaction
from tp_mtlasso.structure.balance.layers import balance, neuron_norms
from tp_mtlasso.structure.blocks import Block, stand_ins_of
from tp_mtlasso.structure.counts import Sizes
from tp_mtlasso.structure.graph.factors import Factorable, factorise, factorise_anyhow
from tp_mtlasso.structure.graph.layer import HiddenLayer, Supports, cut
from tp_mtlasso.structure.graph.norms import masked_norms
from tp_mtlasso.structure.graph.tracing import Trace
from tp_mtlasso.structure.size import Flags, Widths


@dataclass(frozen=True)
class Student:
    """The model that is being pruned, with its structure and the operations that cut it.

    Attributes:
        run: Calls the model on a batch.
        transaction: The open transaction, which can undo every change to the model.
        decayed: Which parameters count towards the weight-decay cost.
        trace: The model's dependency graph.
        layers: The hidden layers that may be narrowed, in the order of the forward pass.
        skipped: Why each other group of channels may not be narrowed, by name.
        members: The members of every group of channels, skipped or not, by the group's name.
        sizes: The MACs, parameters and activations as functions of the widths.
        original: The dense model before it was rebalanced.
        factorable: The layers that may be split into two low-rank factors.
        blocks: The residual blocks that may be removed.
        intact_reasons: Why each other layer may not be factorised, or block removed, by name.
        example: The input on which the model was traced.
        retrace: Traces the model in its current state, and returns its hidden layers.
    """

    run: Runner
    transaction: Transaction
    decayed: Decayed
    trace: Trace
    layers: list[HiddenLayer]
    skipped: dict[str, str]
    members: dict[str, list[Any]]
    sizes: Sizes
    original: Snapshot
    factorable: list[Factorable]
    blocks: list[Block]
    intact_reasons: dict[str, str]
    example: Any
    retrace: Callable[[], list[HiddenLayer]]

    @property
    def choosable(self) -> list[HiddenLayer | Factorable | Block]:
        """The hidden layers, factorable layers and blocks, in the order of a vector of widths."""
        return [*self.layers, *self.factorable, *self.blocks]

    @cached_property
    def inside_blocks(self) -> Flags:
        """A boolean matrix, blocks × `choosable`, of what is removed along with each block."""
        rows = [[block.contains(other) for other in self.choosable] for block in self.blocks]
        return np.array(rows, dtype=bool).reshape(len(self.blocks), len(self.choosable))

    @property
    def model(self) -> nn.Module:
        return self.run.model

    @property
    def frozen(self) -> frozenset[Tensor]:
        """The parameters that must not change."""
        return self.transaction.frozen

    def cost(self) -> float:
        """Return the weight-decay cost of the model's current weights."""
        return weight_decay_cost(self.model, decayed=self.decayed)

    def rebalance(self, layers: Iterable[HiddenLayer]) -> None:
        """Rescale the neurons of `layers` in place to lower the cost, keeping the outputs."""
        balance(layers, decayed_set(self.model, self.decayed), self.frozen)

    def in_norms(self, layer: HiddenLayer) -> Tensor:
        """Return the norm ‖wₖ‖ of each neuron's incoming weights, to weight the lasso's penalty.

        Penalising ‖wₖ‖‖vₖ‖ is the same as the lasso with in-weights of unit norm. A layer that
        cannot be rescaled gets ones.
        """
        if not layer.homogeneous:
            return torch.ones(layer.width, dtype=torch.float64, device=device_of(self.model))
        norms = neuron_norms(layer, decayed_set(self.model, self.decayed))[0]
        return norms.clamp(min=1e-12 * float(norms.max()) or 1.0)

    @cached_property
    def leaders(self) -> Widths:
        """For each item of `choosable`, the index of the item that decides its width.

        That is the item's own index unless its width is tied to another layer's.
        """
        places = {layer.name: place for place, layer in enumerate(self.layers)}
        hidden = [places[layer.leader or layer.name] for layer in self.layers]
        return np.array([*hidden, *range(len(hidden), len(self.choosable))], dtype=int)

    def cuts_at(
        self, widths: Widths
    ) -> tuple[dict[HiddenLayer, int], dict[Factorable, int], list[Block]]:
        """Translate a vector of `widths`, one for each of `choosable`, into the cuts to make.

        Returns:
            The width of each hidden layer, the rank of each layer whose factorisation saves MACs,
            and the blocks to remove. Anything inside a removed block is omitted.
        """
        widths = self._remove_emptied_blocks(widths[self.leaders])
        macs = self.sizes.macs
        is_removed = self.inside_blocks[widths[macs.blocks] == 0].any(0)
        remaining = {
            x: int(w) for x, w, g in zip(self.choosable, widths, is_removed, strict=True) if not g
        }
        factorised = compress(self.factorable, macs.is_worth_factorising(widths))
        return (
            {layer: remaining[layer] for layer in self.layers if layer in remaining},
            {layer: remaining[layer] for layer in factorised if layer in remaining},
            [block for block in self.blocks if remaining.get(block) == 0],
        )

    def _remove_emptied_blocks(self, widths: Widths) -> Widths:
        """Return a copy of `widths` that also removes each block with no parameters remaining.

        A transformer layer that has lost both its attention and its MLP is thus removed entirely,
        which a configuration can describe.
        """
        widths, size = widths.copy(), self.sizes.parameters
        widths[size.blocks] *= size.items(widths) @ size.inside > 0
        return widths

    def take_shape(self, widths: Widths) -> None:
        """Cut the model in place to `widths` without fitting weights, so that it can be timed."""
        layers, ranks, blocks = self.cuts_at(widths)
        cut(self.model, (), {x: torch.arange(width, device="cpu") for x, width in layers.items()})
        remove(self.model, stand_ins_of(blocks))
        for layer, rank in ranks.items():
            factorise_anyhow(self.model, layer, rank)

    def restructure(
        self, ranks: Mapping[Factorable, int], blocks: Sequence[Block], probe: Any
    ) -> None:
        """Factorise layers at their `ranks`, remove `blocks` and rebalance, all in place.

        The layers' weights must already have those ranks.

        Raises:
            ModelError: The model then fails on `probe`, or its output changes.
        """
        with bypassing(stand_ins_of(blocks)):
            before = self.run(probe)
        remove(self.model, stand_ins_of(blocks))
        for layer, rank in ranks.items():
            factorise(self.model, layer, rank, self.frozen)
        fault = self._rebalance_and_check(self.retrace(), probe, before)
        if fault:
            raise ModelError(
                f"After factorising layers or removing blocks, the model {fault}, although each "
                "change worked in a trial. Put the layers that its forward treats specially in "
                "`ignored_layers`, or turn off `factorize` and `prune_blocks`."
            )

    def cut(self, layers: list[HiddenLayer], supports: Supports, probe: Any) -> list[HiddenLayer]:
        """Remove the neurons that are not in `supports`, rebalance, and return the new `layers`.

        The dropped neurons must already be masked, so that removing them does not change the
        outputs.

        Raises:
            ModelError: The model then fails on `probe`, or its output changes.
        """
        with bypassing(masked_norms(supports)):
            masked = self.run(probe)
        layers = cut(self.model, layers, supports)
        fault = self._rebalance_and_check(layers, probe, masked)
        if fault:
            widths = {layer.name: len(kept) * layer.unit for layer, kept in supports.items()}
            raise ModelError(
                f"Cut to the widths {widths}, the model {fault}, although trial cuts worked. "
                "Its forward may depend on a width, as `squeeze()` does at a width of 1. Set "
                "`max_pruning_ratio` or `round_to`, or put the layer in `ignored_layers`."
            )
        return layers

    def _rebalance_and_check(self, layers: list[HiddenLayer], probe: Any, expected: Any) -> str:
        """Rebalance `layers`, and compare the model's output on `probe` with `expected`.

        The result is a phrase for an error message, or an empty string if the outputs agree.
        """
        if not self.transaction.half:
            self.rebalance(layers)
        error = result_or_error(lambda: output_error(self.run, probe, expected))
        if (
            self.transaction.half
        ):  # Rebalancing rounds half-precision weights, so it follows the check.
            self.rebalance(layers)
        if isinstance(error, Exception):
            return f"fails ({error})"
        return "" if error <= 10 * rounding_tolerance(self.model) else f"is off by {error:.2g}"
