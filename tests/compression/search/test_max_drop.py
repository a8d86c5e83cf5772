import copy
import math

import pytest
import torch

import tp_mtlasso as mtl
from tests.networks import digits, error, parameters, prune, same_state, trained_mlp
from tests.trust.witness import everything_about

X, UNSEEN = digits()


def closeness(model):
    return -error(model, trained_mlp(), UNSEEN)


@pytest.mark.parametrize("recover", [False, 20])
def test_the_model_is_the_cheapest_that_was_scored_within_the_drop(recover):
    def evaluate(model):
        seen.append((copy.deepcopy(model), closeness(model)))
        return seen[-1][1]

    seen = []
    slim, report = prune(trained_mlp(), X, max_drop=0.05, evaluate=evaluate, recover=recover)
    assert 3 < len(seen) <= 10
    assert same_state(slim, min((m for m, score in seen if score >= -0.05), key=parameters))
    assert (report.score_before, report.score_after) == (0, closeness(slim))
    assert -0.05 <= report.score_after < -0.04


def test_a_loss_may_rise_by_the_drop():
    keywords = {"evaluate": lambda m: torch.tensor(-closeness(m)), "higher_is_better": False}
    assert 0.04 < prune(trained_mlp(), X, max_drop=0.05, **keywords)[1].score_after <= 0.05


@pytest.mark.parametrize("slim_score", [-1, math.nan])
def test_if_nothing_can_go_it_says_so_and_changes_nothing(slim_score):
    def evaluate(model):
        return 0 if parameters(model) == parameters(trained_mlp()) else slim_score

    with pytest.warns(mtl.MTLassoWarning, match="Nothing can go"):
        slim, report = prune(trained_mlp(), X, max_drop=0.5, evaluate=evaluate, recover=2)
    assert same_state(slim, trained_mlp()) and report.score_after == 0


def test_a_function_that_trains_or_casts_the_model_changes_nothing():
    def meddling(model):
        score = closeness(model)
        model.train().double()[0].weight.data.zero_()
        return score

    slim, _ = prune(trained_mlp(), X, max_drop=0.05, evaluate=meddling)
    assert same_state(slim, prune(trained_mlp(), X, max_drop=0.05, evaluate=closeness)[0])
    assert not slim.training


def test_a_function_that_raises_loses_nothing():
    scores, before = iter([1.0, 1.0]), everything_about(model := trained_mlp())
    keywords = {"max_drop": 0.1, "evaluate": lambda _: 1 / next(scores, 0)}
    with pytest.raises(ZeroDivisionError):
        mtl.MultiTaskLassoPruner(model, X[:1], calibration=X, **keywords).step()
    assert everything_about(model) == before


def test_any_target_reports_the_scores():
    slim, report = prune(trained_mlp(), X, pruning_ratio=0.5, evaluate=closeness)
    assert (report.score_before, report.score_after) == (0, closeness(slim))


def test_a_score_that_never_falls_is_warned_of():
    with pytest.warns(mtl.MTLassoWarning, match="Check `higher_is_better`"):
        prune(trained_mlp(), X, max_drop=0.05, evaluate=lambda model: -closeness(model))
