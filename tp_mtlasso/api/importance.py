"""The lasso's order of elimination, as a criterion for Torch-Pruning's stock pruners."""

import warnings
from dataclasses import dataclass
from typing import Any, Unpack

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.api.reading import read_data
from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.compression.search.sensitivity import Curve, measure_sensitivity
from tp_mtlasso.config import SETTINGS, Keywords, Settings
from tp_mtlasso.errors import ArgumentError, MemoryLimitError, MTLassoWarning
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.model.state import named_state, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.pipeline import prepare
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.structure import Scope
from tp_mtlasso.utils.arguments import check_choice, check_known
from tp_mtlasso.utils.fingerprint import fingerprint

_REFUSED_KEYWORDS = dict.fromkeys(
    ("max_cost_ratio", "repair"), "a criterion changes no weights; pass it to `refit`"
)


@dataclass(frozen=True)
class _Scores:
    """The cached importance scores of a whole model.

    Attributes:
        fingerprint: A hash of the weights that the scores were computed for.
        channels: One score for each channel, keyed by a module's name and whether its input side
            is meant. A channel without a score has NaN.
        reasons: Why a group has no scores, keyed by the name of one of its modules.
    """

    fingerprint: int
    channels: dict[tuple[str, bool], Tensor]
    reasons: dict[str, str]


class MultiTaskLassoImportance(tp.importance.Importance):  # type: ignore[misc]
    """An importance criterion, for Torch-Pruning's pruners, that is based on the multi-task lasso.

    A channel's score is the squared output error that removing it adds, once the remaining
    channels have been refitted to replace it.

    **Call `refit` after the step.** A channel scores low when the others can replace it, however
    large it is, but a stock pruner removes it without refitting them. Without `refit`, this
    criterion leaves a model nearly as damaged as magnitude pruning does.

    Scores have the same unit in every layer, so they suit global pruning. They are distinct, and
    rise along one nested order of elimination. Channels that can only be removed together, such
    as those of one head, share a score. All layers are scored at the first call, and again
    whenever the model's weights have changed.

    Example:
        >>> dense = copy.deepcopy(model)
        >>> importance = mtl.MultiTaskLassoImportance(model, x)
        >>> pruner = tp.pruner.BasePruner(
        ...     model, x[:1], importance, pruning_ratio=0.5, ignored_layers=[model[-1]]
        ... )
        >>> pruner.step()
        >>> report = mtl.refit(pruner, dense, x)

    Args:
        model: The model that the pruner will cut. Scoring does not change it.
        calibration: Inputs like those that the model will see, as a tensor, an array, a `Dataset`
            or an iterable of batches. It is read once, by the constructor.
        example_inputs: What the model is called with. By default, the part of the first batch
            that `model.forward` requires.
        prune_num_heads: Score attention heads, for a pruner with `prune_num_heads=True` and
            `prune_head_dims=False`.
        **keywords: The shared keywords that `MultiTaskLassoPruner` describes, except for
            `max_cost_ratio` and `repair`, which belong to `refit`.

    Raises:
        ArgumentError: An argument is unknown or invalid.
        DataError: The data is empty, not finite, or not what the model takes.
        ModelError: The model is of a kind that cannot be pruned.
        MemoryLimitError: The data does not fit in memory.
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
        check_known(keywords, ["example_inputs", "prune_num_heads", *SETTINGS], _REFUSED_KEYWORDS)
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
        """Return the importance of each channel of a group. Lower scores are pruned first.

        Args:
            group: A pruning group from the dependency graph of this criterion's model.

        Returns:
            A float64 CPU tensor with one score for each of the group's root channels. If the
            group cannot be scored, a warning gives the reason and the result is None, which
            makes a stock pruner skip the group.

        Raises:
            ArgumentError: The group belongs to another model, such as a copy.
            ModelError: The model cannot be traced or run.
        """
        names = {module: name for name, module in self.model.named_modules()}
        root, channels = group[0]
        if root.target.module not in names:
            raise ArgumentError(
                "This group belongs to another model, not the one that MultiTaskLassoImportance "
                "was made for. Make a new one for each model, copies included."
            )
        name = names[root.target.module]
        scores = self._current_scores()
        pruning_function = root.handler.__self__
        inward = root.handler != pruning_function.prune_out_channels
        module_scores = scores.channels.get((name, inward))
        if module_scores is not None:
            group_scores = module_scores[list(channels)]
            if not group_scores.isnan().any():
                return group_scores
        producers = (d for d, _ in group if d.handler == d.handler.__self__.prune_out_channels)
        reasons = (scores.reasons.get(names.get(d.target.module, "")) for d in producers)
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

    def _current_scores(self) -> _Scores:
        """Return the cached scores, recomputing them first if the model's weights have changed."""
        now = fingerprint(named_state(self.model))
        if self._scores is None or self._scores.fingerprint != now:
            check_model(self.model)
            self._scores = _Scores(now, *self._compute_scores())
        return self._scores

    def _compute_scores(self) -> tuple[dict[tuple[str, bool], Tensor], dict[str, str]]:
        """Score every channel of the model on the calibration data, leaving the model unchanged.

        Returns:
            The scores by module name and side, and the reason for each layer that has none.
        """
        model, settings = self.model, self._settings
        with tentatively(model), transaction(model) as model_transaction:
            teacher = Teacher.of(Runner(model, settings.forward_fn), settings.decayed)
            context = prepare(
                model_transaction, teacher, self._data, self._scope, settings, rebalance=True
            )
            student = context.student
            too_large = _find_oversized_layers(student.layers, context.calibration)
            layers = [layer for layer in student.layers if layer.name not in too_large]
            curves = measure_sensitivity(context, layers, curves=True, by_lasso=True).curves
        return _scores_by_channel(curves), student.skipped | too_large


