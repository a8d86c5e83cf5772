"""Waiting passes, replayed passes, and the memory limit that decides between them."""

import copy
import math
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, error, mlp, prune, same_state, trained_resnet
from tp_mtlasso.calibration import influence, passes, teacher_outputs
from tp_mtlasso.calibration.memory import limit as memory
from tp_mtlasso.calibration.memory import plan, shapes, waiting
from tp_mtlasso.calibration.sequential import streams
from tp_mtlasso.data import batching


def work(model, x, **keywords):
    """How many samples go through all linear layers together while the model is pruned."""
    counts = []
    for layer in model[::2]:
        layer.register_forward_hook(lambda _, __, y: counts.append(len(y)))
    mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, pruning_ratio=0.5, **keywords).step()
    return sum(counts)


def test_the_work_is_linear_in_depth_and_in_the_data():
    def net(depth):
        return mlp(8, *[8] * (depth - 1), 8, activation=nn.LeakyReLU)

    x, keywords = torch.randn(5000, 8), {"max_cost_ratio": None}
    base = work(net(3), x[:500], **keywords)
    assert work(net(30), x[:500], **keywords) < 12 * base
    assert work(net(3), x, **keywords) < 12 * base


def test_a_batch_that_only_some_layers_read_waits_through_the_others(monkeypatch):
    monkeypatch.setattr(batching, "_ACTIVATION", 1 << 12)
    monkeypatch.setattr(shapes, "TUNING", replace(shapes.TUNING, min_row_quota=1))

    def pruned(blocks):
        """A wide layer wants more rows than a narrow one, and so reads more of the batches."""
        torch.manual_seed(0)
        widths, counts = [2, *[16, 2] * blocks], []
        model = nn.Sequential()
        for sizes in pairwise(widths):
            model.extend([nn.Conv1d(*sizes, 1), nn.Tanh()])
        model[0].register_forward_hook(lambda _, __, y: counts.append(len(y) * (len(y) > 8)))
        x = torch.randn(400, 2, 16)
        mtl.MultiTaskLassoPruner(
            model, x[:2], calibration=x, pruning_ratio=0.25, max_cost_ratio=None
        ).step()
        return model, sum(counts)

    (model, starts), (_, fewest) = pruned(6), pruned(2)
    assert starts == fewest
    monkeypatch.setattr(passes.Passes, "_claims_that_fit", lambda *_: {})
    assert same_state(pruned(6)[0], model)


def test_replaying_every_pass_gives_the_same_model(monkeypatch):
    dense, x = trained_resnet(), digits(spatial=True)[0][:300]
    waited, _ = prune(dense, x, pruning_ratio=0.5)
    monkeypatch.setattr(passes.Passes, "_claims_that_fit", lambda *_: {})
    assert same_state(prune(dense, x, pruning_ratio=0.5)[0], waited)


def test_a_tight_limit_trades_time_for_memory_and_nothing_else(monkeypatch):
    monkeypatch.setattr(batching, "_ACTIVATION", 1 << 12)
    x, roomy = torch.randn(4000, 8), mlp(8, 16, 16, 16, 16, 4, activation=nn.GELU)
    tight = mlp(8, 16, 16, 16, 16, 4, activation=nn.GELU)
    tight.load_state_dict(roomy.state_dict())
    assert work(tight, x, memory_limit="2.5 MB") > 1.2 * work(roomy, x)
    assert same_state(tight, roomy)


@pytest.mark.parametrize("share", [0.03, 0.1, 0.3])
@pytest.mark.slow
def test_any_room_gives_the_same_model_and_cached_outputs_spare_the_dense_pass(share, monkeypatch):
    monkeypatch.setattr(batching, "_ACTIVATION", 1 << 14)
    few_rows = replace(shapes.TUNING, min_row_quota=256, rows_per_feature=8)
    monkeypatch.setattr(shapes, "TUNING", few_rows)
    dense, x, most = trained_resnet(), digits(spatial=True)[0][:300], []

    def pruned(room):
        def granting(uses, sizes, held, _):
            most.append(2 * sum(sizes.values()))
            return waiting.grant_claims(uses, sizes, held, room)

        monkeypatch.setattr(passes, "grant_claims", granting)
        with mock.patch.object(streams, "run_and_check", wraps=streams.run_and_check) as run:
            return prune(dense, x, pruning_ratio=0.5)[0], run.call_count

    roomy, fewest = pruned(math.inf)
    tight, starts = pruned(room := share * max(most))
    monkeypatch.setattr(teacher_outputs.TeacherOutputs, "_compute_ahead", lambda *_: {})
    assert fewest < starts < pruned(room)[1]
    assert same_state(tight, roomy)


