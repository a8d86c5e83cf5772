"""The public `solve`, which checks arrays or tensors and solves the multi-task lasso on them."""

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
from tp_mtlasso.numerics.solvers.backends import MAX_STEPS, Solver, minimise, solve_constraints
from tp_mtlasso.numerics.solvers.constraints import constraint_from_samples
from tp_mtlasso.numerics.solvers.problem import Fit
from tp_mtlasso.numerics.solvers.samples import SampleTerm, minimise_samples

Array = TypeVar("Array", Tensor, NDArray[Any])


@dataclass(frozen=True)
class Solution(Generic[Array]):
    """The result of `solve`.

    Its arrays are tensors if the features were a tensor, and NumPy arrays otherwise.

    Attributes:
        weights: The weights, of shape (P, D), or (P,) if the targets were one-dimensional. They are
            exactly zero outside the support.
        support: The indices of the blocks whose weights are not zero, in ascending order.
        objective: The value of the objective. For `lam=0` it is the weighted sum of norms alone.
        gap: The relative duality gap: the objective exceeds the optimum by at most this fraction of
            itself.
        converged: Whether `gap` is at most `tol` and, for `lam=0`, the targets are reproduced.
    """

    weights: Array
    support: Array
    objective: float
    gap: float
    converged: bool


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
    """Solve the multi-task lasso: a regression in which all outputs share a few features.

    It minimises ½‖Y − XB‖² + lam·Σₖ ωₖ‖Bₖ‖, where X is `features`, Y is `targets`, ω is
    `penalty_weights`, and Bₖ holds the rows of the weights that belong to block k. There is no
    intercept. The work is done in float64 on the features' device. If the features are float32 or
    narrower, the weights are rounded to float32 at the end.

    Args:
        features: An array or tensor of shape (N, P), with one row for each sample.
        targets: An array or tensor of shape (N, D), or (N,) for a single task.
        lam: The strength of the penalty; scikit-learn's `alpha` is `lam / N`. With 0, the sum of
            norms is minimised subject to XB = Y, and the solution uses at most rank(X)·rank(Y)
            blocks.
        solver: "newton", or "cvxpy" for a slow, independent reference.
        blocks: How many consecutive features share a norm: one size for all blocks, or a sequence
            with the size of each. By default each feature is a block.
        penalty_weights: A positive weight for each block. By default all are 1.
        warm_start: An earlier solution, or its weights, to start from. It is used only by the
            "newton" solver, and only if `lam` is positive.
        tol: The relative duality gap to reach. The default is 1e-8, or 1e-6 if `lam` is 0.
        max_steps: The limit on Newton steps. An `MTLassoWarning` is issued if `tol` is not reached.

    Returns:
        A `Solution` with the weights, their support, the objective and the duality gap.

    Raises:
        ArgumentError: An option is invalid, or the "cvxpy" solver failed.
        DataError: An array is empty, not real or not finite, or the shapes of `features` and
            `targets` do not match.
        InfeasibleError: `lam` is 0 and no weights reproduce the targets.
    """
    lam = _parse_number("lam", lam, zero_allowed=True)
    tol = (1e-8 if lam else 1e-6) if tol is None else _parse_number("tol", tol)
    if solver not in get_args(Solver):
        raise ArgumentError(f'solver must be "newton" or "cvxpy", not {solver!r}.')
    if not _is_positive_integer(max_steps):
        raise ArgumentError(f"max_steps must be a positive integer, not {max_steps!r}.")
    x, is_low_precision = _parse_tensor("features", features, None)
    y: Tensor = _parse_tensor("targets", targets, x.device)[0]
    if x.ndim != 2 or y.ndim not in (1, 2) or len(x) != len(y):
        raise DataError(
            "features must be N×P and targets N×D or N, with one row for each sample, "
            f"but their shapes are {tuple(x.shape)} and {tuple(y.shape)}."
        )
    samples = SampleTerm(x, y.reshape(len(y), -1), _parse_blocks(blocks, x.shape[1]).to(x.device))
    shape = (x.shape[1], *y.shape[1:])
    penalty = _parse_penalty_weights(penalty_weights, samples)
    start = _parse_warm_start(warm_start, samples, shape)

    fit = _run_solver(samples, lam, penalty, start, tol, max_steps, solver)
    if not fit.converged:
        warnings.warn(
            f"The solver did not converge: the relative duality gap is {fit.gap:.2g} and tol is "
            f"{tol:.2g}. Raise max_steps, tol or lam, or bring the features to similar scales.",
            MTLassoWarning,
            stacklevel=2,
        )
    weights = fit.weights[0].reshape(shape).to(torch.float32 if is_low_precision else torch.float64)
    arrays: Any = weights, fit.support
    if not isinstance(features, Tensor):
        arrays = weights.numpy(), fit.support.numpy()
    return Solution(arrays[0], arrays[1], fit.objective, fit.gap, fit.converged)