def _find_oversized_layers(layers: list[HiddenLayer], calibration: Calibration) -> dict[str, str]:
    """Return a skip reason, by name, for each layer whose scoring would exceed the memory limit."""
    reasons = {}
    for layer in layers:
        try:
            consumers = {port.module for port in layer.consumers}
            calibration.memory.check(calibration.schedule.sites(consumers))
        except MemoryLimitError:
            reasons[layer.name] = "scoring it needs more memory than `memory_limit` allows"
    return reasons


def _scores_by_channel(curves: dict[HiddenLayer, Curve]) -> dict[tuple[str, bool], Tensor]:
    """Convert each layer's curve of loss against width into an importance score per channel.

    A neuron's score is the loss that its removal adds. The result is keyed by a module's name and
    whether its input side is meant, and has NaN for channels that belong to no scored layer.
    """
    if not curves:
        return {}
    # The loss increments along the order of elimination are nearly ascending already. Sorting them
    # makes the scores follow that order exactly, and keeps their sum.
    increments = [curve.losses.flip(0).diff().sort().values for curve in curves.values()]
    distinct = _break_ties(torch.cat(increments)).split([layer.width for layer in curves])
    channels: dict[tuple[str, bool], Tensor] = {}
    for (layer, curve), scores in zip(curves.items(), distinct, strict=True):
        for port in layer.ports:
            unknown = scores.new_full((port.size,), torch.nan)
            channels.setdefault(port.side, unknown)[port.index[curve.order]] = scores[:, None]
    return channels


def _break_ties(scores: Tensor) -> Tensor:
    """Return `scores` as positive float64 values that stay distinct when rounded to float32.

    The order is kept, and equal scores rise with their position by the smallest float32 step. This
    is needed because a stock pruner cuts either all tied channels or none.
    """
    ascending, order = scores.clamp(1e-30, 1e30).sort(stable=True)
    # Positive floats are ordered as their bit patterns are, and neighbours differ by one.
    steps = torch.arange(len(scores), dtype=torch.int32, device="cpu")
    bits = (ascending.float().view(torch.int32) - steps).cummax(0).values + steps
    return bits.view(torch.float32).double()[order.argsort()]
