"""Measurement of the student, in its current state, against the teacher."""

import math
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.errors import ModelError
from tp_mtlasso.io.onnx.module import OnnxModule
from tp_mtlasso.model.calling import result_or_error
from tp_mtlasso.model.comparison.agreement import Agreement
from tp_mtlasso.model.comparison.distance import Distance, ErrorFn, OutputError, Pick
from tp_mtlasso.model.comparison.generation import compare_texts
from tp_mtlasso.model.metrics.criterion import Quality
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.sequences import Tokens
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.outputs.tensors import main_outputs
from tp_mtlasso.model.tasks.registry import measure_strain
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils.trees import tensors

# The signal error forgives this multiple of the dtype's epsilon, which is about one rounding. Any
# more would hide damage on top of a large offset.
_LAST_DIGITS = 0.3
_MAX_FITTED_SAMPLES = 256  # This many show well enough whether the refit has overfitted.


@dataclass(frozen=True)
class Assessment:
    """What the verdict needs to know of the student, beside its errors.

    Attributes:
        task_name: The task by which the student was judged, or None if it is unknown.
        measures: That task's measures, the deciding one first.
        doubts: The reasons why generated texts cannot show that the student is close.
        distance: The student's errors on the samples that were assessed.
        fitted: The student's errors on some fitted samples.
    """

    task_name: TaskName | None
    measures: tuple[Measure, ...]
    doubts: tuple[str, ...]
    distance: Distance
    fitted: Distance

    def measure_strain(self, quality: Quality) -> float:
        """Return the share of the grade's allowance that the student uses, where 1 is all of it."""
        signal_error = self.distance.graded_signal_error
        return measure_strain(self.task_name, self.measures[0], signal_error, quality)


class Validation:
    """Measures the student's errors against the teacher, whose outputs it caches if they fit.

    Attributes:
        samples: The fitted and the held-out samples.
        unmeasured_outputs: The names of the outputs beside the logits, which the error leaves out.
        needs_variance: Whether to estimate the variance of an `error_fn`, which takes more calls.
    """

    def __init__(
        self,
        teacher: Teacher,
        calibration: Calibration,
        error_fn: ErrorFn | None,
        unmeasured: list[str],
    ) -> None:
        self.samples = calibration.samples
        self.unmeasured_outputs = unmeasured
        self._run, self._teacher, self._error_fn = calibration.run, teacher, error_fn
        self._processes, self._cache_bytes = calibration.processes, calibration.memory.for_outputs
        self.needs_variance = False
        self._file: OnnxModule | None = None
        self._schema = calibration.schema
        # The key is a batch's id. The batch is kept beside its output, so the id stays in use.
        self._cache: dict[int, tuple[Any, Any]] = {}

    def of_file(self, file: OnnxModule) -> Self:
        """Return a copy that measures an ONNX file in place of the student. It shares the cache."""
        other = copy(self)
        other._file = file
        return other

    def measure_distance(self, batches: Iterable[Any], pick: Pick = main_outputs) -> Distance:
        """Return the student's errors on `batches`, in the outputs that `pick` selects."""
        error = self._start_error(pick)
        for slim, dense, batch in self._run_both(batches):
            error.add(slim, dense, batch, by_slices=self.needs_variance)
        return error.distance(self._processes.gather)

    def assess(self, distance: Distance, batches: list[Any]) -> Assessment:
        """Measure the student on held-out `batches`, in the terms of its task.

        `distance` is the student's on the validation samples, and names the output to judge. For an
        encoder-decoder, the measures of its generated texts come first.
        """
        gather, name = self._processes.gather, distance.worst_output
        agreement, error = Agreement(self._schema, name), self._start_error()
        for outputs in self._run_both(batches):
            error.add(*outputs)
            agreement.add(*outputs)
        distance = error.distance(gather)
        fitted = self._measure_fitted(agreement) if self.samples.validated else distance
        # A file cannot generate, so its texts are its best tokens along the decoder's inputs.
        forced = None if self._file is None else partial(self._iterate_best_tokens, batches)
        texts = compare_texts(self._run, self._teacher, batches, gather, forced)
        task_name = texts.task_name or self._schema.describe(name).task_name
        measures = texts.measures + agreement.measures(distance, gather)
        return Assessment(task_name, measures, texts.doubts, distance, fitted)

    def _start_error(self, pick: Pick = main_outputs) -> OutputError:
        """Return an empty accumulator of the errors in the outputs that `pick` selects."""
        return OutputError(self._schema, self._error_fn, pick, last_digits=_LAST_DIGITS)

    def _measure_fitted(self, agreement: Agreement) -> Distance:
        """Return the distance on some fitted samples, and give `agreement` those that it needs."""
        samples, error = self.samples, self._start_error()
        count = min(sum(map(count_samples, samples.validation)), _MAX_FITTED_SAMPLES)
        if self._schema.scores_tokens:  # Every token counts, and a rough comparison is enough.
            count = math.ceil(count / 2)
        first = take_first_batches(samples.fit, count)
        for outputs in self._run_both(first):
            error.add(*outputs)
            agreement.add(*outputs, fitted=True)
        for outputs in self._run_both(filter(agreement.needs, samples.fit[len(first) :])):
            agreement.add(*outputs, fitted=True)
        return error.distance(self._processes.gather)

    def _iterate_best_tokens(self, batches: list[Any]) -> Iterator[tuple[Tokens, Tokens]]:
        """Yield the slim and the dense model's likeliest token at each position of each sample."""
        name = next(iter(self._schema.outputs))
        for *outputs, batch in self._run_both(batches):
            slim, dense = (
                self._schema.to_rows(name, main_outputs(y)[name], batch) for y in outputs
            )
            for sample in dense.samples.unique():
                slim_tokens, dense_tokens = (
                    rows.values[dense.samples == sample].argmax(1).tolist()
                    for rows in (slim, dense)
                )
                yield slim_tokens, dense_tokens

    def _run_both(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the student's output, the teacher's output and the batch, for each batch."""
        for batch in batches:
            if self._file is not None:
                output = self._file.run_batch(batch)
            elif isinstance(output := result_or_error(partial(self._run, batch)), Exception):
                self._teacher(batch)  # This raises if the dense model fails too.
                raise ModelError(
                    f"The slim model fails on some calibration samples ({output}). If they take "
                    "another route through it than `example_inputs` does, put the layer before "
                    "the fork in `ignored_layers`."
                ) from output
            yield output, self._teacher_output(batch), batch

    def _teacher_output(self, batch: Any) -> Any:
        """Return the teacher's output on `batch`, and cache it if there is room."""
        if id(batch) in self._cache:
            return self._cache[id(batch)][0]
        output = self._teacher(batch)
        kept = [output, *(cached for cached, _ in self._cache.values())]
        if sum(tensor.nbytes for tensor in tensors(kept)) <= self._cache_bytes:
            self._cache[id(batch)] = output, batch
        return output
