"""Each kind of text model finds its inputs and labels in the formats that are usual for it."""

import json
from itertools import groupby

import pandas as pd
import pytest

import tp_mtlasso as mtl
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.readers.texts import read_texts

pytestmark = pytest.mark.filterwarnings("error::tp_mtlasso.errors.MTLassoWarning")
FORMS = {
    "csv": lambda rows: pd.DataFrame(rows).to_csv(index=False),
    "jsonl": lambda rows: "\n".join(map(json.dumps, rows)),
    "parquet": lambda rows: pd.DataFrame(rows).to_parquet(),
}


@pytest.fixture
def read(save):
    def run(rows, kind, form="jsonl", **options):
        path = save(f"a.{form}", rows if isinstance(rows, str) else FORMS[form](rows))
        records = read_texts(DataRequest(path, **options), kind)
        return sorted(((*record.values, record.label) for record in records), key=str)

    return run


def test_two_columns_of_text_must_be_chosen_among(read):
    rows = [{"n": 1, "Review": "a fine day", "reply": "so it is"}]
    with pytest.raises(mtl.DataError, match=r"'Review' and 'reply'.*--column"):
        read(rows, "text")
    for column in ("review", "2"):
        assert read(rows, "text", columns=(column,)) == [("a fine day", None)]
    assert read(rows, "text", columns=("reply", "2")) == [("so it is", "a fine day", None)]
    with pytest.raises(mtl.DataError, match="--column names 3"):
        read(rows, "text", columns=("1", "2", "3"))
    with pytest.raises(mtl.DataError, match="no column 'x' for --label-column"):
        read(rows, "text", label_column="x")
    with pytest.raises(mtl.DataError, match="both an input and the label"):
        read(rows, "text", columns=("reply",), label_column="reply")
    assert read(rows, "text", label_column="reply") == [("a fine day", "so it is")]
    with pytest.raises(mtl.DataError, match="--label-column"):
        read(rows, "text", columns=("reply",), needs_labels=True)


def test_rows_without_a_text_or_a_wanted_label_are_counted_in_a_warning(read):
    rows = [{"text": "a b", "label": 0}, {"text": "", "label": 1}, {"text": "c d", "label": None}]
    with pytest.warns(mtl.MTLassoWarning, match="1 of the 3 rows"):
        assert read(rows, "text") == [("a b", None), ("c d", None)]
    with pytest.warns(mtl.MTLassoWarning, match="2 of the 3 rows"):
        assert read(rows, "text", needs_labels=True) == [("a b", 0)]


@pytest.mark.parametrize("kind", ["text", "pair"])
def test_a_plainly_named_pair_is_read_in_its_order(kind, read):
    content = "Sentence2;Sentence1;score\nc d;a b;3,5\ng h;e f;4\n"
    found = read(content, kind, "csv", needs_labels=True)
    assert found == [("a b", "c d", "3.5"), ("e f", "g h", "4")]


def test_the_candidates_of_a_query_stay_together(save):
    rows = [{"ask": f"query no {n % 9}", "hit": f"passage no {n}"} for n in range(90)]
    records = list(read_texts(DataRequest(save("a.csv", FORMS["csv"](rows))), "pair"))
    assert {record.values for record in records} == {tuple(row.values()) for row in rows}
    queries = [query for query, _ in groupby(record.group for record in records)]
    assert len(queries) == 9 and queries != sorted(queries)


@pytest.mark.parametrize("form", FORMS)
def test_lists_of_positives_and_negatives_become_labelled_pairs(form, read):
    rows = [{"query": "q r", "positive": ["a b"], "negative": ["c d", "e f"]}]
    found = read(rows, "pair", form, needs_labels=True)
    assert found == [("q r", "a b", 1), ("q r", "c d", 0), ("q r", "e f", 0)]


@pytest.mark.parametrize("form", [*FORMS, "json"])
@pytest.mark.parametrize("labels", [{"needs_labels": True}, {"label_column": "answers"}])
def test_questions_come_with_all_their_answers(form, labels, read):
    asked = {"When was it?": ["1990", "in 1990"], "Who was it?": []}
    rows = [
        {"context": "It was in 1990.", "question": q, "answers": {"text": a, "answer_start": [0]}}
        for q, a in asked.items()
    ]
    if form == "json":
        qas = [{"question": q, "answers": [{"text": x} for x in a]} for q, a in asked.items()]
        article = {"title": "T", "paragraphs": [{"context": "It was in 1990.", "qas": qas}]}
        rows = json.dumps({"version": "2.0", "data": [article]})
    assert read(rows, "question", form, **labels) == [
        (question, "It was in 1990.", answers) for question, answers in asked.items()
    ]


@pytest.mark.parametrize("form", [*FORMS, "conll", "txt", "tsv"])
def test_words_come_with_their_tags(form, read):
    sentences = [(["#", '"', "Ann", "'s"], ["O", "O", "B-PER", "O"]), (["Rome"], ["B-LOC"])]
    rows = [
        {"tokens": words, "pos_tags": [1] * len(words), "ner_tags": t} for words, t in sentences
    ]
    if form not in FORMS:
        blocks = ("".join(f"{w} X {t}\n" for w, t in zip(*s, strict=True)) for s in sentences)
        rows = ("-DOCSTART- X O\n\n" + "\n".join(blocks)).replace(
            " ", "\t" if form == "tsv" else " "
        )
    assert read(rows, "words", form, needs_labels=True) == sentences


def test_tags_must_match_the_words(read):
    assert read("Ann is here", "words", "txt") == [("Ann is here", None)]
    with pytest.raises(mtl.DataError, match="a tag for each word"):
        read([{"tokens": ["a", "b"], "tags": ["O"]}], "words", needs_labels=True)


CHAT = [{"role": "user", "content": "Say\n\nhi"}, {"role": "assistant", "content": "Hi there"}]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "row",
    [
        {"id": "a1", "prompt": "Say hi", "messages": CHAT},
        {
            "conversations": [
                {"from": "human", "value": "Say\n\nhi"},
                {"from": "gpt", "value": "Hi there"},
            ]
        },
        {
            "log": [
                {**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT
            ]
        },
        {"response": "Hi there", "prompt": "Say\n\nhi"},
        {"instruction": "Say", "input": "hi", "output": "Hi there"},
    ],
)
def test_a_chat_is_the_same_in_every_format(row, form, read):
    assert read([row], "chat", form) == [(CHAT, None)]


def test_the_direction_of_a_translation_is_not_guessed(read):
    rows = [{"translation": {"de": "ein Tag", "en": "a day"}}]
    with pytest.raises(mtl.DataError, match="--column SOURCE --column TARGET"):
        read(rows, "source")
    found = read(rows, "source", columns=("translation.en", "translation.de"))
    assert found == [("a day", "ein Tag", None)]
    rows = [{"summary": "a day", "article": "a long day"}, {"article": "no summary"}]
    assert read(rows, "source") == [("a long day", "a day", None), ("no summary", None)]


def test_a_squad_article_without_paragraphs_is_no_row(save):
    article = {"paragraphs": [{"context": "It is red.", "qas": [{"question": "What colour?"}]}]}
    path = save("a.json", json.dumps({"data": [{"title": "Gone", "paragraphs": []}, article]}))
    (record,) = read_texts(DataRequest(path), "question")
    assert record.values == ("What colour?", "It is red.")
