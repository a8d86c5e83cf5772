"""Dividing the data so that the samples which give the reported score choose nothing."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet
from torch import nn

from tp_mtlasso.api.labels.fingerprints import fingerprint_sample
from tp_mtlasso.api.labels.tuning import TUNING
from tp_mtlasso.data.copies.groups import Copies
from tp_mtlasso.data.pieces import find_shared_positions, split_into_pieces
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.tuning import TUNING as DATA_TUNING
from tp_mtlasso.errors import DataError
from tp_mtlasso.io.sources.inputs.base import Example
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.utils.trees import tensors

Group = list[Example]  # examples that are not independent: copies, or the candidates of one query


@dataclass(frozen=True)
class Division:
    """The user's data in three parts, of which no two share a copy of a sample or a query.

    Attributes:
        pruning: The examples that the pruner fits and validates on.
        search: The labelled groups that guide a search for a target in the user's metric.
        scoring: The labelled groups that give the reported score.
        notes: Sentences for the user on the labelled samples that were left out.
    """

    pruning: list[Example]
    search: list[Group]
    scoring: list[Group]
    notes: tuple[str, ...]


def divide_examples(
    pruning: list[Example], labelled: Iterable[Example], limit: int, *, with_search: bool
) -> Division:
    """Choose the labelled examples to score on, apart from those that pruning uses.

    Labelled examples that pruning does not use come first. If they are few, as when both come from
    one small file, pruning gives up some of its own.

    Args:
        pruning: The examples that were read for pruning.
        labelled: A stream of labelled examples in random order, which may overlap `pruning`.
        limit: The most examples to take from the stream, not counting those in `pruning`.
        with_search: Whether some must also be set aside to guide a search.

    Raises:
        DataError: Too few independent examples have a label.
    """
    taken, notes = _take_labelled(labelled, pruning, limit)
    keys = _find_group_keys([*pruning, *taken])
    used: dict[Hashable, Group] = _gather(pruning, keys[: len(pruning)])
    groups = _gather(taken, keys[len(pruning) :])
    free = [group for key, group in groups.items() if key not in used]

    share = TUNING.reserved_share_with_search if with_search else TUNING.reserved_share
    enough, count = TUNING.enough_samples * (1 + with_search), sum(map(len, free))
    if count < min(enough, share * len(taken)):
        spare = share * len(pruning)
        for key, group in groups.items():
            if key in used and len(used[key]) <= spare and count < enough:
                spare -= len(used.pop(key))
                count += len(group)
                free.append(group)
    if len(free) < TUNING.min_groups * (1 + with_search):
        raise DataError(
            f"Only {len(free)} independent labelled sample(s) can be kept apart from pruning, with "
            "copies and the candidates of one query counted once. Pass more labelled data."
        )
    if left_out := len(taken) - count:
        notes.append(
            f"{left_out:,} labelled samples are not scored, since pruning uses them, or their "
            "near-copies, query or context."
        )
    searched = _count_leading(free, TUNING.max_search_samples) if with_search else 0
    kept = [example for example, key in zip(pruning, keys, strict=False) if key in used]
    return Division(kept, free[:searched], free[searched:], tuple(notes))


def drop_related(examples: list[Example], judging: list[Example]) -> list[Example]:
    """Return the `examples` that share no copy, near-copy or query with any of `judging`."""
    keys = _find_group_keys([*examples, *judging])
    taken = set(keys[len(examples) :])
    return [example for example, key in zip(examples, keys, strict=False) if key not in taken]


def _take_labelled(
    stream: Iterable[Example], pruning: list[Example], limit: int
) -> tuple[list[Example], list[str]]:
    """Return the first examples of `stream` that have a label, and notes on those left out.

    Copies of the examples in `pruning` do not count towards `limit`, and no query is cut short.
    """
    known = {fingerprint_sample(example.sample) for example in pruning}
    taken: list[Example] = []
    notes = []
    count = size = unlabelled = 0
    for example in stream:
        is_full = count >= limit or size >= TUNING.max_bytes
        if is_full and (example.group is None or example.group != taken[-1].group):
            notes.append("There are more labelled samples than are scored, so some were drawn.")
            break
        if example.label is None:
            unlabelled += 1
            continue
        taken.append(example)
        if fingerprint_sample(example.sample) not in known:
            count += 1
            size += sum(tensor.nbytes for tensor in tensors(example.sample))
    if not taken:
        raise DataError("No sample has a label. Name the column of labels with --label-column.")
    if unlabelled:
        notes.append(f"{unlabelled:,} samples are not scored, since they have no label.")
    return taken, notes


def _find_group_keys(examples: list[Example]) -> list[Hashable]:
    """Return a key for each example, which copies, near-copies and one query's examples share."""
    prints = [fingerprint_sample(example.sample) for example in examples]
    joined = DisjointSet(prints)
    first_of_query: dict[str, str] = {}
    ungrouped = {}
    for example, fingerprint in zip(examples, prints, strict=True):
        if example.group is None:
            ungrouped[fingerprint] = example
        else:
            # Near-copies are not joined here, since shared passages would chain all the queries.
            joined.merge(fingerprint, first_of_query.setdefault(example.group, fingerprint))
    for first, *others in _find_near_copies(ungrouped):
        for other in others:
            joined.merge(first, other)
    return [joined[fingerprint] for fingerprint in prints]


def _find_near_copies(examples: dict[str, Example]) -> Iterator[list[str]]:
    """Yield the keys of each small group of near-copies. A large one may be a mere cluster."""
    if not examples:
        return
    samples, padding = [example.sample for example in examples.values()], Padding(nn.Identity())
    pieces = split_into_pieces(samples, padding, find_shared_positions(samples), seed=0)
    key_of_sample = dict(zip(map(id, samples), examples, strict=True))
    key_of_digest = {piece.digest: key_of_sample[id(piece.source.batch)] for piece in pieces}
    size_limit = max(DATA_TUNING.large_group_share * len(samples), DATA_TUNING.large_group_size)
    for group in Copies.of(pieces, padding, Processes()).find_groups():
        if len(group) <= size_limit:
            yield [key_of_digest[digest] for digest in group]


def _gather(examples: list[Example], keys: list[Hashable]) -> dict[Hashable, Group]:
    """Return the examples that have each key, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for example, key in zip(examples, keys, strict=True):
        groups[key].append(example)
    return dict(groups)


def _count_leading(groups: list[Group], limit: int) -> int:
    """Return how many leading groups hold `limit` examples, but at most half of the groups."""
    count = 0
    for number, group in enumerate(groups[: len(groups) // 2], 1):
        count += len(group)
        if count >= limit and number >= TUNING.min_groups:
            return number
    return len(groups) // 2
