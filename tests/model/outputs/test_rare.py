"""A classifier with a dominant class is also judged by its rare answers."""

import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn

import tp_mtlasso as mtl
from tests.networks import measure_of, mlp, prune
from tests.stock import noise
from tp_mtlasso.compression.report.verdict import Verdict
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.comparison.agreement import Agreement
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.registry import find_task_doubts
from tp_mtlasso.model.tasks.schema import OutputSchema

# Each gives a task's outputs for the margins by which the positive answer wins.
CLASSIFIERS = {
    "two logits": ("classes", lambda z: torch.stack([-z, z], 1)),
    "rare first class": ("classes", lambda z: torch.stack([z, -z], 1)),
    "one logit": ("classes", lambda z: z[:, None]),
    "one probability": ("classes", torch.sigmoid),
    "labels": ("multilabel", lambda z: torch.stack([z, -z.abs()], 1)),
    "rare absence of a label": ("multilabel", lambda z: -z),
}


def judge(samples, positives, lost, classifier="two logits"):
    """Return the verdict on a slim model that misses `lost` of the positives by a near tie."""
    stated, finish = CLASSIFIERS[classifier]
    dense = -1 - 5 * noise(samples).abs()
    dense[:positives] *= -1
    dense[:lost] = 0.01
    slim = dense.clone()
    slim[:lost] = -0.01
    task = OutputSchema.of(Runner(nn.Identity(), lambda _, z: finish(z)), dense, Padding(), stated)
    error, agreement = OutputError(task), Agreement(task, "")
    for measured in (error, agreement):
        measured.add(finish(slim), finish(dense), dense)
    measures = agreement.measures(error.distance(), lambda part: [part])
    doubts = find_task_doubts(measures)
    return Verdict.of(stated, measures, 0.0, samples, held_out=True, untried=(), doubts=doubts)


@pytest.mark.parametrize("classifier", [name for name in CLASSIFIERS if name != "one probability"])
def test_losing_most_of_two_percent_of_positives_is_damage(classifier):
    verdict = judge(2000, 40, 30, classifier)
    assert (verdict.grade, verdict.doubts) == ("damaged", ())
    assert verdict.measures[0].value == pytest.approx(2 * 10 / (10 + 40))
    assert "rare answers with an F1 of 0.400" in verdict.finding()


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_keeping_nearly_all_of_many_positives_is_close(classifier):
    verdict = judge(2000, 40, 1, classifier)
    assert verdict.grade == "close"
    assert measure_of(verdict, "rare").value == pytest.approx(2 * 39 / (39 + 40))


@pytest.mark.parametrize("positives", [0, 1, 5])
def test_too_few_positives_leave_a_doubt(positives):
    verdict = judge(300, positives, 0)
    assert verdict.grade == "changed" and "rare answers" in verdict.doubts[0]


@pytest.mark.parametrize(("positives", "lost"), [(1, 1), (2, 2), (3, 2), (6, 2)])
def test_two_near_ties_are_no_damage(positives, lost):
    assert judge(300, positives, lost).grade == "changed"


@pytest.mark.parametrize(("samples", "positives"), [(300, 150), (300, 45), (10, 0)])
def test_a_classifier_that_is_not_plainly_skewed_has_no_measure_of_rare_answers(samples, positives):
    verdict = judge(samples, positives, positives // 10 // 2)
    assert verdict.grade == "close" and [m.name for m in verdict.measures] == ["loss", "agreement"]


def test_a_lone_logit_is_not_centred_to_nothing():
    run = Runner(mlp(6, 8, 1), lambda model, x: {"logits": model(x)})
    assert not OutputSchema.of(run, noise(16, 6), Padding(), "classes").describe("logits").centred


@torch.no_grad()
def test_a_pruned_fraud_detector_is_graded_by_the_f1_of_its_alarms():
    dense, (x, unseen) = mlp(16, 64, 2), noise(2, 2000, 16)
    dense[-1].bias[0] += dense(x).diff().quantile(0.98)
    with pytest.warns(mtl.MTLassoWarning, match="badly damaged"):
        slim, report = prune(dense, x, validation=unseen, pruning_ratio=0.95, task="classes")
    rare, _, agreement = report.verdict.measures
    assert rare.value == pytest.approx(f1_score(dense(unseen).argmax(1), slim(unseen).argmax(1)))
    assert (rare.name, report.verdict.grade) == ("rare", "damaged") and agreement.value > 0.97
