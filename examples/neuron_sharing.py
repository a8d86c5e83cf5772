"""Weight decay leaves a few neurons that all outputs share: section 7.1 and Figure 2 of the paper.

    python examples/neuron_sharing.py [--quick] [--steps N] [--seed N] [--figure PATH]

Three networks of 150 neurons learn 50 samples of a teacher that has five: with weight decay, with
an ℓ1 penalty, and with neither. The lasso narrows the first, early in training and at the end.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import tp_mtlasso as mtl

WIDTH, RATE = 150, 2e-3
ACTIVE = 1e-3  # the ℓ1 norm of out-weights above which a neuron counts
LAM_RATIO = 1e-4
PENALTIES = ("weight decay", "ℓ1", "no penalty")
LASSO = "weight decay + lasso"


@dataclass(frozen=True)
class Plan:
    steps: int = 2_000_000
    early: tuple[int, ...] = (20_000, 100_000)  # other steps at which to look
    decay: float = 1e-6
    l1: float = 1e-9
    seed: int = 0


# A hundred times the penalties make up for a hundredth of the steps.
QUICK = Plan(steps=20_000, early=(2_000,), decay=1e-4, l1=1e-7)


@dataclass(frozen=True)
class Result:
    """A network's active neurons, each scaled to relu(x·(cos θ, sin θ) + b)."""

    angles: Tensor
    biases: Tensor
    out_weights: Tensor  # neurons × outputs
    unscaled: int  # how many count as active before that scaling
    error: float  # relative, on the 50 samples
    variation_norm: float

    @property
    def active(self) -> int:
        return len(self.angles)

    @property
    def shared(self) -> int:
        """How many neurons every output uses."""
        return int((self.out_weights.abs() > ACTIVE).all(1).sum())


Results = dict[tuple[str, int], Result]  # by penalty and step


def network(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 3, bias=False))


def train(start: nn.Sequential, x: Tensor, y: Tensor, plan: Plan) -> Iterator[np.ndarray]:
    """Full-batch Adam on the mean squared error, from `start`, under each of `PENALTIES`.

    The three networks are one numpy array, since at this size a step of autograd is nearly all
    overhead. Yields it after each step: networks × (in-weights, bias, out-weights) × neurons.
    """
    rows = torch.cat([start[0].weight.T, start[0].bias[None], start[2].weight]).detach().numpy()
    weights = np.stack([rows] * len(PENALTIES))
    inputs, targets = np.c_[x.numpy(), np.ones(len(x), rows.dtype)], y.numpy()
    gradient, mean, square = np.zeros((3, *weights.shape), rows.dtype)
    inward, outward, zeros = weights[:, :3], weights[:, 3:], np.zeros((len(x), WIDTH), rows.dtype)
    for step in range(1, plan.steps + 1):
        hidden = inputs @ inward
        np.maximum(hidden, zeros, out=hidden)
        residual = (hidden @ outward.mT - targets) * (2 / targets.size)
        np.matmul(residual.mT, hidden, out=gradient[:, 3:])
        backward = residual @ outward
        backward *= hidden > 0
        np.matmul(inputs.T, backward, out=gradient[:, :3])
        gradient[0] += plan.decay * weights[0]
        gradient[1] += plan.l1 * np.sign(weights[1])
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient * gradient - square)
        scale = np.sqrt(square / (1 - 0.999**step)) + 1e-8
        weights -= RATE / (1 - 0.9**step) * mean / scale
        yield weights


def as_network(rows: np.ndarray) -> nn.Sequential:
    model, weights = network(rows.shape[1]), torch.tensor(rows)
    model.load_state_dict(
        {"0.weight": weights[:2].T, "0.bias": weights[2], "2.weight": weights[3:]}
    )
    return model


@torch.no_grad()
def describe(model: nn.Sequential, x: Tensor, y: Tensor) -> Result:
    lengths = model[0].weight.norm(dim=1)
    out_weights = (model[2].weight * lengths).T
    active = out_weights.abs().sum(1) > ACTIVE
    return Result(
        angles=torch.atan2(model[0].weight[active, 1], model[0].weight[active, 0]),
        biases=(model[0].bias / lengths)[active],
        out_weights=out_weights[active],
        unscaled=int((model[2].weight.abs().sum(0) > ACTIVE).sum()),
        error=float((model(x) - y).norm() / y.norm()),
        variation_norm=mtl.variation_norm(model, x),
    )


def run(plan: Plan) -> tuple[Result, Results]:
    """The teacher, and the students."""
    torch.manual_seed(plan.seed)
    x, teacher, start = torch.randn(50, 2), network(5), network(WIDTH)
    y, results = teacher(x).detach(), {}
    for step, weights in enumerate(train(start, x, y, plan), 1):
        if step in (*plan.early, plan.steps):
            for name, rows in zip(PENALTIES, weights, strict=True):
                results[name, step] = describe(as_network(rows), x, y)
            slim = as_network(weights[0])
            mtl.MultiTaskLassoPruner(
                slim, x[:2], calibration=x, validation=0.0, lam_ratio=LAM_RATIO
            ).step()
            results[LASSO, step] = describe(slim, x, y)
    return describe(teacher, x, y), results


def draw(teacher: Result, results: Results, path: Path) -> None:
    first, *_, last = (step for _, step in results)
    shown = [*((name, last) for name in PENALTIES), (PENALTIES[0], first), (LASSO, first)]
    figure = Figure((11, 5.4), layout="constrained")
    grid = figure.subplots(3, len(shown), sharex=True, sharey=True)
    for column, (name, step) in zip(grid.T, shown, strict=True):
        result = results[name, step]
        for axes, sizes in zip(column, result.out_weights.abs().T, strict=True):
            used = sizes > ACTIVE
            points = result.angles[used], result.biases[used].clamp(-3, 3)
            axes.scatter(*points, s=5 + 900 * sizes[used], color="#0072b2", alpha=0.45, lw=0)
            axes.scatter(teacher.angles, teacher.biases.clamp(-3, 3), 25, "#d55e00", marker="+")
        column[0].set_title(f"{name}\n{step:,} steps: {result.active} active", fontsize="medium")
        column[-1].set(xlabel="θ", xlim=(-3.6, 3.6), ylim=(-3.4, 3.4))
    for output, axes in enumerate(grid[:, 0], 1):
        axes.set_ylabel(f"output {output}\nb")
    figure.savefig(path, dpi=80)


def main(arguments: Sequence[str] | None = None) -> Results:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="fewer steps, stronger penalties")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default=Path("neuron_sharing.png"))
    options = parser.parse_args(arguments)
    plan = QUICK if options.quick else Plan()
    teacher, results = run(replace(plan, steps=options.steps or plan.steps, seed=options.seed))
    print(f"{'':26}steps  active  shared  unscaled    error  variation norm")
    for (name, step), r in {("teacher", 0): teacher, **results}.items():
        counts = f"{r.active:8}{r.shared:8}{r.unscaled:10}"
        print(f"{name:21}{step:10,}{counts}{r.error:9.1e}{r.variation_norm:16.3f}")
    draw(teacher, results, options.figure)
    return results


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # decayed weights end up there, where arithmetic is slow
    main()
