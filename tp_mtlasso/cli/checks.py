"""Checks the ONNX files in a folder against a torch model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.export.onnx.runtime import Runtime
from tp_mtlasso.model.agreement import Agreement
from tp_mtlasso.model.calling import evaluating
from tp_mtlasso.model.distance import OutputError
from tp_mtlasso.model.outputs import main_outputs, side_outputs
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.task import Task
from tp_mtlasso.report.verdict import Verdict

ONNX_FILE = "model.onnx"
INT8_FILE = "model.int8.onnx"
ROUNDING = 1e-3  # the output error that two runtimes may differ by
COST_ROUNDING = 1e-5


@dataclass(frozen=True)
class ApproximateCheck:
    """The result of checking a file that only approximates its model, as an int8 file does."""

    passed: bool
    finding: str  # a sentence that says how near the file is to the model, or why it failed


def check_approximation(
    path: Path, model: nn.Module, batches: list[Any], varied: list[Any]
) -> ApproximateCheck:
    """Check that the file runs, and that its outputs are not graded as damaged.

    The finding is about the user's `batches`, unless the file fails only on the `varied` ones.
    """
    made_up = [batch for batch in varied if not any(batch is given for given in batches)]
    try:
        verdict = _judge_file(path, model, batches)
        if made_up and verdict.grade != "damaged":
            wider = _judge_file(path, model, varied)
            verdict = wider if wider.grade == "damaged" else verdict
    except (mtl.FileError, mtl.DataError) as error:
        return ApproximateCheck(False, str(error))
    return ApproximateCheck(verdict.grade != "damaged", verdict.finding(which=""))


def _judge_file(path: Path, model: nn.Module, batches: list[Any]) -> Verdict:
    runtime, signature = Runtime(path), Signature(model)
    with evaluating(model):
        task = Task.of(signature.run, batches[0], Padding.of(signature.run, batches), None)
        first = next(iter(main_outputs(signature(batches[0]))))
        error = OutputError(task, pick=lambda output: main_outputs(output) | side_outputs(output))
        agreement = Agreement(task, first)
        for batch in batches:
            expected = signature(batch)
            found = runtime.run(signature.inputs(batch), expected)
            error.add(found, expected, batch)
            agreement.add(found, expected, batch)
    distance = error.distance()
    return Verdict.of(
        task.head(first).kind,
        agreement.measures(distance, lambda part: [part]),
        distance.signal_error,
        sum(map(count_of, batches)),
        held_out=True,
        untried=(),
    )
