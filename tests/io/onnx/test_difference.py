"""Whatever single change moves a file's outputs materially, the check fails."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from torch import nn

import tp_mtlasso as mtl
from tests.stock import noise

X = noise(48, 3, 6)


class Everything(nn.Module):
    """One head for each kind and shape of output."""

    def __init__(self):
        super().__init__()
        self.trunk, self.frames = nn.Conv1d(3, 8, 1), nn.Conv1d(8, 4, 1)
        self.heads = nn.ModuleList(nn.Linear(48, count) for count in (1, 2, 5, 5, 5, 12, 3))
        self.register_buffer("units", torch.tensor([1e3, 1e-3]))

    def forward(self, x):
        h = self.trunk(x).relu()
        kelvin, mixed, actions, label, flags, image, mean = (f(h.flatten(1)) for f in self.heads)
        return {
            "logits": self.frames(h),
            "kelvin": kelvin[:, 0] + 290,
            "mixed": mixed * self.units,
            "actions": actions.masked_fill(x[:, 0, :5] > 1, -1e9),
            "label": label.argmax(1),
            "flags": flags > 0,
            "hidden_states": image.view(-1, 3, 2, 2),
            "loss": mean.square().mean(),
        }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model = Everything().eval()
    return model, mtl.export_onnx(model, X[:2], tmp_path_factory.mktemp("onnx") / "right.onnx")


def run(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": X.numpy()})


def is_material(found, right):
    """Whether 2% of the integers differ, or any column moves by a fifth of its own spread."""
    if right.dtype.kind != "f":
        return (found != right).mean() > 0.02
    if right.ndim == 0:
        return abs(found - right) > 0.02 * abs(right)
    return (np.sqrt(((found - right) ** 2).mean(0)) > 0.2 * right.std(0, where=right > -1e8)).any()


def test_the_right_file_passes(exported):
    result = mtl.verify_onnx(exported[1], exported[0], X, tolerance=1e-4, cost="same")
    assert result and result.signal_error < 1e-4


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
@pytest.mark.slow
def test_a_change_that_moves_any_output_fails(exported, data):
    (model, path), graph = exported, onnx.load(exported[1])
    weight = data.draw(st.sampled_from([w for w in graph.graph.initializer if w.data_type == 1]))
    values = numpy_helper.to_array(weight).copy()
    row = data.draw(st.integers(0, len(values) - 1))
    values[row] = values[row] * data.draw(st.sampled_from([1, 0, -1, 2])) + data.draw(
        st.sampled_from([0.05, 0, 5])
    )
    weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    onnx.save(graph, wrong := path.with_name("wrong.onnx"))
    if any(map(is_material, run(wrong), run(path))):
        assert not mtl.verify_onnx(wrong, model, X, tolerance=1e-3, cost=None)


def test_integers_count_as_the_share_that_differs(tmp_path):
    def labels(model, x):
        return model(x).argmax(1)

    right, wrong, x = nn.Linear(6, 3), nn.Linear(6, 3), X[:, 0]
    path = mtl.export_onnx(wrong, x[:2], tmp_path / "m.onnx", forward_fn=labels)
    result = mtl.verify_onnx(path, right, x, tolerance=0.01, cost=None, forward_fn=labels)
    assert not result
    assert result.output_error == pytest.approx(
        float((labels(wrong, x) != labels(right, x)).float().mean())
    )
