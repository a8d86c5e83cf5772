"""Copies and near-copies never count as held out, and other data is split by its digests alone."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, prune, trained_mlp
from tests.stock import noise
from tp_mtlasso.data.pieces import split_into_pieces
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.samples import arrange_samples
from tp_mtlasso.data.splitting.holdout import hold_out, split_samples
from tp_mtlasso.model.calling import Runner, inference_state
from tp_mtlasso.model.padding import Padding

SCENES, COPIES = 24, 20


def split(x):
    """Return the numbers of the fitted rows, and those of the held-out rows."""
    pieces = split_into_pieces([x], Padding(), set(), 0)
    sides = hold_out(pieces, 0.25, Padding(), Processes())[:2]
    return [[piece.row for piece in side] for side in sides]


def jitter(scenes, size, copies=COPIES):
    x = torch.cat([scenes] * copies)
    return x + size * noise(*x.shape, seed=1)


def vary_gain(scenes):
    x = torch.cat([scenes] * COPIES)
    return x * (0.6 + 0.8 * torch.rand(len(x), *[1] * (x.dim() - 1)))


def edit(length, edits):
    texts = torch.randint(999, (SCENES, length)).repeat(COPIES, 1)
    places = torch.randint(length, (len(texts), edits))
    return texts.scatter(1, places, torch.randint(999, places.shape))


def pan():
    scenes = nn.functional.interpolate(noise(SCENES, 3, 4, 5), (64, 84), mode="bilinear")
    return torch.cat([scenes[..., shift : shift + 64] for shift in range(COPIES)])


def drift():
    steps = 0.01 * noise(COPIES, SCENES, 64)
    return (digits()[0][:SCENES] + steps.cumsum(0)).flatten(0, 1)


def indicators(count, classes):
    return torch.eye(classes)[torch.randint(classes, (count,))]


def after_prompt(length):
    prompt = torch.randint(999, (1, 40)).expand(500, -1)
    return torch.cat([prompt, torch.randint(999, (500, length))], 1)


NEAR_COPIES = {
    "rounded frames": lambda: jitter(digits()[0][:SCENES], 1e-6),
    "noisy frames": lambda: jitter(digits()[0][:SCENES], 0.03),
    "drifting frames": drift,
    "a panning camera": pan,
    "bytes": lambda: jitter(40 * noise(SCENES, 8, 8) + 128, 1).clamp(0, 255).byte(),
    "brightness": lambda: vary_gain(digits()[0][:SCENES]),
    "brightness and noise": lambda: jitter(vary_gain(digits()[0][:SCENES]), 0.01, copies=1),
    "brightness in bytes": lambda: vary_gain(180 * torch.rand(SCENES, 3, 32, 32)).byte(),
    "volume": lambda: vary_gain(noise(SCENES, 400)),
    "two sensors": lambda: jitter(noise(SCENES, 2), 1e-3),
    "sensors in many units": lambda: jitter(noise(SCENES, 8), 0.01) * torch.logspace(-2, 4, 8),
    "many rows": lambda: jitter(noise(SCENES, 16), 1e-3, copies=150),
    "short texts": lambda: edit(12, 1),
    "long texts": lambda: edit(64, 2),
}
ORDINARY = {
    "one dimension": lambda: noise(4096, 1),
    "two dimensions": lambda: torch.rand(4096, 2),
    "four dimensions": lambda: noise(4096, 4),
    "a plane in twenty": lambda: noise(2000, 2) @ noise(2, 20) + 0.01 * noise(2000, 20),
    "digits": lambda: digits()[0],
    "classes": lambda: jitter(6 * noise(8, 20), 1, copies=200),
    "indicators": lambda: torch.cat([indicators(2000, 5), indicators(2000, 9), noise(2000, 2)], 1),
    "a large unit": lambda: torch.cat([1e4 * torch.randint(5, (900, 1)), noise(900, 6)], 1),
    "a large unit among many": lambda: torch.cat([1e4 * indicators(900, 2), noise(900, 30)], 1),
    "amplitudes of one wave": lambda: noise(900, 1) * noise(1, 40, seed=1),
    "digits of any brightness": lambda: digits()[0] * (0.6 + torch.rand(len(digits()[0]), 1)),
    "a shared prompt": lambda: after_prompt(12),
    "a prompt and two tokens": lambda: after_prompt(2),
    "a small vocabulary": lambda: torch.randint(4, (2000, 24)),
}


@pytest.mark.parametrize("kind", NEAR_COPIES)
def test_near_copies_go_to_one_side_and_count_once(kind):
    fit, held_out = ([row % SCENES for row in rows] for rows in split(NEAR_COPIES[kind]()))
    assert not set(fit) & set(held_out)
    assert len(held_out) == len(set(held_out)) == SCENES // 4


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_data_is_split_by_its_digests_alone(kind):
    x = ORDINARY[kind]()
    rows = [piece.row for piece in split_into_pieces([x], Padding(), set(), 0)]
    count = math.ceil(len(x) / 4)
    assert split(x) == [rows[count:], rows[:count]]


@pytest.mark.parametrize(("clusters", "outliers"), [(4, 0), (8, 0), (8, 30), (12, 0)])
def test_a_few_tight_clusters_are_split_by_their_digests_alone(clusters, outliers):
    x = jitter(5 * noise(clusters, 16), 0.3, copies=125)
    x = torch.cat([x, 5 * noise(outliers, 16, seed=2)])
    rows = [piece.row for piece in split_into_pieces([x], Padding(), set(), 0)]
    count = math.ceil(len(x) / 4)
    assert split(x) == [rows[count:], rows[:count]]


@pytest.mark.parametrize("seed", range(4))
def test_a_large_cluster_among_varied_samples_is_always_fitted(seed):
    x = torch.cat([jitter(noise(1, 16, seed=2), 1e-3, copies=100), noise(400, 16)])
    fit, held_out, all_copies = hold_out(
        split_into_pieces([x], Padding(), set(), seed), 0.75, Padding(), Processes()
    )
    assert {piece.row for piece in fit} >= set(range(100))
    assert len(held_out) == 300 and not all_copies


def test_a_few_tight_clusters_are_all_fitted_and_the_verdict_has_a_doubt():
    x = jitter(digits()[0][:8], 0.01, copies=100)
    with pytest.warns(mtl.MTLassoWarning, match="near-cop"):
        slim, report = prune(dense := trained_mlp(), x, pruning_ratio=0.3)
    assert report.verdict.grade == "changed" and not report.verdict.held_out
    assert report.verdict.samples == 100
    assert slim(x).argmax(1).equal(dense(x).argmax(1))


def test_one_long_recording_is_split_into_stretches():
    x = noise(2000, 32).cumsum(0)
    fit, held_out = split(x)
    assert len(fit) > 1200 and len(held_out) > 20
    assert (torch.tensor(held_out)[:, None] - torch.tensor(fit)).abs().min() > 1


def test_the_split_of_near_copies_ignores_order_and_batching():
    x = drift()
    with inference_state(model := nn.Tanh()):
        whole, shuffled = (
            arrange_samples(Runner(model), Data(None, list(batches), 0.25), 0, Processes())
            for batches in ([x], x[torch.randperm(len(x))].split(7))
        )
    assert torch.cat(whole.fit + whole.validation).equal(
        torch.cat(shuffled.fit + shuffled.validation)
    )


def test_a_text_is_a_copy_however_it_is_padded():
    class Bag(nn.Module):
        def forward(self, input_ids, attention_mask):
            return (input_ids * attention_mask).sum(1, keepdim=True).float()

    def pad(texts, length):
        ids = nn.functional.pad(texts, (0, length - texts.shape[1]))
        return {"input_ids": ids, "attention_mask": (ids > 0).long()}

    texts = torch.randint(1, 999, (40, 3))
    with inference_state(model := Bag()):
        samples = arrange_samples(
            Runner(model), Data(None, [pad(texts[:30], 5)], [pad(texts[20:], 9)]), 0, Processes()
        )
    (batch,) = samples.validation
    assert sorted(batch["input_ids"][:, :3].tolist()) == sorted(texts[30:].tolist())


def test_single_samples_are_split_by_scene():
    samples = list(NEAR_COPIES["noisy frames"]().split(1))
    scenes = {id(sample): number % SCENES for number, sample in enumerate(samples)}
    fit, held_out = ({scenes[id(s)] for s in side} for side in split_samples(samples, 0.25, 0))
    assert (len(fit), len(held_out)) == (18, 6)
    with pytest.raises(mtl.DataError, match="All samples are the same"):
        split_samples([samples[0].clone() for _ in range(9)], 0.25, 0)


def test_copies_in_the_validation_data_change_neither_the_count_nor_the_interval():
    x, unseen = digits()[0][:600], digits()[1][:100]
    padded = torch.cat([unseen, x[:200], jitter(x[200:300], 1e-3, 2), *[unseen[:1]] * 300])
    plain, found = (
        prune(trained_mlp(), x, validation=aside, pruning_ratio=0.5)[1].verdict
        for aside in (unseen, padded)
    )
    assert found == plain and found.samples == 100


@pytest.mark.parametrize("size", [0, 1e-3])
def test_validation_data_that_only_copies_the_calibration_data_is_never_close(size):
    x = digits()[0][:600]
    with pytest.warns(mtl.MTLassoWarning, match="held-out samples are copies or near-copies"):
        _, report = prune(trained_mlp(), x, validation=jitter(x[:99], size, 1), pruning_ratio=0.2)
    assert report.verdict.grade == "changed" and not report.verdict.held_out


def test_a_few_scenes_in_many_frames_are_never_close():
    with pytest.warns(mtl.MTLassoWarning) as caught:
        _, report = prune(trained_mlp(), NEAR_COPIES["rounded frames"](), pruning_ratio=0.1)
    assert any("Only 3 held-out" in str(warning.message) for warning in caught)
    assert report.verdict.grade != "close" and report.verdict.samples == 3


@pytest.mark.parametrize("size", [0, 0.01])
def test_ranks_that_share_the_copies_hold_out_what_one_process_does(size):
    x = jitter(digits()[0][:SCENES], size)
    barrier, parts = threading.Barrier(2, timeout=60), [None, None]

    @dataclass(frozen=True)
    class Thread(Processes):
        rank: int = 0

        def gather(self, part):
            parts[self.rank] = part
            barrier.wait()
            gathered = list(parts)
            barrier.wait()
            return gathered

    def digests(rows, processes):
        sides = hold_out(
            split_into_pieces([rows], Padding(), set(), 0), 0.25, Padding(), processes
        )[:2]
        return [[piece.digest for piece in side] for side in sides]

    with ThreadPoolExecutor(2) as pool:
        shares = pool.map(digests, x.tensor_split([130]), [Thread(2, rank=r) for r in (0, 1)])
    together = [sorted(first + second) for first, second in zip(*shares, strict=True)]
    assert together == digests(x, Processes())
