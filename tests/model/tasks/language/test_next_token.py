"""A language model's perplexity is reported, where its logits predict the next tokens."""

import copy

import pytest
import torch
import transformers as hf

from tests.model.tasks.language.judging import SIZES, describe, judge, make_pairs


def perplexity(model, batch):
    """Take transformers' own loss on each text alone, without padding."""
    texts = [ids[ids != 0][None] for ids in batch["input_ids"]]
    total = sum(model(ids, labels=ids).loss.detach() * (ids.numel() - 1) for ids in texts)
    return pytest.approx(float((total / sum(ids.numel() - 1 for ids in texts)).exp()), rel=1e-4)


@pytest.mark.parametrize("padding", ["right", "left", "right without a mask"])
def test_the_perplexity_before_and_after_leaves_out_the_padding(padding):
    torch.manual_seed(0)
    dense = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, pad_token_id=0, use_cache=False)).eval()
    (slim := copy.deepcopy(dense)).model.layers[0].mlp.down_proj.weight.data[:, :9] = 0
    batch = make_pairs(range(10), types=False)
    if padding == "left":
        batch = {name: tensor.flip(1) for name, tensor in batch.items()}
    if padding == "right without a mask":
        del batch["attention_mask"]
    original = batch["input_ids"].clone()
    verdict, found = judge(describe(dense, batch), slim(**batch), dense(**batch), batch)
    measure = found["perplexity"]
    assert (measure.before, measure.value) == (perplexity(dense, batch), perplexity(slim, batch))
    assert measure.low < measure.value < measure.high and verdict.measures[0].name == "kl"
    assert f"perplexity from {measure.before:.2f} to {measure.value:.2f}" in verdict.lines()[1]
    assert batch["input_ids"].equal(original)


@pytest.mark.parametrize("prompts", [1, 2])
def test_a_shared_system_prompt_does_not_dilute_the_verdict(prompts):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, use_cache=False)).eval()
    ids = torch.randint(3, 99, (6, 30))
    ids[:, :24], ids[:, 24] = ids[:prompts, :24].repeat(6 // prompts, 1), torch.arange(3, 9)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    dense, slim = model(**batch), model(**batch)
    slim.logits.data[:, 24:] += torch.randn(6, 6, 99)
    _, found = judge(describe(model, batch), slim, dense, batch)
    p, q = (torch.distributions.Categorical(logits=y.logits.data[:, 24:]) for y in (dense, slim))
    expected = float(torch.distributions.kl_divergence(p, q).mean())
    assert found["kl"].value == pytest.approx(expected, rel=1e-4)
    same = p.probs.argmax(-1) == q.probs.argmax(-1)
    assert found["agreement"].value == pytest.approx(float(same.double().mean()))


@pytest.mark.parametrize("scale", [0.02, 0.3])
def test_a_masked_language_model_has_no_perplexity(scale):
    torch.manual_seed(0)
    model = hf.BertForMaskedLM(hf.BertConfig(**SIZES | {"initializer_range": scale})).eval()
    output = model(**(batch := make_pairs(range(10))))
    assert list(judge(describe(model, batch), output, output, batch)[1]) == ["kl", "agreement"]
