"""What a model caches for each size of input does not fix the sizes of its ONNX file."""

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.io.onnx.int8.oracles import run_file


def make_grid(x):
    return torch.arange(x.shape[2])[:, None] + torch.arange(x.shape[3]) / 2


class LatestShape(nn.Conv2d):
    shape, calls = None, 0

    def forward(self, x):
        if self.shape != x.shape:
            self.grid, self.shape = make_grid(x), x.shape
        self.calls += 1  # This looks like a cache, but is none.
        return super().forward(x) + self.grid


class TableOfShapes(nn.Conv2d):
    def forward(self, x):
        grids = vars(self).setdefault("grids", {})
        for scale in (1, 2):
            if (*x.shape, scale) not in grids:
                grids[*x.shape, scale] = scale * make_grid(x)
        return super().forward(x) * grids[*x.shape, 1] + grids[*x.shape, 2]


@pytest.mark.parametrize("kind", [LatestShape, TableOfShapes])
@torch.no_grad()
def test_the_file_takes_other_sizes_and_the_model_goes_on_working(kind, tmp_path):
    model, x, other = kind(3, 2, 1).eval(), torch.randn(2, 3, 4, 6), torch.randn(5, 3, 7, 3)
    expected = model(other)
    axes = [{2: "height", 3: "width"}]
    [found] = run_file(mtl.export_onnx(model, x, tmp_path / "m.onnx", dynamic_shapes=axes), other)
    torch.testing.assert_close(found, expected)
    assert model(other).equal(expected)
