"""An interactive step: the user cuts the model group by group, and it is refitted afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.api.torch_pruning.history import Cutter
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.state import Snapshot
from tp_mtlasso.structure.graph.layer import HiddenLayer, Supports, removed_channels
from tp_mtlasso.utils.fingerprint import fingerprint


class InteractiveSession:
    """The record of the cuts that the user makes during one interactive step.

    The refit starts again from the dense model, so the session keeps a snapshot of that model. It
    also detects any other change to the weights, which restoring the snapshot would discard.
    """

    def __init__(self, model: nn.Module, layers: Sequence[HiddenLayer]) -> None:
        self._model, self._layers = model, layers
        self._dense, self._cutter = Snapshot(model), Cutter(model, layers)
        self._fingerprint = self._hash_parameters()
        self._open = self._only_cuts_made = True

    @property
    def supports(self) -> Supports:
        """The neurons that remain in each hidden layer, as indices into the dense layer."""
        return {layer: self._cutter.kept[layer.name] for layer in self._layers}

    def make_group(self, layer: HiddenLayer, kept: Tensor) -> Group:
        """Return a group that proposes cutting all neurons of the dense `layer` except `kept`."""
        return Group(self, self._cutter.layers[self._layers.index(layer)], kept)

    def cut(self, side: tuple[str, bool], channels: Iterable[Any]) -> None:
        """Remove `channels` from one module and those coupled to it, and record the cut.

        `side` is the module's name and whether its input (not output) channels are meant. Raises
        `ArgumentError` if the session is closed or the cut is invalid.
        """
        if not self._open:
            raise ArgumentError(
                "The loop over `step(interactive=True)` has ended, so this cut would not be "
                "refitted. Call `prune` inside the loop, not on a list of the groups."
            )
        self._only_cuts_made &= self._hash_parameters() == self._fingerprint
        self._cutter.cut(side, channels)
        self._fingerprint = self._hash_parameters()

    def close(self) -> bool:
        """End the session, and restore the dense model if only the recorded cuts have changed it.

        Returns:
            Whether the dense model was restored. If the user has changed weights as well, the
            model is left as it is.
        """
        self._open = False
        if only_cuts_made := self._only_cuts_made and self._hash_parameters() == self._fingerprint:
            self._dense.restore()
        return only_cuts_made

    def _hash_parameters(self) -> int:
        """Return a hash of the model's current parameter values."""
        return fingerprint(self._model.named_parameters())


class Group(tp.Group):  # type: ignore[misc]
    """A Torch-Pruning group for one proposed cut, which is made only when `prune` is called."""

    def __init__(self, session: InteractiveSession, layer: HiddenLayer, kept: Tensor) -> None:
        """List the channels that each coupled module loses if `layer` keeps only `kept`."""
        super().__init__()
        self._session, self._root = session, layer.ports[0].side
        removed = removed_channels({layer: kept})
        # Criteria gather scores by `root_idxs`: each neuron's position among the removed
        # channels of the root module.
        places = torch.searchsorted(
            removed[self._root][1], layer.ports[0].index[:, :1].contiguous()
        )
        for port, channels in removed.values():
            self.add_dep(port.dependency, channels.tolist())
            roots = torch.zeros(port.size, dtype=torch.long, device="cpu")
            for same_side_port in (other for other in layer.ports if other.side == port.side):
                roots[same_side_port.index] = places
            self[-1].root_idxs = roots[channels].tolist()

    def prune(self, idxs: Iterable[Any] | None = None, record_history: bool = True) -> None:
        """Cut the group's channels from the model. The refit follows when the loop ends.

        Args:
            idxs: The channels of the group's root module to remove. None removes the proposed
                ones.
            record_history: Must be True. It is accepted to match Torch-Pruning's signature.

        Raises:
            ArgumentError: The loop over the groups has ended, `record_history` is False, or
                `idxs` splits a neuron that spans several channels or removes the whole layer.
        """
        if not record_history:
            raise ArgumentError("The refit needs every cut: `record_history` must be True.")
        self._session.cut(self._root, self[0].idxs if idxs is None else idxs)