def _run_solver(
    samples: SampleTerm,
    lam: float,
    penalty: Tensor,
    start: Tensor | None,
    tol: float,
    max_steps: int,
    solver: Solver,
) -> Fit:
    """Solve the lasso on checked inputs, with the routine that suits `lam` and `solver`.

    A `lam` of zero selects the equality-constrained problem.
    """
    if not lam:
        constraint = constraint_from_samples(samples.features, samples.targets, samples.owner)
        return solve_constraints([constraint], penalty, tol, max_steps, solver)
    if solver == "cvxpy":
        return minimise(samples.problem(), lam, penalty, tol=tol, solver=solver)
    return minimise_samples(samples, lam, penalty, start, tol, max_steps)


def _parse_number(name: str, value: Any, *, zero_allowed: bool = False) -> float:
    """Return the argument `name` as a float, or raise `ArgumentError` unless it is positive.

    The value must be a finite real scalar. Zero is accepted only if `zero_allowed` is set.
    """
    number = value.item() if isinstance(value, Tensor | np.ndarray) and not value.ndim else value
    real = isinstance(number, Real) and not isinstance(number, bool)
    if not real or not 0 <= number < math.inf or not (number or zero_allowed):
        kind = "zero or a positive number" if zero_allowed else "a positive number"
        raise ArgumentError(f"{name} must be {kind}, not {value!r}.")
    return float(number)


def _is_positive_integer(value: Any) -> bool:
    """Return whether `value` is a positive integer, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _parse_tensor(name: str, value: Any, device: torch.device | None) -> tuple[Tensor, bool]:
    """Convert the argument `name` to a float64 tensor on `device`, or on its own device if None.

    Returns:
        The tensor, and whether the value came in a floating-point type narrower than float64.

    Raises:
        DataError: The value is not a dense, non-empty array of finite real numbers.
    """
    try:
        tensor = (
            value.detach() if isinstance(value, Tensor) else _tensor_from_numpy(np.asarray(value))
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{name} must be a dense array or tensor of real numbers.") from error
    if tensor.is_complex() or tensor.layout != torch.strided or tensor.is_meta:
        raise DataError(f"{name} must be a dense array or tensor of real numbers.")
    if not tensor.numel():
        raise DataError(f"{name} is empty: its shape is {tuple(tensor.shape)}.")
    wide = tensor.to(device, torch.float64)
    if not torch.linalg.vector_norm(wide).square().isfinite():
        fault = "values too large to square" if wide.isfinite().all() else "NaN or infinity"
        raise DataError(f"{name} contains {fault}. Remove or rescale those entries.")
    return wide, tensor.is_floating_point() and tensor.dtype != torch.float64


def _tensor_from_numpy(array: NDArray[Any]) -> Tensor:
    """Return the array as a tensor, which shares the array's memory where torch allows that.

    Other arrays, such as read-only and reversed ones, are copied.
    """
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0 and array.flags.forc
    return torch.from_numpy(array if shareable else array.copy())


def _parse_blocks(blocks: Any, columns: int) -> Tensor:
    """Return the block index of each of `columns` features, given `solve`'s argument `blocks`.

    Raises:
        ArgumentError: The block sizes do not cover the features exactly.
    """
    sizes: Any = blocks.tolist() if isinstance(blocks, Tensor | np.ndarray) else blocks
    if sizes is None:
        return torch.arange(columns, device="cpu")
    if _is_positive_integer(sizes) and columns % sizes == 0:
        return torch.arange(columns, device="cpu") // int(sizes)
    if (
        isinstance(sizes, Sequence)
        and all(map(_is_positive_integer, sizes))
        and sum(sizes) == columns
    ):
        return torch.repeat_interleave(torch.tensor([int(size) for size in sizes], device="cpu"))
    raise ArgumentError(
        f"blocks must be a size that divides the {columns} features, or positive sizes that add "
        f"up to {columns}, not {blocks!r}."
    )


def _parse_penalty_weights(penalty_weights: Any, samples: SampleTerm) -> Tensor:
    """Return `penalty_weights` as a tensor with a positive entry for each block, or ones if None.

    Raises:
        ArgumentError: The shape is wrong, or an entry is not positive.
    """
    width = int(samples.owner[-1]) + 1
    if penalty_weights is None:
        return samples.features.new_ones(width)
    penalty, _ = _parse_tensor("penalty_weights", penalty_weights, samples.features.device)
    if penalty.shape != (width,) or not (penalty > 0).all():
        raise ArgumentError(
            f"penalty_weights must be {width} positive numbers, one for each block, but its shape "
            f"is {tuple(penalty.shape)} and its smallest entry is {float(penalty.min()):g}."
        )
    return penalty


def _parse_warm_start(
    warm_start: Any, samples: SampleTerm, shape: tuple[int, ...]
) -> Tensor | None:
    """Return the norm of each block of the warm start's weights, or None if there is no warm start.

    Raises:
        ArgumentError: The weights do not have the expected `shape`.
    """
    if warm_start is None:
        return None
    given = warm_start.weights if isinstance(warm_start, Solution) else warm_start
    weights, _ = _parse_tensor("warm_start", given, samples.features.device)
    if weights.shape != shape:
        raise ArgumentError(
            f"warm_start must have the weights' shape {shape}, not {tuple(weights.shape)}."
        )
    return samples.norms(weights.reshape(len(weights), -1))
