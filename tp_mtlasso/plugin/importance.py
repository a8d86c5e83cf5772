"""The lasso's order of elimination, as a criterion for Torch-Pruning's stock pruners."""

import warnings
from dataclasses import dataclass
from typing import Any, Unpack

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.config import SETTINGS, Keywords, Settings
from tp_mtlasso.errors import ArgumentError, MemoryLimitError, MTLassoWarning
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.structure import Scope
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.model.state import named_state, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.pipeline import prepare
from tp_mtlasso.plugin.reading import read_data
from tp_mtlasso.search.sensitivity import Curve, measure_sensitivity
from tp_mtlasso.utils.arguments import check_choice, check_known
from tp_mtlasso.utils.fingerprint import fingerprint

_REFUSED = dict.fromkeys(
    ("max_cost_ratio", "repair"), "a criterion changes no weights; pass it to `refit`"
)


@dataclass(frozen=True)
class _Scores:
    fingerprint: int  # of the weights that they belong to
    channels: dict[tuple[str, bool], Tensor]  # by a module's name and side; NaN where unknown
    reasons: dict[str, str]  # why a group, by the name of one of its modules, has none


class MultiTaskLassoImportance(tp.importance.Importance):  # type: ignore[misc]
    """Scores each channel by what the model loses without it, once the others stand in for it.

    **Call `refit` after the step.** A channel scores low when the others can replace it, however
    large it is, and a stock pruner cuts it without letting them. Alone, this criterion is worth
    little: it leaves a model nearly as broken as magnitude does.

    Scores are in units of squared output error, so they compare across layers. They are distinct,
    and rise along one nested order of elimination. Channels that can only go together, such as
    those of one head, share a score. All layers are scored at once, and again whenever the
    model's weights have changed. A group that cannot be scored gets None, which makes a stock
    pruner leave it alone, and a warning with the reason.

    Args:
        model: the model that the pruner will cut.
        calibration: inputs like those that it will see. It is read once, now.
        example_inputs: by default, what `model.forward` requires of the first batch.
        prune_num_heads: score attention heads, for a pruner with `prune_num_heads=True` and
            `prune_head_dims=False`.
    """

    def __init__(
        self,
        model: nn.Module,
        calibration: Any,
        *,
        example_inputs: Any = None,
        prune_num_heads: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        check_known(keywords, ["example_inputs", "prune_num_heads", *SETTINGS], _REFUSED)
        check_choice("prune_num_heads", prune_num_heads, (True, False))
        check_model(model)
        self.model = model
        self._settings = Settings.from_keywords(**keywords)
        self._scope = Scope(
            num_heads={} if prune_num_heads else None, decayed=self._settings.decayed
        )
        self._data = read_data(model, example_inputs, calibration, self._settings, guess=True)
        self._scores: _Scores | None = None

    def __call__(self, group: tp.Group) -> Tensor | None:
        """One score for each channel of the group's root, in double precision on the CPU."""
        names = {module: name for name, module in self.model.named_modules()}
        root, channels = group[0]
        if root.target.module not in names:
            raise ArgumentError(
                "This group belongs to another model than the one that MultiTaskLassoImportance "
                "was made for. Make a new one for each model, copies included."
            )
        name, scores = names[root.target.module], self._fresh_scores()
        pruning_function = root.handler.__self__
        inward = root.handler != pruning_function.prune_out_channels
        found = scores.channels.get((name, inward))
        if found is not None and not (found := found[list(channels)]).isnan().any():
            return found
        cut = (d for d, _ in group if d.handler == d.handler.__self__.prune_out_channels)
        reasons = (scores.reasons.get(names.get(d.target.module, "")) for d in cut)
        reason = next(
            filter(None, reasons),
            "its channels reach the model's outputs, or are not those of a hidden layer",
        )
        warnings.warn(
            f"The group of {name!r} has no scores and is left alone: {reason}. To silence this, "
            "put it in `ignored_layers`.",
            MTLassoWarning,
            stacklevel=2,
        )
        return None

    def _fresh_scores(self) -> _Scores:
        now = fingerprint(named_state(self.model))
        if self._scores is None or self._scores.fingerprint != now:
            check_model(self.model)
            self._scores = _Scores(now, *self._measured())
        return self._scores

    def _measured(self) -> tuple[dict[tuple[str, bool], Tensor], dict[str, str]]:
        model, settings = self.model, self._settings
        with tentatively(model), transaction(model) as edit:
            teacher = Teacher.of(Runner(model, settings.forward_fn), settings.decayed)
            context = prepare(edit, teacher, self._data, self._scope, settings, rebalance=True)
            student = context.student
            too_large = _too_large(student.layers, context.calibration)
            layers = [layer for layer in student.layers if layer.name not in too_large]
            curves = measure_sensitivity(context, layers, curves=True, by_lasso=True).curves
        return _by_channel(curves), student.skipped | too_large


def _too_large(layers: list[HiddenLayer], calibration: Calibration) -> dict[str, str]:
    reasons = {}
    for layer in layers:
        try:
            consumers = {port.module for port in layer.consumers}
            calibration.memory.check(calibration.schedule.sites(consumers))
        except MemoryLimitError:
            reasons[layer.name] = "scoring it needs more memory than `memory_limit` allows"
    return reasons


def _by_channel(curves: dict[HiddenLayer, Curve]) -> dict[tuple[str, bool], Tensor]:
    if not curves:
        return {}
    # The losses along the order nearly ascend. Sorting them keeps the order, and their sum.
    rises = [curve.losses.flip(0).diff().sort().values for curve in curves.values()]
    distinct = _made_distinct(torch.cat(rises)).split([layer.width for layer in curves])
    channels: dict[tuple[str, bool], Tensor] = {}
    for (layer, curve), scores in zip(curves.items(), distinct, strict=True):
        for port in layer.ports:
            unknown = scores.new_full((port.size,), torch.nan)
            channels.setdefault(port.side, unknown)[port.index[curve.order]] = scores[:, None]
    return channels


def _made_distinct(scores: Tensor) -> Tensor:
    """Ties broken by position, even in single precision: a stock pruner cuts all of a tie."""
    ascending, order = scores.clamp(1e-30, 1e30).sort(stable=True)
    # Positive floats are ordered as their bit patterns are, and neighbours differ by one.
    steps = torch.arange(len(scores), dtype=torch.int32, device="cpu")
    bits = (ascending.float().view(torch.int32) - steps).cummax(0).values + steps
    return bits.view(torch.float32).double()[order.argsort()]
