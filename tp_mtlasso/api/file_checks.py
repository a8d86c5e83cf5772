"""Checks of a folder's ONNX files, and of pruned models, against a reference model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import DataError, FileError
from tp_mtlasso.io.onnx.difference import Difference
from tp_mtlasso.io.onnx.runtime import Runtime
from tp_mtlasso.model.calling import Runner, inference_state
from tp_mtlasso.model.comparison.agreement import Agreement
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.model.outputs.tensors import main_outputs, side_outputs
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.schema import OutputSchema

ONNX_FILE = "model.onnx"
INT8_FILE = "model.int8.onnx"
OUTPUT_ROUNDING = 1e-3  # the output error by which two runtimes may differ
COST_ROUNDING = 1e-5  # the relative amount by which a file's weight decay cost may differ


@dataclass(frozen=True)
class ApproximateCheck:
    """The result of checking a file that only approximates its model, as an int8 file does."""

    passed: bool
    finding: str  # a sentence that says how near the file is to the model, or why it failed


def check_approximation(
    path: Path,
    model: nn.Module,
    batches: list[Any],
    varied: list[Any],
    task: TaskName | None = None,
) -> ApproximateCheck:
    """Check that an ONNX file runs, and that the verdict on it against `model` is not "damaged".

    Args:
        path: A file that only approximates the model, such as a quantised one.
        model: The model to compare with.
        batches: The user's data. The finding is about these, unless only `varied` fails.
        varied: The same batches, together with the synthetic ones of `Inputs.vary`.
        task: What the model's first output is. By default it is inferred from the model.
    """
    synthetic = [batch for batch in varied if not any(batch is given for given in batches)]
    try:
        verdict = judge_file(path, model, batches, task)
        if synthetic and verdict.grade != "damaged":
            varied_verdict = judge_file(path, model, varied, task)
            verdict = varied_verdict if varied_verdict.grade == "damaged" else verdict
    except (FileError, DataError) as error:
        return ApproximateCheck(False, str(error))
    return ApproximateCheck(verdict.grade != "damaged", verdict.finding(which=""))


def judge_file(path: Path, model: nn.Module, batches: list[Any], task: TaskName | None) -> Verdict:
    """Run an ONNX file and `model` on `batches`, and return the verdict on their agreement."""
    runtime, signature = Runtime(path), Signature(model)
    with inference_state(model):
        schema = OutputSchema.of(
            signature.run, batches[0], Padding.of(signature.run, batches), task
        )
        first_output = next(iter(main_outputs(signature(batches[0]))))
        error = OutputError(schema, pick=lambda output: main_outputs(output) | side_outputs(output))
        agreement = Agreement(schema, first_output)
        for batch in batches:
            expected = signature(batch)
            actual = runtime.run(signature.inputs(batch), expected)
            error.add(actual, expected, batch)
            agreement.add(actual, expected, batch)
    distance = error.distance()
    return Verdict.of(
        schema.describe(first_output).task_name,
        agreement.measures(distance, lambda part: [part]),
        distance.graded_signal_error,
        sum(map(count_samples, batches)),
        held_out=True,
        untried=(),
        unseen=True,
    )


def find_onnx_files(folder: Path) -> list[Path]:
    """Return the ONNX files at any depth, outside hidden folders, with `model.onnx` first."""
    files = (path for path in folder.rglob("*") if path.suffix.lower() == ".onnx")
    visible = (x for x in files if not any(p.startswith(".") for p in x.relative_to(folder).parts))
    return sorted(visible, key=lambda path: (path != folder / ONNX_FILE, path))


def measure_explained_variance(model: nn.Module, dense: nn.Module, batches: list[Any]) -> float:
    """Return the share of the variance of `dense`'s outputs that `model` reproduces, its R²."""
    run_dense = Runner(dense)
    with inference_state(model), inference_state(dense):
        difference = Difference(run_dense, batches[0])
        for batch in batches:
            difference.add(Runner(model)(batch), run_dense(batch), batch)
    return 1 - difference.distance.signal_error**2
