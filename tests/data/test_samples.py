import pytest
import torch
from torch import nn

from tests.stock import noise
from tp_mtlasso import DataError
from tp_mtlasso.data import batching
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.samples import arrange_samples
from tp_mtlasso.model.calling import Runner, inference_state

X = noise(40, 3)


def arranged(batches, validation=0.25, seed=0, forward=torch.tanh):
    with inference_state(model := nn.Identity()):
        run = Runner(model, lambda _, batch: forward(batch))
        return arrange_samples(run, Data(None, list(batches), validation), seed, Processes())


def rows(batches):
    return sorted(torch.cat(list(batches)).tolist())


def test_each_sample_is_on_one_side_and_the_share_is_as_asked():
    samples = arranged(X.split(7))
    assert rows(samples.fit + samples.validation) == rows([X])
    assert len(rows(samples.validation)) == 10


def test_the_split_follows_the_seed_and_not_the_order_or_the_batching():
    aside = torch.cat(arranged([X]).validation)
    assert torch.cat(arranged(X.flip(0).split(1)).validation).equal(aside)
    assert rows(arranged([X], seed=1).validation) != rows([aside])


def test_copies_of_a_sample_stay_together_and_the_probe_has_none():
    samples = arranged([X] * 9)
    assert not {*map(tuple, rows(samples.fit))} & {*map(tuple, rows(samples.validation))}
    assert len(samples.probe.unique(dim=0)) == len(samples.probe) > 1


def test_separate_validation_data_takes_nothing_from_the_fit():
    samples = arranged([X[:30]], [X[30:]])
    assert (rows(samples.fit), rows(samples.measured)) == (rows([X[:30]]), rows([X[30:]]))


def test_with_nothing_set_aside_the_fitted_samples_are_measured():
    assert rows(arranged([X], 0.0).measured) == rows([X])


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize(
    "forward",
    [lambda x: x.cumsum(0), lambda x: x.flip(0).cumsum(0).flip(0), lambda x: x / len(x)],
)
def test_batches_stay_whole_if_the_first_axis_is_not_of_samples(size, forward):
    batches = X.split(size)
    samples = arranged(batches, forward=forward)
    found = samples.fit + samples.validation
    assert sorted(batch.tolist() for batch in found) == sorted(batch.tolist() for batch in batches)


def test_one_batch_that_cannot_be_taken_apart_is_too_few():
    with pytest.raises(DataError, match="cannot be split"):
        arranged([X], forward=lambda x: x.cumsum(0))


def test_a_model_that_takes_one_sample_at_a_time_gets_no_more():
    batches = [noise(1, width, seed=i) for i, width in enumerate([2, 3, 4, 5, 5, 5])]
    samples = arranged(batches, forward=lambda x: x.view(1, x.shape[1]))
    assert {len(batch) for batch in samples.fit + samples.validation} == {1}


def test_a_shared_tensor_stays_whole_in_a_batch_of_its_own_length():
    mixer = noise(3, 3)
    samples = arranged([(x, mixer) for x in X.split([37, 3])], forward=lambda b: b[0] @ b[1])
    assert all(shared.equal(mixer) for _, shared in samples.fit + samples.validation)
    assert rows(x for x, _ in samples.fit + samples.validation) == rows([X])


def test_batches_with_other_plain_arguments_are_not_joined():
    samples = arranged([(X[:20], 1), (X[20:], 2)], 0.0, forward=lambda b: b[0] * b[1])
    assert {gain: rows([x]) for x, gain in samples.fit} == {1: rows([X[:20]]), 2: rows([X[20:]])}


@pytest.mark.parametrize(("flatten", "channels_last"), [("reshape", True), ("view", False)])
def test_images_go_channels_last_only_if_the_model_takes_that(flatten, channels_last):
    images = noise(8, 3, 4, 4)
    with inference_state(model := nn.Conv2d(3, 2, 1)):
        run = Runner(model, lambda conv, x: getattr(conv(x), flatten)(len(x), -1))
        samples = arrange_samples(run, Data(None, [images], 0.0), 0, Processes())
    assert rows(samples.fit) == rows([images])
    assert all(batch.is_contiguous() != channels_last for batch in samples.fit)


@pytest.mark.parametrize(("forward", "count"), [(torch.tanh, 1), (torch.squeeze, 2)])
def test_a_large_sample_is_probed_alone_if_the_model_takes_that(forward, count, monkeypatch):
    monkeypatch.setattr(batching, "_ACTIVATION", 2)
    assert len(arranged([X], forward=forward).probe) == count


def test_a_route_that_refuses_channels_last_gets_the_batch_as_it_came():
    images = noise(8, 3, 4, 4)

    def forward(conv, x):
        return conv(x).view(len(x), -1) if len(x) > 3 else conv(x).flatten(1)

    with inference_state(model := nn.Conv2d(3, 2, 1)):
        (batch,) = arrange_samples(
            run := Runner(model, forward), Data(None, [images], 0.0), 0, Processes()
        ).fit
        assert not batch.is_contiguous()
        torch.testing.assert_close(run(batch), model(batch).flatten(1))
