import math

import pytest
import torch

from tests.stock import noise
from tp_mtlasso import ModelError
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.outputs.description import OutputInfo
from tp_mtlasso.model.tasks.schema import OutputSchema

Y = noise(4, 5, 3)
LOGITS = OutputSchema(outputs={"logits": OutputInfo("classes", centred=True)})


def distance(slim, dense, task=None):
    measured = OutputError(task)
    measured.add(slim, dense)
    return measured.distance()


def error(slim, dense, task=None):
    return distance(slim, dense, task).error


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1, 1e30])
def test_the_error_is_relative_at_any_scale(scale):
    assert error(1.25 * scale * Y, scale * Y) == pytest.approx(0.25)


def test_the_worst_floating_output_counts():
    slim, dense = (1.1 * Y, {"boxes": 0.7 * Y}, Y.long()), (Y, {"boxes": Y}, -Y.long())
    assert error(slim, dense) == pytest.approx(0.3)


def test_logits_alone_count_and_a_shift_of_them_does_not():
    assert error({"logits": Y + 7, "hidden": -Y}, {"logits": Y, "hidden": Y}, LOGITS) < 1e-6


def test_batches_are_pooled_and_not_averaged():
    measured = OutputError()
    measured.add(torch.tensor([4.0]), torch.tensor([3.0]))
    measured.add(torch.tensor([4.0]), torch.tensor([4.0]))
    assert measured.distance().error == pytest.approx(0.2)


def test_an_error_fn_is_averaged_over_samples():
    measured = OutputError(error_fn=lambda slim, dense: (slim - dense).mean())
    measured.add(torch.ones(3), torch.zeros(3))
    measured.add(torch.zeros(1), torch.zeros(1))
    assert measured.distance().error == 0.75


def test_nan_another_shape_or_any_change_to_zeros_never_passes():
    assert math.isnan(error([Y, Y * torch.nan], [2 * Y, Y]))
    assert error(Y[:, :1], Y) == error(Y, 0 * Y) == math.inf
    assert error(0 * Y, 0 * Y) == 0


def test_a_model_must_have_a_floating_output():
    with pytest.raises(ModelError, match="no floating-point tensor"):
        error(Y.long(), Y.long())


@pytest.mark.parametrize("shape", [(60,), (60, 1), (60, 4), (60, 40), (60, 5, 3)])
def test_the_best_constant_has_a_signal_error_of_one_whatever_the_offset(shape):
    dense = noise(*shape) + 290 + 5 * noise(*shape[1:], 1, seed=1)[..., 0]
    found = distance(dense.mean(0).expand_as(dense), dense)
    assert found.signal_error == pytest.approx(1, rel=1e-3)
    assert found.error < 0.01 < 0.33 < found.bounded_error


def test_the_signal_error_is_pooled_over_classes_and_the_worst_column_of_a_regression():
    dense = noise(200, 2) * torch.tensor([1000, 0.01])
    slim = dense * torch.tensor([1, 0.5])
    centred = dense - dense.mean(0)
    for kind, expected in (
        ("regression", (slim - dense)[:, 1].norm() / centred[:, 1].norm()),
        ("embeddings", (slim - dense).norm() / centred.norm()),
    ):
        measured = OutputError(OutputSchema(outputs={"": OutputInfo(kind)}))
        for part in zip(slim.split(64), dense.split(64), strict=True):
            measured.add(*part)
        assert measured.distance().signal_error == pytest.approx(float(expected), rel=2e-3)


def test_samples_of_uneven_lengths_share_their_columns_means():
    parts, measured = [noise(3, 5, 40) + 9, noise(2, 7, 40, seed=1) + 8], OutputError()
    for part in parts:
        measured.add(part + 0.1, part)
    rows = torch.cat([part.flatten(0, 1) for part in parts])
    expected = 0.1 * rows.numel() ** 0.5 / (rows - rows.mean(0)).norm()
    assert measured.distance().signal_error == pytest.approx(float(expected), rel=1e-4)


FILLS = [-math.inf, math.inf, -1e9, 1e9, -1e4, -9999.0, torch.finfo(torch.float32).min]
DENSE, LEGAL = noise(50, 6), noise(50, 6, seed=1) > -0.7
SLIM = DENSE + 0.1 * noise(50, 6, seed=2)
ON_LEGAL = float((SLIM - DENSE)[LEGAL].norm() / DENSE[LEGAL].norm())


@pytest.mark.parametrize("fill", FILLS)
def test_masked_entries_are_left_out(fill):
    slim, dense = (y.masked_fill(~LEGAL, fill) for y in (SLIM, DENSE))
    assert error(slim, dense) == pytest.approx(ON_LEGAL)
    assert error(DENSE, dense) == pytest.approx(float((~LEGAL).any(1).float().mean()))


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_entries_that_a_mask_was_added_to_are_left_out(fill):
    assert error(SLIM + ~LEGAL * fill, DENSE + ~LEGAL * fill) == pytest.approx(ON_LEGAL)


def test_a_large_column_is_no_mask():
    dense = DENSE * torch.tensor([3000, 1, 1, 1, 1, 1]) - torch.tensor([1e4, 0, 0, 0, 0, 0])
    assert error(dense * torch.tensor([1.5, 1, 1, 1, 1, 1]), dense) == pytest.approx(0.5, rel=1e-3)


def test_the_ceiling_rises_where_one_sample_carries_the_error():
    even, lone = (
        distance(1.1 * DENSE, DENSE),
        distance(DENSE.index_fill(0, torch.tensor(3), 0), DENSE),
    )
    assert even.upper_bound == pytest.approx(even.error, rel=1e-3) and even.effective_samples > 25
    assert lone.upper_bound > 1.8 * lone.error and lone.effective_samples == pytest.approx(1)


@pytest.mark.parametrize("offset", [-1000, -1e4, 1e5])
def test_an_offset_near_a_round_number_hides_nothing(offset):
    dense = DENSE[:, :2] + torch.tensor([offset, 0])
    slim = torch.stack([dense[:, 0].mean().expand(50), dense[:, 1]], 1)
    assert distance(slim, dense).signal_error == pytest.approx(1, rel=0.01)


def test_another_fill_nan_or_a_new_infinity_is_a_difference():
    dense, share = DENSE.masked_fill(~LEGAL, 5000), float((~LEGAL).any(1).float().mean())
    assert error(DENSE.masked_fill(~LEGAL, 7000), dense) == pytest.approx(share)
    assert error(DENSE.masked_fill(~LEGAL, -math.inf), DENSE) == pytest.approx(share)
    assert math.isnan(error(DENSE.masked_fill(~LEGAL, math.nan), dense))
