"""What the command adds to a pruned model's folder: the score, and the fitted samples' hashes."""

from copy import deepcopy
from dataclasses import asdict, dataclass

from torch import nn

from tp_mtlasso.api.delivery import Delivery
from tp_mtlasso.api.file_checks import INT8_FILE, ONNX_FILE
from tp_mtlasso.api.labels.benchmark import Benchmark
from tp_mtlasso.api.labels.fingerprints import FITTED_FILE, FittedSamples
from tp_mtlasso.api.labels.score import Score
from tp_mtlasso.api.pruner import MultiTaskLassoPruner
from tp_mtlasso.cli.advice import rephrase_all
from tp_mtlasso.cli.options import PruneOptions
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.io.onnx.module import OnnxModule
from tp_mtlasso.io.onnx.runtime import Runtime


def choose_file(report: PruningReport) -> str:
    """Return the name of the ONNX file to ship: the int8 one, if there is one that is faster."""
    speedups = [file.speedup for file in report.int8]
    return INT8_FILE if speedups and speedups[-1] > speedups[-2] else ONNX_FILE


@dataclass(kw_only=True)
class CommandDelivery(Delivery):
    """A `Delivery` that also scores the slim model, and writes its report in the command's terms.

    Attributes:
        options: The options of the run.
        record: The samples that the model was fitted on.
        benchmark: The labelled samples that give the reported score, or None without labels.
        score: The slim model's score on those, once it has been measured.
        file_to_ship: The name of the ONNX file to use, once every stage has passed, unless the
            model is damaged.
    """

    options: PruneOptions
    record: FittedSamples
    benchmark: Benchmark | None
    score: Score | None = None
    file_to_ship: str | None = None

    def _run_later_stages(self, pruner: MultiTaskLassoPruner, report: PruningReport) -> None:
        """Export and check the slim model, and then score what is to ship if there are labels."""
        if self.options.int8 and not report.int8:
            self._note_failure(f"{INT8_FILE} could not be made, but the pruned model is kept.")
        super()._run_later_stages(pruner, report)
        if self.benchmark is not None:
            self._attempt("Scoring on the labels", self._score)
        if self.passed and report.verdict is not None and report.verdict.grade != "damaged":
            self.file_to_ship = choose_file(report)

    def _score(self) -> None:
        """Score what is to ship, and fail the run if it is sure to miss `--max-drop`."""
        assert self.benchmark is not None
        self.announce("Scoring the slim model")
        if (path := self.output.draft / INT8_FILE).exists():
            model: nn.Module = OnnxModule(Runtime(path), Signature(self.source.model), self.example)
        else:
            model = deepcopy(self.source.model).to(self.options.device)
        self.score = score = self.benchmark.score(model, self.options.max_drop)
        self.results |= {"score_before": score.before, "score_after": score.after}
        self.results["score"] = asdict(score) | {"meets_max_drop": score.meets_max_drop}
        if score.clearly_misses_max_drop and self.options.fail_on != "never":
            self._note_failure("The slim model misses --max-drop by more than chance can explain.")

    def _write_report(self) -> None:
        """Write the record of the fitted samples, and a report whose advice names flags."""
        self._attempt(f"Writing {FITTED_FILE}", lambda: self.record.write(self.output.draft))
        self.results = rephrase_all({"ship": self.file_to_ship, "score": None} | self.results)
        super()._write_report()
