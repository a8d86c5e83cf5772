"""Scoring candidates with the user's `evaluate` function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.io.onnx.int8.file import Int8File
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.utils.arguments import as_number, check_choice, check_functions, check_integer

Evaluate = Callable[[nn.Module], Any]
LatencyFn = Callable[[nn.Module], Any]


@dataclass(frozen=True)
class ScoringOptions:
    """What is to ship, and how it is scored and timed.

    Attributes:
        int8: Whether what ships is an int8 ONNX file, and not the model in floating point.
            "auto" leaves that to a search by the verdict.
        timed: Whether the result is timed even if the target does not need that.
        threads: The number of threads on which ONNX Runtime is timed.
        evaluate: Returns a model's score, such as its accuracy. None means that nothing is scored.
        higher_is_better: Whether a higher score is a better one.
        latency_fn: Returns a model's time in seconds. None leaves any timing to ONNX Runtime.
    """

    int8: bool | Literal["auto"] = False
    timed: bool = False
    threads: int = 1
    evaluate: Evaluate | None = None
    higher_is_better: bool = True
    latency_fn: LatencyFn | None = None

    def __post_init__(self) -> None:
        check_choice("int8", self.int8, (True, False, "auto"))
        check_choice("timed", self.timed, (True, False))
        check_integer("threads", self.threads, 1)
        check_functions(evaluate=self.evaluate, latency_fn=self.latency_fn)
        check_choice("higher_is_better", self.higher_is_better, (True, False))


class Scorer:
    """A caller of the user's `evaluate` on candidates. All ranks use the first rank's scores.

    Attributes:
        dense_score: The dense model's score, or None without `evaluate`. It is computed at once,
            so that a fault in `evaluate` shows before the search.
    """

    def __init__(self, student: Student, processes: Processes, options: ScoringOptions) -> None:
        self._student = student
        self._processes = processes
        self._options = options
        self.dense_score = self._evaluate(student.original)

    def score(self, candidate: Candidate) -> Candidate:
        """Return a copy of `candidate` with its score, which is None without `evaluate`."""
        return replace(candidate, score=self._evaluate(candidate.state, candidate.file))

    def drop_from_dense(self, candidate: Candidate) -> float:
        """Return how much worse a scored candidate is than the dense model (negative if better)."""
        assert candidate.score is not None and self.dense_score is not None
        sign = 1 if self._options.higher_is_better else -1
        return sign * (self.dense_score - candidate.score)

    def _evaluate(self, state: Snapshot, file: Int8File | None = None) -> float | None:
        """Return the score of the model in `state`, or of its `file`. It is None if not wanted."""
        if self._options.evaluate is None:
            return None
        with tentatively(self._student.model):
            state.restore()
            with self._student.transaction.lending_model() as model:
                score = as_number(
                    "evaluate", self._options.evaluate(file.open() if file else model)
                )
        return self._processes.gather(score)[0]
