"""Inputs of a sequence classifier: texts or pairs to classify, or pairs to score."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from torch import nn

from tp_mtlasso.errors import DataError, MTLassoWarning
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.io.readers.tables.formats import open_table
from tp_mtlasso.io.readers.tables.table import Table
from tp_mtlasso.io.readers.text_columns import TextKind, choose_text_columns
from tp_mtlasso.io.readers.texts import read_texts
from tp_mtlasso.io.sources.inputs.base import peek
from tp_mtlasso.io.sources.inputs.texts import TextInputs

# sentence-transformers writes one of these into the configuration of a cross-encoder.
_CROSS_ENCODER_SETTINGS = ("sentence_transformers", "sbert_ce_default_activation_function")
_RERANKER_NAME = re.compile("rerank|cross.?encoder", re.IGNORECASE)
_NAME_THE_PAIR = "Name the two texts of each pair with --column A --column B."


class ClassifierInputs(TextInputs):
    """Single texts or pairs, exactly as the user gives them.

    A model with one output that is given pairs is a reranker, or scores their similarity.

    Args:
        needs_pairs: Whether the model is known to be used on pairs only. If not, its configuration
            may still show that. `TextInputs` describes the other arguments.
    """

    def __init__(
        self,
        model: nn.Module,
        core: Any,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        needs_pairs: bool = False,
    ) -> None:
        super().__init__(model, core, tokenizer, max_length=max_length)
        self._has_one_output = core.config.num_labels == 1
        self._takes_pairs = True  # Even without segment ids, as RoBERTa shows.
        self._is_multilabel = core.config.problem_type == "multi_label_classification"
        self._set_task(on_pairs=needs_pairs or _is_made_for_pairs(core.config))

    def _set_task(self, *, on_pairs: bool) -> None:
        """Set `task` and `answer_kind`, given whether the model takes nothing but pairs."""
        self._needs_pairs = on_pairs
        if self._has_one_output and on_pairs:
            self.task, self.answer_kind = "ranking", "score"
        else:
            self.task = None
            self.answer_kind = None if self._is_multilabel and not self._has_one_output else "class"

    def _read_records(self, request: DataRequest) -> Iterator[Record]:
        """Yield the texts or pairs, with a reranker's pairs grouped by their queries."""
        first, records = peek(self._open_records(request))
        if first and self._has_one_output and len(first[0].values) > 1:
            self._set_task(on_pairs=True)
        elif first and self._has_one_output and not self._needs_pairs:
            warnings.warn(
                f"The model has one output, as a reranker has, but {request.path} gives single "
                "texts. If the model is used on pairs, the verdict will not hold for them. "
                + _NAME_THE_PAIR,
                MTLassoWarning,
                stacklevel=1,
            )
        for record in records:
            if len(record.values) == 1 and self._needs_pairs:
                raise DataError(
                    f"This model takes pairs of texts, but {request.path} gives the single text "
                    f"{record.values[0][:60]!r}. {_NAME_THE_PAIR}"
                )
            yield replace(record, group=record.values[0] if self.task == "ranking" else None)

    def _open_records(self, request: DataRequest) -> Iterator[Record]:
        """Return the file's records, read as a reranker's if the model and the columns allow it."""
        if self._has_one_output:
            table = open_table(request.path)
            is_single = not self._needs_pairs and _count_columns(table, request, "text") == 1
            if not is_single and _count_columns(table, request, "pair"):
                return read_texts(request, "pair")
        return super()._read_records(request)


def _count_columns(table: Table, request: DataRequest, kind: TextKind) -> int:
    """Return how many columns the reader of `kind` would take, or 0 if it finds none that suit."""
    try:
        return len(choose_text_columns(table, request, kind))
    except DataError:
        return 0


def _is_made_for_pairs(config: Any) -> bool:
    """Return whether a configuration is plainly that of a cross-encoder or an entailment model.

    One output alone does not show it, since a model may well rate single texts.
    """
    is_named = _RERANKER_NAME.search(PurePath(config.name_or_path).name)
    return (
        any(hasattr(config, setting) for setting in _CROSS_ENCODER_SETTINGS)
        or any("entail" in str(name).lower() for name in config.id2label.values())
        or (config.num_labels == 1 and bool(is_named))
    )
