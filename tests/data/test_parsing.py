"""The pruner, the helpers for stock pruners and `verify_onnx` take the same forms of data."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import tp_mtlasso as mtl
from tests import stock
from tests.stock import noise, stock_pruner

X, LABELS = noise(32, 6), torch.arange(32) % 3
FORMS = {
    "an array": X.double().numpy(),
    "inputs and labels": (X, LABELS),
    "batches": list(X.split(8)),
    "samples": list(X),
    "lists of numbers": X.tolist(),
    "a dict with labels": {"input": X, "labels": LABELS},
    "a dict beside labels": ({"input": X}, LABELS),
    "two dicts": ({"input": X}, {"target": LABELS}),
    "a data set": TensorDataset(X, LABELS),
    "a loader": DataLoader(TensorDataset(X, LABELS), 8),
}


@pytest.fixture(scope="module")
def other_file(tmp_path_factory):
    return mtl.export_onnx(stock.mlp(seed=1), X[:2], tmp_path_factory.mktemp("onnx") / "m.onnx")


def errors(data, path):
    pruner = stock_pruner(stock.mlp(), X)
    pruner.step()
    results = (
        mtl.MultiTaskLassoPruner(stock.mlp(), X[:2], calibration=data, pruning_ratio=0.5).step(),
        mtl.refit(pruner, stock.mlp(), data, example_inputs=X[:2]),
        mtl.verify_onnx(path, stock.mlp(), data, tolerance=1),
    )
    return [result.output_error for result in results]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_read_as_the_plain_tensor_is(form, other_file):
    assert errors(FORMS[form], other_file) == pytest.approx(errors(X, other_file), rel=1e-5)


@pytest.mark.parametrize("second", [(X[16:], LABELS[16:]), X[16:].tolist(), {"input": X[16:]}])
def test_batches_of_mixed_forms_are_all_read(second):
    def error(data):
        pruner = mtl.MultiTaskLassoPruner(stock.mlp(), X[:2], calibration=data, pruning_ratio=0.5)
        return pruner.step().output_error

    assert error([X[:16], second]) == error(X)


@pytest.mark.parametrize("data", [(X, LABELS, X), [X, LABELS[:3]], [X, noise(32, 3).double()]])
def test_a_file_is_verified_without_labels_of_any_shape(data, other_file):
    assert mtl.verify_onnx(other_file, stock.mlp(seed=1), data, tolerance=1e-4)


def test_a_forward_fn_is_not_given_the_labels():
    pruner = stock_pruner(stock.mlp(), X)
    pruner.step()
    assert mtl.refit(pruner, stock.mlp(), (X, LABELS), forward_fn=lambda model, x: model(x)).layers
