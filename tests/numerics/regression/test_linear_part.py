import pytest
import torch
from torch import nn

from tp_mtlasso.numerics.regression.linear_part import linear_part


def share_left(x, y):
    return float((y - linear_part(x, y)).norm() / y.norm())


@pytest.mark.parametrize(
    ("kind", "grid"), [(nn.Conv1d, (300,)), (nn.Conv2d, (40, 30)), (nn.Conv3d, (6, 7, 8))]
)
@torch.no_grad()
def test_a_convolution_is_found_again(kind, grid):
    x = 1 + torch.randn(9, 4, *grid)
    assert share_left(x, kind(4, 4, 3, padding=1)(x)) < 0.01


@torch.no_grad()
def test_few_rows_fit_a_single_tap():
    x = torch.randn(8, 8, 4, 4)
    assert share_left(x, nn.Conv2d(8, 8, 1)(x)) < 0.01
    assert share_left(x, nn.Conv2d(8, 8, 3, padding=1, bias=False)(x)) > 0.8


@pytest.mark.parametrize("shape", [(8, 16, 12, 12), (8, 16, 4, 4), (2, 64, 2, 2), (40, 5)])
def test_noise_is_not_learned_by_heart(shape):
    assert 0.9 < share_left(torch.randn(shape), torch.randn(shape)) < 1.1


def test_a_constant_input_gives_the_mean():
    y = torch.randn(8, 3, 10, 10)
    expected = y.mean((0, 2, 3), keepdim=True).expand_as(y)
    torch.testing.assert_close(linear_part(torch.zeros_like(y), y), expected)
