"""Scores on labels agree with independent implementations, and doubtful labels are caught."""

import numpy as np
import pytest
import torch
from sklearn import metrics

import tp_mtlasso as mtl
from tp_mtlasso.api.labels.benchmark import make_benchmarks
from tp_mtlasso.api.labels.classes import match_classes
from tp_mtlasso.api.labels.score import Score
from tp_mtlasso.api.labels.splitting import Division
from tp_mtlasso.io.sources.inputs.base import Example, Inputs

pytestmark = pytest.mark.filterwarnings("error::tp_mtlasso.MTLassoWarning")


class Listed(Inputs):
    """Each sample is its own number, and a model is a function that looks up its answer."""

    def __init__(self, kind, names):
        self.answer_kind, self.class_names = kind, names

    def stream(self, request):
        raise NotImplementedError

    def answer(self, output, example):
        return output[1]


def model(answers, width=3):
    return lambda number: (torch.zeros(1, width), answers[int(number)])


def benchmark(kind, labels, answers, *, names=None, queries=None):
    groups = {}
    for number, label in enumerate(labels):
        query = queries and queries[number]
        example = Example(torch.tensor([number]), label, query)
        groups.setdefault(query or number, []).append(example)
    division = Division([], [], list(groups.values()), ())
    return make_benchmarks(model(answers), Listed(kind, names), division)[0]


def noisy(labels, share, seed):
    draw = np.random.default_rng(seed)
    return np.where(draw.random(len(labels)) < share, draw.integers(3, size=len(labels)), labels)


LABELS = np.random.default_rng(0).integers(3, size=600)


def test_accuracy_and_its_interval_match_the_paired_normal_approximation():
    dense = noisy(LABELS, 0.1, 1)
    slim = noisy(dense, 0.2, 2)
    scoring = benchmark("class", LABELS.tolist(), dense.tolist())
    score = scoring.score(model(slim.tolist()))
    assert score.before == pytest.approx(100 * metrics.accuracy_score(LABELS, dense))
    assert score.after == pytest.approx(100 * metrics.accuracy_score(LABELS, slim))
    changes = 100 * ((slim == LABELS) * 1 - (dense == LABELS))
    error = changes.std() / 600**0.5
    expected = changes.mean() - 1.96 * error, changes.mean() + 1.96 * error
    assert (score.low, score.high) == pytest.approx(expected, abs=0.4)
    cautious = scoring.score_cautiously(model(slim.tolist()))
    assert cautious == pytest.approx(score.after - error, abs=0.15)


def test_a_few_unchanged_answers_do_not_prove_that_nothing_was_lost():
    labels = LABELS[:50].tolist()
    score = benchmark("class", labels, labels).score(model(labels))
    assert (score.difference, score.low, score.samples) == (0, -6, 50)


@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("0E+00", "1.0e+00"), ("False", "TRUE")])
def test_mrr_counts_negative_scores_and_gives_ties_no_credit(no, yes):
    labels, queries = [yes, no, no] * 20 + [no] * 3, [f"q{i // 3}" for i in range(63)]
    scoring = benchmark("score", labels, [-1.0, -2.0, -3.0] * 21, queries=queries)
    assert scoring.metric.name == "MRR" and scoring.dense_score == 100
    assert scoring.score(model([-2.0, -1.0, -3.0] * 21)).after == pytest.approx(50)
    assert scoring.score(model([0.5] * 63)).after == pytest.approx(100 / 3)


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_r2_and_spearman_match_their_definitions(scale):
    draw = np.random.default_rng(0)
    labels = scale * draw.normal(size=80)
    answers = labels + scale * draw.normal(size=80) / 2
    r2 = benchmark("numbers", list(map(str, labels)), answers[:, None].tolist())
    assert r2.dense_score == pytest.approx(metrics.r2_score(labels, answers))
    ranks = [x.argsort().argsort() for x in (labels, answers)]
    spearman = benchmark("score", labels.tolist(), answers.tolist())
    assert spearman.dense_score == pytest.approx(np.corrcoef(ranks)[0, 1])


