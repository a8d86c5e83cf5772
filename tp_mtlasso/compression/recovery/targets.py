"""What a model gives for a batch, and a store of the teacher's, so that it runs once on each."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.data.overflow.spool import Spool
from tp_mtlasso.utils.trees import map_tensors, tensors


@dataclass(frozen=True)
class Response:
    """One model's outputs on one batch by name, and any feature map, each as rows × columns."""

    outputs: dict[str, Tensor]
    map: Tensor | None


class TargetStore:
    """The teacher's responses, on disk. All recoveries of one pruning step share them."""

    def __init__(self) -> None:
        self._places: dict[bytes, int] = {}

    def look_up(self, batch: Any, name: str, compute: Callable[[], Response]) -> Response:
        """Return the response to `batch`, with the feature map `name`. A new one is computed.

        A response that is looked up is on the CPU.
        """
        # Among thousands of batches two could share a 32-bit `fingerprint`, and so a response.
        digest = hashlib.sha256(f"{name} {map_tensors(Tensor.size, batch)}".encode())
        for tensor in tensors(batch):
            digest.update(tensor.contiguous().numpy().data)
        if (key := digest.digest()) in self._places:
            stored: Response = self._spool[self._places[key]]
            return stored
        response = compute()
        if self._spool.nbytes < min(self._spool.capacity, TUNING.max_target_bytes):
            self._places[key] = len(self._spool)
            self._spool.append(response)
        return response

    @cached_property
    def _spool(self) -> Spool:
        """The file, which is made when it is first needed."""
        return Spool()
