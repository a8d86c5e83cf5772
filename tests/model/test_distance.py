import math

import pytest
import torch
from torch import nn

from tests.stock import noise
from tp_mtlasso import ModelError
from tp_mtlasso.model.outputs import OutputError
from tp_mtlasso.model.padding import Padding

Y = noise(4, 5, 3)
UNPADDED = Padding()


def error(slim, dense, padding=UNPADDED):
    measured = OutputError()
    measured.add(slim, dense, padding)
    return measured.value


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1, 1e30])
def test_the_error_is_relative_at_any_scale(scale):
    assert error(1.25 * scale * Y, scale * Y) == pytest.approx(0.25)


def test_the_worst_floating_output_counts():
    slim, dense = (1.1 * Y, {"boxes": 0.7 * Y}, Y.long()), (Y, {"boxes": Y}, -Y.long())
    assert error(slim, dense) == pytest.approx(0.3)


def test_logits_alone_count_and_a_shift_of_them_does_not():
    assert error({"logits": Y + 7, "hidden": -Y}, {"logits": Y, "hidden": Y}) < 1e-6


def test_batches_are_pooled_and_not_averaged():
    measured = OutputError()
    measured.add(torch.tensor([4.0]), torch.tensor([3.0]), UNPADDED)
    measured.add(torch.tensor([4.0]), torch.tensor([4.0]), UNPADDED)
    assert measured.value == pytest.approx(0.2)


def test_an_error_fn_is_averaged_over_samples():
    measured = OutputError(lambda slim, dense: (slim - dense).mean())
    measured.add(torch.ones(3), torch.zeros(3), UNPADDED)
    measured.add(torch.zeros(1), torch.zeros(1), UNPADDED)
    assert measured.value == 0.75


@pytest.mark.parametrize("sequence_first", [False, True])
@pytest.mark.parametrize(("name", "padded"), [("attention_mask", 0), ("src_key_padding_mask", 1)])
def test_padded_positions_do_not_count(name, padded, sequence_first):
    mask, slim = torch.full((4, 5), 1 - padded), 1.5 * Y
    mask[1:, 3:], slim[1:, 3:] = padded, 100
    outputs = [y.transpose(0, 1) if sequence_first else y for y in (slim, Y)]
    assert error(*outputs, Padding.of(nn.Identity(), {name: mask})) == pytest.approx(0.5)


def test_nan_another_shape_or_any_change_to_zeros_never_passes():
    assert math.isnan(error([Y, Y * torch.nan], [2 * Y, Y]))
    assert error(Y[:, :1], Y) == error(Y, 0 * Y) == math.inf
    assert error(0 * Y, 0 * Y) == 0


def test_a_model_must_have_a_floating_output():
    with pytest.raises(ModelError, match="no floating-point tensor"):
        error(Y.long(), Y.long())
