"""Tables, arrays and images, and what their labels mean."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from tests.io.sources.inputs.tiny import write_table
from tp_mtlasso.errors import ArgumentError, DataError
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.inputs.arrays import ArrayInputs
from tp_mtlasso.io.sources.inputs.images import ImageInputs

X = np.random.default_rng(0).normal(size=(40, 2))


def read_labelled(folder, model, labels):
    inputs = ArrayInputs(model)
    table = {"a": X[:, 0], "b": X[:, 1], "y": labels}
    return inputs, inputs.read(write_table(folder, table, label_column="y"))


@pytest.mark.parametrize(("shape", "count"), [((4,), 4096), ((1, 2, 2), 512)])
def test_a_table_in_an_array_gets_as_many_rows_as_any_table(shape, count, tmp_path):
    np.save(path := tmp_path / "x.npy", np.random.default_rng(0).normal(size=(5000, *shape)))
    examples = ArrayInputs(nn.Identity()).read(DataRequest(path))
    assert len(examples) == count and examples[0].sample.shape == (1, *shape)


@pytest.mark.parametrize(
    ("outputs", "labels", "kind"),
    [
        (3, [0, 1, 2, 1], "class"),
        (2, ["cat", "dog"] * 2, "class"),
        (1, [0, 1] * 2, "class"),
        (1, [True, False] * 2, "class"),
        (1, [3, 5, 8, 1], "numbers"),
        (2, [[0.5, 2.0], [1.5, 3.0]] * 2, "numbers"),
        (2, [[0, 1], [1, 0]] * 2, "class"),
        (1, [0.5, 0.25] * 2, "numbers"),
    ],
)
def test_outputs_and_labels_decide_between_classes_and_numbers(outputs, labels, kind, tmp_path):
    inputs, _ = read_labelled(tmp_path, nn.Linear(2, outputs), labels * 10)
    assert inputs.answer_kind == kind


@pytest.mark.parametrize(("outputs", "labels"), [(3, [0.5, 1.25] * 2), (1, ["u", "v", "w", "u"])])
def test_labels_that_fit_no_output_are_refused(outputs, labels, tmp_path):
    with pytest.raises(DataError, match="--label-column"):
        read_labelled(tmp_path, nn.Linear(2, outputs), labels * 10)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_one_output_gives_the_same_class_as_a_logit_or_a_probability(last, tmp_path):
    model = nn.Sequential(nn.Linear(2, 1, bias=False), last)
    nn.init.ones_(model[0].weight)
    inputs, examples = read_labelled(tmp_path, model, (X.sum(1) > 0).astype(int))
    assert all(inputs.answer(model(e.sample), e) == int(e.label) for e in examples)


def test_one_hot_labels_become_classes(tmp_path):
    np.savez(path := tmp_path / "data.npz", input=X, y=np.eye(2)[(X[:, 0] > 0).astype(int)])
    examples = ArrayInputs(nn.Linear(2, 2)).read(DataRequest(path, label_column="y"))
    assert all(e.label == (e.sample["input"][0, 0] > 0) for e in examples)


def test_the_first_layers_width_settles_which_columns_are_inputs(tmp_path):
    request = write_table(tmp_path, {"x": X[:, 0], "y": X[:, 1], "species": ["iris"] * 40})
    for width in (1, 2):
        rows = [e.sample[0].tolist() for e in ArrayInputs(nn.Linear(width, 3)).read(request)]
        assert sorted(rows) == sorted(X[:, :width].astype(np.float32).tolist())
    with pytest.raises(DataError, match=r"takes 2 numbers.*--label-column"):
        ArrayInputs(nn.Linear(2, 3)).read(write_table(tmp_path, dict.fromkeys("abc", X[:, 0])))


@pytest.mark.parametrize("first", [nn.AdaptiveAvgPool1d(2), nn.Unflatten(1, (-1, 2))])
def test_a_model_that_pools_or_reshapes_gets_rows_wider_than_its_first_layer(first, tmp_path):
    inputs = ArrayInputs(nn.Sequential(first, nn.Linear(2, 3)))
    examples = inputs.read(write_table(tmp_path, dict.fromkeys("abcdef", X[:, 0])))
    assert examples[0].sample.shape == (1, 6)


def test_images_are_labelled_by_their_folders(tmp_path):
    for shade, name in ((0, "dark"), (1, "dark"), (200, "light")):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("RGB", (1, 1), (shade,) * 3).save(tmp_path / name / f"{shade}.png")
    inputs = ImageInputs(nn.Linear(3, 2), lambda image: torch.tensor(np.array(image)[0]).float())
    examples = inputs.read(DataRequest(tmp_path, needs_labels=True))
    assert {int(e.sample.max()): e.label for e in examples} == {0: "dark", 1: "dark", 200: "light"}
    assert inputs.answer_kind == "class"


def test_only_a_first_linear_layer_shows_the_shape_of_an_example():
    assert ArrayInputs(nn.Sequential(nn.Linear(7, 3), nn.Linear(3, 1))).example().shape == (1, 7)
    with pytest.raises(ArgumentError, match="--input-shape"):
        ArrayInputs(nn.Conv2d(3, 4, 1)).example()
