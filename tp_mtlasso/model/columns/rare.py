"""The rare answers of a classifier, such as fraud or spam, which its usual answer would outvote."""

import torch
from torch import Tensor

# The lowest F1 that is still close, and the lowest that is not yet damaged.
RARE_LIMITS = (0.9, 0.7)


def count_classes(slim: Tensor, dense: Tensor) -> Tensor:
    """Return the table of answers, rows × 1 × 3, for two models' class scores.

    Each entry holds the slim model's answer, the dense model's, and how often that pair occurs.
    """
    answers = dense.argmax(1)
    return torch.stack([slim.argmax(1), answers, torch.ones_like(answers)], 1)[:, None].cpu()


def count_labels(slim: Tensor, dense: Tensor, samples: Tensor) -> Tensor:
    """Return the table of answers, samples × 4 × 3, for two models' yes-or-no labels.

    `slim` and `dense` are Boolean, as rows × labels, and `samples` gives each row's sample.
    """
    pairs = 4 * samples[:, None] + 2 * slim + dense
    counts = pairs.flatten().bincount(minlength=4 * (int(samples.max()) + 1)).view(-1, 4).cpu()
    codes = torch.arange(4, device="cpu").expand_as(counts)
    return torch.stack([codes // 2, codes % 2, counts], 2)


def count_usual(table: Tensor) -> tuple[int, Tensor, Tensor]:
    """Return the dense model's usual answer, and each sample's counts of it and of all answers."""
    _, dense, counts = table.unbind(2)
    usual = int(dense.flatten().bincount(counts.flatten().double()).argmax())
    return usual, (counts * (dense == usual)).sum(1).double(), counts.sum(1).double()


def count_rare(table: Tensor, usual: int) -> tuple[Tensor, Tensor]:
    """Return each sample's numerator and denominator of the F1 on answers other than `usual`."""
    slim, dense, counts = table.unbind(2)
    in_slim, in_dense = counts * (slim != usual), counts * (dense != usual)
    return (in_dense * (slim == dense)).sum(1).double(), (in_slim + in_dense).sum(1).double() / 2
