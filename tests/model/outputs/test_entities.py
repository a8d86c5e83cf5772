"""A tagger is judged by the entities that it finds, and not by its background."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.networks import mlp, prune
from tests.stock import noise
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.comparison.agreement import Agreement
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.registry import find_task_doubts
from tp_mtlasso.model.tasks.schema import OutputSchema

BIO = ["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]
BIOES = ["O", "B-PER", "I-PER", "E-PER", "S-PER"]


class Echo(nn.Module):
    """A tagger whose tokens are the tags that it gives them."""

    def __init__(self, labels):
        super().__init__()
        self.config = SimpleNamespace(id2label=dict(enumerate(labels)))
        self.table = nn.Embedding.from_pretrained(4 * torch.eye(len(labels)))

    def forward(self, tags, attention_mask=None):
        return {"logits": self.table(tags)}


def judge(labels, slim, dense, mask=None):
    """Return the measures between two tensors of tags."""
    run = Runner(Echo(labels))
    batch = {"tags": dense} | ({} if mask is None else {"attention_mask": mask})
    task = OutputSchema.of(run, batch, Padding.of(run, [batch]), None)
    error, agreement = OutputError(task), Agreement(task, "logits")
    for measured in (error, agreement):
        measured.add(run.model(slim), run.model(dense), batch)
    return agreement.measures(error.distance(), lambda part: [part])


def encode(labels, *sentences):
    return torch.tensor([[labels.index(tag) for tag in s.split()] for s in sentences])


def f1_of_positions(slim, dense, background=0):
    shared = ((slim == dense) & (dense != background)).sum()
    return float(2 * shared / ((slim != background).sum() + (dense != background).sum()))


def test_bio_spans_count_only_when_their_type_and_both_ends_agree():
    dense = torch.randint(5, (60, 12))
    slim = dense.where(torch.rand(60, 12) < 0.8, torch.randint(5, (60, 12)))

    def spans(tags):
        lines = ("".join("Pp.Ll"[tag] for tag in row) for row in tags)
        found = (re.finditer("[Pp]p*|[Ll]l*", line) for line in lines)
        return {(i, m.span(), m[0][0].upper()) for i, matches in enumerate(found) for m in matches}

    ours, theirs = spans(slim), spans(dense)
    loss, first, _ = judge(BIO, slim, dense)
    assert loss.value == pytest.approx(50 * (1 - first.value))
    assert first.name == "entities" and first.low < first.value < first.high
    assert first.value == pytest.approx(2 * len(ours & theirs) / (len(ours) + len(theirs)))


def test_end_and_single_tags_close_a_span():
    dense = encode(BIOES, "S-PER S-PER O B-PER E-PER", "B-PER I-PER E-PER O O")
    slim = encode(BIOES, "B-PER E-PER O B-PER E-PER", "B-PER I-PER E-PER O O")
    assert judge(BIOES, slim, dense)[1].value == pytest.approx(2 * 2 / (3 + 4))


def test_entities_at_padded_positions_do_not_count():
    dense = encode(BIO, "B-PER O B-LOC O", "B-PER O B-LOC B-LOC")
    slim = encode(BIO, "B-PER O O O", "B-PER O O B-PER")
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    assert judge(BIO, slim, dense, mask)[1].value == pytest.approx(2 * 2 / (2 + 3))


def test_labels_without_spans_are_counted_by_position():
    dense, slim = torch.randint(3, (2, 20, 9))
    first = judge(["PER", "O", "LOC"], slim, dense)[1]
    assert first.value == pytest.approx(f1_of_positions(slim, dense, background=1))


def test_classes_of_which_none_dominates_are_judged_by_their_agreement():
    dense, slim = torch.randint(3, (2, 20, 9))
    assert [measure.name for measure in judge(["NOUN", "VERB", "ADJ"], slim, dense)] == [
        "agreement"
    ]


def test_samples_without_entities_leave_a_doubt():
    empty, some = encode(BIO, "O O O", "O O O"), encode(BIO, "O O O", "O B-PER O")
    agreement, entities = measures = judge(BIO, empty, empty)
    assert (agreement.name, entities.low, entities.high) == ("agreement", 0, 1)
    assert "finds no entity" in find_task_doubts(measures)[0]
    assert not find_task_doubts(judge(BIO, some, some))


@torch.no_grad()
def favour_background(bias, scores):
    """Shift the first class's bias until it wins nine in ten of the rows of `scores`."""
    bias[0] += (scores[:, 1:].amax(1) - scores[:, 0]).quantile(0.9)


@pytest.mark.filterwarnings("ignore:.*badly damaged")
def test_a_plain_tagger_is_judged_without_its_background_and_its_padding_token():
    dense = nn.Sequential(nn.Embedding(400, 8, padding_idx=0), mlp(8, 64, 4))
    x, unseen = torch.randint(1, 400, (2, 256, 12))
    dense[0].weight.data[0] = 9 * F.normalize(noise(8), dim=0)
    favour_background(dense[1][-1].bias, dense(x).flatten(0, 1))
    unseen[::2, 6:] = 0
    slim, report = prune(dense, x, validation=unseen, pruning_ratio=0.6)
    ours, theirs = (model(unseen).argmax(2)[unseen > 0] for model in (slim, dense))
    first = report.verdict.measures[0]
    assert (first.name, first.value) == ("entities", pytest.approx(f1_of_positions(ours, theirs)))
    assert report.verdict.grade != "close"


@pytest.mark.filterwarnings("ignore:.*badly damaged")
@pytest.mark.parametrize("classes", [2, 3, 21])
def test_a_segmentation_model_is_judged_by_its_foreground(classes):
    dense = nn.Sequential(nn.Conv2d(3, 48, 1), nn.ReLU(), nn.Conv2d(48, classes, 1))
    x, unseen = noise(2, 48, 3, 6, 6)
    favour_background(dense[-1].bias, dense(x).movedim(1, -1).flatten(0, 2))
    slim, report = prune(dense, x, validation=unseen, pruning_ratio=0.7)
    expected = f1_of_positions(*(model(unseen).argmax(1) for model in (slim, dense)))
    first = report.verdict.measures[0]
    assert (first.name, first.value) == ("entities", pytest.approx(expected))


def test_a_restored_image_has_no_entities_although_one_channel_is_the_brightest():
    model, x = nn.Conv2d(3, 3, 1), noise(8, 3, 6, 6) + torch.tensor([3, 0, 0]).view(3, 1, 1)
    task = OutputSchema.of(Runner(model, lambda m, x: x + 0.1 * m(x)), x, Padding(), None)
    assert [head.tagging for head in task.outputs.values()] == [None]
