"""Language modelling: a score for each word of the vocabulary, at each position of a text."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.tally import RowTally, Tally, kl_divergences, same_top_class
from tp_mtlasso.model.tasks.base import BaseTask
from tp_mtlasso.model.tasks.classes import TOP_CLASS


class NextToken(BaseTask):
    """A language model, which is judged and distilled by the KL divergence at each token."""

    name = "tokens"
    criteria = (
        Criterion("kl", 0.05, 0.25, "has a KL divergence of {value} nats a token"),
        replace(TOP_CLASS, phrase="agrees on the top-1 token for {value}"),
    )
    scores_tokens = True
    squared_error_weight = 0.25  # Most of a vocabulary's logits are for words that never come.

    def make_tallies(self) -> list[Tally[Any]]:
        """Return an accumulator for the KL divergence and the top-1 agreement."""
        divergence = partial(kl_divergences, probabilities=self.info.probabilities)
        return [RowTally(same_top_class, divergence)]

    def sum_divergence(self, slim: Tensor, dense: Tensor, temperature: float) -> Tensor:
        """Return the KL divergence between the distributions over words, summed over tokens."""
        softened = slim / temperature, dense / temperature
        return kl_divergences(*softened, probabilities=self.info.probabilities).sum()
