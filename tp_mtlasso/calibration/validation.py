"""The output error of the model as it stands, against the dense one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.errors import ModelError
from tp_mtlasso.model.calling import Runner, outcome_of
from tp_mtlasso.model.outputs import ErrorFn, OutputError
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import tensors


class Referee:
    """Remembers the dense outputs while `room` bytes last, and recomputes the others."""

    def __init__(
        self,
        run: Runner,
        dense: Callable[[Any], Any],
        error_fn: ErrorFn | None,
        processes: Processes,
        room: int,
    ) -> None:
        self._run, self._dense, self._error_fn = run, dense, error_fn
        self._processes, self._room = processes, room
        self._outputs: dict[int, Any] = {}

    def error(self, batches: Iterable[Any], part: Callable[[Any], Any] = lambda y: y) -> float:
        """Of the outputs, or of the `part` of them that is picked."""
        error = OutputError(self._error_fn)
        for batch in batches:
            if isinstance(output := outcome_of(partial(self._run, batch)), Exception):
                self._dense(batch)  # which raises if the fault is not the cut's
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
        output = self._dense(batch)
        if (size := sum(tensor.nbytes for tensor in tensors(output))) <= self._room:
            self._outputs[id(batch)] = output
            self._room -= size
        return output
