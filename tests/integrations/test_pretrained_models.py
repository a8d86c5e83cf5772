"""The recipes on real checkpoints. Each takes minutes."""

import copy
import re
from pathlib import Path

import pytest
import timm
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import tp_mtlasso as mtl
from integrations import prune_timm, prune_transformers
from tests.networks import parameters

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore:The output error is")]


@pytest.mark.parametrize(
    ("name", "key", "width"),
    [
        ("distilbert/distilgpt2", "n_inner", 2304),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "intermediate_size", 1152),
    ],
)
def test_a_language_model_loses_a_quarter_of_its_width_and_still_models_text(
    name, key, width, tmp_path, capsys
):
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    (tmp_path / "text").write_bytes(b"".join(page.read_bytes() for page in pages))
    sizes = ["--samples=32", "--length=64", "--held-out=8"]
    prune_transformers.main([name, str(tmp_path / "text"), str(tmp_path / "slim"), *sizes])
    dense, slim = re.search(r"([\d.]+) dense, ([\d.]+) slim", capsys.readouterr().out).groups()
    assert float(slim) < 3 * float(dense)
    assert getattr(transformers.AutoConfig.from_pretrained(tmp_path / "slim"), key) == width


def test_resnet18_loses_half_its_macs_and_loads_again(photos, tmp_path, capsys):
    name, path = "resnet18.a1_in1k", tmp_path / "slim.safetensors"
    with pytest.warns(mtl.MTLassoWarning, match="broken.jpg"):
        prune_timm.main([f"timm/{name}", str(photos), str(path)])
    example = torch.zeros(1, 3, 224, 224)
    dense = timm.create_model(name).eval()
    slim = mtl.load(copy.deepcopy(dense), path, example).eval()
    assert 0.45 < count_flops(slim, example) / count_flops(dense, example) <= 0.5
    assert f"{parameters(slim):,}" in capsys.readouterr().out


def count_flops(model, example):
    with FlopCounterMode(display=False) as counter:
        model(example)
    return counter.get_total_flops()
