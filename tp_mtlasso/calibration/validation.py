"""The output error of the student as it stands, against the teacher."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.generation import compare_texts
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.samples import leading
from tp_mtlasso.errors import ModelError
from tp_mtlasso.model.agreement import Agreement, Measure
from tp_mtlasso.model.calling import result_or_error
from tp_mtlasso.model.distance import Distance, ErrorFn, OutputError, Pick
from tp_mtlasso.model.outputs import main_outputs
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils.trees import tensors

_LAST_DIGITS = 0.3  # one rounding's worth: any more would hide damage on top of a large offset


class Validation:
    """Remembers the teacher's outputs as far as memory allows, and recomputes the others."""

    def __init__(
        self,
        teacher: Teacher,
        calibration: Calibration,
        error_fn: ErrorFn | None,
        unmeasured: list[str],
    ) -> None:
        self.samples = calibration.samples
        self.unmeasured = unmeasured  # the names of the outputs that the error leaves out
        self._run, self._teacher, self._error_fn = calibration.run, teacher, error_fn
        self._processes, self._room = calibration.processes, calibration.memory.for_outputs
        self.needs_spread = False  # of an `error_fn`, which takes more calls of it
        self.doubts: tuple[str, ...] = ()  # why the last `assess` cannot show that it is close
        self._task = calibration.task
        self._outputs: dict[int, tuple[Any, Any]] = {}  # each with its batch, which holds the id

    def distance(self, batches: Iterable[Any], pick: Pick = main_outputs) -> Distance:
        """Between the outputs that `pick` names."""
        error = OutputError(self._task, self._error_fn, pick, last_digits=_LAST_DIGITS)
        for slim, dense, batch in self._outputs_for(batches):
            error.add(slim, dense, batch, spread=self.needs_spread)
        return error.distance(self._processes.gather)

    def assess(self, distance: Distance) -> tuple[tuple[Measure, ...], Distance]:
        """Return the measures that go with `distance`, and the distance on some fitted samples.

        For an encoder-decoder, the share of generated texts that are unchanged comes first.
        """
        measures, fitted = self._measure_agreement(distance)
        gather = self._processes.gather
        texts = compare_texts(self._run, self._teacher, self.samples.measured, gather)
        self.doubts = texts.doubts
        return texts.measures + measures, fitted

    def _measure_agreement(self, distance: Distance) -> tuple[tuple[Measure, ...], Distance]:
        samples, agreement = self.samples, Agreement(self._task, distance.worst)
        for outputs in self._outputs_for(samples.measured):
            agreement.add(*outputs)
        if not samples.validated:
            return agreement.measures(distance, self._processes.gather), distance
        error = OutputError(self._task, self._error_fn, last_digits=_LAST_DIGITS)
        count = sum(map(count_of, samples.validation))
        if self._task.scores_tokens:  # each counts, and the comparison need only be rough
            count = math.ceil(count / 2)
        for outputs in self._outputs_for(leading(samples.fit, count)):
            error.add(*outputs)
            agreement.add(*outputs, fitted=True)
        gather = self._processes.gather
        return agreement.measures(distance, gather), error.distance(gather)

    def _outputs_for(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Any, Any]]:
        for batch in batches:
            if isinstance(output := result_or_error(partial(self._run, batch)), Exception):
                self._teacher(batch)  # which raises if the fault is not the cut's
                raise ModelError(
                    f"The slim model fails on some calibration samples ({output}). If they take "
                    "another route through it than `example_inputs` does, put the layer before "
                    "the fork in `ignored_layers`."
                ) from output
            yield output, self._expected(batch), batch

    def _expected(self, batch: Any) -> Any:
        if id(batch) in self._outputs:
            return self._outputs[id(batch)][0]
        output = self._teacher(batch)
        if (size := sum(tensor.nbytes for tensor in tensors(output))) <= self._room:
            self._outputs[id(batch)] = output, batch
            self._room -= size
        return output
