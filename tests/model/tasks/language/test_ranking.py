"""Rerankers and similarity models are judged by the order of their scores."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
import transformers as hf
from scipy.stats import rankdata
from sklearn.metrics import label_ranking_average_precision_score

import tp_mtlasso as mtl
from tests.model.tasks.language.judging import SIZES, describe, judge, make_pairs, prune
from tests.networks import mlp
from tests.stock import noise


def reranker(labels=1):
    torch.manual_seed(0)
    return hf.BertForSequenceClassification(hf.BertConfig(**SIZES, num_labels=labels)).eval()


@pytest.mark.parametrize("types", [True, False])
def test_only_one_score_for_a_pair_is_recognised_as_ranking(types):
    pairs = make_pairs(range(8), types=types)
    single = {"input_ids": pairs["input_ids"][:, :5]}
    cases = (reranker(), pairs), (reranker(), single), (reranker(2), pairs)
    found = [describe(*case).describe("logits").task_name for case in cases]
    assert found == ["ranking", "regression", "classes"]


@pytest.mark.parametrize("types", [True, False])
def test_the_order_within_each_query_is_measured_and_a_shift_between_queries_is_not(types):
    batch = make_pairs(torch.arange(30).repeat_interleave(4).tolist(), types=types)
    dense = noise(30, 4)
    slim = dense + 0.5 * noise(30, 4, seed=1) + 9 * noise(30, 1, seed=2)
    outputs = ({"logits": y.view(-1, 1)} for y in (slim, dense))
    _, found = judge(describe(reranker(), batch), *outputs, batch)
    kept = total = 0
    for query, i, j in itertools.product(range(30), range(4), range(4)):
        if (gap := float(dense[query, i] - dense[query, j])) > 0:
            kept, total = kept + gap * bool(slim[query, i] > slim[query, j]), total + gap
    best = dense == dense.amax(1, keepdim=True)
    assert found["order"].value == pytest.approx(kept / total)
    assert found["mrr"].value == pytest.approx(label_ranking_average_precision_score(best, slim))
    assert all(m.low < m.value < m.high < 1 for m in found.values())


def test_shuffling_irrelevant_candidates_is_close_and_losing_the_best_is_damage():
    batch = make_pairs(torch.arange(30).repeat_interleave(10).tolist())
    schema = describe(reranker(), batch)
    dense, shuffled = (-11 + 0.05 * noise(30, 10, seed=seed) for seed in (0, 1))
    dense[:, :2] = shuffled[:, :2] = torch.tensor([8.0, 7.0])
    swapped = dense[:, [1, 0, *range(2, 10)]]
    verdicts = [
        judge(schema, {"logits": slim.view(-1, 1)}, {"logits": dense.view(-1, 1)}, batch)[0]
        for slim in (shuffled, swapped)
    ]
    assert [verdict.grade for verdict in verdicts] == ["close", "damaged"]
    assert "mean reciprocal rank of 0.500" in verdicts[1].finding()


def test_pairs_that_seldom_share_a_query_get_a_rank_correlation():
    batch = make_pairs([0, 0, *range(1, 59)])
    dense = noise(60, 1)
    slim = dense + 0.3 * noise(60, 1, seed=1)
    schema = describe(reranker(), batch)
    (measure,) = judge(schema, {"logits": slim}, {"logits": dense}, batch)[0].measures
    value = np.corrcoef(rankdata(slim), rankdata(dense))[0, 1]
    margin = 1.96 * math.sqrt((1 + value**2 / 2) / 57)
    expected = [math.tanh(math.atanh(value) + step) for step in (0, -margin, margin)]
    assert measure.name == "spearman"
    assert [measure.value, measure.low, measure.high] == pytest.approx(expected)
    assert judge(schema, {"logits": 0 * slim}, {"logits": dense}, batch)[0].grade == "damaged"


@torch.no_grad()
def test_every_fitted_candidate_is_a_rival_of_a_held_out_one():
    batch = make_pairs(list(range(24)) * 8)
    unseen, fitted = ({n: t[rows] for n, t in batch.items()} for rows in np.s_[:24, 24:])
    slim = copy.deepcopy(dense := reranker())
    verdict = prune(slim, fitted, unseen, batch_size=8, pruning_ratio=0.9)
    ours, theirs = (model(**batch).logits.view(8, 24) for model in (slim, dense))
    gaps = theirs[1:] - theirs[0]
    kept = gaps.abs()[gaps * (ours[1:] - ours[0]) > 0].sum() / gaps.abs().sum()
    order = next(measure for measure in verdict.measures if measure.name == "order")
    assert verdict.task == "ranking" and kept < 1
    assert order.value == pytest.approx(float(kept), abs=1e-4)


def test_ranking_can_be_stated_for_any_model_with_one_score():
    x, y = noise(20, 4), noise(20, 1)
    assert list(judge(describe(mlp(4, 8, 1), x, "ranking"), y, y, x)[1]) == ["spearman"]
    with pytest.raises(mtl.ArgumentError, match=r"one score for each sample.*\(20, 3\)"):
        describe(mlp(4, 8, 3), x, "ranking")
