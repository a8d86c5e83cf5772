"""The rare answers of a classifier, such as fraud or spam, which its usual answer would outvote.

Answers are kept in a table of samples × pairs × 3. Each pair holds the slim model's answer, the
dense model's, and how often the two occur together in the sample.
"""

import torch
from torch import Tensor


def tabulate_classes(slim: Tensor, dense: Tensor) -> Tensor:
    """Return the table of two models' top classes, from their scores as rows × classes.

    Each row counts as a sample with one pair of answers.
    """
    answers = dense.argmax(1)
    return torch.stack([slim.argmax(1), answers, torch.ones_like(answers)], 1)[:, None].cpu()


def tabulate_labels(slim: Tensor, dense: Tensor, samples: Tensor) -> Tensor:
    """Return a table of how often each of the four pairs of yes and no occurs in each sample.

    `slim` and `dense` are Boolean, as rows × labels, and `samples` gives each row's sample.
    """
    pairs = 4 * samples[:, None] + 2 * slim + dense
    counts = pairs.flatten().bincount(minlength=4 * (int(samples.max()) + 1)).view(-1, 4).cpu()
    codes = torch.arange(4, device="cpu").expand_as(counts)
    return torch.stack([codes // 2, codes % 2, counts], 2)


def count_usual(table: Tensor) -> tuple[int, Tensor, Tensor]:
    """Return the dense model's most frequent answer, and each sample's count of it and of all."""
    _, dense, counts = table.unbind(2)
    usual = int(dense.flatten().bincount(counts.flatten().double()).argmax())
    return usual, (counts * (dense == usual)).sum(1).double(), counts.sum(1).double()


def count_rare(table: Tensor, usual: int) -> tuple[Tensor, Tensor]:
    """Return each sample's numerator and denominator of the F1 on answers other than `usual`."""
    slim, dense, counts = table.unbind(2)
    in_slim, in_dense = counts * (slim != usual), counts * (dense != usual)
    return (in_dense * (slim == dense)).sum(1).double(), (in_slim + in_dense).sum(1).double() / 2
