"""Prose and chats for causal language models."""

import pytest
import transformers as hf

from tests.io.sources.inputs.tiny import (
    CLS,
    build,
    causal_tokenizer,
    ids_of,
    rows_of,
    sentences,
    write_json_lines,
    write_lines,
)
from tp_mtlasso.errors import DataError, MTLassoWarning

TEMPLATE = "[CLS] {% for m in messages %}[MASK] {{ m.content }} {% endfor %}"
TURNS = list(zip(sentences(10), sentences(10, seed=1), strict=True))
CHATS = [
    {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
    for a, b in TURNS
]


def language_inputs(*, adds_bos=True, template=None):
    tokenizer = causal_tokenizer(adds_bos=adds_bos)
    tokenizer.chat_template = template
    return build(hf.LlamaForCausalLM, tokenizer)[1]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_windows_start_with_bos_only_if_the_tokenizer_adds_it(adds_bos, tmp_path):
    lines = sentences(40, 5)
    examples = language_inputs(adds_bos=adds_bos).read(
        write_lines(tmp_path, lines, length=10 + adds_bos)
    )
    rows = rows_of(examples)
    assert {row.count(CLS) for row in rows} == {row[0] == CLS for row in rows} == {adds_bos}
    halves = [half for row in rows for half in (row[-10:-5], row[-5:])]
    assert sorted(halves) == sorted(map(ids_of, lines))


def test_a_bos_token_spelt_in_the_text_is_not_repeated(tmp_path):
    request = write_lines(tmp_path, [f"[CLS] {line}" for line in sentences(40)], length=16)
    assert {row.count(CLS) for row in rows_of(language_inputs().read(request))} == {1}


def test_little_text_gives_shorter_windows(tmp_path):
    rows = rows_of(language_inputs().read(write_lines(tmp_path, sentences(8))))
    assert list(map(len, rows)) == [7] * 8


def test_chats_go_through_the_template_with_one_bos(tmp_path):
    examples = language_inputs(template=TEMPLATE).read(write_json_lines(tmp_path, CHATS))
    assert rows_of(examples) == sorted(ids_of(f"[CLS] [MASK] {a} [MASK] {b}") for a, b in TURNS)


def test_chats_that_are_cut_before_any_reply_get_a_warning(tmp_path):
    with pytest.warns(MTLassoWarning, match="Raise --length"):
        language_inputs(template=TEMPLATE).read(write_json_lines(tmp_path, CHATS, length=8))


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ raise_exception('No user role') }}", "No user role")],
)
def test_chats_need_a_template_that_takes_them(template, cause, tmp_path):
    with pytest.raises(DataError, match=cause):
        language_inputs(template=template).read(write_json_lines(tmp_path, CHATS))
