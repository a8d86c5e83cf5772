import re

import pytest
import timm
import torch

import tp_mtlasso as mtl
from integrations import deploy_onnx, prune_timm

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")


def test_the_timm_recipe_writes_a_file_that_loads(timm_name, photos, tmp_path, capsys):
    path = tmp_path / "new" / "slim.safetensors"
    with pytest.warns(mtl.MTLassoWarning, match="broken.jpg"):
        prune_timm.main(
            [timm_name.removeprefix("local-dir:"), str(photos), str(path), "--round-to=4"]
        )
    printed = capsys.readouterr()
    assert int(re.search(r"\((\d+)%\) MACs", printed.out)[1]) <= 50
    slim = mtl.load(timm.create_model(timm_name), path, torch.zeros(1, 3, 32, 32))
    assert f"{sum(p.numel() for p in slim.parameters()):,}" in printed.out


@pytest.mark.slow
def test_the_deployment_recipe_reports_both_checks_and_fails_on_one(
    timm_name, photos, tmp_path, capsys
):
    with pytest.raises(SystemExit, match="A check failed"):
        deploy_onnx.main(
            [
                timm_name,
                str(photos),
                str(tmp_path),
                "--round-to=4",
                "--tolerance=1e-6",
                "--repeats=2",
            ]
        )
    printed = capsys.readouterr().out.lower()
    assert re.search("slim model: [^\n]*passed", printed) and re.search(
        "dense model: [^\n]*failed", printed
    )
    assert len(re.findall(r"\.onnx: [\d.]+ mb, [\d.]+ ms", printed)) == 2
    assert (tmp_path / "slim.onnx").stat().st_size < (tmp_path / "dense.onnx").stat().st_size


def test_a_missing_or_empty_folder_and_an_unknown_model_are_named(timm_name, tmp_path):
    for name, folder, cause in (
        (timm_name, tmp_path / "missing", "no folder"),
        (timm_name, tmp_path, "0 readable image"),
        ("resnet_none", tmp_path, "timm cannot build"),
    ):
        with pytest.raises((SystemExit, mtl.MTLassoError), match=cause):
            prune_timm.main([name, str(folder), str(tmp_path / "slim")])
