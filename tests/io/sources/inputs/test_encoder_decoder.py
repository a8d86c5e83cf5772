"""What the decoder of an encoder-decoder reads."""

import numpy as np
import pytest
import torch
import transformers as hf

from tests.io.sources.inputs.tiny import (
    SEP,
    SIZES,
    VOCABULARY,
    bert_tokenizer,
    build,
    ids_of,
    rows_of,
    sentences,
    write_lines,
    write_table,
)
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.inputs import encoder_decoder
from tp_mtlasso.io.sources.inputs.choosing import choose_inputs
from tp_mtlasso.io.sources.tuning import TUNING

HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
SHAPE = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in HALF.items()}
SHAPE |= {"vocab_size": len(VOCABULARY), "d_model": 16, "init_std": 0.5}
SHAPE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": SEP, "decoder_start_token_id": 1}


def translator():
    torch.manual_seed(0)
    model = hf.BartForConditionalGeneration(hf.BartConfig(**SHAPE)).eval()
    return model, choose_inputs(model, model, tokenizer=bert_tokenizer())


def transcriber():
    torch.manual_seed(0)
    settings = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**SHAPE, **settings)).eval()
    model.generation_config = hf.GenerationConfig(
        decoder_start_token_id=1, eos_token_id=SEP, pad_token_id=0, no_timestamps_token_id=35
    )
    vars(model.generation_config).update(lang_to_id={"<|en|>": 31, "<|de|>": 32}, language="de")
    vars(model.generation_config).update(task_to_id={"transcribe": 33}, is_multilingual=True)
    return model, choose_inputs(model, model)


def captioner():
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**SIZES, image_size=8, patch_size=4),
        hf.BertConfig(**SIZES),
        decoder_start_token_id=1,
    )
    model = hf.VisionEncoderDecoderModel(config).eval()
    processor = hf.ViTImageProcessor(size={"height": 8, "width": 8})
    return model, choose_inputs(model, model, image_processor=processor)


@pytest.mark.parametrize(("forced", "first"), [(None, "[CLS]"), (VOCABULARY["ku"], "ku")])
def test_the_decoder_reads_the_target_after_the_tokens_that_are_forced(forced, first, tmp_path):
    model, inputs = translator()
    model.generation_config.forced_bos_token_id = forced
    table = {"en": sentences(9), "de": sentences(9, 4, seed=1)}
    examples = inputs.read(write_table(tmp_path, table, columns=("en", "de")))
    assert rows_of(examples) == sorted(bert_tokenizer()(table["en"])["input_ids"])
    expected = sorted([1, *ids_of(f"{first} {target}")] for target in table["de"])
    assert rows_of(examples, "decoder_input_ids") == expected


def test_generation_runs_one_chunk_ahead_of_the_reader(tmp_path, monkeypatch):
    generated, generate = [], encoder_decoder.generate_greedily
    monkeypatch.setattr(
        encoder_decoder,
        "generate_greedily",
        lambda model, prompts, limit: generated.extend(prompts) or generate(model, prompts, limit),
    )
    model, inputs = translator()
    sample = next(inputs.stream(write_lines(tmp_path, sentences(300), length=8))).sample
    assert len(generated) == TUNING.generation_chunk
    expected = model.generate(sample["input_ids"], max_new_tokens=8)
    assert sample["decoder_input_ids"].equal(expected[:, :-1])


def test_whispers_decoder_reads_its_language_and_task_tokens(tmp_path):
    _, inputs = transcriber()
    np.save(path := tmp_path / "mel.npy", np.random.default_rng(0).normal(size=(4, 8, 20)))
    rows = rows_of(inputs.read(DataRequest(path, length=8)), "decoder_input_ids")
    assert [row[:4] for row in rows] == [[1, 32, 33, 35]] * 4 and inputs.answer_kind is None


@pytest.mark.parametrize(
    "make",
    [
        translator,
        transcriber,
        captioner,
        lambda: build(hf.BertForSequenceClassification, num_labels=1),
        lambda: build(hf.BertForTokenClassification),
        lambda: build(hf.BertForQuestionAnswering),
        lambda: build(hf.LlamaForCausalLM),
        lambda: build(hf.ViTForImageClassification, image_size=8, patch_size=4),
    ],
)
def test_each_kind_has_an_example_without_any_data(make):
    model, inputs = make()
    example = inputs.example()
    output = model(**example) if isinstance(example, dict) else model(example)
    assert output[0].isfinite().all()
