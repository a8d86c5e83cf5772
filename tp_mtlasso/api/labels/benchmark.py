"""Labelled samples, on which any model can be scored against the dense one."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tp_mtlasso.api.labels.choosing import choose_metric
from tp_mtlasso.api.labels.metrics import Metric, Rows
from tp_mtlasso.api.labels.score import Score
from tp_mtlasso.api.labels.splitting import Division, Group
from tp_mtlasso.api.labels.tuning import TUNING
from tp_mtlasso.errors import DataError, first_line
from tp_mtlasso.io.sources.inputs.base import Inputs, main_output
from tp_mtlasso.model.calling import Runner, inference_state

# A module, or any function that takes the same arguments and returns the same outputs.
Model = Callable[..., Any]


@dataclass(frozen=True)
class Benchmark:
    """Groups of labelled examples, with a metric and the dense model's results on them.

    Attributes:
        inputs: The model's kind of input, which turns an output into an answer.
        metric: What the answers are scored by.
        groups: The examples, in groups that are independent of each other.
        dense: The dense model's rows of the metric, for each group.
    """

    inputs: Inputs
    metric: Metric
    groups: list[Group]
    dense: list[Rows]

    @property
    def samples(self) -> int:
        """The number of examples."""
        return sum(map(len, self.groups))

    @property
    def dense_score(self) -> float:
        """The dense model's score."""
        return self.metric.combine(np.concatenate(self.dense))

    def score(self, model: Model, max_drop: float | None = None) -> Score:
        """Return the score of `model` beside the dense one's, with an interval on the difference.

        `max_drop` is the user's target, if any, which the result is compared with.
        """
        after, differences = self._compare(model)
        difference = after - self.dense_score
        low, high = np.nanquantile(differences, [0.025, 0.975])
        if self.metric.in_points:
            # A resample cannot show a change that no sample had. By the "rule of three", such a
            # change may still affect 3 in as many as were scored.
            unseen = 100 * 3 / sum(map(len, self.dense))
            low, high = min(low, difference - unseen), max(high, difference + unseen)
        return Score(
            metric=self.metric.name,
            unit="points" if self.metric.in_points else "",
            before=self.dense_score,
            after=after,
            difference=difference,
            low=float(low),
            high=float(high),
            samples=self.samples,
            max_drop=max_drop,
        )

    def score_cautiously(self, model: Model) -> float:
        """Return the score of `model`, less one standard error of its difference from the dense.

        This is the `evaluate` of a search. By the plain score, a search stops where these samples
        were lucky, and the result misses its target on others at least half of the time.
        """
        score, differences = self._compare(model)
        return score - float(np.nanstd(differences))

    def _compare(self, model: Model) -> tuple[float, NDArray[np.float64]]:
        """Return the score of `model`, and its lead on the dense model in each resample."""
        answers = _collect_answers(model, self.inputs, self.groups)
        rows = np.concatenate(_tally_groups(self.metric, self.groups, answers))
        dense, count = np.concatenate(self.dense), len(self.groups)
        group_of_row = np.repeat(np.arange(count), [len(part) for part in self.dense])
        draws, differences = np.random.default_rng(0), np.empty(TUNING.resamples)
        for number in range(TUNING.resamples):
            repeats = np.bincount(draws.integers(count, size=count), minlength=count)[group_of_row]
            after, before = (self.metric.combine(x.repeat(repeats, 0)) for x in (rows, dense))
            differences[number] = after - before
        return self.metric.combine(rows), differences


def make_benchmarks(
    dense: Model, inputs: Inputs, division: Division
) -> tuple[Benchmark, Benchmark | None]:
    """Run the dense model on the labelled examples, choose the metric and check the labels.

    Returns:
        The benchmark for the reported score, and the one that guides a search, if there is one.

    Raises:
        DataError: The labels do not suit the model, or seem to be matched to the wrong classes.
    """
    groups = division.scoring + division.search
    examples = list(chain.from_iterable(groups))
    answers = _collect_answers(dense, inputs, groups)
    with _running(dense) as run:
        width = main_output(run(examples[0].sample)).shape[1:][-1:].numel()
    other_labels = [example.label for example in division.pruning if example.label is not None]
    metric = choose_metric(inputs, examples, answers, width, other_labels)
    metric.check(examples, answers)
    rows, end = _tally_groups(metric, groups, answers), len(division.scoring)
    scoring = Benchmark(inputs, metric, groups[:end], rows[:end])
    search = Benchmark(inputs, metric, groups[end:], rows[end:]) if division.search else None
    if not all(math.isfinite(x.dense_score) for x in (scoring, search) if x is not None):
        raise DataError(
            f"These labels give no {metric.name}, since they mark no entity or relevant candidate, "
            "or the model's outputs are not finite. Pass more labelled data."
        )
    return scoring, search


def _collect_answers(model: Model, inputs: Inputs, groups: list[Group]) -> list[Any]:
    """Return the answer of `model` to each example. Each runs alone, so no padding affects it."""
    with _running(model) as run:
        return [inputs.answer(run(x.sample), x) for x in chain.from_iterable(groups)]


def _tally_groups(metric: Metric, groups: list[Group], answers: Sequence[Any]) -> list[Rows]:
    """Return the metric's rows for each group, given the answers to all the groups' examples."""
    remaining = iter(answers)
    return [metric.tally(group, list(islice(remaining, len(group)))) for group in groups]


@contextmanager
def _running(model: Model) -> Iterator[Callable[[Any], Any]]:
    """Yield a function from a sample to the output of `model`. A module runs in float32."""
    if not isinstance(model, nn.Module):
        yield lambda sample: model(**sample) if isinstance(sample, dict) else model(sample)
        return
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in model.parameters()):
        model = deepcopy(model).float()
    runner = Runner(model)

    def run(sample: Any) -> Any:
        try:
            return runner(sample)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise DataError(
                f"The model fails on a labelled sample ({first_line(error)}). Check that the "
                "labelled data has the model's inputs, and name its labels with --label-column."
            ) from error

    with inference_state(model):
        yield run
