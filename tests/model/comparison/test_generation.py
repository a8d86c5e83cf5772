import copy

import torch
import transformers as hf

import tp_mtlasso as mtl
from tp_mtlasso.model.comparison.generation import generate_greedily

TOKENS = {"vocab_size": 96, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
SIZES = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in SIZES.items()}
SIZES |= {"d_model": 16, "init_std": 0.3}


def bart():
    torch.manual_seed(0)
    config = hf.BartConfig(**TOKENS, **SIZES, max_position_embeddings=8, decoder_start_token_id=1)
    model = hf.BartForConditionalGeneration(config).eval()
    model.generation_config.forced_eos_token_id = None
    return model


def sources(count, seed):
    return torch.randint(3, 96, (count, 6), generator=torch.Generator().manual_seed(seed))


def by_hand(model, **inputs):
    """Greedy decoding of one sample, with no cache and no padding."""
    text = [model.config.decoder_start_token_id]
    while len(text) < 8 and 1 not in text[1:]:
        logits = model(**inputs, decoder_input_ids=torch.tensor([text])).logits
        text.append(int(logits[0, -1].argmax()))
    return text


def test_batched_generation_is_greedy_whatever_the_models_settings():
    (model := bart()).generation_config.update(do_sample=True, num_beams=3, max_length=3)
    rows = [row[None, : 1 + number % 6] for number, row in enumerate(sources(12, 0))]
    prompts = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in rows]
    found = [text.tolist() for text in generate_greedily(model, prompts)]
    assert found == [by_hand(model, input_ids=ids) for ids in rows]


def test_a_speech_models_text_begins_with_the_start_token():
    sizes = {"num_mel_bins": 4, "max_source_positions": 4, "max_target_positions": 8}
    tokens = TOKENS | {"decoder_start_token_id": 2, "begin_suppress_tokens": None}
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**tokens, **SIZES, **sizes)).eval()
    prompts = [{"input_features": x} for x in torch.randn(3, 1, 4, 8)]
    found = [text.tolist() for text in generate_greedily(model, prompts)]
    assert found == [by_hand(model, **prompt) for prompt in prompts]


def prune(model, decoder_inputs, **options):
    data = [
        {"input_ids": x, "decoder_input_ids": decoder_inputs(x)}
        for x in map(sources, (96, 24), (0, 1))
    ]
    pruner = mtl.MultiTaskLassoPruner(
        model, data[0], calibration=data[0], validation=[data[1]], **options
    )
    return pruner.step().verdict


def test_the_verdict_leads_with_the_share_of_unchanged_generations():
    dense, slim = bart(), bart()
    verdict = prune(slim, lambda x: dense.generate(x, max_length=8), pruning_ratio=0.25)
    kept = sum(
        by_hand(dense, input_ids=x) == by_hand(slim, input_ids=x) for x in sources(24, 1)[:, None]
    )
    assert 0 < kept < 24
    assert (verdict.measures[0].name, verdict.measures[0].value) == ("texts", kept / 24)
    assert verdict.measures[1].name == "tokens" and kept / 24 < verdict.measures[1].value < 1


def test_decoder_inputs_that_generation_never_makes_cannot_end_close():
    dense = bart()
    for layer in (*dense.model.encoder.layers, *dense.model.decoder.layers):
        layer.fc2.weight.data[:, 8:] = 0  # so that the cut itself changes nothing
    options = {"pruning_ratio": 0.25}
    right = prune(copy.deepcopy(dense), lambda x: dense.generate(x, max_length=8), **options)
    wrong = prune(copy.deepcopy(dense), lambda x: x, **options)
    assert (right.grade, wrong.grade) == ("close", "changed")
    assert "start token" in " ".join(wrong.lines())
