"""A detector is judged by its detections after suppression, and not by its background anchors."""

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.model.tasks.language.judging import judge
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.schema import OutputSchema


def make_scene(images=50):
    """Return images × (4 + 2 classes) × 40 anchors. Four objects are each seen by two anchors."""
    y = torch.cat([50 * torch.rand(images, 4, 40), 0.01 * torch.rand(images, 2, 40)], 1)
    for anchor in range(8):
        y[:, :4, anchor] = torch.tensor([100.0 * (anchor // 2), 50, 40 + anchor % 2, 40])
        y[:, 4, anchor] = 0.9 - 0.1 * (anchor % 2)
    return y


def judge_change(change, dense=None):
    dense = make_scene() if dense is None else dense
    change(slim := dense.clone())
    schema = OutputSchema.of(Runner(nn.Identity()), dense, Padding(), "detections")
    verdict, found = judge(schema, slim, dense, dense)
    return verdict, (found["detections"].value, found["confirmed"].value)


@pytest.mark.parametrize(
    ("change", "grade", "shares"),
    [
        (lambda y: y[:, :4, 8:].mul_(3), "close", (1, 1)),  # Background boxes move.
        (lambda y: y[:, 4, 0].zero_(), "close", (1, 1)),  # The object's other anchor steps in.
        (lambda y: y[:10, 4, :2].zero_(), "changed", (0.95, 1)),
        (lambda y: y[:, 5, :2].fill_(0.95), "damaged", (0.75, 0.75)),  # The class changes.
        (lambda y: y[:, 0, :2].add_(10), "damaged", (0.75, 0.75)),  # The box slips.
        (lambda y: y[:, 5, 20].fill_(0.6), "damaged", (1, 0.8)),  # An object is made up.
    ],
)
def test_lost_moved_and_made_up_detections_count(change, grade, shares):
    verdict, found = judge_change(change)
    assert verdict.grade == grade and found == pytest.approx(shares)


def test_images_without_objects_cannot_show_closeness():
    verdict, _ = judge_change(lambda y: None, make_scene()[..., 8:])
    assert verdict.grade == "changed" and "Neither model detects" in verdict.doubts[0]


def test_an_output_without_scores_is_refused():
    with pytest.raises(mtl.ArgumentError, match="scores from 0 to 1"):
        judge_change(lambda y: None, torch.randn(4, 6, 10))
