from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import tp_mtlasso as mtl


@pytest.fixture(scope="module")
def results(quick):
    return quick("sparsity_bound")


def test_every_count_is_within_the_bounds(results):
    assert len(results) == 6
    for setting, result in results.items():
        assert setting.rank <= result.counts.min() <= result.counts.max() <= setting.bound


def test_the_sparsest_support_depends_on_the_data(results):
    counts = np.concatenate([r.counts for setting, r in results.items() if setting.exhaustive])
    assert {3, 4, 5} <= set(counts)


def test_cvxpy_finds_the_same_costs_and_counts(results):
    for result in results.values():
        assert result.cvxpy_difference < 1e-6
        assert result.cvxpy_counts.tolist() == result.counts[:1].tolist()


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_what_solving_every_support_finds(example, seed):
    random = np.random.default_rng(seed)
    features, targets = random.standard_normal((3, 6)), random.standard_normal((3, 2))
    solution = mtl.solve(features, targets, 0, tol=1e-8)
    expected = next(
        size
        for size in range(3, 7)
        for support in combinations(range(6), size)
        if mtl.solve(features[:, support], targets, 0, tol=1e-8).objective
        <= (1 + 1e-8) * solution.objective
    )
    wasteful = replace(solution, support=np.arange(6))
    assert example("sparsity_bound").sparsest(features, targets, wasteful) == expected < 6
