"""Telling from its weights whether a model has been trained. An untrained one suits any data."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.calibration.suitability.tuning import TUNING


def has_structured_weights(model: nn.Module) -> bool:
    """Return whether some weight matrix has a larger singular value than a random one would."""
    side = TUNING.weight_corner_side
    matrices = (weight.flatten(1)[:side, :side] for weight in _weight_tensors(model))
    return any(
        min(w.shape) >= TUNING.min_weight_side
        and _relative_top_singular_value(w) > TUNING.structured_peak
        for w in matrices
    )


def has_moved_weights(model: nn.Module) -> bool:
    """Return whether some weight lies outside the range of PyTorch's default initialisation.

    Training on large inputs changes the weights too little to give them any visible structure.
    """
    return any(
        float(w.abs().max()) > 1.01 / math.sqrt(w[0].numel()) for w in _weight_tensors(model)
    )


def _weight_tensors(model: nn.Module) -> list[Tensor]:
    """Return the model's non-empty parameters that have two or more dimensions, detached."""
    return [p.detach() for p in model.parameters() if p.dim() > 1 and p.numel()]


def _relative_top_singular_value(matrix: Tensor) -> float:
    """Return the top singular value of `matrix` over that expected of a random matrix.

    Rows and columns are normalised first, so their scales do not matter. The expected value is the
    Marchenko-Pastur limit, so an untrained matrix gives about one.
    """
    rows, columns = matrix.shape
    matrix = F.normalize(F.normalize(matrix.cpu().double(), dim=1), dim=0) * math.sqrt(rows)
    return float(torch.linalg.matrix_norm(matrix, 2)) / (math.sqrt(rows) + math.sqrt(columns))
