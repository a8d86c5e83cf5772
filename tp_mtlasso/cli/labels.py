"""Reading the data of `prune`, and setting labelled samples aside if a score is asked for."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tp_mtlasso.api.labels.benchmark import Benchmark, make_benchmarks
from tp_mtlasso.api.labels.splitting import divide_examples
from tp_mtlasso.api.labels.tuning import TUNING
from tp_mtlasso.cli.common import make_request, print_status, read_examples
from tp_mtlasso.cli.options import PruneOptions
from tp_mtlasso.data.splitting.division import limit_held_out_share
from tp_mtlasso.data.tuning import TUNING as DATA_TUNING
from tp_mtlasso.errors import ArgumentError, DataError, MTLassoWarning
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.inputs.base import Example, Inputs, peek
from tp_mtlasso.io.sources.inputs.samples import split_examples
from tp_mtlasso.io.sources.source import Source
from tp_mtlasso.io.sources.tuning import TUNING as SOURCE_TUNING
from tp_mtlasso.model.outputs.description import TaskName


@dataclass(frozen=True)
class PruningData:
    """The data of one run of `prune`.

    Attributes:
        examples: What the pruner fits and validates on.
        rest: The examples of --data that have not been read.
        task: The model's task on that data, or None to let the library find it.
        scoring: The labelled samples that give the reported score, or None without labels.
        search: The labelled samples that guide the search under `--max-drop`, or else None.
        notes: Remarks for the report on which samples were scored.
        warnings: Doubts for the report about the labels.
        extra: How many of the examples were read only to make the verdict surer.
    """

    examples: list[Example]
    rest: Iterator[Example]
    task: TaskName | None
    scoring: Benchmark | None = None
    search: Benchmark | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    extra: int = 0

    @property
    def labelled(self) -> list[Example]:
        """The examples that give the score or guide the search by their labels."""
        benchmarks = filter(None, (self.scoring, self.search))
        return [example for each in benchmarks for group in each.groups for example in group]

    def divide(self, seed: int, *, chooses_by_verdict: bool) -> tuple[list[Example], ...]:
        """Return the examples to fit on, those to validate on, and any for the verdict alone.

        A search by the verdict divides its validation samples itself.
        """
        examples, test = self.examples, list[Example]()
        share = SOURCE_TUNING.held_out_share
        if chooses_by_verdict:
            share = limit_held_out_share(DATA_TUNING.verdict_search_share, len(examples))
        elif self.extra >= DATA_TUNING.enough_choosing_samples:
            examples, test = split_examples(examples, seed, self.extra / len(examples))
        return *split_examples(examples, seed, share), test


def read_data(source: Source, options: PruneOptions) -> PruningData:
    """Read the examples to prune on and, with labels, score the dense model on others.

    Raises:
        ArgumentError: Labels are given, but cannot score this kind of model.
        DataError: The data cannot be read, or its labels do not suit the model.
    """
    inputs, request = source.inputs, make_request(options)
    with_search = options.max_drop is not None
    if options.eval_data is None and options.label_column is None and not with_search:
        return _read_without_labels(inputs, request)

    _check_can_score(inputs)
    labelled = replace(request, path=options.eval_data or options.data, needs_labels=True)
    examples, rest = _read_for_pruning(inputs, request, labelled)
    task = inputs.task  # Reading the labelled data may change it.
    _, stream = peek(inputs.stream(labelled))
    _check_can_score(inputs)  # For some models only the labels show this.
    limit = TUNING.max_eval_samples if options.eval_data else TUNING.max_spare_samples
    limit += TUNING.max_search_samples * with_search
    division = divide_examples(examples, stream, limit, with_search=with_search)
    print_status(f"Scoring the dense model on the labels in {labelled.path}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MTLassoWarning)
        scoring, search = make_benchmarks(source.model, inputs, division)
    doubts = tuple(str(x.message) for x in caught if issubclass(x.category, MTLassoWarning))
    for doubt in doubts:  # The user may want to stop now, and not find these in the report.
        print_status(f"Warning: {doubt}")
    shares = f"Pruning uses {len(division.pruning):,} samples"
    shares += f", {search.samples:,} others guide the search for --max-drop" if search else ""
    shares += f", and {scoring.samples:,} others give the score."
    print_status(f"Its {scoring.metric.name} is {scoring.dense_score:.4g}. {shares}")
    return PruningData(division.pruning, rest, task, scoring, search, division.notes, doubts)


def _read_without_labels(inputs: Inputs, request: DataRequest) -> PruningData:
    """Read the examples to prune on and, by default, enough others to resolve a point.

    Only a model that gives answers needs those, since one wrong answer in a hundred is a point.
    """
    if request.samples is not None or inputs.answer_kind is None:
        return PruningData(*read_examples(inputs, request), inputs.task)
    usual = inputs.default_count(request)
    wanted = usual + min(
        SOURCE_TUNING.judged_per_usual_sample * usual, DATA_TUNING.max_judging_samples
    )
    examples, rest = read_examples(inputs, replace(request, samples=wanted))
    return PruningData(examples, rest, inputs.task, extra=max(len(examples) - usual, 0))


def _read_for_pruning(
    inputs: Inputs, request: DataRequest, labelled: DataRequest
) -> tuple[list[Example], Iterator[Example]]:
    """Start reading --data, which needs no labels if another file has those."""
    if request.path.samefile(labelled.path):
        return read_examples(inputs, labelled)
    try:
        return read_examples(inputs, request)  # If it has the labels' column, that is no input.
    except (ArgumentError, DataError):
        if request.label_column is None:
            raise
        return read_examples(inputs, replace(request, label_column=None))


def _check_can_score(inputs: Inputs) -> None:
    """Raise `ArgumentError` if the model gives no answers that labels could score."""
    if inputs.answer_kind is None:
        raise ArgumentError(
            "Labels can score a model that gives one class, a score, tags, an answer's span or "
            "numbers, and this model gives none of those. Leave out --label-column, --eval and "
            "--max-drop, and name the inputs with --column. The verdict needs no labels."
        )
