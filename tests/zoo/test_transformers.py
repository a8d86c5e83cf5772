"""Attention heads, padding, and what transformers expects of a model afterwards."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.structure.graph.toys import Net, distance, narrowed, plant_twins, prune, twin, widths
from tests.zoo.catalogue import LENGTH, ZOO, as_if_trained, text
from tests.zoo.instances import VOCABULARY
from tests.zoo.test_zoo import assert_deployable, assert_trainable, expected_layers

HEAD_SIZE = 4
# The projections that lose heads. With grouped queries the keys and values stay.
PROJECTIONS = {
    "bert": ("bert", {}, r".*\.(query|key|value)"),
    "bert eager": ("bert", {"attn_implementation": "eager"}, r".*\.(query|key|value)"),
    "distilbert": ("distilbert", {}, r".*\.[qkv]_lin"),
    "gpt2": ("gpt2", {}, r".*\.c_attn"),
    "llama grouped": ("llama", {}, r".*\.q_proj"),
    "llama multi-query": ("llama", {"num_key_value_heads": 1}, r".*\.q_proj"),
    "llama ungrouped": ("llama", {"num_key_value_heads": 4}, r".*\.[qkv]_proj"),
    "whisper": ("whisper", {}, r".*\.[qkv]_proj"),
    "timm_vit": ("timm_vit", {}, r".*\.qkv"),
}
HEADS_ONLY = {"pruning_ratio": 0.0, "prune_num_heads": True, "head_pruning_ratio": 0.5}


def plant_twin_heads(model, pattern):
    names = {name for name in widths(model) if re.fullmatch(pattern, name)}
    for layer in map(model.get_submodule, names):
        twin(layer.weight, axis=int(not isinstance(layer, nn.Linear)), block=HEAD_SIZE)
        if layer.bias is not None:
            twin(layer.bias, block=HEAD_SIZE)
    return names


@pytest.mark.parametrize(("name", "options", "pattern"), PROJECTIONS.values(), ids=PROJECTIONS)
def test_duplicate_heads_go_at_no_loss(name, options, pattern):
    model, inputs = ZOO[name].model(**options), ZOO[name].inputs
    projections = plant_twin_heads(model, pattern)
    dense, report = prune(model, inputs, **HEADS_ONLY)
    assert narrowed(dense, model) == projections
    assert {(x.width_before, x.width_after) for x in report.layers if x.heads} == {(4, 2)}
    assert distance(model, dense, unpadded(inputs(8))) < 1e-3
    assert_trainable(model, inputs, projections)


def unpadded(batch):
    if isinstance(batch, dict) and "attention_mask" in batch:
        return batch | {"attention_mask": torch.ones_like(batch["attention_mask"])}
    return batch


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.slow
def test_uneven_heads_generate_with_a_cache_and_deploy(name, tmp_path):
    model = ZOO[name].model(**{"num_key_value_heads": 1} if name == "llama" else {})
    first = model.base_model.h[0] if name == "gpt2" else model.base_model.layers[0]
    _, report = prune(model, text, **HEADS_ONLY, head_pruning_ratio_dict={first: 0.25})
    assert [layer.width_after for layer in report.layers if layer.heads] == [3, 2]
    prompt = {key: value[:, :3] for key, value in text(2).items()}
    cached, uncached = (
        model.generate(**prompt, max_new_tokens=4, do_sample=False, use_cache=use_cache)
        for use_cache in (True, False)
    )
    assert model.config.use_cache
    assert torch.equal(cached, uncached)
    assert_deployable(model, text, tmp_path / "slim.onnx")


def test_heads_that_share_a_norm_of_queries_and_keys_are_pruned():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD_SIZE}
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(vocab_size=VOCABULARY, **sizes, **heads))
    projections = plant_twin_heads(as_if_trained(model, None), r".*\.q_proj")
    dense, _ = prune(model, text, **HEADS_ONLY)
    assert narrowed(dense, model) == projections
    assert distance(model, dense, unpadded(text(8))) < 1e-3


def test_attention_is_left_alone_unless_asked_for():
    _, report = prune(ZOO["llama"].model(), text)
    assert "prune_num_heads=True" in report.skipped["model.layers.0.self_attn.q_proj"]
    assert "prune_hidden_size" in report.skipped["model.layers.0.self_attn.o_proj"]


@pytest.mark.slow
def test_t5_loses_heads_wherever_a_table_holds_their_position_bias():
    """Cross-attention shares a bias of zeros among the layers, which autograd does not show."""
    model = ZOO["t5"].model(num_layers=2)
    dense, report = prune(model, ZOO["t5"].inputs, **HEADS_ONLY)
    assert narrowed(dense, model) == {
        n for n, _ in model.named_modules() if re.search(r"SelfAttention\.[qkv]$", n)
    }
    assert "the old width" in report.skipped["decoder.block.1.layer.1.EncDecAttention.q"]


def hand_written_attention():
    """Its projection holds q, k and v head by head, and nothing says how many heads there are."""

    def wiring(n, x):
        fused = n.qkv(x).unflatten(2, (-1, 3 * HEAD_SIZE)).transpose(1, 2).flatten(0, 1)
        q, k, v = fused.chunk(3, 2)
        mixed = (F.softmax(q @ k.mT, 2) @ v).unflatten(0, (len(x), -1))
        return n.out(mixed.transpose(1, 2).flatten(2))

    model = Net(wiring, qkv=nn.Linear(8, 12 * HEAD_SIZE), out=nn.Linear(4 * HEAD_SIZE, 3))
    for tensor in model.qkv.parameters():
        twin(tensor, block=3 * HEAD_SIZE)
    return model


def tokens(count):
    return torch.randn(count, LENGTH, 8)


def test_num_heads_tells_what_cannot_be_seen():
    model = hand_written_attention()
    assert "pass num_heads=" in prune(model, tokens, prune_num_heads=True)[1].skipped["qkv"]
    dense, _ = prune(model, tokens, prune_num_heads=True, num_heads={model.qkv: 4})
    assert model.out.in_features == 2 * HEAD_SIZE
    assert distance(model, dense, tokens(8)) < 1e-3


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "llama", "t5"])
def test_what_stands_at_padded_positions_changes_nothing(name):
    first, batch = ZOO[name].model(), ZOO[name].inputs(64)
    second, other = copy.deepcopy(first), dict(batch)
    for key in (key for key in batch if key.endswith("input_ids")):
        real = batch[key.replace("input_ids", "attention_mask")].bool()
        other[key] = batch[key].where(real, torch.randint_like(batch[key], 3, VOCABULARY))
    reports = [
        prune(model, ZOO[name].inputs, calibration=data, prune_num_heads=True)[1]
        for model, data in ((first, batch), (second, other))
    ]
    assert_same_weights(first, second)
    assert reports[0].output_error == pytest.approx(reports[1].output_error, rel=1e-4)


def padded_tokens(count):
    return {"src": tokens(count), "src_key_padding_mask": text(count)["attention_mask"] == 0}


def encoder(batch_first=True):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first), 2)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_loses_feed_forward_neurons(batch_first):
    hidden = {"layers.0.linear1", "layers.1.linear1"}
    model = plant_twins(encoder(batch_first), hidden)

    def inputs(count):
        batch = padded_tokens(count)
        return batch if batch_first else batch | {"src": batch["src"].transpose(0, 1)}

    dense, report = prune(model, inputs, calibration=[inputs(16) for _ in range(5)])
    assert narrowed(dense, model) == hidden
    assert "nn.MultiheadAttention" in report.skipped["layers.0.self_attn"]
    assert distance(model, dense, inputs(8)) < 1e-3  # on the fast path, with nested tensors


def test_a_key_padding_mask_keeps_padding_out():
    first, batch = encoder(), padded_tokens(64)
    second = copy.deepcopy(first)
    junk = batch["src"].masked_fill(batch["src_key_padding_mask"][..., None], 5.0)
    prune(first, padded_tokens, calibration=batch)
    prune(second, padded_tokens, calibration=batch | {"src": junk})
    assert_same_weights(first, second)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_language_model_keeps_its_dtypes_and_ties(dtype):
    model = ZOO["llama"].model(tie_word_embeddings=True)
    hidden = expected_layers(ZOO["llama"], model)
    dense, _ = prune(plant_twins(model, hidden).to(dtype), text)
    assert narrowed(dense, model) == hidden
    assert {tensor.dtype for tensor in model.parameters()} == {dtype}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert distance(model, dense, unpadded(text(8))) < 4 * torch.finfo(dtype).eps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("bert", ["intermediate_size"]),
        ("distilbert", ["hidden_dim"]),
        ("gpt2", ["n_inner"]),
        ("t5", ["d_ff"]),
        ("llama", ["intermediate_size"]),
        ("whisper", ["encoder_ffn_dim", "decoder_ffn_dim"]),
    ],
)
def test_even_widths_reload_once_the_config_follows(name, fields, tmp_path):
    model, inputs = ZOO[name].model(), ZOO[name].inputs
    # The configs have no field for the widths of these.
    fixed = [m for n, m in model.named_modules() if n.endswith(("pooler", "conv1"))]
    prune(model, inputs, 32, ignored_layers=fixed)
    model.config.update(dict.fromkeys(fields, 16))
    model.save_pretrained(tmp_path)
    assert distance(type(model).from_pretrained(tmp_path), model, inputs(4)) < 1e-6
