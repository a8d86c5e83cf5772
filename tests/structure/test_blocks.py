import copy

import onnx
import pytest
import torch
import transformers as hf
from torch import nn

import tp_mtlasso as mtl
from tests.networks import Block, error, parameters
from tests.structure.graph.toys import Net
from tests.trust.witness import macs_of

SIZES = {"vocab_size": 48, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES |= {"initializer_range": 0.3}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZES),
    "gpt2": lambda: hf.GPT2Config(**SIZES, n_positions=32),
    "qwen": lambda: hf.Qwen2Config(
        **SIZES,
        num_key_value_heads=1,
        use_sliding_window=True,
        sliding_window=4,
        max_window_layers=2,
    ),
}


def silence(*modules):
    for module in modules:
        for parameter in module.parameters():
            parameter.data.zero_()


def blocks_only(model, x, **keywords):
    keywords = {"tolerance": 1e-3, "max_pruning_ratio": 0.0} | keywords
    return mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, prune_blocks=True, **keywords)


def resnet():
    stem = [nn.Conv2d(2, 6, 3), nn.ReLU()]
    return nn.Sequential(*stem, *(Block(6, 8) for _ in range(3)), nn.Conv2d(6, 3, 1)).eval()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_the_block_goes_that_the_next_layer_can_make_up_for_although_it_adds_more():
    rectified = Residual(nn.Conv2d(6, 6, 1), nn.ReLU(), nn.Conv2d(6, 6, 1))
    linear = Residual(nn.Conv2d(6, 6, 1), nn.Conv2d(6, 6, 1))
    linear[1].weight.data *= 3
    dense = nn.Sequential(nn.Conv2d(6, 6, 1), rectified, linear, nn.Conv2d(6, 3, 1)).eval()
    model, x = copy.deepcopy(dense), torch.randn(256, 6, 8, 8)
    options = {"tolerance": None, "target_macs": 0.7, "max_cost_ratio": None}
    assert list(blocks_only(model, x, **options).step().blocks) == ["2"]
    assert error(model, dense, torch.randn(16, 6, 8, 8)) < 0.01


def language_model(kind):
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()
    layers = model.transformer.h if kind == "gpt2" else model.model.layers
    return model, layers, torch.randint(2, 48, (48, 8))


def last_layers(layer):
    return [
        m for name, m in layer.named_modules() if name.endswith(("o_proj", "down_proj", "c_proj"))
    ]


def test_an_idle_block_leaves_the_model_its_checkpoint_and_its_onnx_file(tmp_path):
    dense, x = resnet(), torch.randn(64, 2, 6, 6)
    silence(dense[3].bn2)
    report = (pruner := blocks_only(slim := copy.deepcopy(dense), x)).step()
    assert report.blocks == ("3",) and type(slim[3]) is nn.Identity
    assert (report.macs_after, report.params_after) == (macs_of(slim, x[:1]), parameters(slim))
    assert [layer.width_after for layer in report.layers if layer.name == "3.conv1"] == [0]
    assert error(slim, dense, torch.randn_like(x)) < 1e-3
    assert mtl.load(resnet(), mtl.save(pruner, tmp_path / "slim"), x[:1])(x).equal(slim(x))
    path = mtl.export_onnx(slim, x[:2], tmp_path / "slim.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node].count("Conv") == 6
    assert mtl.verify_onnx(path, dense, x, tolerance=1e-3)
    assert mtl.verify_onnx(path, slim, x, tolerance=1e-4, cost="same")


def test_the_layers_after_a_removed_block_make_up_for_it():
    dense, x = resnet(), torch.randn(128, 2, 6, 6)
    report = blocks_only(slim := copy.deepcopy(dense), x, tolerance=None, target_macs=0.75).step()
    (name,) = report.blocks
    crude = copy.deepcopy(dense)
    crude[int(name)] = nn.Identity()
    assert error(slim, dense, unseen := torch.randn_like(x)) < 0.7 * error(crude, dense, unseen)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONFIGS)
