import numpy as np
import pytest


@pytest.fixture(scope="module")
def results(quick, fashion):
    return {penalty: next(iter(runs.values())) for penalty, runs in quick("regularizer").items()}


@pytest.mark.slow
def test_only_the_proximal_step_leaves_exact_zeros(results):
    assert results["weight decay"].nonzero == results["regularize"].nonzero == 128
    assert results["proximal_step"].nonzero < 80


@pytest.mark.slow
def test_the_gradient_lowers_the_variation_norm_more_than_weight_decay(results):
    assert results["regularize"].variation_norm < results["weight decay"].variation_norm


@pytest.mark.slow
def test_every_network_learns_and_survives_the_cut(results):
    for result in results.values():
        dense, slim = result.test[0]
        assert dense > 70 and slim > dense - 1


def test_strengths_are_chosen_without_the_test_set(example):
    script = example("regularizer")

    def result(held_out, test):
        return script.Result(None, None, np.array([held_out]), np.array([test]))

    strengths, tests = script.best({0.1: result([9, 1], [2, 8]), 0.2: result([1, 9], [7, 3])})
    assert strengths.tolist() == [0.1, 0.2] and tests.tolist() == [[2], [3]]
