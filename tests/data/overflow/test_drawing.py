"""With recovery, data beyond the refit's needs waits on disk, and is only trained on."""

import gc
import itertools
from dataclasses import replace

import pytest
import torch

import tp_mtlasso as mtl
from tests.networks import error, mlp
from tests.stock import noise
from tp_mtlasso.data import reading
from tp_mtlasso.data.overflow import drawing, spool
from tp_mtlasso.data.overflow.spool import Spool

RESIDENT = 400


@pytest.fixture(autouse=True)
def _little_fits_in_memory(monkeypatch):
    monkeypatch.setattr(drawing, "TUNING", replace(drawing.TUNING, resident_rows=RESIDENT))


def rows_of(x):
    return set(map(tuple, x.tolist()))


def is_training(model):
    return model[0].weight.requires_grad and torch.is_grad_enabled()


def watch(model):
    """Return the sets of the rows that the model will be trained on, and otherwise run on."""
    trained, others = set(), set()
    model.register_forward_pre_hook(
        lambda model, x: (trained if is_training(model) else others).update(rows_of(x[0]))
    )
    return trained, others


def step(model, data, **keywords):
    keywords = {"pruning_ratio": 0.25, "recover": 80} | keywords
    return mtl.MultiTaskLassoPruner(model, noise(2, 12), calibration=data, **keywords).step()


def test_a_spool_gives_back_what_it_was_given_and_no_more_of_a_view():
    large, stored = noise(1000, 100), Spool()
    trees = [{"ids": large[:2], "flag": True}, (large[5:6].long(), None)]
    for tree in trees:
        stored.append(tree)
    torch.testing.assert_close(list(stored), trees)
    assert stored[-1][0].equal(trees[1][0]) and stored.nbytes < large.nbytes / 20


def test_all_but_the_judging_samples_train_and_their_near_copies_do_not():
    model, x, judging = mlp(12, 64, 3), noise(3000, 12), noise(100, 12, seed=1)
    trained, _ = watch(model)
    copies = torch.cat([judging, judging + 1e-3 * noise(100, 12, seed=2)])
    # A generator can be read only once.
    data = iter(torch.cat([x, copies]).split(50))
    report = step(model, data, validation=judging[:50], test=judging[50:])
    # A judging sample whose copy was drawn into memory is dropped, so its copies may train.
    pairs = copies.view(2, 100, 12).transpose(0, 1)[50:]
    assert sum(rows_of(pair).isdisjoint(trained) for pair in pairs) == report.verdict.samples > 25
    assert rows_of(x) <= trained


def test_no_sample_that_was_judged_has_trained():
    model, x = mlp(12, 64, 3), noise(1500, 12)
    trained, _ = watch(model)
    report = step(model, iter(torch.cat([x, x]).split(50)), validation=0.3)
    assert len(rows_of(x) - trained) >= report.verdict.samples > 40


def test_the_refit_draws_its_samples_from_all_of_sorted_data():
    model, x = mlp(12, 64, 3), noise(4000, 12)
    x[:, 0] = torch.linspace(-1, 1, len(x))
    _, fitted = watch(model)
    step(model, x.split(100), recover=1)
    counts = torch.tensor([row[0] for row in fitted]).histc(4, -1, 1)
    assert counts.min() > 0.6 * counts.max() and counts.sum() < 2 * RESIDENT


def test_ten_times_the_data_takes_no_more_memory():
    def live_bytes(count):
        def measure(batch):
            if next(calls) % 20 == 1:
                found = [x for x in gc.get_objects() if type(x) is torch.Tensor]
                storages = {x.data_ptr(): x.nbytes for x in found if x.shape[1:] == (12,)}
                peaks.append(sum(storages.values()))
            return batch

        calls, peaks = itertools.count(), []
        step(mlp(12, 64, 3), (noise(50, 12, seed=i) for i in range(count)), augment=measure)
        return max(peaks)

    assert 4 * 12 * RESIDENT < live_bytes(200) < 1.3 * live_bytes(20)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
def test_more_data_gives_a_better_model_in_as_many_steps():
    def error_after(count):
        torch.manual_seed(0)
        dense, slim = mlp(12, 256, 3), mlp(12, 256, 3)
        slim.load_state_dict(dense.state_dict())
        step(slim, noise(count, 12).split(50), pruning_ratio=0.8, recover=400)
        return error(slim, dense, noise(2000, 12, seed=1))

    assert error_after(4000) < 0.9 * error_after(RESIDENT)


def test_data_that_the_disk_cannot_hold_or_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(reading, "TUNING", replace(reading.TUNING, max_items=100))
    with pytest.raises(mtl.MemoryLimitError, match="may be endless"):
        step(mlp(12, 8, 3), itertools.repeat(noise(50, 12)))
    monkeypatch.setattr(spool, "TUNING", replace(spool.TUNING, spool_disk_share=1e-12))
    with pytest.raises(mtl.MemoryLimitError, match="TMPDIR"):
        step(mlp(12, 8, 3), noise(1000, 12).split(50))
