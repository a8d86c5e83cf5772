"""`solve`: the multi-task lasso on arrays, with the input checked once."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Generic, TypeVar, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tp_mtlasso.errors import ArgumentError, DataError, MTLassoWarning
from tp_mtlasso.solvers.backends import MAX_STEPS, Solver, minimise, satisfy
from tp_mtlasso.solvers.constraints import from_samples
from tp_mtlasso.solvers.problem import Fit
from tp_mtlasso.solvers.samples import Samples, minimise_samples

Array = TypeVar("Array", Tensor, NDArray[Any])


@dataclass(frozen=True)
class Solution(Generic[Array]):
    """What `solve` found: tensors if the features were a tensor, numpy arrays otherwise."""

    weights: Array  # P×D, or P for 1-D targets; exactly zero off the support
    support: Array  # the blocks whose weights are not zero, in ascending order
    objective: float  # for lam=0, the weighted sum of norms alone
    gap: float  # the objective is above the optimum by at most this share of itself
    converged: bool  # whether gap ≤ tol


def solve(
    features: Array,
    targets: Tensor | ArrayLike,
    lam: float,
    *,
    solver: Solver = "newton",
    blocks: int | Sequence[int] | None = None,
    penalty_weights: Tensor | ArrayLike | None = None,
    warm_start: Solution[Any] | Tensor | ArrayLike | None = None,
    tol: float | None = None,
    max_steps: int = MAX_STEPS,
) -> Solution[Array]:
    """Minimises ½‖targets − features·weights‖² + lam·Σₖ penalty_weights[k]·‖weights[k]‖.

    The work is done in float64 on the features' device, and the weights are rounded to float32
    at the end if the features are float32 or narrower.

    Args:
        features: N×P.
        targets: N×D, or N.
        lam: At 0, minimises the sum of norms subject to features·weights = targets, on at most
            rank(features)·rank(targets) blocks.
        solver: "newton", or "cvxpy" for a slow, independent reference.
        blocks: How many consecutive features share a norm: one size, or each block's. Default 1.
        penalty_weights: A positive weight for each block.
        warm_start: An earlier solution, or its weights. Newton's method starts there if lam > 0.
        tol: The relative duality gap to reach: by default 1e-8, or 1e-6 if lam is 0.
        max_steps: The most Newton steps. A `MTLassoWarning` says if they did not reach `tol`.

    Raises:
        ArgumentError, DataError: The input is not as described.
        InfeasibleError: lam is 0 and no weights reproduce the targets.
    """
    lam = _number("lam", lam, zero_allowed=True)
    tol = (1e-8 if lam else 1e-6) if tol is None else _number("tol", tol)
    if solver not in get_args(Solver):
        raise ArgumentError(f'solver must be "newton" or "cvxpy", not {solver!r}.')
    if not _is_count(max_steps):
        raise ArgumentError(f"max_steps must be a positive integer, not {max_steps!r}.")
    x, narrow = _tensor("features", features, None)
    y: Tensor = _tensor("targets", targets, x.device)[0]
    if x.ndim != 2 or y.ndim not in (1, 2) or len(x) != len(y):
        raise DataError(
            "features must be N×P and targets N×D or N, with one row for each sample, "
            f"but their shapes are {tuple(x.shape)} and {tuple(y.shape)}."
        )
    samples = Samples(x, y.reshape(len(y), -1), _owner(blocks, x.shape[1]).to(x.device))
    shape = (x.shape[1], *y.shape[1:])
    penalty, start = _penalty(penalty_weights, samples), _start(warm_start, samples, shape)

    fit = _fit(samples, lam, penalty, start, tol, max_steps, solver)
    if not fit.converged:
        warnings.warn(
            f"The solver did not converge: the relative duality gap is {fit.gap:.2g} and tol is "
            f"{tol:.2g}. Raise max_steps, tol or lam, or bring the features to similar scales.",
            MTLassoWarning,
            stacklevel=2,
        )
    weights = fit.weights[0].reshape(shape).to(torch.float32 if narrow else torch.float64)
    arrays: Any = weights, fit.support
    if not isinstance(features, Tensor):
        arrays = weights.numpy(), fit.support.numpy()
    return Solution(arrays[0], arrays[1], fit.objective, fit.gap, fit.converged)


def _fit(
    samples: Samples,
    lam: float,
    penalty: Tensor,
    start: Tensor | None,
    tol: float,
    max_steps: int,
    solver: Solver,
) -> Fit:
    if not lam:
        constraint = from_samples(samples.features, samples.targets, samples.owner)
        return satisfy([constraint], penalty, tol, max_steps, solver)
    if solver == "cvxpy":
        return minimise(samples.problem(), lam, penalty, tol=tol, solver=solver)
    return minimise_samples(samples, lam, penalty, start, tol, max_steps)


def _number(name: str, value: Any, *, zero_allowed: bool = False) -> float:
    number = value.item() if isinstance(value, Tensor | np.ndarray) and not value.ndim else value
    real = isinstance(number, Real) and not isinstance(number, bool)
    if not real or not 0 <= number < math.inf or not (number or zero_allowed):
        kind = "zero or a positive number" if zero_allowed else "a positive number"
        raise ArgumentError(f"{name} must be {kind}, not {value!r}.")
    return float(number)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _tensor(name: str, value: Any, device: torch.device | None) -> tuple[Tensor, bool]:
    """The value in float64, and whether it came in a narrower floating-point type."""
    try:
        tensor = value.detach() if isinstance(value, Tensor) else _view(np.asarray(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} must be a dense array or tensor of real numbers.") from error
    if tensor.is_complex() or tensor.layout != torch.strided or tensor.is_meta:
        raise DataError(f"{name} must be a dense array or tensor of real numbers.")
    if not tensor.numel():
        raise DataError(f"{name} is empty: its shape is {tuple(tensor.shape)}.")
    wide = tensor.to(device, torch.float64)
    if not torch.linalg.vector_norm(wide).square().isfinite():
        fault = "values too large to square" if wide.isfinite().all() else "NaN or infinity"
        raise DataError(f"{name} holds {fault}. Remove or rescale those entries.")
    return wide, tensor.is_floating_point() and tensor.dtype != torch.float64


def _view(array: NDArray[Any]) -> Tensor:
    """Copies only the arrays that torch cannot share, such as read-only and reversed ones."""
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0 and array.flags.forc
    return torch.from_numpy(array if shareable else array.copy())


def _owner(blocks: Any, columns: int) -> Tensor:
    """The block of each feature."""
    sizes: Any = blocks.tolist() if isinstance(blocks, Tensor | np.ndarray) else blocks
    if sizes is None:
        return torch.arange(columns, device="cpu")
    if _is_count(sizes) and columns % sizes == 0:
        return torch.arange(columns, device="cpu") // int(sizes)
    if isinstance(sizes, Sequence) and all(map(_is_count, sizes)) and sum(sizes) == columns:
        return torch.repeat_interleave(torch.tensor([int(size) for size in sizes], device="cpu"))
    raise ArgumentError(
        f"blocks must be a size that divides the {columns} features, or positive sizes that add "
        f"up to {columns}, not {blocks!r}."
    )


def _penalty(penalty_weights: Any, samples: Samples) -> Tensor:
    width = int(samples.owner[-1]) + 1
    if penalty_weights is None:
        return samples.features.new_ones(width)
    penalty, _ = _tensor("penalty_weights", penalty_weights, samples.features.device)
    if penalty.shape != (width,) or not (penalty > 0).all():
        raise ArgumentError(
            f"penalty_weights must be {width} positive numbers, one for each block, but its shape "
            f"is {tuple(penalty.shape)} and its least entry {float(penalty.min()):g}."
        )
    return penalty


def _start(warm_start: Any, samples: Samples, shape: tuple[int, ...]) -> Tensor | None:
    if warm_start is None:
        return None
    given = warm_start.weights if isinstance(warm_start, Solution) else warm_start
    weights, _ = _tensor("warm_start", given, samples.features.device)
    if weights.shape != shape:
        raise ArgumentError(
            f"warm_start must have the weights' shape {shape}, not {tuple(weights.shape)}."
        )
    return samples.norms(weights.reshape(len(weights), -1))
