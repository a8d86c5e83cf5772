"""Grouping pairs of texts that share one text, such as the candidates for one query.

Such samples are no copies, but a model that suits one of them tends to suit the others too.
"""

from collections import defaultdict
from operator import itemgetter

from tp_mtlasso.data.pieces import Piece, group_by_kind, join_pieces
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.tuning import TUNING
from tp_mtlasso.model.outputs.texts import TextFormat
from tp_mtlasso.model.padding import Padding

_Pair = tuple[tuple[int, ...], tuple[int, ...]]  # The tokens of a sample's two texts.


def find_topics(pieces: list[Piece], padding: Padding, processes: Processes) -> list[list[bytes]]:
    """Return the digests of all processes' `pieces`, in groups that are in a random order.

    Pairs are grouped by the text that repeats more often: the first for a query and its candidates,
    and the second for the questions on one context. Any other sample is a group by itself.
    So are all pairs if they have only a few such texts, as with the hypotheses of zero-shot labels.
    """
    pairs = dict(processes.gather_lists(list(_read_pairs(pieces, padding).items())))
    shared = min(map(itemgetter, (0, 1)), key=lambda pick: len(set(map(pick, pairs.values()))))
    digests = sorted(processes.gather_lists([piece.digest for piece in pieces]))
    if len(set(map(shared, pairs.values()))) < TUNING.min_topics:
        return [[digest] for digest in digests]
    groups: dict[object, list[bytes]] = defaultdict(list)
    for digest in digests:
        groups[shared(pairs[digest]) if digest in pairs else digest].append(digest)
    # The order must not depend on a group's size or on the choice of held-out samples. Both of
    # those are tied to the ends of a digest, so the key starts in its middle.
    return sorted(groups.values(), key=lambda group: group[0][16:])


def _read_pairs(pieces: list[Piece], padding: Padding) -> dict[bytes, _Pair]:
    """Return both texts of each piece that is a pair, by its digest."""
    if not pieces or padding.model is None or not any(pieces[0].source.stacked):
        return {}
    text_format, pairs = TextFormat.of(padding.model, pieces[0].source.batch, padding), {}
    if text_format.find_ids(pieces[0].source.batch) is None:
        return {}
    for alike in group_by_kind(pieces):
        texts = text_format.read(join_pieces(alike), padding)
        if texts is not None and texts.are_pairs and len(texts.ids) == len(alike):
            rows = zip(alike, texts.first_texts(), texts.ids, texts.second, strict=True)
            for piece, first, ids, second in rows:
                if first is not None:
                    pairs[piece.digest] = first, tuple(ids[second].tolist())
    return pairs
