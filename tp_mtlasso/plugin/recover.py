"""Recovery on its own, for a model from any pruner."""

from dataclasses import replace
from typing import Any, Unpack

from torch import nn

from tp_mtlasso.config import SETTINGS, Keywords, Settings
from tp_mtlasso.graph.structure import Scope
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.pipeline import prepare
from tp_mtlasso.plugin.pairs import about_dense, check_outputs, check_pair, without_nothing_to_prune
from tp_mtlasso.plugin.reading import read_data
from tp_mtlasso.reconstruction.candidates import Candidate, measure_candidate
from tp_mtlasso.reconstruction.sweep import SweepResult
from tp_mtlasso.recovery.augmentation import Augment
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.report.summary import summarise
from tp_mtlasso.report.warnings import warn_of
from tp_mtlasso.utils.arguments import check_integer, check_known

_REFUSED = dict.fromkeys(("selection", "solver", "rank_rtol", "repair"), "`recover` only trains")


def recover(
    slim: nn.Module,
    dense: nn.Module,
    calibration: Any,
    *,
    steps: int | None = None,
    augment: Augment = None,
    example_inputs: Any = None,
    **keywords: Unpack[Keywords],
) -> PruningReport:
    """Distil `dense` into `slim`, in place, with no labels.

    `slim` never comes out worse on the samples set aside, and stays as it was if anything goes
    wrong. No width changes, sparse weights keep their zeros, and `dense` stays as it is. Frozen
    layers stay too, unless all of `slim` is frozen.

    Args:
        calibration: inputs like those that the model will see.
        steps: of training. By default they follow from the sizes of the model and the data.
        augment: a function of a batch, or False, in place of the default augmentation.
        example_inputs: by default, what `forward` requires of the first batch.
    """
    check_known(keywords, ["steps", "augment", "example_inputs", *SETTINGS], _REFUSED)
    if steps is not None:
        check_integer("steps", steps, 1)
    settings = Settings.from_keywords(**keywords, recover=steps or True, augment=augment)
    check_pair(slim, dense)
    data = read_data(dense, example_inputs, calibration, settings, guess=True)
    run, scope = Runner(dense, settings.forward_fn), Scope(decayed=settings.decayed)
    with tentatively(dense), transaction(dense) as dense_edit, transaction(slim) as edit:
        check_outputs(Runner(slim, settings.forward_fn), run, data.example)
        teacher = Teacher.of(run, settings.decayed)
        context = prepare(edit, teacher, data, scope, settings)
        student, calibrated = context.student, context.calibration
        assert context.recoverer is not None
        start = Candidate(Snapshot(slim), student.layers, SweepResult(), student.cost())
        best = context.recoverer.recover(measure_candidate(start, student, context.validation))
        best.commit()
        report = summarise(best, context)
        report = replace(report, layers=(), skipped={}, warnings=without_nothing_to_prune(report))
        probe = calibrated.samples.probe
        report = about_dense(report, run, dense_edit.frozen, scope, data.example, probe)
        warn_of(report, stacklevel=2)
    return report
