"""Saves a pruned model, and then exports and checks it without ever putting it at risk."""

import json
import secrets
import shutil
import signal
import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tp_mtlasso.api.file_checks import (
    COST_ROUNDING,
    INT8_FILE,
    ONNX_FILE,
    OUTPUT_ROUNDING,
    check_approximation,
)
from tp_mtlasso.api.pruner import MultiTaskLassoPruner
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.errors import FileError, MTLassoError, first_line
from tp_mtlasso.io.checkpoint.extra import encode_extra_state
from tp_mtlasso.io.onnx.export import export_onnx
from tp_mtlasso.io.onnx.verify import verify_onnx
from tp_mtlasso.io.sources.folder import MANIFEST, reopen, save_folder
from tp_mtlasso.io.sources.output import OutputFolder, Publication
from tp_mtlasso.io.sources.source import SLIM_WEIGHTS, Source
from tp_mtlasso.utils.files import explain_write_error, is_disk_full
from tp_mtlasso.utils.interruption.safeguard import SAFEGUARD

_REPORT, _PICTURE = "report.json", "report.png"
_COMMON_FILES = (MANIFEST, SLIM_WEIGHTS, ONNX_FILE, INT8_FILE, _REPORT, _PICTURE)
# A user's file with one of these names would be replaced, or be read as part of the slim model.
_TRANSFORMERS_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "modules.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


def check_output(output: OutputFolder, source: Source) -> None:
    """Raise if the slim model could not be written to `output`, so that no work is wasted.

    This checks the file names, the model's extra state, and the free space on the disk.
    """
    library_files = _TRANSFORMERS_FILES if source.kind == "transformers" else ()
    output.check_names(_COMMON_FILES + library_files)
    encode_extra_state(source.model)  # This raises for state that no checkpoint can hold.
    # The slim weights are written twice, and they are seldom less than half of the dense ones.
    needed = sum(parameter.nbytes for parameter in source.model.parameters())
    if (free := shutil.disk_usage(output.draft).free) < needed:
        raise FileError(
            f"The disk of {output.path} is too full: it has {free / 1e6:,.1f} MB free, and the "
            f"results need at least {needed / 1e6:,.1f} MB. Free some space, or use another disk."
        )


