"""An interactive step: the user cuts the model group by group, and it is refitted afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.graph.layer import HiddenLayer, Supports, removed_channels
from tp_mtlasso.model.state import Snapshot
from tp_mtlasso.plugin.history import Cutter
from tp_mtlasso.utils.fingerprint import fingerprint


class Session:
    """The refit starts again from the dense model, so it has to know of all that was done since."""

    def __init__(self, model: nn.Module, layers: Sequence[HiddenLayer]) -> None:
        self._model, self._layers = model, layers
        self._dense, self._cutter = Snapshot(model), Cutter(model, layers)
        self._fingerprint = self._now()
        self._open = self._untouched = True

    @property
    def supports(self) -> Supports:
        return {layer: self._cutter.kept[layer.name] for layer in self._layers}

    def group(self, layer: HiddenLayer, kept: Tensor) -> Group:
        return Group(self, self._cutter.layers[self._layers.index(layer)], kept)

    def cut(self, side: tuple[str, bool], channels: Iterable[Any]) -> None:
        if not self._open:
            raise ArgumentError(
                "The loop over `step(interactive=True)` has ended, so this cut would not be "
                "refitted. Call `prune` inside the loop, not on a list of the groups."
            )
        self._untouched &= self._now() == self._fingerprint
        self._cutter.cut(side, channels)
        self._fingerprint = self._now()

    def close(self) -> bool:
        """Bring the dense model back, unless that would undo other changes than the cuts."""
        self._open = False
        if untouched := self._untouched and self._now() == self._fingerprint:
            self._dense.restore()
        return untouched

    def _now(self) -> int:
        return fingerprint(self._model.named_parameters())


class Group(tp.Group):  # type: ignore[misc]
    """A proposed cut, which happens when `prune` is called."""

    def __init__(self, session: Session, layer: HiddenLayer, kept: Tensor) -> None:
        super().__init__()
        self._session, self._root = session, layer.ports[0].side
        removed = removed_channels({layer: kept})
        # Criteria gather scores by `root_idxs`: each neuron's place among the root's channels.
        places = torch.searchsorted(
            removed[self._root][1], layer.ports[0].index[:, :1].contiguous()
        )
        for port, channels in removed.values():
            self.add_dep(port.dependency, channels.tolist())
            roots = torch.zeros(port.size, dtype=torch.long, device="cpu")
            for twin in (other for other in layer.ports if other.side == port.side):
                roots[twin.index] = places
            self[-1].root_idxs = roots[channels].tolist()

    def prune(self, idxs: Iterable[Any] | None = None, record_history: bool = True) -> None:
        """Cut the proposed channels of the group's root, or `idxs` in their place."""
        if not record_history:
            raise ArgumentError("The refit needs every cut: `record_history` must be True.")
        self._session.cut(self._root, self[0].idxs if idxs is None else idxs)
