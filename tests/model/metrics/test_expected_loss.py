"""The expected loss is checked against true losses, on classifiers whose labels are simulated."""

import pytest
import torch

from tp_mtlasso.model.metrics.expected_loss import EXPECTED_LOSS, LossTally
from tp_mtlasso.model.metrics.intervals import Measure
from tp_mtlasso.model.metrics.tally import OutputPair
from tp_mtlasso.model.outputs.description import OutputRows


def draw(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def estimate(slim, dense, **options):
    tally = LossTally(**options)
    rows = (OutputRows.of(y, -1, None) for y in (slim, dense))
    tally.add(OutputPair(*rows, batch=None, padding=None, fitted=False))
    [measure] = tally.measure(tally.records)
    return measure


def true_loss(slim, dense, truth):
    """The points of accuracy that are lost if the labels are drawn from the logits `truth`."""
    right = (truth.softmax(1).gather(1, y.argmax(1, keepdim=True)).mean() for y in (dense, slim))
    return 100 * float(next(right) - next(right))


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize("overconfidence", [1, 3])
def test_it_is_near_the_true_loss_and_far_below_the_disagreement(classes, overconfidence, request):
    truth = 6 * draw(4000, classes, seed=0)
    dense = overconfidence * truth
    slim = dense + overconfidence * draw(4000, classes, seed=1)
    loss, found = true_loss(slim, dense, truth), estimate(slim, dense).value
    assert 0.8 * loss < found < 0.75 * 100 * (slim.argmax(1) != dense.argmax(1)).float().mean()
    if (classes, overconfidence) == (100, 3):
        reason = "Without labels, nothing shows that this model is right far less often than sure."
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert found < 2.5 * loss


def test_equal_models_and_shifted_logits_lose_nothing():
    dense = 4 * draw(200, 5, seed=0)
    assert estimate(dense, dense) == Measure("loss", 0, 0, 0)
    assert estimate(dense + 7, dense).value < 1e-3


def test_a_model_that_is_sure_of_everything_is_not_flattered():
    labels = torch.arange(400) % 2
    dense = 30 * torch.eye(2)[labels]
    slim = dense * (0.55 + 0.2 * draw(400, 1, seed=0)).clamp(min=0.01)
    assert slim.argmax(1).equal(labels) and estimate(slim, dense).value > 0.5


def test_one_score_and_probabilities_count_like_two_logits():
    dense = 3 * draw(500, 1, seed=0)
    slim = dense + 0.5 * draw(500, 1, seed=1)
    expected = estimate(*(torch.cat([y, 0 * y], 1) for y in (slim, dense))).value
    assert estimate(slim, dense).value == pytest.approx(expected, rel=1e-3)
    found = estimate(slim.sigmoid(), dense.sigmoid(), probabilities=True)
    assert found.value == pytest.approx(expected, rel=1e-2)


def test_a_small_loss_is_not_close_while_its_interval_reaches_two_points():
    grades = [EXPECTED_LOSS.severity(Measure("loss", 0.8, 0, high)) for high in (1.9, 2.1)]
    assert grades == [0, 1]


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.parametrize("scale", [0.2, 0.01])
def test_small_logits_do_not_make_every_flip_look_like_a_near_tie(classes, scale):
    dense = 6 * draw(4000, classes, seed=0)
    slim = dense + 2 * draw(4000, classes, seed=1)
    # A model that is graded close, at one point, must not truly have lost more than two.
    assert estimate(scale * slim, scale * dense).value > 0.5 * true_loss(slim, dense, dense)
