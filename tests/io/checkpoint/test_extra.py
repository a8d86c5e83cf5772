from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import tp_mtlasso as mtl
from tests.stock import noise

FIXTURES, X = Path(__file__).parent / "fixtures", noise(64, 1)


def layers():
    return nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1)


class Scaled(nn.Sequential):
    def __init__(self, scale=1.0, notes=None):
        super().__init__(*layers())
        self.scale, self.notes = torch.tensor([scale]), notes

    def get_extra_state(self):
        return {"scale": self.scale, "notes": self.notes}

    def set_extra_state(self, state):
        self.scale.copy_(state["scale"])
        self.notes = state["notes"]

    def forward(self, x):
        return super().forward(x) * self.scale


def saved(model, folder):
    pruner = mtl.MultiTaskLassoPruner(model, X[:1], calibration=X, pruning_ratio=0.5)
    return mtl.save(pruner, folder / "slim.safetensors")


def version_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()["tp_mtlasso_format"]


def test_nested_extra_state_comes_back_with_its_types(tmp_path):
    notes = {
        1: [None, True, 2**70, float("inf"), "é", b"\0\xff", {"tensor": "no key"}],
        ("a", 2): OrderedDict(b={3}, a=(torch.float16, torch.Size([2, 3]))),
        "arrays": [np.arange(6, dtype="i2").reshape(2, 3).T, np.float32(0.5)],
        "tensors": [torch.ones(2, dtype=torch.bfloat16), torch.tensor(7)],
    }
    model = nn.Sequential(Scaled(3.0, notes), Scaled(5.0))
    loaded = mtl.load(nn.Sequential(Scaled(), Scaled()), saved(model, tmp_path), X)
    assert repr(loaded[0].notes) == repr(notes) and loaded(X).equal(model(X))
    assert [float(part.scale) for part in loaded] == [3, 5]


def test_only_a_model_with_extra_state_needs_version_four(tmp_path):
    assert version_of(saved(Scaled(), tmp_path)) == "4"
    assert version_of(saved(nn.Sequential(*layers()), tmp_path)) == "1"


def test_a_version_four_file_still_loads():
    """It holds 3|x|, of which the 3 is extra state."""
    slim = mtl.load(Scaled(), FIXTURES / "version-4.safetensors", X)
    assert slim(X).equal(3 * X.abs()) and slim.notes == {"classes": ("cat", "dog")}


def test_a_file_without_the_models_extra_state_loads_and_says_so():
    with pytest.warns(mtl.MTLassoWarning, match="does not hold the extra state"):
        model = type("Sequential", (Scaled,), {})(2.0)
        slim = mtl.load(model, FIXTURES / "version-1.safetensors", X)
    assert slim(X).equal(2 * X.abs())


def test_state_that_needs_a_pickle_is_named_and_nothing_is_written(tmp_path):
    with pytest.raises(mtl.ModelError, match=r"\['notes'\]\[1\] is a range"):
        saved(Scaled(notes=[0, range(3)]), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_failed_load_leaves_the_extra_state_as_it_was(tmp_path):
    path, model = saved(Scaled(3.0, "saved"), tmp_path), Scaled(2.0, "own")
    with pytest.raises(mtl.MTLassoError):
        mtl.load(model, path, noise(2, 5))
    assert (float(model.scale), model.notes) == (2, "own")


def test_a_model_that_takes_no_extra_state_refuses_a_file_that_has_some(tmp_path):
    plain = type("Scaled", (nn.Sequential,), {})(*layers())
    with pytest.raises(mtl.FileError, match="set_extra_state"):
        mtl.load(plain, saved(Scaled(), tmp_path), X)
