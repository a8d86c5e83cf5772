"""The choice of one option for each layer, against brute force."""

import itertools
import math
import random

import pytest

from tp_mtlasso.numerics.quantization.trade_off import Option, Preference, choose_options


def draw_layers(seed):
    draw = random.Random(seed)
    return [
        [Option(draw.uniform(1, 2), 0.01 * draw.random() ** 3) for _ in range(3)]
        + [Option(draw.uniform(2, 4), 0.0)]
        for _ in range(5)
    ]


def add_up(options):
    return sum(x.seconds for x in options), math.sqrt(sum(x.squared_error for x in options))


def choose(layers, preference):
    indices = choose_options(layers, preference)
    return add_up([options[i] for options, i in zip(layers, indices, strict=True)])


@pytest.mark.parametrize("price", [0.0, 1.5, 6.0, 24.0])
def test_the_choice_is_the_best_of_all_combinations(price):
    for layers in map(draw_layers, range(10)):
        totals = map(add_up, itertools.product(*layers))
        best = min(totals, key=lambda total: math.log(total[0]) + price * total[1])
        assert choose(layers, Preference(price, 0.0)) == pytest.approx(best)


@pytest.mark.parametrize("limit", [0.0, 0.02, 0.05])
def test_a_limit_on_the_error_is_met_and_nothing_is_both_faster_and_better(limit):
    for layers in map(draw_layers, range(10)):
        seconds, error = choose(layers, Preference(0.0, 0.0, max_error=limit))
        assert error <= limit
        totals = map(add_up, itertools.product(*layers))
        assert not any(time < seconds and other <= error for time, other in totals)


def test_no_time_is_spent_on_a_negligible_error():
    layers = [[Option(1.0, 0.02**2), Option(1.01, 0.0)]]
    assert choose_options(layers, Preference(24.0, 0.03)) == [0]
    assert choose_options(layers, Preference(24.0, 0.0)) == [1]


def test_an_error_that_the_model_has_anyway_makes_remedies_worth_less():
    layers = [[Option(1.0, 0.1**2), Option(1.2, 0.0)]]
    assert choose_options(layers, Preference(4.0, 0.0)) == [1]
    assert choose_options(layers, Preference(4.0, 0.0, other_error=0.4)) == [0]
