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

from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.cli.checks import COST_ROUNDING, INT8_FILE, ONNX_FILE, ROUNDING, check_approximation
from tp_mtlasso.cli.common import say
from tp_mtlasso.cli.output import OutputFolder
from tp_mtlasso.cli.quantization import side_by_side
from tp_mtlasso.errors import first_line
from tp_mtlasso.export.checkpoint.extra import encode_extra_state
from tp_mtlasso.sources.folder import MANIFEST, reopen, save_folder
from tp_mtlasso.sources.source import SLIM_WEIGHTS, Source
from tp_mtlasso.utils.files import explain_write_error, is_disk_full
from tp_mtlasso.utils.safeguard import SAFEGUARD

_REPORT, _PICTURE = "report.json", "report.png"
_OWN_FILES = (MANIFEST, SLIM_WEIGHTS, ONNX_FILE, INT8_FILE, _REPORT, _PICTURE)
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
    """Raise now, and not after the work, if the slim model could not be written to `output`."""
    output.check_names(_OWN_FILES + _TRANSFORMERS_FILES * (source.kind == "transformers"))
    encode_extra_state(source.model)  # which raises for state that no checkpoint can hold
    # The slim weights are written twice, and they are seldom less than half of the dense ones.
    needed = sum(parameter.nbytes for parameter in source.model.parameters())
    if (free := shutil.disk_usage(output.draft).free) < needed:
        raise mtl.FileError(
            f"The disk of {output.path} is too full: it has {free / 1e6:,.1f} MB free, and the "
            f"results need at least {needed / 1e6:,.1f} MB. Free some space, or use another disk."
        )


