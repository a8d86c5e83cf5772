"""Refitting both layers of relu(XW + b)·B + c: the in-weights W as well as the out-weights B.

The kept neurons were trained to work beside the dropped ones. A few Gauss-Newton steps move them
towards what is now missing. The curvature is approximated by the Kronecker product of one factor
for the inputs and one for the neurons. B is solved again after each step, and the held-out rows
decide when to stop, which is usually soon.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tp_mtlasso.numerics.regression.moments import RegressionRows
from tp_mtlasso.numerics.regression.tuning import TUNING
from tp_mtlasso.utils.linalg import gram


@dataclass(frozen=True)
class Pair:
    """The parameters of two linear layers with K ReLU neurons between them."""

    in_weights: Tensor  # P×K
    in_bias: Tensor  # K
    out_weights: Tensor  # K×D
    out_bias: Tensor  # D

    def activations(self, rows: RegressionRows) -> Tensor:
        """Return the N×K activations of the hidden neurons on the rows' features."""
        return torch.addmm(self.in_bias, rows.features[0], self.in_weights).relu_()

    def residuals(self, rows: RegressionRows, hidden: Tensor) -> Tensor:
        """Return the targets minus the pair's outputs (N×D), given the `hidden` activations.

        If a ReLU follows the pair, the part of each residual that it hides is left out.
        """
        errors = torch.addmm(self.out_bias - rows.targets[0], hidden, self.out_weights)[None]
        return (errors if rows.slack is None else errors - rows.hidden_by_relu(errors))[0].neg_()


def refit_pair(
    pair: Pair, rows: RegressionRows, held_out: RegressionRows, importance: Tensor
) -> tuple[Pair, float]:
    """Refit both layers of a Linear-ReLU-Linear pair to `rows`, by a few Gauss-Newton steps.

    Args:
        pair: The parameters to start from.
        rows: The samples to fit: the first layer's inputs and the second layer's targets.
        held_out: The samples that decide when to stop.
        importance: The weight of each of the D outputs in the loss.

    Returns:
        The pair with the lowest held-out loss, and that loss as a fraction of the initial one.
    """
    weights = (rows.weights / rows.weights.sum())[:, None]
    importance = (importance / importance.max()).to(weights)
    mean = weights.T @ rows.features[0]
    inputs = rows.features[0] - mean
    inputs_per_sample = inputs.shape[1] / len(inputs)
    input_factor = _damped_cholesky(
        gram(inputs * weights.sqrt()), max(TUNING.input_damping * inputs_per_sample, 1e-3)
    )

    def held_out_loss(pair: Pair) -> float:
        """Return the pair's weighted squared error on the held-out rows."""
        residuals = pair.residuals(held_out, pair.activations(held_out))
        return float(held_out.weights @ residuals.square() @ importance)

    initial_loss = held_out_loss(pair)
    best, best_loss = pair, initial_loss
    velocity, bias_velocity = torch.zeros_like(pair.in_weights), torch.zeros_like(pair.in_bias)
    hidden = pair.activations(rows)
    for _ in range(TUNING.max_in_weight_steps):
        gates = hidden.sign()
        weighted_out = pair.out_weights * importance
        descent = (pair.residuals(rows, hidden) @ weighted_out.T).mul_(gates).mul_(weights)
        coupling = weighted_out @ pair.out_weights.T
        neuron_factor = _damped_cholesky(
            coupling * gram(gates * weights.sqrt()), TUNING.neuron_damping
        )
        step = torch.cholesky_solve(
            torch.cholesky_solve(inputs.T @ descent, input_factor).T, neuron_factor
        ).T
        bias_step = torch.cholesky_solve(descent.sum(0)[:, None], neuron_factor)[:, 0]
        change = torch.addmm(bias_step, inputs, step).mul_(gates)
        step_size = (descent * change).sum() / (weights * (change @ coupling) * change).sum()
        if not step_size.isfinite():
            break
        velocity = TUNING.in_weight_momentum * velocity + step_size * step
        bias_velocity = TUNING.in_weight_momentum * bias_velocity + step_size * bias_step
        in_bias = pair.in_bias + bias_velocity - (mean @ velocity)[0]
        pair = replace(pair, in_weights=pair.in_weights + velocity, in_bias=in_bias)
        hidden = pair.activations(rows)
        pair = _refit_out_weights(pair, rows, hidden, weights)
        new_loss = held_out_loss(pair)
        if not new_loss < best_loss:
            break
        worthwhile = new_loss < TUNING.in_weight_progress_ratio * best_loss
        best, best_loss = pair, new_loss
        if not worthwhile:
            break
    return best, best_loss / initial_loss if initial_loss else 1.0


def _refit_out_weights(pair: Pair, rows: RegressionRows, hidden: Tensor, weights: Tensor) -> Pair:
    """Return the pair with its out-weights and output bias refitted by damped least squares.

    `hidden` holds the N×K activations on `rows`, and `weights` the N×1 sample weights, which sum to
    one.
    """
    mean = weights.T @ hidden
    centred = hidden - mean
    residuals = pair.residuals(rows, hidden) * weights
    factor = _damped_cholesky(gram(centred * weights.sqrt()), TUNING.output_damping)
    step = torch.cholesky_solve(centred.T @ residuals, factor)
    out_bias = pair.out_bias + residuals.sum(0) - (mean @ step)[0]
    return replace(pair, out_weights=pair.out_weights + step, out_bias=out_bias)


def _damped_cholesky(square: Tensor, damping: float) -> Tensor:
    """Return the Cholesky factor of `square`, after damping its diagonal in place.

    Each diagonal entry rises by `damping` times the average of itself and the median positive
    entry.
    """
    diagonal = square.diagonal()
    typical = diagonal[diagonal > 0].median() if diagonal.any() else 1.0
    diagonal += damping * (diagonal + typical) / 2
    # The factorisation fails only if the matrix has underflowed. The held-out loss then rejects the
    # step, so the failure needs no check here.
    factor: Tensor = torch.linalg.cholesky_ex(square.double()).L.to(square.dtype)
    return factor
