import copy

import diffusers
import pytest
import timm
import torch
import transformers as hf
from torch import nn

import tp_mtlasso as mtl
from tests.networks import parameters
from tests.structure.graph.toys import conv, distance, images, prune, sequences, twin, widths
from tests.zoo import instances as zoo
from tests.zoo.catalogue import as_if_trained, text

SIZES = {"vocab_size": zoo.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "intermediate_size": 16}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}


@pytest.mark.parametrize(
    ("norm", "inputs"),
    [
        (nn.GroupNorm(2, 16), images),
        (nn.GroupNorm(16, 16), images),
        (nn.LayerNorm(16), sequences),
        (nn.LayerNorm(16, elementwise_affine=False), sequences),
        (nn.RMSNorm(16), sequences),
        (hf.models.gemma.modeling_gemma.GemmaRMSNorm(16), sequences),
    ],
)
def test_twins_under_a_norm_go(norm, inputs):
    first, last = (
        (conv(4, 16), conv(16, 3)) if inputs is images else (nn.Linear(6, 16), nn.Linear(16, 3))
    )
    model = nn.Sequential(first, norm, nn.SiLU(), last)
    for parameter in first.parameters():
        twin(parameter)
    dense, _ = prune(model, inputs)
    assert widths(model)["0"] == 8 and distance(model, dense, inputs(8)) < 1e-3


@pytest.mark.parametrize(
    "norm", [nn.RMSNorm(16), hf.models.gemma.modeling_gemma.GemmaRMSNorm(16)], ids=str
)
def test_the_scale_makes_up_for_silent_channels_that_leave_the_statistics(norm):
    model = nn.Sequential(nn.Linear(6, 16, bias=False), norm, nn.Tanh(), nn.Linear(16, 3))
    model[0].weight.data[::2] = 0
    dense, _ = prune(model, sequences, max_cost_ratio=None)
    assert distance(model, dense, sequences(8)) < 5e-3


@pytest.mark.slow
def test_a_diffusion_unet_loses_as_much_as_was_asked():
    def inputs(count):
        return torch.randn(count, 1, 8, 8), torch.randint(1000, (count,))

    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(
        8, 1, 1, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, **blocks
    )
    dense, report = prune(model.eval(), inputs, samples=64, pruning_ratio=0.3)
    assert parameters(model) < 0.7 * parameters(dense)
    assert distance(model, dense, inputs(64)) == pytest.approx(report.output_error, rel=0.3)


def pixels(count):
    return {"pixel_values": torch.randn(count, 3, 16, 16)}


STREAMS = {
    "llama": (
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED, tie_word_embeddings=True)),
        text,
    ),
    "qwen": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**GROUPED)), text),
    "bert": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**SIZES)), text),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=16, patch_size=8)),
        pixels,
    ),
    "timm": (
        lambda: timm.models.VisionTransformer(
            16, 8, num_classes=4, embed_dim=16, depth=2, num_heads=2
        ),
        lambda count: pixels(count)["pixel_values"],
    ),
}


def with_twin_channels(model, width):
    """Everything that writes to the residual stream writes each channel twice."""
    for name, parameter in model.named_parameters():
        writes = any(
            word in name
            for word in ("o_proj", "down_proj", "output.dense", "proj.", "fc2", "projection")
        )
        writes &= not any(f"{reader}_proj" in name for reader in ("q", "k", "v", "gate", "up"))
        if writes or ("norm" in name.lower() and len(parameter) == width):
            twin(parameter)
        elif any(word in name for word in ("embed", "token")):
            twin(parameter, -1)
    return model


@pytest.mark.parametrize("name", STREAMS)
def test_a_residual_width_shrinks_with_its_embeddings_norms_and_tied_head(name, tmp_path):
    build, inputs = STREAMS[name]
    model = as_if_trained(build(), None)
    width = next(
        len(m.weight) for m in model.modules() if "Norm" in type(m).__name__ and len(m.weight) > 8
    )
    dense = copy.deepcopy(with_twin_channels(model, width))
    writer = next(
        m for n, m in model.named_modules() if n.endswith(("down_proj", "output.dense", "fc2"))
    )
    keywords = {
        "pruning_ratio": 0.0,
        "pruning_ratio_dict": {writer: 0.5},
        "prune_hidden_size": True,
    }
    pruner = mtl.MultiTaskLassoPruner(model, inputs(2), calibration=inputs(256), **keywords)
    pruner.step()
    assert len(writer.weight) == width // 2
    assert (
        distance(
            mtl.load(build(), mtl.save(pruner, tmp_path / "slim"), inputs(2)), model, inputs(4)
        )
        == 0
    )
    if name == "llama":
        assert model.lm_head.weight is model.model.embed_tokens.weight
    assert distance(
        model, dense, {"input_ids": text(8)["input_ids"]} if inputs is text else inputs(8)
    ) < (0.6 if name == "llama" else 0.02)
    if name in ("llama", "qwen"):
        assert mtl.update_config(model) and model.config.hidden_size == 16
        model.save_pretrained(tmp_path)
        assert distance(type(model).from_pretrained(tmp_path), model, inputs(4)) < 1e-6


def test_a_residual_width_stays_unless_that_is_asked_for():
    _, report = prune(model := STREAMS["qwen"][0](), text)
    assert model.lm_head.in_features == 32
    assert "prune_hidden_size" in report.skipped["model.embed_tokens"]


def test_no_configuration_is_claimed_for_a_model_that_scales_by_its_hidden_size():
    prune(model := hf.GemmaForCausalLM(hf.GemmaConfig(**GROUPED)), text, prune_hidden_size=True)
    assert model.lm_head.in_features == 16 and not mtl.update_config(model)
