"""Tags for words, and answers inside a context."""

import itertools

import pytest
import torch
import transformers as hf

from tests.io.sources.inputs.tiny import (
    CLS,
    SEP,
    VOCABULARY,
    WORDS,
    build,
    ids_of,
    sentences,
    write_json_lines,
    write_lines,
    write_table,
)
from tp_mtlasso.errors import DataError

TAGS = {0: "O", 1: "B-PER", 2: "I-PER"}


def test_a_words_tag_is_its_first_tokens_and_truncated_words_are_not_scored(tmp_path):
    _, inputs = build(hf.BertForTokenClassification, id2label=TAGS)
    row = {"tokens": ["baxx", "de", "fix", "go"], "tags": ["B-PER", "I-PER", "O", "B-PER"]}
    request = write_json_lines(tmp_path, [row], label_column="tags", length=8)
    (example,) = inputs.read(request)
    assert example.sample["input_ids"][0].tolist() == ids_of("[CLS] ba ##x ##x de fi ##x [SEP]")
    logits = torch.eye(3)[[0, 1, 0, 0, 2, 0, 1, 1]][None]
    assert inputs.answer({"logits": logits}, example) == example.label == row["tags"][:3]


def test_a_tagger_takes_plain_texts(tmp_path):
    model, inputs = build(hf.BertForTokenClassification, id2label=TAGS)
    example = inputs.read(write_lines(tmp_path, sentences(4)))[0]
    assert len(inputs.answer(model(**example.sample), example)) == 6


def questions(folder, context, answers, **options):
    rows = [
        {"question": text, "context": context, "answers": {"text": answers}}
        for text in sentences(12, 3)
    ]
    return write_json_lines(folder, rows, **options)


def test_the_context_is_windowed_and_the_question_stays_whole(tmp_path):
    _, inputs = build(hf.BertForQuestionAnswering)
    examples = inputs.read(questions(tmp_path, " ".join(WORDS), ["ba"], length=14))
    rows = [example.sample["input_ids"][0].tolist() for example in examples]
    assert sorted(row[:5] for row in rows) == sorted(
        [CLS, *ids_of(q), SEP] for q in sentences(12, 3)
    )
    assert max(map(len, rows)) == 14 and len({row[5] for row in rows}) > 2
    assert inputs.task == "answers" and len({example.group for example in examples}) == 1


def test_the_answer_is_the_best_span_of_all_windows(tmp_path):
    model, inputs = build(hf.BertForQuestionAnswering)
    request = questions(tmp_path, " ".join(WORDS).upper(), ["BA"], length=14, needs_labels=True)
    for example in inputs.read(request)[:4]:
        question, spans = example.sample["input_ids"][0, :5].tolist(), []
        for offset in range(0, 26, 4):  # Each window has eight words, and overlaps by four.
            words = WORDS[offset : offset + 8]
            ids = torch.tensor([[*question, *map(VOCABULARY.get, words), SEP]])
            output = model(ids, token_type_ids=(torch.arange(ids.shape[1])[None] > 4).long())
            for i, j in itertools.combinations_with_replacement(range(len(words)), 2):
                score = output.start_logits[0, 5 + i] + output.end_logits[0, 5 + j]
                spans.append((score.item(), " ".join(words[i : j + 1]).upper()))
        assert inputs.answer(model(**example.sample), example) == max(spans)[1]


@pytest.mark.parametrize(("answers", "expected"), [(["de"], "de"), ([], "")])
def test_the_model_may_abstain_only_if_some_questions_have_no_answer(answers, expected, tmp_path):
    _, inputs = build(hf.BertForQuestionAnswering)
    example = inputs.read(questions(tmp_path, "ba de fi", answers, needs_labels=True))[0]
    logits = torch.tensor([[5.0, 9, 0, 0, 0, 0, 1, 0, 9]])
    assert inputs.answer((logits, logits), example) == expected


def test_a_question_that_leaves_no_room_is_refused(tmp_path):
    _, inputs = build(hf.BertForQuestionAnswering)
    table = {"a": sentences(4, 30), "b": sentences(4, 3)}
    with pytest.raises(DataError, match="--column QUESTION --column CONTEXT"):
        inputs.read(write_table(tmp_path, table, columns=("a", "b"), length=16))