def test_stock_from_pretrained_and_generate_work_where_whole_layers_went(kind, tmp_path):
    dense, layers, ids = language_model(kind)
    silence(*last_layers(layers[0]), *last_layers(layers[2]))
    slim = copy.deepcopy(dense)
    twin = type(slim)(slim.config)
    (pruner := blocks_only(slim, ids)).step()
    assert (slim.config.num_hidden_layers, twin.config.num_hidden_layers) == (2, 4)
    assert slim.config.use_cache
    slim.save_pretrained(tmp_path)
    loaded = mtl.load(language_model(kind)[0], mtl.save(pruner, tmp_path / "slim"), ids[:1])
    expected = dense.generate(ids[:2], max_new_tokens=6, do_sample=False)
    for model in (slim, loaded, hf.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert model.generate(ids[:2], max_new_tokens=6, do_sample=False).equal(expected)


@pytest.mark.slow
def test_halves_of_layers_go_and_the_cache_and_the_onnx_file_follow(tmp_path):
    dense, layers, ids = language_model("llama")
    silence(layers[0].self_attn.o_proj, layers[3].mlp.down_proj, *last_layers(layers[1]))
    report = (pruner := blocks_only(slim := copy.deepcopy(dense), ids)).step()
    assert {name.removeprefix("model.layers.") for name in report.blocks} == {
        "0.self_attn",
        "1",
        "3.mlp",
    }
    loaded = mtl.load(language_model("llama")[0], mtl.save(pruner, tmp_path / "slim"), ids[:1])
    expected = dense.generate(ids[:2], max_new_tokens=6, do_sample=False)
    for model in (slim, loaded):
        assert model.generate(ids[:2], max_new_tokens=6, do_sample=False).equal(expected)
    path = mtl.export_onnx(slim, ids[:2], tmp_path / "slim.onnx")
    assert mtl.verify_onnx(path, dense, ids, tolerance=2e-3)
    assert mtl.verify_onnx(path, slim, ids, tolerance=1e-4, cost="same")


def test_a_post_norm_layer_goes_whole_or_by_halves():
    model = hf.BertModel(hf.BertConfig(**SIZES), add_pooling_layer=False).eval()
    first, second = model.encoder.layer[1:3]
    silence(first.attention.output.dense, first.output.dense, second.output.dense)
    dense, ids = copy.deepcopy(model), torch.randint(2, 48, (48, 8))
    blocks_only(model, ids).step()
    assert len(model.encoder.layer) == model.config.num_hidden_layers == 3
    assert parameters(model.encoder.layer[1].intermediate) == 0
    torch.testing.assert_close(model(ids)[0], dense(ids)[0], atol=5e-3, rtol=0)


def test_an_encoder_decoder_generates_without_its_first_self_attention_and_a_whole_layer():
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("ffn_dim", 16), ("attention_heads", 2))
    }
    config = hf.BartConfig(
        vocab_size=48, d_model=16, encoder_layers=1, decoder_layers=3, init_std=0.3, **sizes
    )
    dense, ids = hf.BartForConditionalGeneration(config).eval(), torch.randint(4, 48, (48, 8))
    first, second, _ = dense.model.decoder.layers
    silence(
        first.self_attn.out_proj,
        second.self_attn.out_proj,
        second.encoder_attn.out_proj,
        second.fc2,
    )
    report = blocks_only(slim := copy.deepcopy(dense), ids).step()
    assert set(report.blocks) == {"model.decoder.layers.0.self_attn", "model.decoder.layers.1"}
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    assert slim.generate(ids[:4], **options).equal(dense.generate(ids[:4], **options))


def test_a_block_that_training_looks_into_stays():
    def wiring(net, x):
        penalty = sum(block.conv1.weight.norm() for block in net.blocks) if net.training else 0
        return net.blocks(x) + penalty

    model = Net(wiring, blocks=nn.Sequential(Block(2, 2), Block(2, 2)))
    silence(model.blocks[0].bn2)
    assert (
        "does more with it"
        in blocks_only(model, torch.rand(32, 2, 4, 4)).step().skipped["blocks.0"]
    )


class Tapped(nn.Module):
    """The head also reads what is inside the first block, and the second's width."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (Block(2, 2) for _ in range(3))

    def forward(self, x):
        inner = self.first.conv1(x)
        x = self.third(self.second(x + self.first.conv2(inner)))
        return (x + inner)[:, : self.second.conv2.out_channels]


def test_a_block_that_cannot_go_has_its_reason():
    model = Tapped().eval()
    silence(model.first.conv2, model.second.bn2, model.third.bn2)
    report = blocks_only(model, torch.rand(32, 2, 4, 4), ignored_layers=[model.third.bn1]).step()
    assert report.blocks == ()
    reasons = ("used elsewhere", "reads its attributes", "ignored_layers")
    for name, reason in zip(("first.conv1", "second", "third"), reasons, strict=True):
        assert reason in report.skipped[name]
