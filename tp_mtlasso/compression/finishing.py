"""The stages between the search and the report: recovery, int8, timing and scoring."""

from dataclasses import replace

from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import Candidate, measure_candidate
from tp_mtlasso.errors import first_line
from tp_mtlasso.utils.interruption.safeguard import SAFEGUARD


def finish(best: Candidate, context: Context, effort: float = 1.0) -> Candidate:
    """Return `best` distilled, quantised, timed and scored, as far as the user asked for each.

    Work that the search has already done is not repeated. `effort` is the share of the requested
    recovery steps to take.
    """
    shipper = context.shipper
    if context.recoverer is not None and not best.is_final:
        best = recover(best, context, effort)
    best = _quantize_if_possible(best, context)
    if best.file is not None or shipper.options.timed or shipper.options.latency_fn is not None:
        best = shipper.time(best)
    return best if best.score is not None else context.scorer.score(best)


def recover(best: Candidate, context: Context, effort: float = 1.0) -> Candidate:
    """Return `best` after distillation. If it has an int8 file, the result has one as good."""
    assert context.recoverer is not None
    if best.file is None:
        return context.recoverer.recover(best, effort)
    exact = measure_candidate(replace(best, file=None), context.student, context.validation)
    recovered = context.recoverer.recover(exact, effort)
    if recovered.state is not best.state:
        # With the same precisions the new file is as fast as the old, which met the target.
        recovered = context.shipper.quantize(recovered, like=best.file)
        if recovered.error <= best.error:
            return replace(recovered, speedup=best.speedup)
    return replace(best, recovery=recovered.recovery, warnings=recovered.warnings)


def _quantize_if_possible(best: Candidate, context: Context) -> Candidate:
    """Return `best` with any int8 file. The command keeps the float32 model if that fails."""
    try:
        return context.shipper.quantize(best)
    except Exception as error:
        if not SAFEGUARD.is_protecting:
            raise
        failure = f"Int8 failed ({first_line(error)}), so the model is kept in float32."
        return replace(best, warnings=(*best.warnings, failure))
