"""Matching the user's labels to a model's classes, and noticing when they are matched wrongly."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from decimal import Decimal
from operator import eq
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from tp_mtlasso.api.labels.tuning import TUNING
from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.utils.extras import import_optional

_PLACEHOLDER = re.compile(r"LABEL_\d+")  # what transformers calls a class that has no name
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?")
_SYNSET = re.compile(r"n\d{8}")
_IMAGENET_CLASSES = 1000
_SHOWN = 6  # A message lists at most this many labels or classes.


def match_classes(
    labels: Sequence[Any],
    answers: Sequence[int],
    count: int,
    names: Sequence[str] | None,
    other_labels: Sequence[Any] = (),
) -> dict[Any, int]:
    """Return the index of the class that each distinct label stands for.

    Labels match by the classes' names in any letter case, or else as indices, or else as ImageNet's
    synsets or names. A head without names may also have been trained on the labels in sorted order,
    as `ImageFolder` and `LabelEncoder` number them, if the counts agree. A warning says so.

    Args:
        labels: The label of each sample, as the user's data has it.
        answers: The dense model's class for each sample. Where two matchings are possible, as when
            "10" may come before or after "2", the one that agrees more with these is taken.
        count: The number of the model's classes.
        names: The name of each class, if the model states them.
        other_labels: The labels of samples that are not scored. They complete the sorted order if
            a rare class is missing from `labels`.

    Raises:
        DataError: A label matches no class.
    """
    distinct = _find_distinct(labels)
    unmatched, options = distinct, []
    for known in _list_namings(distinct, count, names):
        if not (missing := [label for label in distinct if normalise(label) not in known]):
            options.append(known)
            break
        unmatched = min(unmatched, missing, key=len)
    orders = []
    if not has_names(names):
        orders = _list_sorted_orders(distinct, count) or _list_sorted_orders(
            _find_distinct([*distinct, *other_labels]), count
        )
    if not options + orders:
        classes = (
            f"Its classes are {abbreviate(names)}. Use those names, or"
            if names and has_names(names)
            else f"It has {count} unnamed classes, and the data has {len(distinct)} labels. Use"
        )
        raise DataError(
            f"{len(unmatched)} label(s) match no class of the model: {abbreviate(unmatched)}. "
            f"{classes} the numbers 0 to {count - 1}, and check --label-column."
        )
    keys = list(map(normalise, labels))
    best = max(options + orders, key=lambda known: sum(map(eq, map(known.get, keys), answers)))
    if best not in options:
        warnings.warn(
            "The model does not name its classes, so the labels are matched to them in sorted "
            f"order: {abbreviate(list(best))}.",
            MTLassoWarning,
            stacklevel=2,
        )
    return {label: best[normalise(label)] for label in distinct}


def check_matching(labels: Sequence[Hashable], answers: Sequence[Hashable]) -> None:
    """Check that the dense model's `answers` bear out the way that `labels` were matched.

    A wrong matching shows when another assignment of labels to classes does far better. That
    assignment is found on half of the samples and tried on the rest, since some assignment always
    fits the samples that chose it.

    Raises:
        DataError: The model does no better than chance, and another assignment does far better.
            Only one of those gives a warning.
    """
    if len(labels) < 2:
        return
    classes, indices = np.unique(np.array([labels, answers], object), return_inverse=True)
    true, given = indices.reshape(2, -1)
    accuracy = float(np.mean(true == given))
    true_shares, given_shares = (
        np.bincount(x, minlength=len(classes)) / len(x) for x in (true, given)
    )
    chance = float(true_shares @ given_shares)
    is_chance = chance < 1 and accuracy <= chance + _margin(chance, len(true))

    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (true[::2], given[::2]), 1)
    confusion += 0.5 * np.eye(len(classes))  # A label stays with its class unless the data objects.
    _, assignment = linear_sum_assignment(confusion, maximize=True)
    remapped = float(np.mean(assignment[true[1::2]] == given[1::2]))
    baseline = max(accuracy, chance)
    gain = max(TUNING.remapping_gain, _margin(baseline, len(true) // 2))

    finding = f"The dense model is right on {accuracy:.0%} of the labels"
    finding += f", which is no better than chance ({chance:.0%})" * is_chance
    if remapped > baseline + gain:
        finding += (
            f", but would be right on {remapped:.0%} if they stood for other classes. They are "
            "probably numbered or sorted in another order than the model's classes. Give them the "
            "model's own names or numbers."
        )
        if is_chance:
            raise DataError(finding)
        warnings.warn(finding, MTLassoWarning, stacklevel=2)
    elif is_chance:
        warn_of_poor_score(finding)


def warn_of_poor_score(finding: str) -> None:
    """Warn that the labels may not be this model's, after `finding`, a clause on its low score."""
    warnings.warn(
        f"{finding}, so its score says little about pruning. Check that these labels are for this "
        "model.",
        MTLassoWarning,
        stacklevel=2,
    )


