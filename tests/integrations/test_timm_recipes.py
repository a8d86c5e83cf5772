import re

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image

import tp_mtlasso as mtl
from integrations import deploy_onnx, images, prune_timm

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")


def test_images_are_found_at_any_depth_in_any_case_and_strays_are_not(photos):
    names = {path.name for path in images.image_paths(photos)}
    assert len(names) == 41 and {"1.JPEG", "2.PNG", "broken.jpg"} < names


@pytest.mark.parametrize(
    ("stored", "seen"),
    [
        (Image.new("L", (2, 2), 100), (100, 100, 100)),
        (Image.new("I;16", (2, 2), 100 * 257), (100, 100, 100)),
        (Image.new("RGBA", (2, 2), (1, 2, 3, 255)), (1, 2, 3)),
        (Image.new("RGBA", (2, 2), (1, 2, 3, 0)), (255, 255, 255)),
    ],
)
def test_an_image_is_read_as_a_viewer_shows_it(stored, seen, tmp_path):
    stored.save(tmp_path / "image.png")
    assert (np.asarray(images.read_image(tmp_path / "image.png")) == seen).all()


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert images.read_image(tmp_path / "photo.jpg").size == (4, 8)


def test_the_timm_recipe_writes_a_file_that_loads(timm_name, photos, tmp_path, capsys):
    path = tmp_path / "new" / "slim.safetensors"
    prune_timm.main([timm_name.removeprefix("local-dir:"), str(photos), str(path), "--round-to=4"])
    printed = capsys.readouterr()
    assert re.findall(r"Skipping .*/(\S+):", printed.err) == ["broken.jpg"]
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
        (timm_name, tmp_path / "missing", "not a folder"),
        (timm_name, tmp_path, "0 readable image"),
        ("resnet_none", tmp_path, "Cannot load the timm model"),
    ):
        with pytest.raises(SystemExit, match=cause):
            prune_timm.main([name, str(folder), str(tmp_path / "slim")])
