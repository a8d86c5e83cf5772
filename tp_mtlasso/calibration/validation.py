"""The output error of the student as it stands, against the teacher."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.errors import ModelError
from tp_mtlasso.model.calling import result_or_error
from tp_mtlasso.model.outputs import ErrorFn, OutputError
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils.trees import tensors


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
        self._outputs: dict[int, Any] = {}

    def error(self, batches: Iterable[Any], part: Callable[[Any], Any] = lambda y: y) -> float:
        """Of the outputs, or of the `part` of them that is picked."""
        error = OutputError(self._error_fn)
        for batch in batches:
            if isinstance(output := result_or_error(partial(self._run, batch)), Exception):
                self._teacher(batch)  # which raises if the fault is not the cut's
                raise ModelError(
                    f"The slim model fails on some calibration samples ({output}). If they take "
                    "another route through it than `example_inputs` does, put the layer before "
                    "the fork in `ignored_layers`."
                ) from output
            error.add(part(output), part(self._expected(batch)), Padding.of(self._run.model, batch))
        return error.together_with(self._processes.gather)

    def _expected(self, batch: Any) -> Any:
        if id(batch) in self._outputs:
            return self._outputs[id(batch)]
        output = self._teacher(batch)
        if (size := sum(tensor.nbytes for tensor in tensors(output))) <= self._room:
            self._outputs[id(batch)] = output
            self._room -= size
        return output
