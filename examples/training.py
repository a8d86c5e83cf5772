"""The training loop that the compression and regulariser examples share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH, MOMENTUM = 128, 0.9


def sgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    steps: int,
    lr: float = 0.05,
    weight_decay: float = 0.0,
    before_step: Callable[[], None] = lambda: None,
    seed: int = 0,
) -> Iterator[float]:
    """SGD with momentum on a cosine schedule. Yields the learning rate after each step."""
    optimizer = torch.optim.SGD(model.parameters(), lr, MOMENTUM, 0, weight_decay, fused=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(steps):
        rate = optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
        batch = torch.randint(len(images), (BATCH,), generator=generator)
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        before_step()
        optimizer.step()
        yield rate


@torch.no_grad()
def evaluate(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    """The cross-entropy, and the accuracy in percent."""
    logits = torch.cat([model(batch) for batch in images.split(500)])
    accuracy = (logits.argmax(1) == labels).double().mean()
    return float(F.cross_entropy(logits, labels)), 100 * float(accuracy)
