"""Splitting examples into fitted and held-out ones."""

import pytest
import torch

from tp_mtlasso.errors import DataError
from tp_mtlasso.io.sources.inputs.base import Example
from tp_mtlasso.io.sources.inputs.samples import split_examples

ROWS = torch.randint(1000, (160, 1, 40), generator=torch.Generator().manual_seed(0))


def contents(examples):
    return {tuple(example.sample[0, 1:].tolist()) for example in examples}


def test_a_group_is_held_out_whole_and_the_seed_chooses_it():
    examples = [Example(row, group=str(n // 5)) for n, row in enumerate(ROWS)]
    fitted, held_out = split_examples(examples, 0)
    groups = {example.group for example in held_out}
    assert (len(fitted), len(held_out), len(groups)) == (140, 20, 4)
    assert groups.isdisjoint(example.group for example in fitted)
    assert groups != {example.group for example in split_examples(examples, 1)[1]}


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("change", [0, 1])
def test_no_copy_or_near_copy_is_on_both_sides(grouped, change):
    copies = ROWS[:40].clone()
    copies[:, :, 0] += change
    rows = torch.cat([ROWS, copies])
    examples = [Example(r, group=str(n // 4) if grouped else None) for n, r in enumerate(rows)]
    fitted, held_out = split_examples(examples, 0)
    assert contents(held_out) & contents(examples[:40])
    assert len(fitted) > 140 and not contents(fitted) & contents(held_out)


def test_one_group_cannot_be_split():
    with pytest.raises(DataError, match="same query"):
        split_examples([Example(row, group="query") for row in ROWS], 0)
