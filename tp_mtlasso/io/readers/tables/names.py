"""What the usual names of columns mean."""

import re

LABELS = {
    *("label", "labels", "target", "targets", "class", "y", "outcome", "gold_label"),
    *("class_id", "label_id", "ground_truth"),
}
TEXTS = {
    *("text", "texts", "sentence", "content", "body", "document", "review", "comment", "tweet"),
    *("message", "prompt", "query", "question", "context", "passage", "title", "source", "name"),
}
_IDS = {"id", "ids", "idx", "index", "row", "row_number", "rownumber", "uid", "uuid", "guid", "qid"}
# pandas gives these names to an index without a name, when it reads CSV and writes Parquet.
_PANDAS_INDEX = re.compile(r"unnamed_0(_\d+)?|index_level_\d+")


def normalize_name(name: str) -> str:
    """Return a name in snake case, so that "PassengerId" and "passenger id" are the same."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def is_label_name(name: str) -> bool:
    """Return whether a column's name plainly says that it holds labels."""
    return normalize_name(name) in LABELS


def is_id_name(name: str) -> bool:
    """Return whether a column's name says that it only identifies rows. A blank name does too."""
    plain = normalize_name(name)
    return not is_label_name(name) and (
        name in ("", "#")
        or plain in _IDS
        or plain.endswith("_id")
        or bool(_PANDAS_INDEX.fullmatch(plain))
    )


def is_known_name(name: str) -> bool:
    """Return whether a cell is one of the usual names of a column."""
    return bool(name) and (is_id_name(name) or normalize_name(name) in LABELS | TEXTS)
