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

Tokens = NDArray[np.int64]

_EDGE = -1  # stands before and after each text
_BANDS = 24  # of two hashes each
_MOST_EDITS = 4  # between two copies, each of which is two tokens away from their original
_LONGEST_EDIT = 2  # tokens in a row. More are a slot of a template, with new content
_SURPRISE = 4.0  # nats of shared bigrams, beyond what chance gives to the best of all pairs
_PAIRS_AT_ONCE = 4096


def link_tokens(texts: list[Tokens]) -> Links:
    """Link each text to some of its near-copies, which come earlier in the list."""
    bigrams = _bigrams(texts)
    shares = bigrams.sum(0) / len(texts)
    telling = np.where(shares <= 0.6, -np.log(shares), 0)
    candidates = np.hstack([NO_LINKS, *_propose_pairs(bigrams[:, telling > 0])])
    candidates = np.stack(np.divmod(np.unique([len(texts), 1] @ candidates), len(texts)))
    sizes, links = bigrams.sum(1), [NO_LINKS]
    for pairs in np.array_split(candidates, candidates.shape[1] // _PAIRS_AT_ONCE + 1, axis=1):
        common = bigrams[pairs[0]] * bigrams[pairs[1]]
        differing = sizes[pairs].max(0) - common.sum(1)
        likely = (differing <= 2 * _MOST_EDITS) & (differing <= 2 * (common @ (telling > 0)))
        # Each edit gives chance more ways to make two texts alike.
        likely &= common @ telling >= 2 * math.log(len(texts)) + _SURPRISE + differing / 2
        pairs = pairs[:, likely]
        links.append(pairs[:, [_is_edited(texts[i], texts[j]) for i, j in pairs.T]])
    return np.hstack(links)


def _bigrams(texts: list[Tokens]) -> csr_array:
    """Return a matrix of texts × bigrams, with a one where the text has the bigram."""
    edge = np.array([_EDGE])
    tokens = np.concatenate([edge, *(part for text in texts for part in (text, edge))])
    _, columns = np.unique((tokens[:-1] << 32) + tokens[1:], return_inverse=True)
    rows = np.repeat(np.arange(len(texts)), [len(text) + 1 for text in texts])
    return csr_array((np.ones(len(rows), bool), (rows, columns))).astype(np.float32)


def _propose_pairs(bigrams: csr_array) -> Iterator[Links]:
    """Pair each text with the first one whose least hashes are the same, band by band."""
    random, (texts,) = np.random.default_rng(0), np.nonzero(np.diff(bigrams.indptr))
    for _ in range(_BANDS if len(texts) else 0):
        hashes = random.integers(1 << 31, size=(2, bigrams.shape[1]))
        low, high = (np.minimum.reduceat(h[bigrams.indices], bigrams.indptr[texts]) for h in hashes)
        _, firsts, buckets = np.unique((high << 31) + low, return_index=True, return_inverse=True)
        pairs = np.stack([texts, texts[firsts[buckets]]])
        yield pairs[:, pairs[0] != pairs[1]]


def _is_edited(text: Tokens, other: Tokens) -> bool:
    """Return whether a few short replacements, insertions or deletions turn one into the other."""
    first, second, edits = text.tolist(), other.tolist(), 0
    skips = [(a, b) for a in range(_LONGEST_EDIT + 1) for b in range(_LONGEST_EDIT + 1) if a or b]
    skips.sort(key=lambda skip: (max(skip), abs(skip[0] - skip[1])))
    while first != second and edits < _MOST_EDITS:
        start = _common_start(first, second)
        matches = [_common_start(first[start + a :], second[start + b :]) for a, b in skips]
        ends = [first[start + a :] == second[start + b :] for a, b in skips]
        if not any(ends) and not any(matches):
            return False
        a, b = skips[ends.index(True) if any(ends) else matches.index(max(matches))]
        first, second, edits = first[start + a :], second[start + b :], edits + max(a, b)
    return first == second and edits <= _MOST_EDITS


def _common_start(first: list[int], second: list[int]) -> int:
    unequal = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))
