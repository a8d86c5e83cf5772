"""Comparisons of sequences of tokens, by the standard metrics for texts.

torchmetrics takes seconds to load, so it is imported only when two sequences differ.
"""

from collections.abc import Sequence

import torch

from tp_mtlasso.model.metrics.intervals import Measure, estimate_share

Tokens = Sequence[int]


def measure_identical(name: str, pairs: Sequence[tuple[Tokens, Tokens]]) -> Measure:
    """Return the share of `pairs` whose two sequences are the same."""
    return _estimate_from_counts(name, [(slim == dense, 1) for slim, dense in pairs])


def measure_tokens_kept(name: str, pairs: Sequence[tuple[Tokens, Tokens]]) -> Measure:
    """Return the share of tokens that need no edit to turn each slim sequence into the dense one.

    It is one minus the error rate, but over the longer sequence, so that it is never negative.
    """
    lengths = [max(map(len, pair)) for pair in pairs]
    counts = [(n - _count_edits(*pair), n) for n, pair in zip(lengths, pairs, strict=True)]
    return _estimate_from_counts(name, counts)


def measure_token_f1(name: str, pairs: Sequence[tuple[Tokens, Tokens]]) -> Measure:
    """Return the mean of SQuAD's F1 between the tokens of the two sequences in each pair."""
    return _estimate_from_counts(name, [(_score_overlap(*pair), 1) for pair in pairs])


def _estimate_from_counts(name: str, counts: Sequence[tuple[float, int]]) -> Measure:
    """Return the share of hits, given each sample's hits and trials."""
    if not any(trials for _, trials in counts):
        return Measure(name, 1.0, 0.0, 1.0)  # There was nothing to lose, so nothing is known.
    hits, trials = torch.tensor(counts, dtype=torch.double, device="cpu").T
    return estimate_share(name, hits, trials)


def _count_edits(slim: Tokens, dense: Tokens) -> int:
    """Return the fewest insertions, deletions and substitutions that make two sequences equal."""
    if slim == dense or not dense:
        return len(slim) - len(dense)
    from torchmetrics.functional.text import word_error_rate

    return round(float(word_error_rate(_as_words(slim), _as_words(dense))) * len(dense))


def _score_overlap(slim: Tokens, dense: Tokens) -> float:
    """Return the F1 between two sequences as bags of tokens, from 0 to 1."""
    if slim == dense:
        return 1.0
    from torchmetrics.functional.text import squad

    prediction = {"id": "", "prediction_text": _as_words(slim)}
    return float(squad(prediction, {"id": "", "answers": {"text": [_as_words(dense)]}})["f1"]) / 100


def _as_words(tokens: Tokens) -> str:
    """Return a text with one word for each token."""
    return " ".join(map(str, tokens))
