"""The entities that a tagger or a segmentation model finds, which its background would outvote."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tp_mtlasso.model.outputs import is_discrete

MOST_TAGS = 1024  # more than these are a vocabulary
_OUTSIDE = "O"
_SPAN_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?")  # of BIO, BIOES, BILOU and BMES
# The share of all positions from which the most frequent class is a background. An output that is
# not known to hold class scores needs more, since one channel of any image is often the largest.
_DOMINANT = 2 / 3
_SURELY_DOMINANT = 0.8


@dataclass(frozen=True)
class Tagging:
    """What is known of an output that may give a class to each token or pixel."""

    certain: bool  # whether the output is known to hold class scores
    labels: tuple[str, ...] = ()  # from the model's configuration
    padding_id: int | None = None  # the token that pads a sequence, for a model without a mask

    @property
    def has_spans(self) -> bool:
        """Whether the labels mark where an entity begins and continues."""
        inside = [label for label in self.labels if label != _OUTSIDE]
        return _OUTSIDE in self.labels and all(map(_SPAN_TAG.fullmatch, inside))

    def find_real(self, tokens: Tensor, rows: int) -> Tensor:
        """Return which of an output's `rows` are not at the padding token of the model's input."""
        if self.padding_id is None or not is_discrete(tokens) or tokens.numel() != rows:
            return torch.ones(rows, dtype=torch.bool, device="cpu")
        return (tokens != self.padding_id).flatten().cpu()

    def count(self, slim: Tensor, dense: Tensor, samples: Tensor, classes: int) -> Tensor:
        """Count the finds that the models share, the slim one's and the dense one's.

        Args:
            slim: The slim model's class at each position.
            dense: The dense model's.
            samples: The sample that each position belongs to, in ascending order.

        Returns:
            Samples × classes × 3. A span is counted under one of the classes of its type.
        """
        if self.has_spans:
            (ours, our_ends), (theirs, their_ends) = (
                self._find_spans(tags, samples) for tags in (slim, dense)
            )
            shared = (ours == theirs) & (our_ends == their_ends)
        else:
            ours, theirs, shared = slim, dense, slim == dense
        size = (int(samples.max()) + 1) * classes
        counts = [
            (samples * classes + found)[found >= 0].bincount(minlength=size)
            for found in (theirs.where(shared, -1), ours, theirs)
        ]
        return torch.stack(counts, 1).view(-1, classes, 3)

    def without_background(self, counts: Tensor) -> Tensor | None:
        """Sum `counts` over the classes of entities, or return None if there is no background."""
        if _OUTSIDE in self.labels:
            background = self.labels.index(_OUTSIDE)
        else:
            totals = counts[..., 2].sum(0)
            background = int(totals.argmax())
            if totals.max() < (_DOMINANT if self.certain else _SURELY_DOMINANT) * totals.sum():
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
    """Return the names of the classes, if a configuration in the model has as many."""
    for module in model.modules():
        names = getattr(getattr(module, "config", None), "id2label", None)
        if isinstance(names, Mapping) and len(names) == classes:
            by_index = {str(index): str(name) for index, name in names.items()}
            return tuple(by_index.get(str(index), "") for index in range(classes))
    return ()


def read_padding_id(model: nn.Module) -> int | None:
    """Return the padding token of the model's first embedding, if it has one."""
    return next((m.padding_idx for m in model.modules() if isinstance(m, nn.Embedding)), None)
