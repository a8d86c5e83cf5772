"""Moments, ranks and the refit, against the samples that they stand for."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from tp_mtlasso.numerics.regression import least_squares
from tp_mtlasso.numerics.regression.forms import GramForm, SampleForm
from tp_mtlasso.numerics.regression.least_squares import Regression
from tp_mtlasso.numerics.regression.moments import Accumulator, RegressionRows
from tp_mtlasso.numerics.regression.rank import measure_ranks
from tp_mtlasso.numerics.regression.refit import refit
from tp_mtlasso.numerics.regression.selection import Selector
from tp_mtlasso.numerics.regression.tuning import TUNING


def rows(count, features, outputs=3):
    x = torch.randn(1, count, features).double() + 5
    return RegressionRows(
        x, torch.randn(1, count, outputs).double() - 2, torch.rand(count).double() + 0.1
    )


class Threads:
    """A team of accumulators, each in a thread of its own."""

    def __init__(self, count):
        self.barrier, self.parts = threading.Barrier(count, timeout=60), {}

    def gather_lists(self, items):
        self.parts[threading.get_ident()] = copy.deepcopy(items)
        self.barrier.wait()
        found = [item for _, part in sorted(self.parts.items()) for item in part]
        self.barrier.wait()
        return found

    def sum_in_place(self, part):
        part.copy_(sum(self.gather_lists([part])))


def moments_of(*processes):
    team = Threads(len(processes))

    def accumulate(batches):
        accumulator = Accumulator()
        for batch in batches:
            accumulator.add(batch)
        return accumulator.moments(team)

    with ThreadPoolExecutor(len(processes)) as pool:
        return list(pool.map(accumulate, processes))[-1]


def regression_of(data, prior, *, has_intercept=True, **fields):
    importance = torch.ones(1, 1, prior.shape[2], dtype=torch.float64)
    return Regression(moments_of([data]), prior, has_intercept, importance, **fields)


@pytest.mark.parametrize(
    ("counts", "form"),
    [
        ([[20, 30]], SampleForm),
        ([[20], [], [30]], SampleForm),
        ([[250], [250]], GramForm),
        ([[600, 1, 300]], GramForm),
        ([[600], [], [700, 5], [9]], GramForm),
    ],
)
def test_moments_are_weighted_means_however_the_rows_arrive(counts, form):
    processes = [[rows(count, 400) for count in batches] for batches in counts]
    whole = RegressionRows.concatenate([batch for batches in processes for batch in batches])
    weighted = whole.features.mT * whole.weights / whole.weights.sum()
    moments = moments_of(*processes)
    assert isinstance(moments.centred, form)
    torch.testing.assert_close(moments.about_zero().as_gram().gram, weighted @ whole.features)
    torch.testing.assert_close(moments.about_zero().as_gram().cross, weighted @ whole.targets)


@pytest.mark.parametrize("count", [12, 200])
@pytest.mark.parametrize("has_intercept", [False, True])
@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_the_refit_is_where_the_damped_loss_has_no_gradient(count, has_intercept, ridge):
    data, prior, kept = rows(count, 30), torch.randn(1, 30, 3).double(), torch.arange(4, 24)
    regression = regression_of(data, prior, has_intercept=has_intercept)
    fitted = refit(regression, kept, ridge)
    weights, intercept = fitted.weights.requires_grad_(), fitted.intercept.requires_grad_()
    errors = data.features @ weights + intercept - data.targets
    loss = (data.weights @ errors.square()).sum() / data.weights.sum()
    loss += (
        regression.damping
        * (regression.feature_variance[..., None] * (weights - prior).square()).sum()
    )
    loss += ridge * regression.ridge_unit * (weights.square().sum() + intercept.square().sum())
    loss.backward()
    assert weights.grad[:, kept].abs().max() < 1e-9
    assert (intercept.grad if has_intercept else intercept).abs().max() < 1e-9
    assert weights.count_nonzero() == len(kept) * 3


def test_held_out_rows_raise_the_damping_when_the_targets_are_noisy():
    prior = torch.randn(1, 40, 3).double()
    fit, held_out = (
        replace(data, targets=data.features @ prior + torch.randn_like(data.targets))
        for data in (rows(50, 40), rows(500, 40))
    )
    regression, kept = regression_of(fit, prior, held_out=held_out), torch.arange(40)
    assert refit(regression, kept).error < 0.8 * refit(regression, kept, tune=False).error


def test_heeding_the_relu_gains_most_of_what_a_full_optimisation_gains():
    x, prior = torch.randn(1, 2000, 12).double(), torch.randn(1, 12, 6).double()
    y, kept = x @ prior, torch.arange(10)
    data = RegressionRows(x, y, torch.ones(2000).double(), slack=-y.clamp(max=0))

    def loss(weights, intercept):
        z = x[..., kept] @ weights[:, kept] + intercept
        return torch.where(y > 0, z - y, z.relu()).square().mean()

    plain, heeding = (refit(regression_of(data, prior, relu_rows=r), kept) for r in ((), [data]))
    best = [plain.weights.clone().requires_grad_(), plain.intercept.clone().requires_grad_()]
    optimizer = torch.optim.LBFGS(best, max_iter=50, line_search_fn="strong_wolfe")
    optimizer.step(lambda: (optimizer.zero_grad(), loss(*best).backward(), loss(*best))[-1])
    start = loss(plain.weights, plain.intercept)
    assert start - loss(heeding.weights, heeding.intercept) > 0.8 * (start - loss(*best)) > 0


@pytest.mark.parametrize("count", [25, 300])
@pytest.mark.parametrize("rtol", [0.2, 1e-2, 1e-5])
def test_ranks_are_those_of_the_singular_values(count, rtol):
    x = (torch.randn(count, 20) * torch.logspace(0, -3, 20)).double() @ torch.randn(20, 40).double()
    prior = torch.randn(1, 40, 8).double()
    data = RegressionRows(x[None], x @ prior, torch.ones(count).double())
    expected = tuple(int(torch.linalg.matrix_rank(m, rtol=rtol)) for m in (x, x @ prior[0]))
    assert measure_ranks(regression_of(data, prior), torch.arange(40)[:, None], rtol) == expected


def test_a_choice_among_very_many_features_finds_the_neurons_that_matter(monkeypatch):
    monkeypatch.setattr(least_squares, "TUNING", replace(TUNING, max_selection_features=48))
    x = (torch.randn(1, 60, 12, 3) @ torch.randn(3, 400)).flatten(2)  # 12 neurons of 400 positions
    prior = torch.randn(1, 12, 400, 4) * (torch.arange(12) % 3 == 0).view(12, 1, 1)
    data = RegressionRows(x, x @ prior.flatten(1, 2), torch.ones(60))
    columns = torch.arange(4800).view(12, 400)
    terms = regression_of(data, prior.flatten(1, 2)).selection_problems(columns, columns[:0, 0])
    assert len(terms[0].gram) == 48
    assert Selector("reweighted").choose(terms, torch.ones(12), 4).kept.tolist() == [0, 3, 6, 9]


def test_a_ridge_shrinks_the_weights_however_faint_the_features():
    data, prior = rows(200, 10), torch.randn(1, 10, 3).double()
    faint = replace(data, features=1e-6 * data.features, targets=data.features @ prior)
    assert refit(regression_of(faint, prior), torch.arange(10), 2.0).weights.norm() < prior.norm()


def test_neurons_that_are_nearly_always_silent_have_principal_components(monkeypatch):
    monkeypatch.setattr(least_squares, "TUNING", replace(TUNING, max_selection_features=1024))
    firing = torch.rand(1, 87, 1024, 49) < 0.01 * torch.rand(1024, 1)
    features = (0.03 * torch.randn(firing.shape) * firing).flatten(2)
    prior = torch.randn(1, 1024 * 49, 2)
    regression = regression_of(RegressionRows(features, features @ prior, torch.ones(87)), prior)
    (term,) = regression.selection_problems(torch.arange(1024 * 49).view(1024, 49), torch.arange(0))
    assert term.gram.shape == (1024, 1024)
    assert term.gram.isfinite().all()
