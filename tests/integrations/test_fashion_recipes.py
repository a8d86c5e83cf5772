import re

import pytest

from integrations import stock_pruner

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")


def test_the_stock_pruner_recipe_has_help(capsys):
    with pytest.raises(SystemExit) as stop:
        stock_pruner.main(["--help"])
    assert stop.value.code == 0 and "--samples" in capsys.readouterr().out


@pytest.mark.slow
def test_the_stock_pruner_recipe_refits_and_narrows_turn_by_turn(fashion_folder, capsys):
    stock_pruner.main([f"--data={fashion_folder}", "--steps=20", "--turns=2", "--tuning-steps=4"])
    printed = capsys.readouterr().out
    pairs = re.findall(r"([\d.]+)% alone, ([\d.]+)% with refit", printed)
    assert len(pairs) == 4 and all(float(after) >= max(float(alone), 90) for alone, after in pairs)
    first, second = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) parameters", printed))
    assert first > second