@dataclass
class Delivery:
    """The stages that follow pruning. A stage that fails is reported, and the weights still stay.

    Attributes:
        output: The folder to write to.
        source: The pruned model, with its kind of input.
        example: The batch that is exported and timed.
        held_out: The batches on which the ONNX files are checked.
        trusted: Whether code that the saved folder names may run when it is opened again.
        announce: A function that is given the name of each long stage as it begins.
        results: What goes into `report.json`.
        outcomes: A sentence for the user on each file that was checked, or stage that failed.
        passed: Whether the verdict is good enough, and no stage has failed so far.
    """

    output: OutputFolder
    source: Source
    example: Any
    held_out: list[Any]
    trusted: bool
    announce: Callable[[str], None]
    results: dict[str, Any] = field(default_factory=dict)
    outcomes: list[str] = field(default_factory=list)
    passed: bool = True

    def run(self, pruner: MultiTaskLassoPruner, report: PruningReport) -> Publication:
        """Write the model, its ONNX files and its report, and return where they were published.

        Raises:
            FileError: The folder cannot be written. The message says whether the model could be
                saved to the temporary folder instead.
        """
        self.announce("Saving and exporting")
        self.source.model.cpu()
        try:
            return self._write_folder(pruner, report)
        except Exception as error:
            failure = explain_write_error(self.output.path, error)
            raise FileError(f"{failure} {self._rescue(pruner)}") from error

    def _write_folder(self, pruner: MultiTaskLassoPruner, report: PruningReport) -> Publication:
        """Save the model to the draft, run the later stages until a signal comes, and publish."""
        loader = save_folder(self.source, pruner, self.output.draft)
        self.results = report.to_dict() | {"failures": []}
        self.results["onnx"] = {"passed": False, "output_error": None, "reasons": ["not checked"]}
        try:
            SAFEGUARD.release()
            # Ctrl-C only ends recovery early. After SIGTERM there may be no time for an export.
            if SAFEGUARD.received not in (None, signal.SIGINT):
                raise KeyboardInterrupt
            self._run_later_stages(pruner, report)
            SAFEGUARD.protect()
        except KeyboardInterrupt:
            SAFEGUARD.protect()
            SAFEGUARD.received = SAFEGUARD.received or signal.SIGINT
            self._note_failure("The run was interrupted, so the remaining files were not made.")
        self._attempt(f"Writing {_REPORT}", self._write_report)
        # Earlier results may be in service, so a run that does not succeed leaves them in place.
        publication = self.output.publish(replace=self.passed and SAFEGUARD.received is None)
        self.outcomes.insert(0, f"Wrote {publication.folder}, which {loader} opens.")
        return publication

    def _rescue(self, pruner: MultiTaskLassoPruner) -> str:
        """Try to save the model to the temporary folder, and return a sentence on the outcome."""
        rescue = Path(tempfile.gettempdir(), f"tp-mtlasso-{secrets.token_hex(4)}")
        try:
            rescue.mkdir(mode=0o700)
            save_folder(self.source, pruner, rescue)
        except Exception:
            shutil.rmtree(rescue, ignore_errors=True)
            return "The pruned model could not be saved to the temporary folder either."
        return f"The pruned model was saved to {rescue} instead."

    def _run_later_stages(self, pruner: MultiTaskLassoPruner, report: PruningReport) -> None:
        """Export and check the ONNX files, and plot the report."""
        if self._attempt("The export to ONNX", self._export):
            self._attempt(f"The check of {ONNX_FILE}", self._check_export)
        if report.int8:
            self._attempt(f"Writing {INT8_FILE}", lambda: self._write_int8(pruner))
        self._attempt(f"Drawing {_PICTURE}", lambda: report.plot(self.output.draft / _PICTURE))

    def _attempt(self, stage: str, work: Callable[[], object]) -> bool:
        """Call `work`, and return whether it finished. If it raises, remove its new files.

        An error is recorded as a failure of `stage`. An interrupt is raised again.
        """
        before = set(self.output.draft.iterdir())
        try:
            work()
        except BaseException as error:
            for file in set(self.output.draft.iterdir()) - before:
                if file.is_dir():
                    shutil.rmtree(file)
                else:
                    file.unlink()
            if not isinstance(error, Exception):
                raise
            cause = str(error) if isinstance(error, MTLassoError) else f"{first_line(error)}."
            cause = "The disk is full." if is_disk_full(error) else cause
            self._note_failure(f"{stage} FAILED, but the pruned model is kept. {cause}")
            return False
        return True

    def _note_failure(self, message: str) -> None:
        """Mark the run as failed, and record `message` for the user and for `report.json`."""
        self.passed = False
        self.outcomes.append(message)
        self.results["failures"].append(message)

    def _export(self) -> None:
        """Export a float32 copy of the slim model to `model.onnx` in the draft."""
        # Float32 is the one precision for which ONNX Runtime has all its kernels.
        model = deepcopy(self.source.model).float()
        shapes = self.source.inputs.dynamic_axes(self.example)
        path, forward_fn = self.output.draft / ONNX_FILE, self.source.export_fn
        export_onnx(model, self.example, path, dynamic_shapes=shapes, forward_fn=forward_fn)

    def _check_export(self) -> None:
        """Verify `model.onnx` against the saved model, loaded again, and record the outcome."""
        # The file is compared with what was saved, so that one check covers both.
        saved = reopen(self.output.draft, trusted=self.trusted).model.float()
        verification = verify_onnx(
            self.output.draft / ONNX_FILE,
            saved,
            self.source.inputs.vary(self.held_out),
            tolerance=OUTPUT_ROUNDING,
            cost="same",
            cost_rtol=COST_ROUNDING,
            forward_fn=self.source.export_fn,
        )
        self.results["onnx"] = {
            "passed": verification.passed,
            "output_error": verification.output_error,
            "reasons": verification.reasons,
        }
        if verification.passed:
            self.outcomes.append(f"{ONNX_FILE} is verified.")
        else:
            self._note_failure(f"{ONNX_FILE} FAILED its check. {' '.join(verification.reasons)}")

    def _write_int8(self, pruner: MultiTaskLassoPruner) -> None:
        """Write the int8 file that the step judged, and check it on inputs that vary more."""
        inputs, path = self.source.inputs, self.output.draft / INT8_FILE
        pruner.export_onnx(path, dynamic_shapes=inputs.dynamic_axes(self.example))
        model, varied = deepcopy(self.source.model).float(), inputs.vary(self.held_out)
        check = check_approximation(path, model, self.held_out, varied, inputs.task)
        if check.passed:
            self.outcomes.append(
                f"{INT8_FILE} is verified against the slim model. {check.finding} The verdict "
                "includes that."
            )
        else:
            self._note_failure(f"{INT8_FILE} FAILED its check, so do not ship it. {check.finding}")

    def _write_report(self) -> None:
        """Write the results to `report.json` in the draft, with NaN and infinity as null."""
        without_nan = json.loads(json.dumps(self.results), parse_constant=lambda _: None)
        (self.output.draft / _REPORT).write_text(json.dumps(without_nan, indent=2), "utf-8")