def normalise(label: Any) -> str:
    """Return the text by which a label is compared, so that "Cat" is "cat".

    A whole number has one spelling, so 1.0, "01" and NumPy's "1.000e+00" are all "1".
    """
    text = str(label).strip().casefold()
    if _NUMBER.fullmatch(text):
        number = Decimal(text)  # A float would round long codes, and so merge their classes.
        return str(int(number)) if number == int(number) else text
    return re.sub(r"(?<=\w)[\s_-]+", " ", text)


def has_names(names: Sequence[str] | None) -> bool:
    """Return whether `names` say what the classes are, and are not just placeholders."""
    return names is not None and not all(map(_PLACEHOLDER.fullmatch, names))


def abbreviate(items: Sequence[Any]) -> str:
    """Return the first few of `items` as text for a message, with a count of the rest."""
    more = f" and {len(items) - _SHOWN:,} more" if len(items) > _SHOWN else ""
    return ", ".join(repr(item)[:40] for item in items[:_SHOWN]) + more


def _find_distinct(labels: Iterable[Any]) -> list[Any]:
    """Return the distinct labels, sorted as text. Raise `DataError` if one is a list or dict."""
    try:
        return sorted(set(labels), key=str)
    except TypeError as error:
        raise DataError(
            "Accuracy needs one class for each sample, but these labels are lists or mappings. "
            "Name another column with --label-column."
        ) from error


def _list_namings(
    labels: list[Any], count: int, names: Sequence[str] | None
) -> Iterator[dict[str, int]]:
    """Yield maps from a normalised label to a class, in the order in which they are trusted."""
    if names is not None:
        yield _index_names(names)
    yield {str(index): index for index in range(count)}
    if count == 2:
        yield {"false": 0, "true": 1}
    are_synsets = all(_SYNSET.fullmatch(normalise(label)) for label in labels)
    # A head that was fine-tuned on as many classes as there are labels is not ImageNet's.
    if len(labels) < count and (are_synsets or (count == _IMAGENET_CLASSES and names is None)):
        data = import_optional("timm.data", "timm")
        if subset := data.infer_imagenet_subset({"num_classes": count}):
            info = data.ImageNetInfo(subset)
            yield _index_names(info.label_names() if are_synsets else info.label_descriptions())
    elif are_synsets and count == _IMAGENET_CLASSES:
        yield _index_names(labels)  # ImageNet's classes are its synsets in sorted order.


def _list_sorted_orders(labels: list[Any], count: int) -> list[dict[str, int]]:
    """Return the classes of sorted `labels`: in order of value if numbers, and in that of text."""
    keys = list(dict.fromkeys(map(normalise, labels)))
    orders = [sorted(keys, key=float), keys] if all(map(_NUMBER.fullmatch, keys)) else [keys]
    return [{key: i for i, key in enumerate(order)} for order in orders if len(order) == count]


def _index_names(names: Sequence[str]) -> dict[str, int]:
    """Map each name to its class, and likewise each synonym in a name such as "tench, Tinca".

    A name or synonym that several classes share is left out.
    """
    known: dict[str, int] = {}
    synonyms = [(part, index) for index, name in enumerate(names) for part in name.split(",")]
    for pairs in (synonyms, [(name, index) for index, name in enumerate(names)]):
        counts = Counter(normalise(name) for name, _ in pairs)
        known |= {normalise(name): index for name, index in pairs if counts[normalise(name)] == 1}
    return known


def _margin(share: float, count: int) -> float:
    """Return by how much a share of `count` samples must exceed `share` for that to be no fluke."""
    return TUNING.significance * math.sqrt(share * (1 - share) / count)
