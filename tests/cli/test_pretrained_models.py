"""The command on real checkpoints. Each test takes minutes."""

from pathlib import Path

import pytest
import timm
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import tp_mtlasso as mtl
from tests.networks import parameters

pytestmark = pytest.mark.download

QUICK = "--no-recover", "--fail-on", "never"


@pytest.mark.parametrize(
    ("name", "key", "width"),
    [
        ("distilbert/distilgpt2", "n_inner", 2304),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "intermediate_size", 1152),
    ],
)
def test_a_language_model_loses_a_quarter_of_its_width_and_still_models_text(
    name, key, width, command, tmp_path
):
    *pages, unseen = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    (data := tmp_path / "text.txt").write_bytes(b"".join(page.read_bytes() for page in pages))
    options = "--ratio", 0.25, "--samples", 40, "--length", 64, *QUICK
    command("prune", name, "--data", data, *options, "-o", out := tmp_path / "slim")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    ids = tokenizer(unseen.read_text("utf-8"), return_tensors="pt").input_ids[:, :512]
    dense, slim = map(transformers.AutoModelForCausalLM.from_pretrained, (name, out))
    assert perplexity(slim, ids) < 3 * perplexity(dense, ids)
    assert getattr(slim.config, key) == width


def test_resnet18_loses_half_its_macs_and_loads_again(command, files, tmp_path):
    name, out = "resnet18.a1_in1k", tmp_path / "slim"
    options = "--data", files / "photos", "--macs", 0.5, *QUICK, "-o", out
    output = command("prune", f"timm:timm/{name}", *options)
    example = torch.zeros(1, 3, 224, 224)
    dense, slim = timm.create_model(name).eval(), mtl.load_pretrained(out)
    assert 0.45 < count_flops(slim, example) / count_flops(dense, example) <= 0.5
    assert f"{parameters(slim):,}" in output


@torch.no_grad()
def perplexity(model, ids):
    return float(model(ids, labels=ids).loss.exp())


def count_flops(model, example):
    with FlopCounterMode(display=False) as counter:
        model(example)
    return counter.get_total_flops()
