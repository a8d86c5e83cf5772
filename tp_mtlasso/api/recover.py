"""The public `recover` function, which distils a dense model into a slim one from any pruner."""

from dataclasses import replace
from typing import Any, Unpack

from torch import nn

from tp_mtlasso.api.pairs import (
    add_dense_figures,
    check_outputs,
    check_pair,
    drop_nothing_to_prune_warning,
)
from tp_mtlasso.api.reading import read_data
from tp_mtlasso.compression.reconstruction.candidates import Candidate, measure_candidate
from tp_mtlasso.compression.reconstruction.sweep import SweepResult
from tp_mtlasso.compression.recovery.augmentation import Augment
from tp_mtlasso.compression.report.report import PruningReport
from tp_mtlasso.compression.report.summary import summarise
from tp_mtlasso.compression.report.warnings import issue_warnings
from tp_mtlasso.config import SETTINGS, Keywords, Settings
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import Snapshot, tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.pipeline import prepare
from tp_mtlasso.structure.graph.structure import Scope
from tp_mtlasso.utils.arguments import check_integer, check_known

_REFUSED_KEYWORDS = dict.fromkeys(
    ("selection", "solver", "rank_rtol", "repair"), "`recover` only trains"
)


def recover(
    slim: nn.Module,
    dense: nn.Module,
    calibration: Any,
    *,
    steps: int | None = None,
    minutes: float | None = None,
    augment: Augment = None,
    example_inputs: Any = None,
    **keywords: Unpack[Keywords],
) -> PruningReport:
    """Train `slim` in place to reproduce the outputs of `dense`, with no labels.

    `slim` never ends up worse on the held-out samples, and stays as it was if anything goes wrong.
    No width changes, sparse weights keep their zeros, and `dense` is not changed. Frozen layers
    are not trained, unless all of `slim` is frozen.

    Example:
        >>> dense = copy.deepcopy(model)
        >>> pruner.step()  # Any pruner of `model`.
        >>> report = mtl.recover(model, dense, loader, steps=200)

    Args:
        slim: The pruned model, which is the student.
        dense: The model from before pruning, which is the teacher. It must be on the same device
            as `slim`, and share no parameters with it.
        calibration: Inputs like those that the model will see, as a tensor, an array, a `Dataset`
            or an iterable of batches.
        steps: The number of training steps. None chooses it from the sizes of the model and the
            data, and stops early if training does not pay.
        minutes: The time for which to train, in place of `steps`.
        augment: A function that augments a batch. None uses the built-in augmentation, and False
            turns augmentation off.
        example_inputs: What the models are called with. By default, the part of the first batch
            that `forward` requires.
        **keywords: The shared keywords that `MultiTaskLassoPruner` describes, except for
            `selection`, `solver`, `rank_rtol` and `repair`. `validation` cannot be 0.

    Returns:
        A report that compares `slim` with `dense`. Its `recovery` field has the errors from before
        training, and its `layers` field is empty.

    Raises:
        ArgumentError: An argument is unknown or invalid, or the models share parameters or are on
            different devices.
        DataError: The data is empty, not finite, or not what the models take.
        ModelError: A model cannot be traced or run, or the two differ in their output shapes.
        MemoryLimitError: The work or the data does not fit in `memory_limit`.
    """
    check_known(
        keywords, ["steps", "minutes", "augment", "example_inputs", *SETTINGS], _REFUSED_KEYWORDS
    )
    if steps is not None:
        check_integer("steps", steps, 1)
    settings = Settings.from_keywords(
        **keywords, recover=steps or True, minutes=minutes, augment=augment
    )
    check_pair(slim, dense)
    data = read_data(dense, example_inputs, calibration, settings, guess=True)
    run, scope = Runner(dense, settings.forward_fn), Scope(decayed=settings.decayed)
    with (
        tentatively(dense),
        transaction(dense) as dense_transaction,
        transaction(slim) as slim_transaction,
    ):
        check_outputs(Runner(slim, settings.forward_fn), run, data.example)
        teacher = Teacher.of(run, settings.decayed)
        context = prepare(slim_transaction, teacher, data, scope, settings)
        student = context.student
        assert context.recoverer is not None
        start = Candidate(Snapshot(slim), student.layers, SweepResult(), student.cost())
        best = context.recoverer.recover(measure_candidate(start, student, context.validation))
        best.commit()
        report = summarise(best, context)
        report = replace(
            report, layers=(), skipped={}, warnings=drop_nothing_to_prune_warning(report)
        )
        probe = context.calibration.samples.probe
        report = add_dense_figures(
            report, run, dense_transaction.frozen, scope, data.example, probe
        )
        issue_warnings(report, stacklevel=2)
    return report
