"""The lasso keeps between r_Φ and r_Φ·r_Ψ neurons: section 7.2 and Figures 3 to 5 of the paper.

    python examples/sparsity_bound.py [--quick] [--figure PATH]

Each trial draws Gaussian features, N samples of K neurons, and D targets that they can reproduce,
and solves the equality problem. CVXPY solves the first trials of each setting again.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import cvxpy as cp
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import tp_mtlasso as mtl

TIE = 1e-8  # costs closer than this share count as equal


@dataclass(frozen=True)
class Setting:
    tasks: int
    samples: int
    neurons: int
    rank: int  # r_Φ
    trials: int = 100
    exhaustive: bool = False

    @property
    def bound(self) -> int:
        return self.rank * min(self.rank, self.tasks)

    def __str__(self) -> str:
        return f"D={self.tasks} N={self.samples} K={self.neurons} r_Φ={self.rank}"


FIGURES = {
    "Figure 3": [Setting(10, n, 500, rank=n) for n in (10, 20, 30, 40)],
    "Figure 4": [Setting(10, 20, 200, rank) for rank in (2, 5, 10, 20)],
    "Figure 5": [Setting(2, 3, k, rank=3, trials=1000, exhaustive=True) for k in range(7, 12)],
}


@dataclass(frozen=True)
class Result:
    counts: np.ndarray  # the nonzero columns in each trial
    beaten: int  # the trials in which the search found fewer than the solver
    cvxpy_counts: np.ndarray  # of the first trials
    cvxpy_difference: float  # the largest, relative, between its cost and the solver's


def draw_problem(setting: Setting, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    features = random.standard_normal((setting.rank, setting.neurons))
    targets = random.standard_normal((setting.rank, setting.tasks))
    if setting.rank == setting.samples:
        return features, targets
    mixing = random.standard_normal((setting.samples, setting.rank))
    return mixing @ features, mixing @ targets


def sparsest(features: np.ndarray, targets: np.ndarray, solution: mtl.Solution) -> int:
    """The size of the smallest support that is as cheap as `solution`, by trying all smaller ones.

    Any matrix Λ proves that a support S costs at least ⟨Λ, targets⟩ / max over S of ‖Λᵀxₖ‖.
    Reweighted least squares finds such proofs for all supports at once. The few that it cannot
    rule out are solved.
    """
    samples, neurons = features.shape
    limit = (1 + TIE) * solution.objective
    supports = smaller_supports(neurons, len(solution.support))
    outer = np.einsum("ik,jk->kij", features, features).reshape(neurons, -1)
    norms = supports.astype(float)
    for _ in range(200):
        if not len(supports):
            break
        grams = (norms @ outer).reshape(-1, samples, samples) + 1e-9 * np.eye(samples)
        duals = np.linalg.solve(grams, targets)
        pulls = np.linalg.norm(features.T @ duals, axis=2) * supports
        open_ = (duals * targets).sum((1, 2)) <= limit * pulls.max(1)
        supports, norms = supports[open_], (norms * pulls)[open_]
    for support in supports:
        if mtl.solve(features[:, support], targets, 0, tol=TIE).objective <= limit:
            return int(support.sum())
    return len(solution.support)


@cache
def smaller_supports(neurons: int, size: int) -> np.ndarray:
    """Masks with at least one neuron and fewer than `size`, the smallest first."""
    masks = sorted(product((False, True), repeat=neurons), key=sum)
    return np.array([mask for mask in masks if 0 < sum(mask) < size])


def solve_with_cvxpy(features: np.ndarray, targets: np.ndarray) -> tuple[int, float]:
    """The count and the cost. An interior point has no exact zeros, so small columns are cut."""
    weights = cp.Variable((features.shape[1], targets.shape[1]))
    cost = cp.sum(cp.norm(weights, axis=1))
    cp.Problem(cp.Minimize(cost), [features @ weights == targets]).solve(cp.CLARABEL)
    norms = np.linalg.norm(weights.value, axis=1)
    return int((norms > 1e-5 * norms.max()).sum()), float(cost.value)


def run(setting: Setting, trials: int, checked: int) -> Result:
    random = np.random.default_rng([setting.samples, setting.neurons, setting.rank])
    counts, beaten, cvxpy_counts, differences = [], 0, [], []
    for trial in range(trials):
        features, targets = draw_problem(setting, random)
        solution = mtl.solve(features, targets, 0, tol=TIE)
        found = len(solution.support)
        counts.append(sparsest(features, targets, solution) if setting.exhaustive else found)
        beaten += counts[-1] < found
        if trial < checked:
            count, cost = solve_with_cvxpy(features, targets)
            cvxpy_counts.append(count)
            differences.append(abs(cost / solution.objective - 1))
    return Result(np.array(counts), beaten, np.array(cvxpy_counts), max(differences))


def draw(results: dict[Setting, Result], path: Path) -> None:
    figure = Figure((11, 6), layout="constrained")
    for row, (name, settings) in zip(figure.subfigures(3), FIGURES.items(), strict=True):
        settings = [setting for setting in settings if setting in results]
        row.supylabel(f"{name}: trials", fontsize="medium")
        for axes, s in zip(row.subplots(1, len(settings), squeeze=False)[0], settings, strict=True):
            axes.axvspan(s.rank - 0.5, s.bound + 0.5, color="#dddddd")
            axes.bar(*np.unique(results[s].counts, return_counts=True), 1, color="#0072b2")
            axes.set_title(str(s), fontsize="medium")
            axes.set(xlabel="nonzero columns", xlim=(0, 1.08 * s.bound + 1))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=8, steps=[1, 2, 5, 10]))
    figure.savefig(path, dpi=80)


def main(arguments: Sequence[str] | None = None) -> dict[Setting, Result]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="the smaller settings, few trials")
    parser.add_argument("--figure", type=Path, default=Path("sparsity_bound.png"))
    options = parser.parse_args(arguments)
    results = {}
    print(f"{'':24}trials   bound  least  median  most  beaten  CVXPY: cost within, counts (ours)")
    for settings in FIGURES.values():
        for s in settings[:2] if options.quick else settings:
            r = results[s] = run(s, s.trials // 40, 1) if options.quick else run(s, s.trials, 3)
            print(
                f"{s!s:24}{len(r.counts):6}{f'{s.rank}-{s.bound}':>8}{r.counts.min():7}"
                f"{np.median(r.counts):8g}{r.counts.max():6}{r.beaten if s.exhaustive else '':8}  "
                f"{r.cvxpy_difference:.0e}, {r.cvxpy_counts} ({r.counts[: len(r.cvxpy_counts)]})"
            )
    draw(results, options.figure)
    return results


if __name__ == "__main__":
    main()
