"""The search for the fastest model whose verdict is at least as good as a given grade."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tp_mtlasso.calibration.progress import report_line
from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.judging import Judgement
from tp_mtlasso.compression.reconstruction.candidates import Candidate, Trial
from tp_mtlasso.compression.recovery.distillation import Goal
from tp_mtlasso.compression.search.allocation import Path
from tp_mtlasso.compression.search.depth import RESOLUTION, DepthGuide, Outcome, find_bracket
from tp_mtlasso.compression.search.search import Search
from tp_mtlasso.compression.search.speed import SpeedSearch
from tp_mtlasso.compression.search.tuning import TUNING
from tp_mtlasso.compression.search.widths import Limits
from tp_mtlasso.compression.shipping import MIN_GAIN
from tp_mtlasso.errors import InfeasibleError, ModelError
from tp_mtlasso.model.metrics.criterion import Quality
from tp_mtlasso.structure.size import Widths
from tp_mtlasso.utils.interruption.safeguard import SAFEGUARD

_NOT_RECOVERED = (
    "Recovery was not run, because the search found no deeper cut that it could be expected to "
    "bring back."
)


class _Miss(NamedTuple):
    """A cut that did not pass, as it was before int8, and its strain."""

    candidate: Candidate
    strain: float


class QualitySearch:
    """A search that tries int8 alone, and then cuts as deep as the grade allows.

    Each candidate is made as it would ship, and then timed and judged. Its *strain* is the share of
    the grade's allowance that it uses, so it passes with a strain of at most 1.
    """

    def __init__(self, context: Context, limits: Limits, quality: Quality) -> None:
        self._context, self._shipper = context, context.shipper
        self._limits, self._quality = limits, quality
        self._trials: list[Trial] = []
        self._best: Candidate | None = None  # This is the fastest candidate that has passed.
        self._nearest_miss: _Miss | None = None  # It is kept so that recovery can start from it.
        self._int8_strain = 0.0  # Int8 adds about this much to the strain of any candidate.
        self._recovery_gains = True  # If it did not, the plain cuts have shown all there is.

    def find_fastest(self) -> Candidate:
        """Return the fastest candidate that passes, with a record of all that were tried.

        Raises:
            InfeasibleError: Fixed ratios, or int8 where it is required, already miss the grade.
        """
        uncut, strain = self._try_uncut()
        self._best = None if self._limits.ratios else uncut
        self._int8_strain = strain
        if strain < TUNING.max_uncut_strain or self._limits.ratios:
            self._try_cuts(uncut)
        if self._best is uncut and uncut.file is not None:
            self._try_faster_int8(uncut, strain)
        if (best := self._best) is None:
            raise InfeasibleError(
                f"The layers that have ratios of their own keep the model from being "
                f"{self._quality}. Lower those ratios."
            )
        if (best.speedup or 1) < MIN_GAIN and best.is_dense:
            best = replace(best, warnings=(*best.warnings, self._explain_no_gain()))
        recoverer, kinds = self._context.recoverer, {trial.kind for trial in self._trials}
        if recoverer and "recovered" not in kinds:
            if recoverer.options.has_set_length:  # The user expects it to run.
                best = replace(best, warnings=(*best.warnings, _NOT_RECOVERED))
            else:
                report_line(_NOT_RECOVERED)
        return replace(best, trials=tuple(self._trials), is_final=True)

    def _try_uncut(self) -> tuple[Candidate, float]:
        """Return the dense model as it would best ship, in int8 if that pays, and its strain."""
        shipper, dense = self._shipper, self._context.reconstructor.dense_candidate()
        limits = list(TUNING.int8_error_limits) if shipper.quantizer else []
        while limits:
            max_error = limits.pop(0)
            uncut = shipper.time(shipper.quantize(dense, max_error=max_error))
            judgement = self._record(uncut, "int8 alone")
            strain = judgement.strain
            if shipper.options.int8 == "auto" and (uncut.speedup or 0) < MIN_GAIN:
                break
            # Each file is more exact than the last, so one that passes needs no margin for luck.
            if strain <= 1 or judgement.has_grade:
                shipper.max_int8_error = max_error
                return uncut, strain
            # Each layer that stays in float32 costs much time, so a near miss is mended gently.
            aimed_error = uncut.distance.signal_error * math.sqrt(TUNING.mended_strain / strain)
            if max_error == math.inf and aimed_error > limits[0]:
                limits.insert(0, aimed_error)
        if shipper.options.int8 is True:
            raise InfeasibleError(
                f"No int8 file of this model is {self._quality}, even with nothing cut. Leave "
                "`int8` out, or pass more calibration data."
            )
        shipper.give_up_int8()
        return replace(dense, speedup=1.0), 0.0

    def _try_faster_int8(self, uncut: Candidate, strain: float) -> None:
        """Spend the allowance that no cut could use on fewer remedies in the int8 file."""
        shipper, error = self._shipper, uncut.distance.signal_error
        assert uncut.file is not None and shipper.quantizer is not None
        is_plain = set(uncut.file.precisions.values()) == {"int8"}
        if is_plain or not 0 < strain < TUNING.max_uncut_strain or self._is_asked_to_stop():
            return
        harmless = error * math.sqrt(TUNING.aimed_strain / strain)
        faster = shipper.quantizer.quantize(
            self._context.reconstructor.dense_candidate(), harmless_error=harmless
        )
        faster = shipper.time(faster)
        if self._record(faster, "int8 alone").strain <= 1 and self._is_worth_more(faster):
            self._best = faster

    def _is_asked_to_stop(self) -> bool:
        """Return whether a signal has told any rank to save what it has."""
        return any(self._context.calibration.processes.gather(SAFEGUARD.stop_requested))

    def _try_cuts(self, uncut: Candidate) -> None:
        """Close in on the deepest cut that passes."""
        speed = SpeedSearch(self._context, self._limits, uncut.speedup)
        search = Search.start(self._context, speed.allowed)
        # No shapes are timed in advance, so this model has the typical cost of each kind of work.
        latency, options = speed.fit_latency_model(), search.options_after_global_ratios()
        guide = DepthGuide(latency, self._int8_strain)

        def build(widths: Widths) -> Candidate:
            miss = self._nearest_miss
            if miss and np.array_equal(miss.candidate.widths(search.student), widths):
                return miss.candidate
            return search.build_candidate(widths)

        def try_at(path: Path, depth: float, *, recovered: bool = False) -> Outcome:
            widths = guide.find_widths(path, depth)
            try:
                strain, speedup = self._try_cut(build(widths), recovered=recovered)
            except InfeasibleError:  # Factors may cost more than the cap allows.
                strain, speedup = math.inf, 1.0
            except ModelError:  # One shape that cannot be exported must not cost a passing model.
                if self._best is None or (self._best.is_dense and self._best.file is None):
                    raise
                strain, speedup = math.inf, 1.0
            return Outcome(path, guide.depth_of(widths), strain, speedup / (uncut.speedup or 1))

        paths = search.list_promising_paths(
            options, latency, lambda widths: guide.depth_of(widths) >= TUNING.first_depth
        )
        depth = guide.guess_first_depth(paths[0], search.predict_error, uncut.distance.error)
        seen = [try_at(paths[0], depth)]
        if seen[0].strain > TUNING.rival_strain or seen[0].gain < MIN_GAIN:
            seen = [min([*seen, *(try_at(path, depth) for path in paths[1:])], key=guide.rate)]
        while (proposal := guide.propose_depth(seen, 1.0)) is not None:
            passing, failing = find_bracket(seen, 1.0)
            is_narrow = failing - passing < TUNING.narrow_bracket
            if len(seen) >= (TUNING.quality_cuts if is_narrow else TUNING.max_quality_cuts):
                break
            seen.append(try_at(seen[0].path, proposal))
        is_within_reach = min(x.strain for x in seen) < TUNING.hopeless_strain
        if self._context.recoverer is not None and is_within_reach:
            self._try_recovered_cuts(guide, seen, partial(try_at, seen[0].path, recovered=True))

    def _try_recovered_cuts(
        self, guide: DepthGuide, plain: list[Outcome], try_at: Callable[[float], Outcome]
    ) -> None:
        """Go beyond the `plain` cuts' limit, as far as recovery proves to bring a model back."""
        if self._best is not None:
            SAFEGUARD.protect()  # From here on, the command has a model to save.
        passing, _ = find_bracket(plain, 1.0)
        # A near miss has been refitted already, and is the cut that recovery is likeliest to save.
        depths = (x.depth for x in plain if 1 < x.strain <= TUNING.recoverable_strain)
        depth = min((x for x in depths if x > passing + RESOLUTION), default=None)
        depth = depth or guide.propose_depth(plain, TUNING.recoverable_strain)
        seen: list[Outcome] = []
        while depth is not None and depth > passing + RESOLUTION:
            seen.append(try_at(depth))
            is_over = len(seen) == TUNING.recovered_cuts or not self._recovery_gains
            if self._is_asked_to_stop() or is_over:
                break
            depth = guide.propose_depth(seen, 1.0)

    def _try_cut(self, candidate: Candidate, *, recovered: bool) -> tuple[float, float]:
        """Finish `candidate`, keep it if it is the best so far, and return strain and speed-up."""
        if recovered:
            before = candidate.distance.signal_error
            assert self._context.recoverer is not None
            goal = Goal(self._quality, max(1 - self._int8_strain, 0))
            candidate = self._context.recoverer.recover(candidate, 1 / TUNING.recovered_cuts, goal)
            self._recovery_gains = candidate.distance.signal_error < before
        finished = self._shipper.time(self._shipper.quantize(candidate))
        strain = self._record(finished, "recovered" if recovered else "cut").strain
        if strain <= 1 and self._is_worth_more(finished):
            self._best = finished
        nearest = self._nearest_miss.strain if self._nearest_miss else math.inf
        if self._context.recoverer is not None and not recovered and 1 < strain < nearest:
            self._nearest_miss = _Miss(candidate, strain)
        return strain, finished.speedup or 1.0

    def _is_worth_more(self, candidate: Candidate) -> bool:
        """Return whether `candidate` is measurably faster than the best that has passed."""
        if self._best is None:
            return True
        margin = MIN_GAIN if self._best.is_dense else 1.0
        return (candidate.speedup or 0) > margin * (self._best.speedup or 1)

    def _record(self, candidate: Candidate, kind: str) -> Judgement:
        """Judge a timed candidate on the validation samples, and note that for the report."""
        judgement = self._context.judge.try_out(candidate, kind, self._quality)
        self._trials.append(judgement.trial)
        return judgement

    def _explain_no_gain(self) -> str:
        """Return the warning for a search in which nothing helped."""
        return (
            f"Nothing that was tried is both faster and {self._quality}, so the model is "
            "unchanged. Pass more calibration data, or allow more loss with `quality='changed'`."
        )
