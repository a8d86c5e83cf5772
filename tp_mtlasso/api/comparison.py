"""A comparison of the lasso with magnitude pruning, on the user's own model and metric."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from tp_mtlasso.api.magnitude import Magnitude, MagnitudeBaseline
from tp_mtlasso.api.pruner import MultiTaskLassoPruner
from tp_mtlasso.api.reading import read_data
from tp_mtlasso.compression.report import plots
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.compression.search.targets import TARGETS
from tp_mtlasso.config import SETTINGS, Settings
from tp_mtlasso.data.pieces import expand_stacks
from tp_mtlasso.data.reading import Data
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.utils.arguments import as_number, check_choice, check_number
from tp_mtlasso.utils.files import PathLike
from tp_mtlasso.utils.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The pruner's keywords whose values may refer to the model's modules or parameters.
_LAYER_KEYWORDS = (
    "ignored_layers",
    "pruning_ratio_dict",
    "head_pruning_ratio_dict",
    "num_heads",
    "unwrapped_parameters",
)
_SIZE_LABELS = {"macs": "MACs", "params": "parameters", "cost": "weight-decay cost"}


@dataclass(frozen=True)
class ComparisonRow:
    """The measurements of one pruning method at one ratio.

    Attributes:
        ratio: The pruning ratio, which is 0 for the dense model.
        method: "dense", "magnitude", "magnitude + refit" or "lasso".
        params: The number of parameters.
        macs: The number of multiply-accumulate operations.
        cost: The weight-decay cost, which is the sum of squares of the decayed parameters.
        output_error: The error of the outputs relative to the dense model's.
        metric: What `evaluate` returned.
        seconds: The time taken to trace, prune and measure the output error.
        grade: The verdict's grade. It is None for the dense model, as are the next two.
        measure: The name of the measure that decides the grade, such as "loss".
        value: That measure's value.
        speedup: The measured speed-up, or None if the model was not timed.
    """

    ratio: float
    method: str
    params: int
    macs: int
    cost: float
    output_error: float
    metric: float
    seconds: float
    grade: str | None = None
    measure: str | None = None
    value: float | None = None
    speedup: float | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`, which prints as a table of size, error, metric and time.

    Attributes:
        results: The dense model's row, then for each ratio the rows of "magnitude",
            "magnitude + refit" and "lasso". A row's attributes are the keys that `to_rows` lists.
    """

    results: tuple[ComparisonRow, ...]

    def to_rows(self) -> list[dict[str, Any]]:
        """Return one dict for each result, for `pandas.DataFrame` or `json.dumps`.

        Returns:
            Dicts with the keys "ratio", "method", "params", "macs", "cost" (the weight-decay
            cost), "output_error", "metric" (from `evaluate`), "seconds" (spent pruning), "grade",
            "measure" and "value" (of the verdict), and "speedup".
        """
        return [asdict(result) for result in self.results]

    def plot(
        self, path: PathLike | None = None, *, size: str = "macs", metric: str = "metric"
    ) -> Figure:
        """Plot each method's metric and output error against the model's size.

        Args:
            path: The file to save the figure to. With None, nothing is saved.
            size: The measure of size: "macs", "params" or "cost".
            metric: The label of the metric's axis, such as "accuracy".

        Returns:
            The matplotlib figure.

        Raises:
            ArgumentError: `size` is not one of the three choices.
            FileError: The file cannot be written.
        """
        check_choice("size", size, _SIZE_LABELS)
        return plots.plot_comparison(self.to_rows(), size, _SIZE_LABELS[size], metric, path)

    def __repr__(self) -> str:
        return self._build_table().text()

    def _repr_html_(self) -> str:
        """Return the table of results as HTML, for notebooks."""
        return self._build_table().html()

    def _build_table(self) -> Table:
        """Return the results as a table of formatted cells, one row for each method and ratio."""
        header = (
            "method",
            "ratio",
            "parameters",
            "MACs",
            "cost",
            "output error",
            "metric",
            "verdict",
            "speed-up",
        )
        rows = [
            (
                r.method,
                f"{r.ratio:g}",
                f"{r.params:,}",
                f"{r.macs:,}",
                f"{r.cost:.5g}",
                f"{r.output_error:.3g}",
                f"{r.metric:.5g}",
                f"{r.grade} ({r.measure} {r.value:.3g})" if r.grade else "-",
                "-" if r.speedup is None else f"{r.speedup:.2f}",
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
    *,
    timed: bool = False,
    **keywords: Any,
) -> Comparison:
    """Prune copies of `model` by magnitude, by magnitude with a refit, and by the lasso.

    At each ratio all three have the same widths, and the last two have the same refit, so the
    lasso gets credit only for its choice of neurons. `model` is not changed.

    Example:
        >>> comparison = mtl.compare(model, x[:1], x, accuracy, ratios=(0.5, 0.75))
        >>> print(comparison)
        >>> comparison.plot("comparison.png", metric="accuracy")

    Args:
        model: The trained model.
        example_inputs: What the model is called with: a tensor, a tuple or a dict.
        calibration: Inputs like those that the model will see, as a tensor, an array, a `Dataset`
            or an iterable of batches. It is read once, and all methods get the same samples.
        evaluate: A function that takes a model in eval mode and returns one number, such as its
            test accuracy.
        ratios: The values of `pruning_ratio` to try, each in [0, 1).
        timed: Whether to measure each ratio's speed-up in ONNX Runtime, which takes an export.
        **keywords: Keywords of `MultiTaskLassoPruner`, except for the targets and
            `iterative_steps`. With `global_pruning`, all methods get the lasso's widths.

    Returns:
        A `Comparison` with one result for the dense model and three for each ratio.

    Raises:
        ArgumentError: An argument is unknown or invalid, or `evaluate` does not return a number.
        DataError: The data is empty, not finite, or not what the model takes.
        ModelError: The model cannot be traced, run or narrowed.
        InfeasibleError: A ratio cannot be reached within the given constraints.
        MemoryLimitError: The work or the data does not fit in `memory_limit`.
    """
    check_model(model)
    ratios = _check_arguments(evaluate, ratios, keywords)
    settings = Settings.from_keywords(**{key: keywords[key] for key in SETTINGS if key in keywords})
    data = read_data(model, example_inputs, calibration, settings)
    experiment = _Experiment(model, data, evaluate, keywords)
    metric = _evaluate_model(evaluate, copy.deepcopy(model))
    results: list[ComparisonRow] = []
    for ratio in ratios:
        lasso, report = experiment.run("lasso", ratio, partial(MultiTaskLassoPruner, timed=timed))
        rows = [*experiment.run_baselines(ratio, report), lasso]
        results += [replace(row, speedup=lasso.speedup) for row in rows]  # Their shapes are equal.
    before = report.params_before, report.macs_before, report.cost_before
    return Comparison(
        (
            ComparisonRow(0.0, "dense", *before, 0.0, metric, 0.0, speedup=lasso.speedup and 1.0),
            *results,
        )
    )


class _Experiment:
    """The model, data, metric and pruner keywords that all runs of one comparison share."""

    def __init__(
        self,
        model: nn.Module,
        data: Data,
        evaluate: Callable[[nn.Module], Any],
        keywords: dict[str, Any],
    ) -> None:
        self._model, self._data, self._evaluate = model, data, evaluate
        # Every run reads the keywords, so one-shot iterators are turned into lists.
        self._keywords = {k: list(v) if isinstance(v, Iterator) else v for k, v in keywords.items()}

    def run_baselines(self, ratio: float, lasso: PruningReport) -> list[ComparisonRow]:
        """Prune by magnitude, without and with a refit, to the widths in the lasso's report."""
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
        self, method: str, ratio: float, make_pruner: Callable[..., MultiTaskLassoPruner]
    ) -> tuple[ComparisonRow, PruningReport]:
        """Prune and evaluate a copy of the model, and return its table row and its report.

        `make_pruner` builds the pruner, and `method` is the name that the row gets.
        """
        # The model and these keywords are copied together, so that they refer to the copy's layers.
        layer_keywords = {
            key: self._keywords[key] for key in _LAYER_KEYWORDS if key in self._keywords
        }
        model, layer_keywords = copy.deepcopy((self._model, layer_keywords))
        data = self._data
        validation = (
            expand_stacks(data.validation) if isinstance(data.validation, list) else data.validation
        )
        data_keywords = {
            "calibration": expand_stacks(data.batches),
            "validation": validation,
            "test": expand_stacks(data.test) if data.test else None,
            "batch_fn": None,
        }
        start = time.perf_counter()
        report = make_pruner(
            model,
            data.example,
            pruning_ratio=ratio,
            **self._keywords | layer_keywords | data_keywords,
        ).step()
        seconds = time.perf_counter() - start
        sizes = report.params_after, report.macs_after, report.cost_after
        metric = _evaluate_model(self._evaluate, model)
        assert report.verdict is not None
        deciding = report.verdict.measures[0]
        verdict = report.verdict.grade, deciding.name, deciding.value
        figures = report.output_error, metric, seconds
        return ComparisonRow(ratio, method, *sizes, *figures, *verdict, report.speedup), report


def _evaluate_model(evaluate: Callable[[nn.Module], Any], model: nn.Module) -> float:
    """Put `model` in eval mode and return `evaluate(model)`, checked to be a single number."""
    return as_number("evaluate", evaluate(model.eval()))


def _check_arguments(evaluate: Any, ratios: Any, keywords: dict[str, Any]) -> Sequence[float]:
    """Check the arguments of `compare`, and return `ratios` as a list of floats."""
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
