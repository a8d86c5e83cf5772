"""Text generation by an encoder-decoder, such as translation or summarisation."""

from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.outputs.description import OutputInfo
from tp_mtlasso.model.tasks.base import BaseTask

SAME_TEXTS = Criterion(
    "texts", 0.9, 0.5, "changes {missed:,} of the generated texts and keeps {value}", ".1%"
)


class Generation(BaseTask):
    """An encoder-decoder, which is judged by the share of its greedy texts that are unchanged.

    Its logits are compared and distilled as any language model's are. The texts come from running
    both models' `generate`, which `compare_texts` does.
    """

    criteria = (
        SAME_TEXTS,
        Criterion("tokens", 0.95, 0.7, "keeps {value} of the generated tokens", ".1%"),
    )

    @classmethod
    def applies_to(cls, info: OutputInfo) -> bool:
        """Return False, since generation belongs to a whole model and not to one output."""
        return False
