"""Text generation by an encoder-decoder, such as translation or summarisation."""

from collections.abc import Sequence

import torch

from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure, estimate_share
from tp_mtlasso.model.outputs.description import OutputInfo
from tp_mtlasso.model.tasks.base import BaseTask


class Generation(BaseTask):
    """An encoder-decoder, which is judged by the share of its greedy texts that are unchanged.

    Its logits are compared and distilled as any language model's are. The texts come from running
    both models' `generate`, which `compare_texts` does.
    """

    criteria = (
        Criterion(
            "texts", 0.9, 0.5, "changes {missed:,} of the generated texts and keeps {value}", ".1%"
        ),
    )

    @classmethod
    def applies_to(cls, info: OutputInfo) -> bool:
        """Return False, since generation belongs to a whole model and not to one output."""
        return False

    @staticmethod
    def measure_texts(unchanged: Sequence[bool]) -> tuple[Measure, ...]:
        """Return the share of texts that are unchanged, or nothing if there are no texts."""
        if not unchanged:
            return ()
        hits = torch.tensor(unchanged, dtype=torch.double, device="cpu")
        return (estimate_share("texts", hits, torch.ones_like(hits)),)
