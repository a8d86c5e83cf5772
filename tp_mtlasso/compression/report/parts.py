"""The share that a step kept of everything that it could have cut."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.reconstruction.student import Student


@dataclass(frozen=True)
class Part:
    """One hidden layer, set of attention heads, factorised layer or residual block.

    Attributes:
        name: Its name in the dense model.
        kind: What is counted.
        kept: The share of its neurons or heads that remain, or the share of a layer's MACs that
            its two factors take, or 0 for a block that was removed.
    """

    name: str
    kind: Literal["width", "heads", "rank", "block"]
    kept: float


def list_parts(best: Candidate, student: Student) -> Iterator[Part]:
    """Yield each hidden layer, each layer that `best` factorises and each block that it removes.

    The student model must be in the state of `best`.
    """
    for before, after in zip(student.layers, best.layers, strict=True):
        is_removed = any(block.contains(before) for block in best.blocks)
        kept = 0.0 if is_removed else after.width / before.width
        yield Part(before.name, "heads" if before.heads else "width", kept)
    for layer in best.ranks:
        first, second = (
            f.get_parameter("weight") for f in student.model.get_submodule(layer.name).children()
        )
        # The one layer that the factors replace has the taps of both, and the outer channels.
        whole = first[0].numel() * second[:, 0].numel()
        yield Part(layer.name, "rank", min((first.numel() + second.numel()) / whole, 1.0))
    yield from (Part(block.name, "block", 0.0) for block in best.blocks)
