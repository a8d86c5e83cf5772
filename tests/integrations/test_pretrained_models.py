"""The recipes on real checkpoints. Each takes minutes."""

import re
from pathlib import Path

import pytest
import transformers

from integrations import prune_timm, prune_transformers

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
    prune_transformers.main([name, str(tmp_path / "text"), str(tmp_path / "slim"), "--samples=32"])
    dense, slim = re.search(r"([\d.]+) dense, ([\d.]+) slim", capsys.readouterr().out).groups()
    assert float(slim) < 3 * float(dense)
    assert getattr(transformers.AutoConfig.from_pretrained(tmp_path / "slim"), key) == width


def test_resnet18_loses_half_its_macs_and_loads_again(photos, tmp_path, capsys):
    prune_timm.main(["timm/resnet18.a1_in1k", str(photos), str(tmp_path / "slim")])
    assert float(re.search(r"MACs .* ([\d.]+)\n", capsys.readouterr().out)[1]) <= 0.5
