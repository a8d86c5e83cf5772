from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.networks import digits, mlp, trained_mlp
from tests.stock import noise
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.tasks.schema import OutputSchema


def head(model, x, finish=lambda y: y, stated=None):
    with torch.no_grad():
        task = OutputSchema.of(Runner(model, lambda m, x: finish(m(x))), x, Padding(), stated)
    return next(iter(task.outputs.values()))


def as_logits(y):
    return {"logits": y}


@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        (lambda y: y, None),
        (lambda y: y.softmax(1), "classes"),
        (lambda y: y.log_softmax(1), "classes"),
        (as_logits, "classes"),
        (F.normalize, "embeddings"),
        (lambda y: y[:, 0], "regression"),
        (lambda y: y + 290, "regression"),
        (lambda y: y * torch.tensor([100, 1, 1]), "regression"),
    ],
)
def test_the_values_show_the_kind(finish, kind):
    assert head(mlp(6, 64, 3), 3 * noise(64, 6), finish).task_name == kind


def test_a_trained_classifier_is_one_and_the_user_has_the_last_word():
    assert head(trained_mlp(), digits()[0]).task_name == "classes"
    assert head(trained_mlp(), digits()[0], stated="embeddings").task_name == "embeddings"


def test_scores_for_each_word_of_the_vocabulary_are_tokens():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    assert head(model, torch.randint(9, (4, 9))).task_name == "tokens"


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification", None])
def test_only_the_logits_of_a_softmax_are_centred(problem):
    model = mlp(6, 8, 3)
    model.config = SimpleNamespace(problem_type=problem)
    assert head(model, noise(16, 6), as_logits).centred == (problem is None)


def test_the_class_axis_is_that_of_the_last_layers_channels_even_in_a_square():
    x, swapped = noise(4, 5, 5), lambda y: as_logits(y.mT)
    assert head(nn.Conv1d(5, 5, 1), x, as_logits).axis == 1
    assert head(nn.Conv1d(5, 5, 1), x, swapped).axis == -1
    assert head(nn.Linear(5, 5), x, as_logits).axis == -1
    assert head(nn.Linear(5, 5), x, swapped).axis == 1
