"""Building the report on a slim model that has been put in place."""

import math
from dataclasses import replace

from tp_mtlasso.compression.context import Context
from tp_mtlasso.compression.reconstruction.candidates import Candidate
from tp_mtlasso.compression.reconstruction.ranks import Ranks
from tp_mtlasso.compression.report.advice import add_advice_on_speed, explain_no_cut
from tp_mtlasso.compression.report.doubts import find_doubts
from tp_mtlasso.compression.report.layers import LayerReport
from tp_mtlasso.compression.report.parts import list_parts
from tp_mtlasso.compression.report.reach import find_unprunable_macs, find_untouched_modules
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.compression.report.warnings import find_warnings
from tp_mtlasso.data.pieces import count_samples
from tp_mtlasso.errors import ModelError
from tp_mtlasso.model.calling import device_of
from tp_mtlasso.model.libraries.torchvision import NOTE, before_postprocessing
from tp_mtlasso.model.outputs.tensors import side_outputs
from tp_mtlasso.model.tasks.registry import find_task_doubts
from tp_mtlasso.structure.graph.layer import HiddenLayer

_CURVE_POINTS = 32  # A layer's error curve is thinned to about this many points.
_TIMED_ON_THE_CPU = (
    "The speed-up was measured in ONNX Runtime on the CPU, and not on the device that the "
    "model was pruned on. To time it there, pass `latency_fn` to the pruner in Python."
)


def summarise(best: Candidate, context: Context) -> PruningReport:
    """Measure and grade the candidate `best`, and return the step's report.

    The student must already have the weights of `best`.

    Raises:
        ModelError: The slim model's output error is not finite.
    """
    if not math.isfinite(best.distance.error):
        raise ModelError(
            "The slim model's output error is not finite, so nothing was changed. Check that the "
            "dense outputs are not all zero. Check any `error_fn` too."
        )
    student, teacher = context.student, context.teacher
    calibration, validation = context.calibration, context.validation
    if best.file is not None:
        validation = validation.of_file(best.file.open())
    samples, distance = calibration.samples, best.distance
    assessment = validation.assess(distance, samples.judged)
    side_distance = (
        validation.measure_distance(samples.measured, side_outputs)
        if validation.unmeasured_outputs
        else assessment.distance
    )
    count = calibration.processes.sum(sum(map(count_samples, samples.judged)))
    verdict = Verdict.of(
        assessment.task_name,
        assessment.measures,
        max(assessment.distance.graded_signal_error, side_distance.graded_signal_error),
        count,
        held_out=samples.validated and not samples.all_copies,
        unseen=samples.has_test and not samples.all_copies,
        doubts=[
            *find_doubts(teacher, calibration, student.example, context.stated_task, count),
            *find_task_doubts(assessment.measures),
            *assessment.doubts,
        ],
        untried=["factorize"]
        * (bool(best.losses) and not student.factorable and not student.intact_reasons)
        + ["recover"] * (context.recoverer is None and bool(best.sweep.choices)),
    )
    if best.is_dense and best.file is not None:
        verdict = replace(verdict, remedies="Nothing was cut, so to do better, leave `int8` out.")
    verdict = add_advice_on_speed(verdict, best, student, assessment.distance)
    is_timed_in_onnx = best.speedup is not None and context.shipper.options.latency_fn is None
    report = PruningReport(
        layers=tuple(
            _build_layer_report(layer, best, context.sweep.ranks) for layer in student.layers
        ),
        skipped=student.skipped
        | {
            name: "; ".join(filter(None, (student.skipped.get(name), reason)))
            for name, reason in student.intact_reasons.items()
        },
        out_of_reach=find_unprunable_macs(student),
        notes=(NOTE,) * (student.run.forward_fn is before_postprocessing)
        + explain_no_cut(best)
        + (_TIMED_ON_THE_CPU,) * (is_timed_in_onnx and device_of(student.model).type != "cpu"),
        ranks={layer.name: rank for layer, rank in best.ranks.items()},
        recovery=best.recovery,
        blocks=tuple(block.name for block in best.blocks),
        speedup=best.speedup,
        timing=context.shipper.describe_timing() if best.speedup is not None else "",
        trials=best.trials,
        parts=tuple(list_parts(best, student)),
        int8=context.shipper.compare_files(best),
        precisions=dict(best.file.precisions) if best.file else {},
        score_before=context.scorer.dense_score,
        score_after=best.score,
        output_error=distance.error,
        fit_error=assessment.fitted.error,
        signal_error=distance.signal_error,
        verdict=verdict,
        cost_before=teacher.cost,
        cost_balanced=teacher.balanced_cost,
        cost_after=best.cost,
        cap_bound=best.cap_bound,
        macs_before=round(student.sizes.macs.total),
        macs_after=round(student.sizes.macs(best.widths(student))),
        params_before=round(student.sizes.parameters.total),
        params_after=sum(parameter.numel() for parameter in student.model.parameters()),
    )
    warnings = find_warnings(
        report, best, student, calibration, validation.unmeasured_outputs, side_distance
    )
    report = replace(report, warnings=tuple(warnings))
    return replace(report, skipped=report.skipped | find_untouched_modules(student, best))


def _build_layer_report(layer: HiddenLayer, best: Candidate, ranks: Ranks) -> LayerReport:
    """Return the report on one hidden layer: its widths, ranks and errors in `best`."""
    choice = best.sweep.choices.get(layer)
    errors = [best.sweep.errors.get(port.name, math.nan) for port in layer.consumers]
    curve = dict(choice.curve) if choice else {}
    if layer in best.losses and (losses := best.losses[layer])[0] > 0:
        curve = dict(enumerate((losses / losses[0]).sqrt().tolist()))
    widths = sorted(curve.keys() - {0})
    shown = sorted({*widths[:: len(widths) // _CURVE_POINTS + 1], *widths[-2:]})
    width = len(choice.kept) if choice else layer.width
    width = 0 if any(block.contains(layer) for block in best.blocks) else width
    rank_features, rank_targets, bound = ranks.of(layer.name)
    return LayerReport(
        name=layer.name,
        width_before=layer.width * layer.unit,
        width_after=width * layer.unit,
        homogeneous=layer.homogeneous,
        heads=layer.heads,
        rank_features=rank_features,
        rank_targets=rank_targets,
        bound=bound,
        error=max((error for error in errors if not math.isnan(error)), default=None),
        gap=choice.gap if choice else None,
        curve=tuple((width * layer.unit, curve[width]) for width in shown),
    )
