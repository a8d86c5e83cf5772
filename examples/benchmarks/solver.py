"""Times `solve` against scikit-learn, skglm and CVXPY, on the activations of trained networks.

    python -m examples.benchmarks.solver [--quick] [peers] [equality] [large]

Everything runs on one thread and is timed in CPU seconds, from features to weights. The duality
gaps are computed here, from the weights alone. Needs the `benchmarks` extra, and fork.
"""

from __future__ import annotations

import argparse
import multiprocessing
import signal
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cvxpy as cp
import numpy as np
import skglm
import torch
from sklearn import linear_model
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from examples import fashion_mnist
from tp_mtlasso import solve

GAP = 1e-6


@dataclass(frozen=True)
class Layer:
    """A hidden layer's activations at unit in-weights, and what the next layer makes of them."""

    features: np.ndarray
    targets: np.ndarray

    def lam_max(self) -> float:
        return float(np.linalg.norm(self.features.T @ self.targets, axis=1).max())

    def judge(self, weights: np.ndarray, lam: float) -> tuple[float, float]:
        """The objective, and the duality gap as a share of it."""
        used = weights.any(axis=1)
        residual = self.targets - self.features[:, used] @ weights[used]
        primal = np.vdot(residual, residual) / 2 + lam * np.linalg.norm(weights, axis=1).sum()
        residual /= max(1, np.linalg.norm(self.features.T @ residual, axis=1).max() / lam)
        dual = np.vdot(residual, self.targets) - np.vdot(residual, residual) / 2
        return float(primal), float(1 - dual / primal)


def train(widths: list[int], images: Tensor, labels: Tensor, steps: int) -> nn.Sequential:
    """A ReLU network, after `steps` batches of AdamW."""
    torch.manual_seed(0)
    linears = [nn.Linear(*sizes) for sizes in pairwise([784, *widths, 10])]
    model = nn.Sequential(*[part for linear in linears for part in (linear, nn.ReLU())][:-1])
    optimizer = torch.optim.AdamW(model.parameters(), 1 / max(widths), weight_decay=0.1, fused=True)
    for batch in torch.randperm(len(images)).split(128)[:steps]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    optimizer.zero_grad()
    accuracy = (model(images[-1000:]).argmax(1) == labels[-1000:]).float().mean()
    print(f"\nHidden widths {widths}, {steps} steps: {accuracy:.0%} on 1,000 training images")
    return model


@torch.no_grad()
def hidden_layers(model: nn.Sequential, images: Tensor) -> list[Layer]:
    layers, hidden = [], model[0](images).relu()
    for producer, consumer in pairwise(model[::2]):
        targets = hidden @ consumer.weight.T
        features = hidden / producer.weight.norm(dim=1)
        layers.append(Layer(features.double().numpy(), targets.double().numpy()))
        hidden = (targets + consumer.bias).relu()
    return layers


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """The result, and the median of the CPU time."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = work()
        seconds.append(time.process_time() - start)
    return result, statistics.median(seconds)


def capped(work: Callable[[], Any], cap: float) -> tuple[Any, float]:
    """Like `timed`, in a child process that ends with the result None after `cap` CPU seconds."""

    def child(pipe: Connection) -> None:
        signal.setitimer(signal.ITIMER_PROF, cap)
        result = timed(work)
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(result)

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode != -signal.SIGPROF:
            raise RuntimeError(f"The peer crashed, with exit code {process.exitcode}.") from None
        return None, cap
    finally:
        process.join()


def peers(layer: Layer, lam: float, objective: float) -> dict[str, Callable[[], np.ndarray]]:
    """Each peer, with its own stopping rule set to what corresponds to `GAP`."""
    features, targets = np.asfortranarray(layer.features), np.asfortranarray(layer.targets)
    shared = {"alpha": lam / len(features), "fit_intercept": False, "max_iter": 10**6}
    estimators = {
        "scikit-learn": linear_model.MultiTaskLasso(
            tol=GAP * objective / np.vdot(targets, targets), **shared
        ),
        "skglm": skglm.MultiTaskLasso(tol=GAP * shared["alpha"], **shared),
    }
    return {
        name: lambda estimator=estimator: estimator.fit(features, targets).coef_.T
        for name, estimator in estimators.items()
    }


def ours(layer: Layer, lam: float, ratio: float, repeats: int) -> tuple[float, float]:
    """Prints our result, and returns its objective and time."""
    solution, seconds = timed(partial(solve, layer.features, layer.targets, lam, tol=GAP), repeats)
    objective, gap = layer.judge(solution.weights, lam)
    (samples, width), tasks = layer.features.shape, layer.targets.shape[1]
    print(f"{width} features, {tasks} tasks, {samples} samples, lam/lam_max = {ratio:g}")
    print(f"  {'solve':13}{seconds:8.3f} s  gap {gap:.0e}  support {len(solution.support)}")
    return objective, seconds


def against_peers(layer: Layer, ratios: list[float], cap: float) -> None:
    lam_max = layer.lam_max()
    for ratio in ratios:
        objective, our_seconds = ours(layer, ratio * lam_max, ratio, repeats=3)
        for name, fit in peers(layer, ratio * lam_max, objective).items():
            weights, seconds = capped(fit, cap)
            gap = None if weights is None else layer.judge(weights, ratio * lam_max)[1]
            state = "stopped at the cap" if gap is None else f"gap {gap:.0e}"
            bound = "over " if gap is None or gap > GAP else ""
            print(f"  {name:13}{seconds:8.3f} s  {state}: {bound}{seconds / our_seconds:.1f} times")


def compile_peers() -> None:
    """Runs skglm's just-in-time compiler, so that it is not timed."""
    random = np.random.default_rng(0)
    layer = Layer(random.random((60, 40)), random.random((60, 3)))
    for fit in peers(layer, layer.lam_max() / 100, 1.0).values():
        fit()


