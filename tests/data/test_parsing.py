"""The pruner, the helpers for stock pruners and `verify_onnx` take the same forms of data."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import tp_mtlasso as mtl
from tests import stock
from tests.stock import noise, stock_pruner

pytestmark = pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")

X, LABELS = noise(32, 6), torch.arange(32) % 3
FORMS = {
    "an array": X.double().numpy(),
    "inputs and labels": (X, LABELS),
    "batches": list(X.split(8)),
    "samples": list(X),
    "lists of numbers": X.tolist(),
    "a dict with labels": {"input": X, "labels": LABELS},
    "a dict beside labels": ({"input": X}, LABELS),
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
