"""Object detection in the manner of YOLO: a box, and a score for each class, at every anchor."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.libraries.ultralytics import find_yolo_head
from tp_mtlasso.model.metrics.criterion import Criterion
from tp_mtlasso.model.metrics.intervals import Measure, estimate_share
from tp_mtlasso.model.metrics.tally import OutputPair, Tally
from tp_mtlasso.model.outputs.description import OutputInfo, OutputRows
from tp_mtlasso.model.outputs.units import find_units
from tp_mtlasso.model.tasks.base import BaseTask, Clues
from tp_mtlasso.utils.extras import import_optional

_BOX = 4  # A box is its centre's x and y, its width and its height.
# These two are the defaults of ultralytics' `predict`.
_CONFIDENCE = 0.25
_SUPPRESSION_OVERLAP = 0.7
# A detection's partner needs only this score, so that one that hovers at the threshold is kept.
_PARTNER_CONFIDENCE = 0.15
_PARTNER_OVERLAP = 0.75  # This is the strict overlap of the COCO benchmark.
_MAX_DETECTIONS = 300

_NOTHING_DETECTED = (
    "Neither model detects anything in these images, so they cannot show whether the detections "
    "are kept. Pass images with objects in them, scaled as the model expects."
)


class Detections(BaseTask):
    """A detector, which is judged by the detections that remain after non-maximum suppression."""

    name = "detections"
    criteria = (
        Criterion("detections", 0.98, 0.9, "keeps {value} of the detections", ".1%"),
        Criterion(
            "confirmed",
            0.98,
            0.9,
            "makes detections of which the dense model shares {value}",
            ".1%",
        ),
    )
    graded_by_signal = False  # Most anchors see only background, and their boxes mean nothing.

    @classmethod
    def recognises(cls, clues: Clues) -> bool:
        """Return whether the model is a YOLO with upright boxes, which it gives for each anchor."""
        head, y = find_yolo_head(clues.run.model), clues.first_output
        if head is None or "OBB" in type(head).__name__ or y.dim() != 3:
            return False
        return bool(y.shape[1] == _BOX + head.nc + getattr(head, "nm", 0) + getattr(head, "nk", 0))

    @classmethod
    def describe_outputs(
        cls, clues: Clues, described: Mapping[str, OutputInfo]
    ) -> dict[str, OutputInfo]:
        """Describe the first output, whose boxes and scores are each judged in their own units."""
        name, y = next(iter(described)), clues.first_output.detach()
        head = find_yolo_head(clues.run.model)
        classes = 0 if y.dim() != 3 else y.shape[1] - _BOX if head is None else head.nc
        if classes < 1 or (y[:, _BOX : _BOX + classes] - 0.5).abs().max() > 0.5:
            raise ArgumentError(
                "A detector must return (images, 4 + classes, anchors): each box's centre, width "
                f"and height, and then its scores from 0 to 1. This one returns "
                f"{clues.describe_shapes()}. Pass a `forward_fn` that does, or another `task`."
            )
        rows = OutputRows.of(y, 1, None)
        units = find_units(rows.values, rows.positions, stated=True)
        return {name: OutputInfo(cls.name, 1, units=units, detected_classes=classes)}

    def make_tallies(self) -> list[Tally[Any]]:
        """Return an accumulator for both models' detections."""
        return [_DetectionTally(self.info.detected_classes)]

    def choose_measures(
        self, available: Mapping[str, Measure], earlier: tuple[Measure, ...]
    ) -> tuple[Measure, ...]:
        """Return both measures, with the worse one first: detections can be lost, or made up."""
        return tuple(sorted(super().choose_measures(available, earlier), key=lambda m: m.value))

    @classmethod
    def find_doubts(cls, measures: Sequence[Measure]) -> list[str]:
        """Return a doubt if there was no detection to compare."""
        return [_NOTHING_DETECTED for m in measures[:1] if m.name == "detections" and m.is_vacuous]


class _Found(NamedTuple):
    """The detections in one image, with the boxes as two corners."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor


class _DetectionTally(Tally[Tensor]):
    """Measures how many of each model's detections the other model has too."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self._classes = classes
        self._operations = import_optional("torchvision.ops", "images")

    def add(self, pair: OutputPair) -> None:
        """Record, for each held-out image, both models' matched and total detections."""
        if pair.fitted:
            return
        anchors = pair.dense.samples.bincount().tolist()
        slim, dense = (map(self._detect, y.values.split(anchors)) for y in (pair.slim, pair.dense))
        self.records += [
            torch.tensor([self._match(theirs, ours), self._match(ours, theirs)], device="cpu")
            for ours, theirs in zip(slim, dense, strict=True)
        ]

    def measure(self, records: list[Tensor]) -> list[Measure]:
        """Return the shares of the dense and of the slim model's detections that are matched."""
        if not records:
            return []
        counts = torch.stack(records).double().permute(1, 2, 0)
        names = (criterion.name for criterion in Detections.criteria)
        return [
            estimate_share(name, matched, total) if total.any() else Measure(name, 1.0, 0.0, 1.0)
            for name, (matched, total) in zip(names, counts, strict=True)
        ]

    def _detect(self, anchors: Tensor) -> _Found:
        """Return the detections that survive suppression, from one image's anchors × columns."""
        anchors = anchors.float().cpu()
        scores, classes = anchors[:, _BOX : _BOX + self._classes].max(1)
        boxes = self._operations.box_convert(anchors[:, :_BOX], "cxcywh", "xyxy")
        found = _Found(*(part[scores > _PARTNER_CONFIDENCE] for part in (boxes, scores, classes)))
        kept = self._operations.batched_nms(*found, _SUPPRESSION_OVERLAP)[:_MAX_DETECTIONS]
        return _Found(*(part[kept] for part in found))

    def _match(self, found: _Found, others: _Found) -> tuple[int, int]:
        """Return how many confident detections in `found` have a partner, and how many there are.

        A partner is one of `others` with the same class and nearly the same box. Each serves once.
        """
        is_sure = found.scores > _CONFIDENCE
        overlaps = self._operations.box_iou(found.boxes[is_sure], others.boxes)
        fits = (overlaps >= _PARTNER_OVERLAP) & (found.classes[is_sure, None] == others.classes)
        pairs = linear_sum_assignment(fits.numpy(), maximize=True)
        return int(fits.numpy()[pairs].sum()), len(fits)
