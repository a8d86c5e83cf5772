"""The entities that a tagger or a segmentation model finds, which its background would outvote."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tp_mtlasso.model.outputs.tensors import is_discrete
from tp_mtlasso.model.outputs.tuning import TUNING

_OUTSIDE = "O"
_SPAN_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?")  # BIO, BIOES, BILOU and BMES tags


@dataclass(frozen=True)
class TagScheme:
    """What is known of the classes of an output that may give one to each token or pixel.

    Attributes:
        certain: Whether the output is known to hold class scores.
        labels: The names of the classes, if the model's configuration has them.
        padding_id: The token that pads a sequence, for a model that takes no mask.
    """

    certain: bool
    labels: tuple[str, ...] = ()
    padding_id: int | None = None

    @property
    def has_spans(self) -> bool:
        """Whether the labels mark where an entity begins and continues."""
        inside = [label for label in self.labels if label != _OUTSIDE]
        return _OUTSIDE in self.labels and all(map(_SPAN_TAG.fullmatch, inside))

    def find_unpadded(self, tokens: Tensor, rows: int) -> Tensor:
        """Return a mask over an output's `rows` rows that is false at the input's padding token."""
        if self.padding_id is None or not is_discrete(tokens) or tokens.numel() != rows:
            return torch.ones(rows, dtype=torch.bool, device="cpu")
        return (tokens != self.padding_id).flatten().cpu()

    def count_entities(self, slim: Tensor, dense: Tensor, samples: Tensor, classes: int) -> Tensor:
        """Count the entities that both models find, that the slim one finds, and the dense one.

        Args:
            slim: The slim model's class at each position.
            dense: The dense model's class at each position.
            samples: The sample that each position belongs to, in ascending order.
            classes: The number of classes.

        Returns:
            The three counts as samples × classes × 3. An entity is a span if the labels mark
            spans, and otherwise one position. A span is counted under one class of its type.
        """
        if self.has_spans:
            slim, slim_ends = self._find_spans(slim, samples)
            dense, dense_ends = self._find_spans(dense, samples)
            shared = (slim == dense) & (slim_ends == dense_ends)
        else:
            shared = slim == dense
        size = (int(samples.max()) + 1) * classes
        counts = [
            (samples * classes + tags)[tags >= 0].bincount(minlength=size)
            for tags in (dense.where(shared, -1), slim, dense)
        ]
        return torch.stack(counts, 1).view(-1, classes, 3)

    def sum_foreground(self, counts: Tensor) -> Tensor | None:
        """Sum the counts from `count_entities` over all classes but the background.

        Returns:
            Samples × 3, or None if no class is named "O" or takes most of the positions.
        """
        if _OUTSIDE in self.labels:
            background = self.labels.index(_OUTSIDE)
        else:
            totals = counts[..., 2].sum(0)
            background = int(totals.argmax())
            share = TUNING.background_share if self.certain else TUNING.uncertain_background_share
            if totals.max() < share * totals.sum():
                return None
        return counts.sum(1) - counts[:, background]

    def _find_spans(self, tags: Tensor, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the type and the last position of the span that begins at each position, or −1.

        As in the CoNLL evaluation, an inside tag that continues nothing begins a span.
        """
        parts = [_SPAN_TAG.fullmatch(label) for label in self.labels]
        names = [part and (part[2] or "") for part in parts]
        types = tags.new_tensor([-1 if name is None else names.index(name) for name in names])[tags]
        opens, closes = (
            tags.new_tensor([bool(part and part[1] in prefixes) for part in parts]).bool()[tags]
            for prefixes in ("BSU", "ESLU")
        )
        breaks = (types.diff() != 0) | (samples.diff() != 0) | opens[1:] | closes[:-1]
        edge = breaks.new_ones(1)
        begins, ends = (torch.cat(pair) & (types >= 0) for pair in ((edge, breaks), (breaks, edge)))
        last = torch.full_like(tags, -1).masked_scatter(begins, ends.nonzero().flatten())
        return types.where(begins, -1), last


def read_labels(model: nn.Module, classes: int) -> tuple[str, ...]:
    """Return the class names from a configuration in `model` that has `classes` of them, or ()."""
    for module in model.modules():
        names = getattr(getattr(module, "config", None), "id2label", None)
        if isinstance(names, Mapping) and len(names) == classes:
            by_index = {str(index): str(name) for index, name in names.items()}
            return tuple(by_index.get(str(index), "") for index in range(classes))
    return ()


def read_padding_id(model: nn.Module) -> int | None:
    """Return the padding token of the model's first embedding, if it has one."""
    return next((m.padding_idx for m in model.modules() if isinstance(m, nn.Embedding)), None)
