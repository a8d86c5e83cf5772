import importlib
import json
import re

import pytest

from integrations import compare_methods, stock_pruner

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")


@pytest.mark.parametrize(
    "name", ["compare_methods", "deploy_onnx", "prune_timm", "prune_transformers", "stock_pruner"]
)
def test_every_recipe_has_help(name, capsys):
    with pytest.raises(SystemExit) as stop:
        importlib.import_module(f"integrations.{name}").main(["--help"])
    assert stop.value.code == 0 and "--samples" in capsys.readouterr().out


def test_the_stock_pruner_recipe_refits_and_narrows_turn_by_turn(fashion_folder, capsys):
    stock_pruner.main([f"--data={fashion_folder}", "--steps=20", "--turns=2", "--tuning-steps=4"])
    printed = capsys.readouterr().out
    pairs = re.findall(r"([\d.]+)% alone, ([\d.]+)% with refit", printed)
    assert len(pairs) == 4 and all(float(after) >= max(float(alone), 90) for alone, after in pairs)
    first, second = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) parameters", printed))
    assert first > second


def test_the_comparison_recipe_writes_rows_and_a_picture(fashion_folder, tmp_path):
    files = [f"--json={tmp_path / 'rows.json'}", f"--plot={tmp_path / 'plot.png'}"]
    compare_methods.main([f"--data={fashion_folder}", "--steps=20", "--ratios=0.75", *files])
    dense, magnitude, _, lasso = json.loads((tmp_path / "rows.json").read_text())
    assert dense["macs"] > magnitude["macs"] == lasso["macs"]
    assert lasso["output_error"] < magnitude["output_error"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
