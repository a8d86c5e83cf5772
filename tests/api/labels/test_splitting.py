"""The samples that give the reported score have no part in pruning, or in the search."""

from itertools import combinations, count

import pytest
import torch

import tp_mtlasso as mtl
from tp_mtlasso.api.labels.fingerprints import fingerprint_sample
from tp_mtlasso.api.labels.splitting import divide_examples
from tp_mtlasso.io.sources.inputs.base import Example

ROWS = torch.randn(1000, 32, generator=torch.Generator().manual_seed(0))


def examples(numbers, per_query=None, noise=0.0):
    """New examples for some rows, each labelled with its number."""
    return [
        Example(ROWS[None, n] + noise * ROWS[None, n - 1], n, per_query and str(n // per_query))
        for n in numbers
    ]


def numbers(groups):
    return {example.label for group in groups for example in group}


def test_the_rows_that_pruning_leaves_are_scored_and_no_more_are_read_than_needed():
    endless = (examples([number])[0] for number in count())
    division = divide_examples(examples(range(200)), endless, 300, with_search=False)
    assert len(division.pruning) == 200 and numbers(division.scoring) == set(range(200, 500))


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_copies_of_pruned_samples_in_another_file_do_not_count(noise):
    labelled = examples(range(150, 300), noise=noise)
    division = divide_examples(examples(range(200)), labelled, 1000, with_search=False)
    assert numbers(division.scoring) == set(range(200, 300))
    assert division.notes == (
        "50 labelled samples are not scored, since pruning uses them, or their near-copies, query "
        "or context.",
    )


@pytest.mark.parametrize("per_query", [None, 5])
def test_one_small_file_is_divided_in_three_by_query(per_query):
    pruning, labelled = examples(range(198), per_query), examples(range(200), per_query)
    division = divide_examples(pruning, labelled, 1000, with_search=True)
    parts = [numbers([division.pruning]), numbers(division.search), numbers(division.scoring)]
    assert list(map(len, parts)) == pytest.approx([120, 40, 40], abs=5)
    queries = [{number // (per_query or 1) for number in part} for part in parts]
    assert not any(a & b for a, b in combinations(queries, 2))


def test_too_few_independent_labels_are_refused():
    with pytest.raises(mtl.DataError, match="Only 2 independent"):
        divide_examples(examples(range(100)), examples([500, 501] * 20), 1000, with_search=False)


def test_a_fingerprint_ignores_what_a_decoder_generated_and_nothing_else():
    ids = torch.tensor([[1, 2, 3]])
    fingerprint = fingerprint_sample({"input_ids": ids, "decoder_input_ids": ids})
    assert fingerprint == fingerprint_sample({"decoder_input_ids": ids + 1, "input_ids": ids})
    assert fingerprint != fingerprint_sample({"input_ids": ids + 1, "decoder_input_ids": ids})
