"""Each sample has one purpose, and samples that belong together have the same one."""

import pytest
import torch
from torch import nn

from tests.stock import noise
from tp_mtlasso.data.pieces import split_into_pieces
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.splitting.division import Division, Uses, divide_samples
from tp_mtlasso.data.splitting.holdout import drop_related_pieces
from tp_mtlasso.model.padding import Padding


def divide(batch, uses):
    padding = Padding(nn.Identity())
    given = Division(split_into_pieces([batch], padding, set(), 0), [], [])
    return divide_samples(given, 0.5, padding, Processes(), uses, widest=8)


def make_pairs(topics, *, topic_comes_first):
    """Return 400 pairs. Row i has a long text of its own, and the short text number i % topics."""
    shared = torch.randint(5, 999, (topics, 4)).repeat(400 // topics, 1)
    texts = [shared, torch.randint(5, 999, (400, 24))][:: 1 if topic_comes_first else -1]
    types = torch.cat([torch.zeros_like(texts[0]), torch.ones_like(texts[1])], 1)
    return {"input_ids": torch.cat(texts, 1), "token_type_ids": types}


@pytest.mark.parametrize("topic_comes_first", [True, False])
def test_pairs_that_share_a_text_do_not_both_choose_the_model_and_judge_it(topic_comes_first):
    pairs = make_pairs(40, topic_comes_first=topic_comes_first)
    division = divide(pairs, Uses(chooses_by_verdict=True))
    choosing, judging = ({p.row % 40 for p in x} for x in (division.validation, division.test))
    assert min(len(choosing), len(judging)) >= 10
    assert not choosing & judging


def test_the_verdict_sees_each_of_a_few_shared_texts():
    division = divide(make_pairs(4, topic_comes_first=False), Uses(chooses_by_verdict=True))
    assert len(division.validation) == len(division.test) == 100
    assert {piece.row % 4 for piece in division.test} == {0, 1, 2, 3}


def test_recovery_takes_no_small_images_away_from_the_refit():
    division = divide(noise(2000, 1, 16, 16), Uses(trains=True))
    assert (len(division.fit), len(division.spare)) == (1000, 0)


def test_copies_of_judging_samples_do_not_train_but_copies_of_each_other_do():
    scenes = noise(40, 3, 16, 16)
    frames = torch.cat([scenes, scenes]) + 0.01 * noise(80, 3, 16, 16, seed=1)
    pieces, judging = (split_into_pieces([x], Padding(), set(), 0) for x in (frames, scenes[:10]))
    kept = sorted(piece.row for piece in drop_related_pieces(pieces, judging, Padding()))
    assert kept == [*range(10, 40), *range(50, 80)]
