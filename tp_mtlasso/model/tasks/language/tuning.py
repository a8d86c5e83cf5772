"""The tuned numbers of the language tasks. The limits of each grade are in its task's criteria."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LanguageTuning:
    """Thresholds for decoding answers, and for telling a reranker's data from mere pairs."""

    # The most tokens in an answer, as in BERT's own decoding of SQuAD.
    max_answer_tokens: int = 30
    # This share of the held-out pairs must have another candidate for their query. Data on
    # similarity repeats a few first texts by chance, and must not be judged by those alone.
    min_share_with_rivals: float = 0.5
    # Texts that begin with this many tokens in common share a prompt. Fewer may be chance.
    min_prompt_tokens: int = 8
    # The weight of the squared error in distilling a softmax over many tokens or positions, most
    # of which are never chosen.
    wide_softmax_squares_weight: float = 0.25


TUNING = LanguageTuning()
