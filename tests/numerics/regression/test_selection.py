"""The tableau, the path and the selector, against least squares solved afresh."""

import itertools
import operator

import pytest
import torch

from tp_mtlasso.numerics.regression.greedy import Tableau
from tp_mtlasso.numerics.regression.least_squares import LeastSquares
from tp_mtlasso.numerics.regression.path import lasso_path
from tp_mtlasso.numerics.regression.selection import Selector


def term(width, block=1, tasks=3):
    size = width * block
    x = (torch.randn(6 * size, 5) @ torch.randn(5, size)).relu().double()
    weights = torch.randn(size, tasks).double()
    gram = x.T @ x / len(x) + 1e-3 * torch.eye(size)
    return LeastSquares(gram, gram @ weights)


def loss(terms, width, kept):
    def explained(term, neurons):
        rows = torch.arange(len(term.gram)).view(width, -1)[list(neurons)].flatten()
        return (
            torch.linalg.solve(term.gram[rows][:, rows], term.cross[rows]) * term.cross[rows]
        ).sum()

    return float(sum(explained(t, range(width)) - explained(t, map(int, kept)) for t in terms))


@pytest.mark.parametrize("blocks", [(1,), (4,), (1, 3)])
def test_each_drop_is_the_cheapest_and_costs_what_the_tableau_says(blocks):
    terms, alive = [term(10, block) for block in blocks], set(range(10))
    order, rises = Tableau.from_terms(terms, 10, torch.arange(10)).eliminate(torch.arange(10))
    for neuron, total in zip(order.tolist(), rises.cumsum(0).tolist(), strict=True):
        assert neuron == min(alive, key=lambda k: loss(terms, 10, alive - {k}))
        alive.remove(neuron)
        assert total == pytest.approx(loss(terms, 10, alive))


@pytest.mark.parametrize("count", [20, 70])
def test_the_tableau_stays_exact_through_batched_moves(count):
    terms = [term(96), term(96, 2)]
    tableau = Tableau.from_terms(terms, 96, torch.arange(0, 96, 2))
    tableau.resize(count)
    before = loss(terms, 96, tableau.support)
    tableau.swap(10)
    assert len(tableau.support) == count
    assert tableau.unexplained() == pytest.approx(loss(terms, 96, tableau.support))
    assert tableau.unexplained() <= before * (1 + 1e-9)
    assert tableau.explained(terms) + tableau.unexplained() == pytest.approx(loss(terms, 96, []))


def test_swaps_get_out_of_a_bad_start():
    terms = [term(12)]
    subsets = sorted(itertools.combinations(range(12), 4), key=lambda kept: loss(terms, 12, kept))
    tableau = Tableau.from_terms(terms, 12, torch.tensor(subsets[-1]))
    tableau.swap(20)
    assert tuple(tableau.support.tolist()) in subsets[:10]


@pytest.mark.parametrize("reweight", [False, True])
def test_the_path_is_nested_certified_and_stops_above_the_floor(reweight):
    path = list(
        lasso_path([term(120)], torch.ones(120), 15, 12, reweight=reweight, solver="newton")
    )
    supports = [set(range(120))] + [set(shortlist.neurons.tolist()) for shortlist in path]
    assert all(after < before for before, after in itertools.pairwise(supports))
    assert 12 <= len(supports[-1]) <= 20
    assert all(shortlist.gap <= 3e-3 for shortlist in path)


def test_reweighting_and_the_polish_each_lower_the_loss():
    problems = [[term(80)] for _ in range(5)]
    lasso, reweighted, polished = (
        sum(loss(p, 80, Selector(method).choose(p, torch.ones(80), 12).kept) for p in problems)
        for method in ("lasso", "reweighted", "polished")
    )
    assert lasso > reweighted > polished


@pytest.mark.parametrize("ordered", [Selector.order, Selector.rough_order])
def test_the_order_has_every_neuron_once_with_its_true_loss(ordered):
    terms = [term(120, 2)]
    order, rises = ordered(Selector(), terms, torch.ones(120))
    assert sorted(order.tolist()) == list(range(120))
    for gone in (5, 60, 119):
        assert rises[:gone].sum().item() == pytest.approx(loss(terms, 120, order[gone:]))


def test_swaps_improve_on_the_plain_drops(monkeypatch):
    def loss(seed):
        generator = torch.Generator().manual_seed(seed)
        x, mixing, weights = (
            torch.randn(*s, generator=generator).double() for s in ((200, 40), (40, 40), (40, 3))
        )
        gram = (x := x @ mixing).T @ x
        term = LeastSquares(gram, gram @ weights)
        kept = Selector().choose([term], torch.ones(40).double(), 10).kept
        return -float((term.cross[kept] * gram[kept][:, kept].inverse().mm(term.cross[kept])).sum())

    swapped = [loss(seed) for seed in range(5)]
    monkeypatch.setattr(Tableau, "swap", lambda *_: None)
    plain = [loss(seed) for seed in range(5)]
    assert all(map(operator.le, swapped, plain)) and swapped != plain


def test_single_precision_sweeps_collinear_features_as_double_does():
    x = (torch.randn(3000, 3) @ torch.randn(3, 900) + 3).relu().double()
    gram = x.T @ x / len(x)
    gram.diagonal().mul_(1.0015)
    cross, kept = gram @ torch.randn(900, 2).double(), torch.arange(450)
    single, double = (
        Tableau.from_terms([LeastSquares(gram.to(dtype), cross.to(dtype))], 900, kept).unexplained()
        for dtype in (torch.float32, torch.float64)
    )
    assert single == pytest.approx(double, rel=0.02)