def test_a_problem_that_cannot_fit_is_refused_with_its_size():
    model, x = mlp(8, 1500, 4), torch.randn(2000, 8)
    with pytest.raises(
        mtl.MemoryLimitError, match=r"needs about \d+ MB.*'2' \(1,500 inputs.*put '0' in `ignored"
    ):
        prune(model, x, pruning_ratio=0.5, memory_limit="20MB")


@pytest.mark.slow
def test_a_backward_pass_that_would_not_fit_is_made_in_parts():
    x, tight = torch.randn(2000, 8), mlp(8, *[32] * 40, 4, activation=nn.Tanh)
    for layer in tight[::2]:
        nn.init.orthogonal_(layer.weight)
    roomy, sizes = copy.deepcopy(tight), []
    tight.register_forward_hook(lambda _, __, y: sizes.append(len(y)) if y.requires_grad else None)
    keywords = {"calibration": x, "pruning_ratio": 0.1}
    for model, limit in ((tight, "12 MB"), (roomy, None)):
        mtl.MultiTaskLassoPruner(model, x[:2], memory_limit=limit, **keywords).step()
    assert 2 < max(sizes) < 1000
    assert error(tight, roomy, x) < 1e-3


def test_room_is_made_before_each_part_of_a_backward_pass(monkeypatch):
    x, model, events = torch.randn(2000, 8), mlp(8, *[32] * 40, 4, activation=nn.Tanh), []
    monkeypatch.setattr(memory.HeapTrimmer, "make_room", lambda *_: events.append("room"))
    model.register_forward_hook(lambda _, __, y: events.append("part") if y.requires_grad else None)
    keywords = {"calibration": x, "pruning_ratio": 0.1, "memory_limit": "12 MB"}
    mtl.MultiTaskLassoPruner(model, x[:2], **keywords).step()
    weighing = events[events.index("room") :]
    assert weighing.count("part") > 2
    assert ("part", "part") not in pairwise(weighing)


class Pooling(nn.Module):
    """Reads its first token only, so positions differ widely in influence."""

    def __init__(self, *, time_first, outputs):
        super().__init__()
        self.blocks = nn.ModuleList(mlp(8, 24, 8, activation=nn.GELU) for _ in range(3))
        self.time, self.outputs = 0 if time_first else 1, outputs

    def forward(self, x):
        x = x.movedim(1, self.time)
        for block in self.blocks:
            x = x + block(x + x.mean(self.time, keepdim=True))
        return x.select(self.time, 0).chunk(self.outputs, -1)


@pytest.mark.parametrize(("time_first", "outputs"), [(True, 1), (False, 2)])
def test_neither_parts_nor_the_order_of_axes_change_the_influence(time_first, outputs, monkeypatch):
    monkeypatch.setattr(batching, "_ACTIVATION", 1 << 14)
    monkeypatch.setattr(influence, "_ENOUGH_SAMPLES", 100)  # the others get the mean weights
    plain, x = Pooling(time_first=False, outputs=outputs), torch.randn(300, 6, 8)
    other = Pooling(time_first=time_first, outputs=outputs)
    other.load_state_dict(plain.state_dict())
    whole, _ = prune(plain, x, pruning_ratio=0.5)
    monkeypatch.setattr(
        plan.MemoryPlan, "backward_parts", lambda self, batch: self.samples.split_batch(batch, 500)
    )
    parted, _ = prune(other, x, pruning_ratio=0.5)
    torch.testing.assert_close(parted(x), whole(x), atol=1e-4, rtol=0)
