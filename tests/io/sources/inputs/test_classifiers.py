"""Texts and pairs for sequence classifiers and encoders."""

import pytest
import transformers as hf

from tests.io.sources.inputs.tiny import (
    bert_tokenizer,
    build,
    rows_of,
    sentences,
    write_json_lines,
    write_lines,
    write_table,
)
from tp_mtlasso.errors import DataError, MTLassoWarning

FIRST, SECOND = sentences(5, 3) * 4, sentences(20, 7, seed=1)
PAIRS = {"a": FIRST, "b": SECOND}
CLASSIFIER = hf.BertForSequenceClassification


def test_single_texts_stay_single_but_the_onnx_check_gets_pairs(tmp_path):
    _, inputs = build(CLASSIFIER)
    examples = inputs.read(write_lines(tmp_path, SECOND))
    assert rows_of(examples) == sorted(bert_tokenizer()(SECOND)["input_ids"])
    varied = inputs.vary(inputs.batch([example.sample for example in examples]))
    assert not varied[0]["token_type_ids"].any() and varied[-1]["token_type_ids"].any()


def test_the_user_is_shown_both_texts_of_a_pair_and_both_ends_of_a_long_one(tmp_path):
    _, inputs = build(CLASSIFIER)
    table = {"query": ["ba de"], "passage": [f"fi {'go ' * 40}ku"]}
    shown = inputs.describe(inputs.read(write_table(tmp_path, table))[0].sample)
    assert shown.startswith("'ba de' with 'fi go") and shown.endswith("go ku'") and len(shown) < 99


def test_pairs_are_tokenised_as_pairs_and_answered_with_a_class(tmp_path):
    model, inputs = build(CLASSIFIER, id2label={0: "entailment", 1: "neutral", 2: "contradiction"})
    table = PAIRS | {"y": ["neutral", "entailment"] * 10}
    examples = inputs.read(write_table(tmp_path, table, columns=("a", "b"), label_column="y"))
    expected = bert_tokenizer()(FIRST, SECOND)
    assert all(rows_of(examples, name) == sorted(expected[name]) for name in expected)
    assert (inputs.task, inputs.answer_kind, inputs.class_names[1]) == (None, "class", "neutral")
    output = model(**examples[0].sample)
    assert inputs.answer(output, examples[0]) == output.logits.argmax()


@pytest.mark.parametrize("joined", [False, True])
def test_one_output_on_pairs_is_a_ranking_grouped_by_query(joined, tmp_path):
    model, inputs = build(CLASSIFIER, num_labels=1)
    if joined:
        request = write_lines(tmp_path, map(" [SEP] ".join, zip(FIRST, SECOND, strict=True)))
    else:
        request = write_table(tmp_path, PAIRS, columns=("a", "b"))
    examples = inputs.read(request)
    assert rows_of(examples) == sorted(bert_tokenizer()(FIRST, SECOND)["input_ids"])
    assert (inputs.task, inputs.answer_kind) == ("ranking", "score")
    assert sorted(example.group for example in examples) == sorted(FIRST)
    output = model(**examples[0].sample)
    assert inputs.answer(output, examples[0]) == output.logits.item()


def test_a_reranker_reads_lists_of_relevant_and_irrelevant_passages(tmp_path):
    _, inputs = build(CLASSIFIER, num_labels=1)
    rows = [{"query": FIRST[n], "pos": [SECOND[n]], "neg": SECOND[n + 5 :: 10]} for n in range(5)]
    examples = inputs.read(write_json_lines(tmp_path, rows, needs_labels=True))
    expected = sorted((query, label) for query in FIRST[:5] for label in (0, 0, 1))
    assert sorted((example.group, example.label) for example in examples) == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"num_labels": 1, "sentence_transformers": {}},
        {"num_labels": 1, "name_or_path": "someone/tiny-reranker"},
        {"id2label": {0: "ENTAILMENT", 1: "other"}},
    ],
)
def test_a_model_made_for_pairs_refuses_single_texts(settings, tmp_path):
    _, inputs = build(CLASSIFIER, **settings)
    with pytest.raises(DataError, match="--column A --column B"):
        inputs.read(write_table(tmp_path, PAIRS, columns=("b",)))


def test_one_output_on_single_texts_is_a_regression_with_a_warning(tmp_path):
    _, inputs = build(CLASSIFIER, num_labels=1)
    table = {"text": SECOND, "stars": [n / 4 for n in range(20)]}
    with pytest.warns(MTLassoWarning, match="--column A --column B"):
        inputs.read(write_table(tmp_path, table, label_column="stars"))
    assert (inputs.task, inputs.answer_kind) == (None, "numbers")


@pytest.mark.parametrize(
    "kind", [hf.DistilBertModel, hf.BertForTokenClassification, hf.LlamaForCausalLM]
)
def test_two_columns_are_refused_by_a_model_that_takes_no_pair(kind, tmp_path):
    _, inputs = build(kind)
    with pytest.raises(DataError, match="--column"):
        inputs.read(write_table(tmp_path, PAIRS, columns=("a", "b")))


def test_long_texts_fit_the_positions_that_roberta_has(tmp_path):
    model, inputs = build(hf.RobertaForSequenceClassification, max_position_embeddings=18)
    (example,) = inputs.read(write_lines(tmp_path, sentences(3, 40), samples=1))
    assert example.sample["input_ids"].shape == (1, 16)
    assert model(**example.sample).logits.isfinite().all()
