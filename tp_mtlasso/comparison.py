"""The lasso against magnitude pruning, on the user's own model and metric."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from tp_mtlasso.config import SETTINGS, Settings
from tp_mtlasso.data.pieces import unstacked
from tp_mtlasso.data.reading import Data
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.plugin.magnitude import Magnitude, MagnitudeBaseline
from tp_mtlasso.plugin.pruner import MultiTaskLassoPruner
from tp_mtlasso.plugin.reading import read_data
from tp_mtlasso.report import plots
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.search.targets import TARGETS
from tp_mtlasso.utils.arguments import as_number, check_choice, check_number
from tp_mtlasso.utils.files import PathLike
from tp_mtlasso.utils.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMING_LAYERS = (
    "ignored_layers",
    "pruning_ratio_dict",
    "head_pruning_ratio_dict",
    "num_heads",
    "unwrapped_parameters",
)
_LABELS = {"macs": "MACs", "params": "parameters", "cost": "weight-decay cost"}


@dataclass(frozen=True)
class Result:
    """One method at one ratio."""

    ratio: float
    method: str  # "dense", "magnitude", "magnitude + refit" or "lasso"
    params: int
    macs: int
    cost: float
    output_error: float
    metric: float  # what `evaluate` returned
    seconds: float  # to trace, prune and measure the output error


@dataclass(frozen=True, repr=False)
class Comparison:
    results: tuple[Result, ...]  # the dense model's first

    def to_rows(self) -> list[dict[str, Any]]:
        """One dict for each result, for `pandas.DataFrame` or `json.dumps`."""
        return [asdict(result) for result in self.results]

    def plot(
        self, path: PathLike | None = None, *, size: str = "macs", metric: str = "metric"
    ) -> Figure:
        """The metric and the output error against `size`: "macs", "params" or "cost".

        `metric` labels its axis. The figure is saved to `path` if there is one.
        """
        check_choice("size", size, _LABELS)
        return plots.plot_comparison(self.to_rows(), size, _LABELS[size], metric, path)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> Table:
        header = ("method", "ratio", "parameters", "MACs", "cost", "output error", "metric")
        rows = [
            (
                r.method,
                f"{r.ratio:g}",
                f"{r.params:,}",
                f"{r.macs:,}",
                f"{r.cost:.5g}",
                f"{r.output_error:.3g}",
                f"{r.metric:.5g}",
                f"{r.seconds:.1f}",
            )
            for r in self.results
        ]
        return Table((*header, "seconds"), rows)


def compare(
    model: nn.Module,
    example_inputs: Any,
    calibration: Any,
    evaluate: Callable[[nn.Module], Any],
    ratios: Iterable[float] = (0.25, 0.5, 0.75),
    **keywords: Any,
) -> Comparison:
    """Prune copies of `model` by magnitude, by magnitude with the refit, and by the lasso.

    At each ratio all three have the same widths, and the last two have the same refit, so the
    lasso gets credit only for its choice of neurons. `model` stays as it is.

    Args:
        evaluate: takes a model in eval mode and returns one number, such as its test accuracy.
        ratios: values of `pruning_ratio`.
        keywords: those of `MultiTaskLassoPruner`, other than targets and `iterative_steps`. With
            `global_pruning`, the widths are the ones that the lasso finds.
    """
    check_model(model)
    ratios = _checked(evaluate, ratios, keywords)
    settings = Settings.from_keywords(**{key: keywords[key] for key in SETTINGS if key in keywords})
    data = read_data(model, example_inputs, calibration, settings)
    trial = _Trial(model, data, evaluate, keywords)
    metric = _measured(evaluate, copy.deepcopy(model))
    results: list[Result] = []
    for ratio in ratios:
        lasso, report = trial.run("lasso", ratio, MultiTaskLassoPruner)
        results += [*trial.baselines(ratio, report), lasso]
    before = report.params_before, report.macs_before, report.cost_before
    return Comparison((Result(0.0, "dense", *before, 0.0, metric, 0.0), *results))


class _Trial:
    def __init__(
        self,
        model: nn.Module,
        data: Data,
        evaluate: Callable[[nn.Module], Any],
        keywords: dict[str, Any],
    ) -> None:
        self._model, self._data, self._evaluate = model, data, evaluate
        self._keywords = {k: list(v) if isinstance(v, Iterator) else v for k, v in keywords.items()}

    def baselines(self, ratio: float, lasso: PruningReport) -> list[Result]:
        widths = {layer.name: layer.width_after for layer in lasso.layers}
        targets = {
            "magnitude": Magnitude(widths, refitted=False),
            "magnitude + refit": Magnitude(widths, refitted=True),
        }
        return [
            self.run(method, ratio, partial(MagnitudeBaseline, target=target))[0]
            for method, target in targets.items()
        ]

    def run(
        self, method: str, ratio: float, make: Callable[..., MultiTaskLassoPruner]
    ) -> tuple[Result, PruningReport]:
        # Copied together, so that keywords which name layers name those of the copy.
        naming = {key: self._keywords[key] for key in _NAMING_LAYERS if key in self._keywords}
        model, naming = copy.deepcopy((self._model, naming))
        data = self._data
        aside = unstacked(data.validation) if isinstance(data.validation, list) else data.validation
        read = {"calibration": unstacked(data.batches), "validation": aside, "batch_fn": None}
        start = time.perf_counter()
        report = make(
            model, data.example, pruning_ratio=ratio, **self._keywords | naming | read
        ).step()
        seconds = time.perf_counter() - start
        sizes = report.params_after, report.macs_after, report.cost_after
        metric = _measured(self._evaluate, model)
        return Result(ratio, method, *sizes, report.output_error, metric, seconds), report


def _measured(evaluate: Callable[[nn.Module], Any], model: nn.Module) -> float:
    return as_number("evaluate", evaluate(model.eval()))


def _checked(evaluate: Any, ratios: Any, keywords: dict[str, Any]) -> Sequence[float]:
    if not callable(evaluate):
        raise ArgumentError(
            "`evaluate` must be a function that takes a model and returns a number."
        )
    for key in (*TARGETS, "iterative_steps"):
        if key in keywords:
            raise ArgumentError(f"`compare` prunes once to each of `ratios`, so leave `{key}` out.")
    listed = ratios.tolist() if hasattr(ratios, "tolist") else ratios
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if not listed:
        raise ArgumentError("`ratios` is empty. Pass some pruning ratios, such as (0.25, 0.5).")
    for ratio in listed:
        check_number("ratios", ratio, "[0, 1)")
    return [float(ratio) for ratio in listed]