def against_cvxpy(layer: Layer, samples: int, width: int) -> None:
    """The equality problem as a user of CVXPY would write it. Its dual point judges both."""
    features, targets = layer.features[:samples, :width], layer.targets[:samples]

    def by_cvxpy() -> tuple[np.ndarray, np.ndarray]:
        weights = cp.Variable((width, targets.shape[1]))
        constraint = features @ weights == targets
        cp.Problem(cp.Minimize(cp.sum(cp.norm(weights, axis=1))), [constraint]).solve()
        return weights.value, constraint.dual_value

    solution, our_seconds = timed(partial(solve, features, targets, 0), repeats=5)
    (theirs, dual), seconds = timed(by_cvxpy, repeats=3)
    bound = abs(np.vdot(dual, targets)) / np.linalg.norm(features.T @ dual, axis=1).max()
    print(f"Equality: {width} features, {targets.shape[1]} tasks, {samples} samples")
    for name, weights, took in (
        ("solve", solution.weights, our_seconds),
        ("CVXPY", theirs, seconds),
    ):
        gap = 1 - bound / np.linalg.norm(weights, axis=1).sum()
        error = np.linalg.norm(features @ weights - targets) / np.linalg.norm(targets)
        print(f"  {name:13}{took:8.3f} s  gap {gap:.0e}  error {error:.0e}")
    print(f"  {seconds / our_seconds:.1f} times")


def against_cholesky(layer: Layer, ratios: list[float]) -> None:
    # A factorisation takes the same time for any positive definite matrix of this size and type.
    width = layer.features.shape[1]
    matrix = torch.ones(width, width, dtype=torch.float64).fill_diagonal_(2)
    unit = timed(partial(torch.linalg.cholesky, matrix), repeats=3 if width < 5000 else 1)[1]
    del matrix
    lam_max = layer.lam_max()
    for ratio in ratios:
        _, seconds = ours(layer, ratio * lam_max, ratio, repeats=1)
        print(f"  {seconds / unit:.1f} Cholesky factorisations of {unit:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="any of peers, equality and large; default: all")
    parser.add_argument("--quick", action="store_true", help="an eighth of every size")
    parser.add_argument("--cap", type=float, help="CPU seconds for a peer; default: 30, quick: 1")
    parser.add_argument("--ratios", type=float, nargs="+", help="values of λ/λmax to use instead")
    parser.add_argument("--data", type=Path, help="a folder with Fashion-MNIST's gzipped idx files")
    options = parser.parse_args()
    known = {"peers", "equality", "large"}
    parts = set(options.parts) or known
    if parts - known:
        parser.error(f"unknown parts: {sorted(parts - known)}")
    shrink, cap = (8, options.cap or 1) if options.quick else (1, options.cap or 30)
    torch.set_num_threads(1)
    threadpool_limits(1)
    warnings.filterwarnings("ignore", module="numba|skglm")
    images, labels = fashion_mnist.load(train=True, folder=options.data)
    images = images.flatten(1)

    if parts & {"peers", "equality"}:
        model = train([1024 // shrink] * 2, images, labels, steps=468)
        first, last = hidden_layers(model, images[: 4096 // shrink])
    if "equality" in parts:
        against_cvxpy(last, samples=40 // shrink, width=500 // shrink)
    if "peers" in parts:
        compile_peers()
        against_peers(last, options.ratios or [1e-1, 1e-2, 1e-3], cap)
        against_peers(first, options.ratios or [1e-2], cap)
    if "large" in parts:
        model = train([9216 // shrink, 4096 // shrink, 4096 // shrink], images, labels, steps=40)
        for layer in hidden_layers(model, images[: 10_000 // shrink])[1::-1]:
            against_cholesky(layer, options.ratios or [1e-4])


if __name__ == "__main__":
    main()
