"""Refitting the in-weights W of relu(XW + b)·B + c as well as B.

The neurons that stay were trained to work beside those that went. A few Gauss-Newton steps, with
the curvature taken as the Kronecker product of one factor for the inputs and one for the neurons,
move them towards what is now missing. B is solved afresh after each, and held-out rows say when
to stop, which is soon.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tp_mtlasso.regression.moments import Rows
from tp_mtlasso.utils.linalg import gram

_MOST_STEPS = 8
_MOMENTUM = 0.6
_INPUT_DAMPING = 4.0  # for each input per sample
_NEURON_DAMPING = 1e-2
_OUTPUT_DAMPING = 1e-3
_WORTHWHILE = 0.995  # the steps go on while each leaves less than this of the held-out loss


@dataclass(frozen=True)
class Pair:
    in_weights: Tensor  # P×K
    in_bias: Tensor
    out_weights: Tensor  # K×D
    out_bias: Tensor

    def hidden(self, rows: Rows) -> Tensor:
        return torch.addmm(self.in_bias, rows.features[0], self.in_weights).relu_()

    def residuals(self, rows: Rows, hidden: Tensor) -> Tensor:
        """What the outputs fall short of their targets by, as far as it shows."""
        errors = torch.addmm(self.out_bias - rows.targets[0], hidden, self.out_weights)[None]
        return (errors if rows.slack is None else errors - rows.hidden(errors))[0].neg_()


def refit_pair(pair: Pair, rows: Rows, held_out: Rows, importance: Tensor) -> tuple[Pair, float]:
    """The pair that does best on `held_out`, and the share of the given pair's loss left there."""
    weights = (rows.weights / rows.weights.sum())[:, None]
    importance = (importance / importance.max()).to(weights)
    mean = weights.T @ rows.features[0]
    inputs = rows.features[0] - mean
    crowding = inputs.shape[1] / len(inputs)
    curvature = _factor(gram(inputs * weights.sqrt()), max(_INPUT_DAMPING * crowding, 1e-3))

    def loss(pair: Pair) -> float:
        residuals = pair.residuals(held_out, pair.hidden(held_out))
        return float(held_out.weights @ residuals.square() @ importance)

    best, least = pair, (start := loss(pair))
    velocity, drift = torch.zeros_like(pair.in_weights), torch.zeros_like(pair.in_bias)
    hidden = pair.hidden(rows)
    for _ in range(_MOST_STEPS):
        gates, outward = hidden.sign(), pair.out_weights * importance
        pull = (pair.residuals(rows, hidden) @ outward.T).mul_(gates).mul_(weights)
        coupling = outward @ pair.out_weights.T
        neurons = _factor(coupling * gram(gates * weights.sqrt()), _NEURON_DAMPING)
        step = torch.cholesky_solve(torch.cholesky_solve(inputs.T @ pull, curvature).T, neurons).T
        shift = torch.cholesky_solve(pull.sum(0)[:, None], neurons)[:, 0]
        change = torch.addmm(shift, inputs, step).mul_(gates)
        length = (pull * change).sum() / (weights * (change @ coupling) * change).sum()
        if not length.isfinite():
            break
        velocity, drift = _MOMENTUM * velocity + length * step, _MOMENTUM * drift + length * shift
        in_bias = pair.in_bias + drift - (mean @ velocity)[0]
        pair = replace(pair, in_weights=pair.in_weights + velocity, in_bias=in_bias)
        pair = _with_new_outputs(pair, rows, hidden := pair.hidden(rows), weights)
        if not (found := loss(pair)) < least:
            break
        best, least, worthwhile = pair, found, found < _WORTHWHILE * least
        if not worthwhile:
            break
    return best, least / start if start else 1.0


def _with_new_outputs(pair: Pair, rows: Rows, hidden: Tensor, weights: Tensor) -> Pair:
    mean = weights.T @ hidden
    centred, residuals = hidden - mean, pair.residuals(rows, hidden) * weights
    factor = _factor(gram(centred * weights.sqrt()), _OUTPUT_DAMPING)
    step = torch.cholesky_solve(centred.T @ residuals, factor)
    out_bias = pair.out_bias + residuals.sum(0) - (mean @ step)[0]
    return replace(pair, out_weights=pair.out_weights + step, out_bias=out_bias)


def _factor(square: Tensor, damping: float) -> Tensor:
    """The Cholesky factor, with the diagonal raised by `damping` of itself and of its median."""
    diagonal = square.diagonal()
    typical = diagonal[diagonal > 0].median() if diagonal.any() else 1.0
    diagonal += damping * (diagonal + typical) / 2
    # It fails only on squares that have underflowed, and the held-out rows then refuse the step.
    factor: Tensor = torch.linalg.cholesky_ex(square.double()).L.to(square.dtype)
    return factor