@pytest.mark.parametrize(
    "tags",
    [
        ["B-PER", "I-PER", "O", "B-LOC", "B-LOC"],
        ["b-per", "e-per", "o", "s-loc", "s-loc"],
        [1, 2, 0, 3, 3],
        [1.0, "2.0", "0", "3e0", 3],
    ],
)
def test_an_entity_must_have_the_right_words_and_type_in_any_scheme(tags):
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    dense = [["B-PER", "I-PER", "O", "B-LOC", "B-LOC"]] * 10
    scoring = benchmark("tags", [tags] * 10, dense, names=names)
    slim = [["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]] * 10  # It finds 2, and 1 of the 3 is right.
    assert (scoring.dense_score, scoring.score(model(slim)).after) == (100, 40)


def test_an_answers_f1_is_that_of_the_nearest_right_answer():
    labels = [["the red fox", "fox"], ["Blue, sky"], [], []]
    scoring = benchmark("span", labels, ["A fox", "blue", "", "something"])
    assert scoring.dense_score == pytest.approx(100 * (1 + 2 / 3 + 1 + 0) / 4)


@pytest.mark.parametrize(
    ("labels", "count", "names", "expected"),
    [
        (["Dog", "CAT", "sea_lion"], 3, ["cat", "sea lion", "dog"], [2, 0, 1]),
        (["1", "0.0", 2], 3, ["cat", "sea lion", "dog"], [1, 0, 2]),
        (["0E+00", "2.000000000000000000e+00", "+1"], 3, ["cat", "sea lion", "dog"], [0, 2, 1]),
        ([2**60 + 1, 2**60], 2, [str(2**60), str(2**60 + 1)], [1, 0]),
        (["1", "2"], 3, ["2", "3", "1"], [2, 0]),
        (["True", False], 2, None, [1, 0]),
        (["n01440764", "n02102040"], 1000, None, [0, 217]),
        (["Tench", "goldfish"], 1000, None, [0, 1]),
    ],
)
def test_labels_match_by_name_or_by_index(labels, count, names, expected):
    classes = match_classes(labels, [0] * len(labels), count, names)
    assert [classes[label] for label in labels] == expected


@pytest.mark.parametrize(
    "order",
    [["Rose", "daisy"], ["-1", "1"], list(map(str, range(1, 12))), sorted(map(str, range(12)))],
)
def test_a_head_without_names_takes_the_sorted_labels_and_says_so(order):
    indices = list(range(len(order)))
    with pytest.warns(mtl.MTLassoWarning, match="sorted order"):
        classes = match_classes(order, indices, len(order), [f"LABEL_{i}" for i in indices])
    assert [classes[label] for label in order] == indices


def test_a_rare_class_that_only_pruning_has_keeps_its_place_in_the_sorted_order():
    scored = [[Example(torch.tensor([i]), ("ant", "cow")[i % 2])] for i in range(40)]
    division = Division([Example(torch.tensor([40]), "bee")], [], scored, ())
    with pytest.warns(mtl.MTLassoWarning, match="'ant', 'bee', 'cow'"):
        scoring, _ = make_benchmarks(model([0, 2] * 20), Listed("class", None), division)
    assert scoring.dense_score == 100


@pytest.mark.parametrize(
    ("kind", "labels", "answers", "names", "cause"),
    [
        ("class", ["cat", "emu", "dog"], [0, 1, 2], ["cat", "dog", "ox"], "match no class.*'emu'"),
        ("class", ["cat", "dog"], [0, 1], None, "3 unnamed classes"),
        ("class", [[0, 1], [1]], [0, 1], None, "lists"),
        ("class", ((LABELS + 1) % 3).tolist(), LABELS.tolist(), None, "another order"),
        ("class", (2 - LABELS).tolist(), LABELS.tolist(), None, "another order"),
        ("score", (-LABELS).tolist(), LABELS.tolist(), None, "reversed"),
        ("score", ["high", "low"], [1.0, 0.0], None, "'high' is not one"),
        ("numbers", (50 * LABELS + 7).tolist(), LABELS[:, None].tolist(), None, "Scale the labels"),
        ("tags", [["B-ORG"]], [["O"]], ["O", "B-PER"], "match no tag.*B-ORG"),
        (
            "tags",
            [[1, 0, 2]] * 50,
            [["B-X", "O", "B-Y"]] * 50,
            ["O", "B-Y", "B-X"],
            "another order",
        ),
        ("tags", [["O"]] * 5, [["O"]] * 5, ["O", "B-PER"], "no entity"),
    ],
)
def test_labels_that_do_not_suit_the_model_are_refused(kind, labels, answers, names, cause):
    with pytest.raises(mtl.DataError, match=cause):
        benchmark(kind, labels, answers, names=names)


def test_a_model_that_is_merely_poor_gets_a_warning():
    with pytest.warns(mtl.MTLassoWarning, match="no better than chance"):
        benchmark("class", LABELS.tolist(), noisy(LABELS, 1, 1).tolist())


@pytest.mark.parametrize(
    ("difference", "words", "is_clear"),
    [(-0.2, "meets", False), (-1.2, "MISSES", False), (-2, "MISSES", True)],
)
def test_a_missed_target_is_said_plainly(difference, words, is_clear):
    ends = difference - 0.5, difference + 0.5
    score = Score("accuracy", "points", 90, 90 + difference, difference, *ends, 500, max_drop=1)
    assert f"That {words} the target, a drop of at most 1 point" in score.lines()[-1]
    assert "1 points" not in score.lines()[-1]
    assert score.clearly_misses_max_drop == is_clear