@dataclass
class Delivery:
    """The stages that follow pruning. A stage that fails is reported, and the weights still stay.

    Attributes:
        example: The batch that is exported and timed.
        dense: The dense model in float32, if an int8 file is wanted.
        trusted: Whether code that the saved folder names may run when it is opened again.
        results: What goes into `report.json`.
        outcomes: A sentence for the user on each file that was checked, or stage that failed.
        passed: Whether the verdict is good enough, and no stage has failed so far.
    """

    output: OutputFolder
    source: Source
    example: Any
    fitted: list[Any]
    held_out: list[Any]
    dense: nn.Module | None
    trusted: bool
    results: dict[str, Any] = field(default_factory=dict)
    outcomes: list[str] = field(default_factory=list)
    passed: bool = True

    def run(self, pruner: mtl.MultiTaskLassoPruner, report: mtl.PruningReport) -> None:
        """Write the model, its ONNX files and its report, and publish the folder."""
        say("Saving and exporting")
        self.source.model.cpu()
        try:
            self._write_folder(pruner, report)
        except Exception as error:
            failure = explain_write_error(self.output.path, error)
            raise mtl.FileError(f"{failure} {self._rescue(pruner)}") from error

    def _write_folder(self, pruner: mtl.MultiTaskLassoPruner, report: mtl.PruningReport) -> None:
        opener = save_folder(self.source, pruner, self.output.draft)
        self.results = report.to_dict() | {"failures": []}
        self.results["onnx"] = {"passed": False, "output_error": None, "reasons": ["not checked"]}
        try:
            SAFEGUARD.release()
            # Ctrl-C only ends recovery early. After SIGTERM there may be no time for an export.
            if SAFEGUARD.received not in (None, signal.SIGINT):
                raise KeyboardInterrupt
            self._run_later_stages(report)
            SAFEGUARD.protect()
        except KeyboardInterrupt:
            SAFEGUARD.protect()
            SAFEGUARD.received = SAFEGUARD.received or signal.SIGINT
            self._note_failure("The run was interrupted, so the remaining files were not made.")
        self._attempt(f"Writing {_REPORT}", self._write_report)
        # Earlier results may be in service, so a run that does not succeed leaves them in place.
        place = self.output.publish(replace=self.passed and SAFEGUARD.received is None)
        self.outcomes.insert(0, f"Wrote {place}, which {opener} opens.")

    def _rescue(self, pruner: mtl.MultiTaskLassoPruner) -> str:
        """Try to save the model to the system's temporary folder, and say whether that worked."""
        rescue = Path(tempfile.gettempdir(), f"tp-mtlasso-{secrets.token_hex(4)}")
        try:
            rescue.mkdir(mode=0o700)
            save_folder(self.source, pruner, rescue)
        except Exception:
            shutil.rmtree(rescue, ignore_errors=True)
            return "The pruned model could not be saved to the temporary folder either."
        return f"The pruned model was saved to {rescue} instead."

    def _run_later_stages(self, report: mtl.PruningReport) -> None:
        if self._attempt("The export to ONNX", self._export):
            self._attempt(f"The check of {ONNX_FILE}", self._check_export)
        if self.dense is not None and self.results["onnx"]["passed"]:
            self._attempt("The quantisation to int8", self._quantise)
        if report.layers:
            self._attempt(f"Drawing {_PICTURE}", lambda: report.plot(self.output.draft / _PICTURE))

    def _attempt(self, stage: str, work: Callable[[], object]) -> bool:
        """Run one stage and return whether it finished. If not, its files are removed."""
        before = set(self.output.draft.iterdir())
        try:
            work()
        except BaseException as error:
            for file in set(self.output.draft.iterdir()) - before:
                shutil.rmtree(file) if file.is_dir() else file.unlink()
            if not isinstance(error, Exception):
                raise
            cause = str(error) if isinstance(error, mtl.MTLassoError) else f"{first_line(error)}."
            cause = "The disk is full." if is_disk_full(error) else cause
            self._note_failure(f"{stage} FAILED, but the pruned model is kept. {cause}")
            return False
        return True

    def _note_failure(self, message: str) -> None:
        self.passed = False
        self.outcomes.append(message)
        self.results["failures"].append(message)

    def _export(self) -> None:
        model = deepcopy(self.source.model).float()  # ONNX Runtime has all its kernels for float32
        shapes = self.source.dynamic_shapes(self.example)
        mtl.export_onnx(model, self.example, self.output.draft / ONNX_FILE, dynamic_shapes=shapes)

    def _check_export(self) -> None:
        # The file is compared with what was saved, so that one check covers both.
        saved = reopen(self.output.draft, trusted=self.trusted).model.float()
        found = mtl.verify_onnx(
            self.output.draft / ONNX_FILE,
            saved,
            self.source.varied_batches(self.held_out),
            tolerance=ROUNDING,
            cost="same",
            cost_rtol=COST_ROUNDING,
        )
        self.results["onnx"] = {
            "passed": found.passed,
            "output_error": found.output_error,
            "reasons": found.reasons,
        }
        if found.passed:
            self.outcomes.append(f"{ONNX_FILE} is verified.")
        else:
            self._note_failure(f"{ONNX_FILE} FAILED its check. {' '.join(found.reasons)}")

    def _quantise(self) -> None:
        assert self.dense is not None
        say("Quantising")
        draft, shapes = self.output.draft, self.source.dynamic_shapes(self.example)
        table = side_by_side(
            self.dense, draft / ONNX_FILE, self.example, shapes, self.fitted, self.held_out
        )
        varied = self.source.varied_batches(self.held_out)
        check = check_approximation(
            draft / INT8_FILE, self.source.model.float(), self.held_out, varied
        )
        self.results["int8"] = table
        if check.passed:
            self.outcomes.append(f"{INT8_FILE} was compared with the slim model. {check.finding}")
        else:
            self._note_failure(f"{INT8_FILE} FAILED its check, so do not ship it. {check.finding}")

    def _write_report(self) -> None:
        without_nan = json.loads(json.dumps(self.results), parse_constant=lambda _: None)
        (self.output.draft / _REPORT).write_text(json.dumps(without_nan, indent=2), "utf-8")
