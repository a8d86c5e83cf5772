"""Find, by trying them, the cuts after which a model's own `fuse` or `reparameterize` still works.

Those methods read the layers' weights and sizes, so a cut that is right for `forward` can break
them. Users call them last, when the pruner is long gone, so such cuts are not made.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, find_failing, result_or_error, rounding_tolerance
from tp_mtlasso.model.comparison.distance import output_error
from tp_mtlasso.model.libraries.fusing import can_fuse, fuse
from tp_mtlasso.model.replacement.factors import join_factors
from tp_mtlasso.model.replacement.modules import ancestors, replace_module
from tp_mtlasso.model.replacement.stand_ins import remove
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.blocks import Block, stand_ins_of
from tp_mtlasso.structure.graph.factors import Factorable
from tp_mtlasso.structure.graph.layer import HiddenLayer, cut

T = TypeVar("T", HiddenLayer, Factorable, Block)

_REASON = (
    "the model's own `fuse` or `reparameterize` would fail afterwards; call that first, and prune "
    "the fused model"
)
_FOLDING_SLACK = 10  # Folding every norm of a deep model adds up more rounding than one change.


@dataclass(frozen=True)
class FusingTrials:
    """Experiments that fuse a copy of a model after a cut, and run it on the small batch `probe`.

    Attributes:
        applies: Whether the uncut model can fuse itself. If not, every cut passes.
    """

    run: Runner
    probe: Any
    applies: bool

    @classmethod
    def of(cls, run: Runner, probe: Any) -> "FusingTrials":
        """Return the trials for the model of `run`, which none of them changes."""
        trials = cls(run, probe, applies=any(map(can_fuse, run.model.modules())))
        if trials.applies and result_or_error(trials._fuses_rightly) is not True:
            return replace(trials, applies=False)
        return trials

    def explain_layers(self, layers: Sequence[HiddenLayer]) -> dict[str, str]:
        """Return a reason, by name, for each hidden layer that must keep its width."""

        def narrow(chosen: list[HiddenLayer]) -> None:
            kept = {x: torch.arange((x.width + 1) // 2, device="cpu") for x in chosen}
            cut(self.run.model, (), kept)

        failing = self._find_failing(layers, lambda x: [port.name for port in x.ports], narrow)
        return {layer.name: _REASON for layer in failing}

    def select_factorable(
        self, layers: Sequence[Factorable]
    ) -> tuple[list[Factorable], dict[str, str]]:
        """Return the layers that may be factorised, and a reason for each other one, by name."""

        def split(chosen: list[Factorable]) -> None:
            for layer in chosen:
                _split_trivially(self.run.model, layer)

        layers = [replace(x, foldable=bool(self._locate(x.name))) for x in layers]
        failing = self._find_failing(layers, lambda layer: [layer.name], split)
        reasons = {layer.name: f"it is not factorised, because {_REASON}" for layer in failing}
        return [layer for layer in layers if layer not in failing], reasons

    def select_blocks(self, blocks: Sequence[Block]) -> tuple[list[Block], dict[str, str]]:
        """Return the blocks that may be removed, and a reason for each other one, by name."""
        model = self.run.model
        names = {module: name for name, module in model.named_modules()}
        failing = self._find_failing(
            blocks,
            lambda block: [names[module] for module in block.stand_ins],
            lambda chosen: remove(model, stand_ins_of(chosen)),
        )
        reasons = {block.name: f"it is not removed, because {_REASON}" for block in failing}
        return [block for block in blocks if block not in failing], reasons

    def _find_failing(
        self,
        items: Iterable[T],
        names_of: Callable[[T], list[str]],
        change: Callable[[list[T]], None],
    ) -> list[T]:
        """Return the `items` for which fusing fails once `change` has been applied to them.

        Each trial copies the model. So of the items whose modules, `names_of`, lie in the same
        places of the same classes, only one is tried.
        """
        kinds: dict[object, list[T]] = defaultdict(list)
        for item in items:
            if kind := frozenset(filter(None, map(self._locate, names_of(item)))):
                kinds[kind].append(item)

        def passes(chosen: list[list[T]]) -> bool:
            with tentatively(self.run.model):
                change([first for first, *_ in chosen])
                return self._fuses_rightly()

        return [item for kind in find_failing(list(kinds.values()), passes) for item in kind]

    def _locate(self, name: str) -> tuple[object, ...]:
        """Return the classes around the module `name` and its own name, or () if none fuses."""
        around = ancestors(self.run.model, name) if self.applies else []
        if not any(map(can_fuse, around)):
            return ()
        return *map(type, around), name.rpartition(".")[2]

    def _fuses_rightly(self) -> bool:
        """Return whether a fused copy of the model, as it is now, gives the same outputs."""
        expected = self.run(self.probe)
        fused = replace(self.run, model=fuse(copy.deepcopy(self.run.model).eval()).eval())
        tolerance = _FOLDING_SLACK * rounding_tolerance(self.run.model)
        return output_error(fused, self.probe, expected) <= tolerance


class _Reversal(nn.Module):
    """A stand-in for a first factor, which reverses the order of the channels along `axis`."""

    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` with its channels in reverse order."""
        return x.flip(self.axis)


def _split_trivially(model: nn.Module, layer: Factorable) -> None:
    """Replace `layer` by two factors that give the same outputs only if both of them are kept."""
    module, adapter = layer.site.module, layer.site.adapter
    weight = adapter.weight(module)
    weight.data = weight.data.flip(adapter.in_axis)
    first = _Reversal(adapter.channel_axis(module))
    replace_module(model, module, join_factors(first, module, foldable=True))
