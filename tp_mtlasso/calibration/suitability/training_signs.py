"""Whether a model has been trained. An untrained one is made for no data in particular."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SIDE = 256  # of the corner of a weight matrix that is looked at
_LEAST_SIDE = 8
_BEYOND_CHANCE = 1.2


def has_structured_weights(model: nn.Module) -> bool:
    """Return whether some weight matrix has a larger singular value than a random one would."""
    matrices = (weight.flatten(1)[:_SIDE, :_SIDE] for weight in _weights(model))
    return any(min(w.shape) >= _LEAST_SIDE and _peak(w) > _BEYOND_CHANCE for w in matrices)


def has_moved_weights(model: nn.Module) -> bool:
    """Return whether some weight lies outside the range of PyTorch's default initialisation.

    Training on large inputs changes the weights too little to give them any visible structure.
    """
    return any(float(w.abs().max()) > 1.01 / math.sqrt(w[0].numel()) for w in _weights(model))


def _weights(model: nn.Module) -> list[Tensor]:
    return [p.detach() for p in model.parameters() if p.dim() > 1 and p.numel()]


def _peak(matrix: Tensor) -> float:
    """Return the top singular value over its Marchenko-Pastur limit, whatever the scales are."""
    rows, columns = matrix.shape
    matrix = F.normalize(F.normalize(matrix.cpu().double(), dim=1), dim=0) * math.sqrt(rows)
    return float(torch.linalg.matrix_norm(matrix, 2)) / (math.sqrt(rows) + math.sqrt(columns))
