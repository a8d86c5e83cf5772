import pytest
import torch

from tests.stock import noise
from tp_mtlasso.numerics.regression.low_rank import LowRank, Rank, balanced_factors

X = (noise(400, 36) @ noise(36, 36, seed=1)).double()
GRAM, BEST, IMPORTANCE = (
    X.T @ X / 400,
    noise(36, 6, seed=2).double(),
    noise(6, seed=3).exp().double(),
)


def loss(weights):
    return (((X @ (weights - BEST)).square().mean(0)) * IMPORTANCE).sum()


def solved(taps, rank, rounds=3):
    problem = LowRank.of(GRAM, 1e-9 * GRAM.diagonal(), BEST, IMPORTANCE, taps)
    return problem.solve(problem.spectrum()[1][:, :rank], rounds)


def product(first, second, taps):
    a, b = taps
    parts = first.view(a, -1, first.shape[1]), second.view(b, first.shape[1], -1)
    return torch.einsum("icr,jrd->ijcd", *parts).flatten(0, 2)


def test_a_linear_layer_gets_the_reduced_rank_regression():
    tail = torch.linalg.svdvals(X @ BEST * IMPORTANCE.sqrt())[2:].square().sum() / 400
    assert loss(solved((1, 1), 2)).item() == pytest.approx(tail.item(), rel=1e-3)


def test_a_kernel_comes_near_what_a_general_optimiser_finds():
    factors = [
        f.contiguous().requires_grad_()
        for f in balanced_factors(solved((3, 3), 5, rounds=0), Rank((3, 3), 5))
    ]
    start, optimizer = (
        loss(product(*factors, (3, 3))).item(),
        torch.optim.LBFGS(factors, max_iter=300, line_search_fn="strong_wolfe"),
    )

    def closure():
        optimizer.zero_grad()
        (value := loss(product(*factors, (3, 3)))).backward()
        return value

    optimizer.step(closure)
    best = closure().item()
    assert loss(solved((3, 3), 5)) - best < 0.4 * (start - best)


def test_balanced_factors_cost_twice_the_nuclear_norm():
    first, second = balanced_factors(weights := solved((1, 1), 3), Rank((1, 1), 3))
    assert (first @ second).allclose(weights)
    assert first.norm(dim=0).allclose(second.norm(dim=1))
    assert first.square().sum().allclose(torch.linalg.matrix_norm(weights, "nuc"))
