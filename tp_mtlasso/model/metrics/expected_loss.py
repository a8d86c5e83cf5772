"""Estimating, without labels, how many points of accuracy a slim classifier loses.

If the dense model's probabilities are right, a changed answer loses the probability of the dense
answer less that of the slim one. A near tie that flips thus costs almost nothing.

Two corrections make that usable. A model that is sure of everything, as most are on their own
training data, has its probabilities softened, and one that is sure of nothing has them sharpened.
And few samples flip at all, so their count is noisy: each sample is judged many times, with the
same random offsets added to both models' logits.
"""

import math

import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from torch import Tensor

from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure, estimate_mean
from tp_mtlasso.model.metrics.tally import OutputPair, Tally
from tp_mtlasso.model.metrics.tuning import TUNING

EXPECTED_LOSS = Criterion(
    "loss",
    close=1.0,
    damaged=5.0,
    phrase="is expected to lose {value} points",
    style=".1f",
    close_bound=2.0,
    power=2,
    search_margin=2.0,  # The verdict has samples of its own, which may be as unlucky again.
)
_ABSENT = -1e4  # The logit of a class that cannot be the answer. It is finite, to keep sums so.
_ROWS_AT_ONCE = 256


class LossTally(Tally[tuple[Tensor, Tensor, int]]):
    """Measures the expected loss in points, from the leading logits of both models.

    Args:
        probabilities: Whether the outputs are probabilities rather than logits.
        choices: The number of separate choices that stand side by side in a row, such as the start
            and the end of an answer. Each counts for an equal part of its sample.
    """

    def __init__(self, *, probabilities: bool = False, choices: int = 1) -> None:
        super().__init__()
        self._probabilities, self._choices = probabilities, choices

    def add(self, pair: OutputPair) -> None:
        """Record each held-out choice's leading logits and its sample, and the count of classes."""
        if not pair.fitted:
            slim, dense = (self._to_logits(rows.values) for rows in (pair.slim, pair.dense))
            samples = pair.dense.samples.repeat_interleave(self._choices)
            leading = _keep_leading_classes(slim, dense)
            self.records.append((leading.cpu(), samples.cpu(), dense.shape[1]))

    def measure(self, records: list[tuple[Tensor, Tensor, int]]) -> list[Measure]:
        """Return the mean expected loss over the samples, in points."""
        if not records:
            return []
        leading, owners, classes = zip(*records, strict=True)
        logits = torch.cat(leading)
        logits = logits / _find_temperature(logits[:, 1], max(classes))
        losses = torch.cat([_expect_losses(part) for part in logits.split(_ROWS_AT_ONCE)])
        parts = zip(losses.split(list(map(len, owners))), owners, strict=True)
        sums = torch.cat([samples.bincount(part.double()) for part, samples in parts])
        counts = torch.cat([samples.bincount() for samples in owners])
        return [estimate_mean(EXPECTED_LOSS.name, 100 * sums, counts.double())]

    def _to_logits(self, values: Tensor) -> Tensor:
        """Return a row of logits for each choice, whose largest is zero."""
        values = values.float().reshape(len(values) * self._choices, -1)
        if values.shape[1] == 1:  # A single score says yes or no.
            values = torch.cat([values, 1 - values if self._probabilities else 0 * values], 1)
        logits = values.log() if self._probabilities else values
        return (logits - logits.amax(1, keepdim=True)).nan_to_num(_ABSENT).clamp(min=_ABSENT)


def convert_to_loss(kept: Measure, share_lost: float) -> Measure:
    """Return the expected loss in points, if `share_lost` of the changed answers were right ones.

    `kept` is the share of the dense model's answers that the slim model keeps.
    """
    value, low, high = (100 * share_lost * (1 - x) for x in (kept.value, kept.high, kept.low))
    return Measure(EXPECTED_LOSS.name, value, low, high)


def _keep_leading_classes(slim: Tensor, dense: Tensor) -> Tensor:
    """Return both models' logits for the classes that lead in either, as rows × 2 × classes."""
    count = TUNING.leading_classes
    leading = torch.maximum(slim, dense).topk(min(count, dense.shape[1])).indices
    both = torch.stack([slim.gather(1, leading), dense.gather(1, leading)], 1)
    return F.pad(both, (0, count - both.shape[2]), value=_ABSENT)


def _find_temperature(dense: Tensor, classes: int) -> float:
    """Return the temperature nearest to 1 at which the dense model's confidence is plausible."""

    def measure_confidence(log_temperature: float) -> float:
        return float((dense / math.exp(log_temperature)).softmax(1).amax(1).mean())

    least, most = TUNING.confidence_bounds
    least = TUNING.least_confidence_among_many if classes > TUNING.many_classes else least
    if least <= (confidence := measure_confidence(0)) <= most:
        return 1.0
    wanted, sign = (most, 1) if confidence > most else (least, -1)
    furthest = sign * math.log(TUNING.max_temperature)
    if sign * (measure_confidence(furthest) - wanted) >= 0:
        return math.exp(furthest)
    return math.exp(brentq(lambda x: measure_confidence(x) - wanted, 0, furthest, xtol=1e-3))


def _expect_losses(logits: Tensor) -> Tensor:
    """Return each row's mean loss over random offsets, from `logits` of rows × 2 × classes."""
    generator = torch.Generator().manual_seed(0)
    offsets = torch.randn(TUNING.offset_draws, logits.shape[2], generator=generator, device="cpu")
    slim, dense = (logits[:, :, None] + TUNING.offset_scale * offsets).unbind(1)
    probabilities = dense.softmax(2)
    best, answer = probabilities.amax(2), slim.argmax(2)
    answered = probabilities.gather(2, answer[..., None])[..., 0]
    costs = best - answered + TUNING.min_flip_cost * (best + answered)
    return (costs * (answer != dense.argmax(2))).mean(1)
