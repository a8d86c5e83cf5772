"""A tolerance holds on inputs that the step never saw, or the step says that it may not."""

import functools

import pytest
import torch
from torch import nn

from tests.networks import error, mlp, prune

DRAWS = {
    "normal": lambda n: torch.randn(n, 8),
    "heavy tails": lambda n: torch.randn(n, 8) * torch.randn(n, 1).mul(0.5).exp(),
    "clusters": lambda n: (
        torch.randn(n, 8) / 2 + 3 * torch.eye(8)[torch.rand(n).pow(3).mul(8).long()]
    ),
    "rare columns": lambda n: torch.cat([torch.randn(n, 2), (torch.rand(n, 6) < 0.005) * 8.0], 1),
    "signals": lambda n: torch.randn(n, 2, 4),
}


@functools.cache
def trained(kind):
    torch.manual_seed(0)
    model, wanted = (
        mlp(8, 48, 32, 3, activation=nn.GELU if kind == "clusters" else nn.ReLU),
        torch.randn(8, 3),
    )
    if kind == "signals":
        model = nn.Sequential(
            nn.Conv1d(2, 24, 3, padding=1), nn.ReLU(), nn.Flatten(), mlp(96, 32, 3)
        )
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(200):
        optimizer.zero_grad()
        x = DRAWS[kind](128)
        (model(x) - (x.flatten(1) @ wanted / 2).tanh()).square().mean().backward()
        optimizer.step()
    return model.eval()


def trial(kind, count, tolerance, seed):
    """The error on fresh data as a multiple of the tolerance, and whether the step warned."""
    dense = trained(kind)
    torch.manual_seed(seed)
    slim, report = prune(dense, DRAWS[kind](count), tolerance=tolerance)
    return error(slim, dense, DRAWS[kind](20_000)) / tolerance, bool(report.warnings)


def test_rare_columns_are_warned_of():
    _, report = prune(trained("rare columns"), DRAWS["rare columns"](256), tolerance=0.05)
    assert any("columns that few samples use" in warning for warning in report.warnings)


def test_it_holds_on_combinations_of_rare_columns_that_the_data_lacks():
    dense, x = trained("rare columns"), DRAWS["rare columns"](8192)
    slim, _ = prune(dense, x[(x[:, 2:] > 0).sum(1) < 2], tolerance=0.02)
    assert error(slim, dense, DRAWS["rare columns"](200_000)) < 1.2 * 0.02


def test_ample_data_costs_little_margin_and_no_warning():
    share, warned = trial("normal", 4096, 0.05, seed=0)
    assert 0.8 < share < 1.2 and not warned


@pytest.mark.slow
def test_over_many_trials_it_holds_or_warns_and_seldom_warns_with_ample_data():
    sizes, tolerances = (128, 256, 1024, 4096), (0.02, 0.05, 0.1)
    cases = [(kind, count) for kind in DRAWS for count in sizes] * 5
    mixed = [trial(*case, tolerances[seed % 3], seed) for seed, case in enumerate(cases)]
    ample = [
        trial(kind, 8192, tolerances[seed % 3], seed) for seed, kind in enumerate([*DRAWS] * 20)
    ]
    held = [sum(share <= 1.2 or warned for share, warned in trials) for trials in (mixed, ample)]
    warnings = [sum(warned for _, warned in trials) for trials in (mixed, ample)]
    print(f"held or warned: {held}; warned: {warnings}")
    assert min(held) >= 95 and warnings[1] <= 10
