"""Finding near-copies among sequences of tokens: texts that differ in a token or two.

Texts are compared as sets of bigrams. Bigrams that most texts have, as those of a shared prompt
do, are no sign of copying and are left out. MinHash proposes the pairs to compare.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tp_mtlasso.data.copies.near_values import NO_LINKS, Links
from tp_mtlasso.data.copies.tuning import TUNING

Tokens = NDArray[np.int64]

_EDGE = -1  # This token stands before and after each text.


def link_tokens(texts: list[Tokens]) -> Links:
    """Return pairs of texts that differ in only a few tokens, as a 2 × pairs array of indices.

    Each text is linked to some of its near-copies that come earlier in the list.
    """
    bigrams = _make_bigram_matrix(texts)
    shares = bigrams.sum(0) / len(texts)
    information = np.where(shares <= 0.6, -np.log(shares), 0)
    candidates = np.hstack([NO_LINKS, *_propose_pairs(bigrams[:, information > 0])])
    candidates = np.stack(np.divmod(np.unique([len(texts), 1] @ candidates), len(texts)))
    sizes, links = bigrams.sum(1), [NO_LINKS]
    for pairs in np.array_split(
        candidates, candidates.shape[1] // TUNING.pairs_per_chunk + 1, axis=1
    ):
        common = bigrams[pairs[0]] * bigrams[pairs[1]]
        differing = sizes[pairs].max(0) - common.sum(1)
        likely = (differing <= 2 * TUNING.max_token_edits) & (
            differing <= 2 * (common @ (information > 0))
        )
        # Each edit gives chance more ways to make two texts match.
        likely &= (
            common @ information >= 2 * math.log(len(texts)) + TUNING.min_surprise + differing / 2
        )
        pairs = pairs[:, likely]
        links.append(pairs[:, [_differ_by_few_edits(texts[i], texts[j]) for i, j in pairs.T]])
    return np.hstack(links)


def _make_bigram_matrix(texts: list[Tokens]) -> csr_array:
    """Return a sparse matrix of texts × bigrams, with a one where the text has the bigram."""
    edge = np.array([_EDGE])
    tokens = np.concatenate([edge, *(part for text in texts for part in (text, edge))])
    _, columns = np.unique((tokens[:-1] << 32) + tokens[1:], return_inverse=True)
    rows = np.repeat(np.arange(len(texts)), [len(text) + 1 for text in texts])
    return csr_array((np.ones(len(rows), bool), (rows, columns))).astype(np.float32)


def _propose_pairs(bigrams: csr_array) -> Iterator[Links]:
    """Yield candidate pairs of similar texts, as one 2 × pairs array for each MinHash band.

    In each band, a text is paired with the first one that has the same two minimum hashes.
    """
    random = np.random.default_rng(0)
    (texts,) = np.nonzero(np.diff(bigrams.indptr))
    for _ in range(TUNING.minhash_bands if len(texts) else 0):
        hashes = random.integers(1 << 31, size=(2, bigrams.shape[1]))
        low, high = (np.minimum.reduceat(h[bigrams.indices], bigrams.indptr[texts]) for h in hashes)
        _, firsts, buckets = np.unique((high << 31) + low, return_index=True, return_inverse=True)
        pairs = np.stack([texts, texts[firsts[buckets]]])
        yield pairs[:, pairs[0] != pairs[1]]


def _differ_by_few_edits(text: Tokens, other: Tokens) -> bool:
    """Return whether a few short replacements, insertions or deletions turn `text` into `other`."""
    first, second = text.tolist(), other.tolist()
    edits = 0
    # An edit skips `a` tokens of the first text and `b` of the second. Short ones are tried first.
    skips = [
        (a, b)
        for a in range(TUNING.max_edit_length + 1)
        for b in range(TUNING.max_edit_length + 1)
        if a or b
    ]
    skips.sort(key=lambda skip: (max(skip), abs(skip[0] - skip[1])))
    while first != second and edits < TUNING.max_token_edits:
        start = _common_prefix_length(first, second)
        matches = [_common_prefix_length(first[start + a :], second[start + b :]) for a, b in skips]
        ends = [first[start + a :] == second[start + b :] for a, b in skips]
        if not any(ends) and not any(matches):
            return False
        a, b = skips[ends.index(True) if any(ends) else matches.index(max(matches))]
        first, second, edits = first[start + a :], second[start + b :], edits + max(a, b)
    return first == second and edits <= TUNING.max_token_edits


def _common_prefix_length(first: list[int], second: list[int]) -> int:
    """Return the number of leading tokens that the two lists have in common."""
    unequal = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))
