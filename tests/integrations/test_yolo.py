"""The YOLO recipe against the real ultralytics package, on a detector of drawn shapes."""

import copy
import os
import random

import pytest
import torch
import yaml
from PIL import Image, ImageDraw

import tp_mtlasso as mtl

pytestmark = pytest.mark.ecosystem

SIDE = 64
BLOCKS = [
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Conv", [32, 3, 2]],
    [-1, 1, "C2f", [32, True]],
    [-1, 1, "Conv", [64, 3, 2]],
    [-1, 1, "C2f", [64, True]],
    [-1, 1, "Conv", [64, 3, 2]],
    [-1, 1, "SPPF", [64, 5]],
]
HEAD = [
    [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
    [[-1, 4], 1, "Concat", [1]],
    [-1, 1, "C2f", [64]],
    [[9, 6], 1, "Detect", ["nc"]],
]


@pytest.fixture(scope="module")
def ultralytics(tmp_path_factory):
    settings = str(tmp_path_factory.mktemp("settings"))
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=settings)
    return pytest.importorskip("ultralytics")


def draw_shapes(folder, split, count):
    """Write images with a disc or a square in each half, and their labels."""
    draw = random.Random(split)
    for kind in ("images", "labels"):
        (folder / kind / split).mkdir(parents=True)
    for number in range(count):
        image, lines = Image.new("RGB", (SIDE, SIDE), tuple(draw.choices(range(90), k=3))), []
        for half in (0, SIDE // 2):
            kind, size = draw.randrange(2), draw.randint(16, 28)
            x, y = half + draw.randint(0, SIDE // 2 - size), draw.randint(0, SIDE - size)
            pen, colour = ImageDraw.Draw(image), tuple(draw.choices(range(140, 256), k=3))
            (pen.ellipse, pen.rectangle)[kind]((x, y, x + size - 1, y + size - 1), colour)
            box = x + size / 2, y + size / 2, size, size
            lines.append(f"{kind} {' '.join(str(value / SIDE) for value in box)}")
        image.save(folder / "images" / split / f"{number}.png")
        (folder / "labels" / split / f"{number}.txt").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def shapes(ultralytics, tmp_path_factory):
    """A folder with the data set `data.yaml`, and the detector `dense/weights/best.pt`."""
    folder = tmp_path_factory.mktemp("shapes")
    draw_shapes(folder, "train", 320)
    draw_shapes(folder, "val", 64)
    data = {"path": str(folder), "train": "images/train", "val": "images/val"}
    (folder / "data.yaml").write_text(yaml.safe_dump(data | {"names": ["disc", "square"]}))
    (folder / "tiny.yaml").write_text(yaml.safe_dump({"nc": 2, "backbone": BLOCKS, "head": HEAD}))
    ultralytics.YOLO(folder / "tiny.yaml", task="detect").train(
        data=folder / "data.yaml",
        project=folder,
        name="dense",
        **{"imgsz": SIDE, "epochs": 12, "nbs": 16, "mosaic": 0, "val": False, "plots": False},
    )
    return folder


def score(weights, shapes):
    """Return ultralytics' own mAP50-95, against the true labels."""
    from ultralytics import YOLO

    options = {"data": shapes / "data.yaml", "imgsz": SIDE, "project": shapes, "plots": False}
    return YOLO(weights, task="detect").val(rect=False, **options).box.map


def test_a_detector_is_pruned_exported_and_fine_tuned(ultralytics, shapes, capsys):
    from integrations import yolo

    def size(weights):
        return sum(p.numel() for p in ultralytics.YOLO(weights).model.parameters())

    dense, slim = shapes / "dense/weights/best.pt", shapes / "slim"
    paths = f"--images={shapes / 'images/train'}", f"--data={shapes / 'data.yaml'}", f"-o={slim}"
    yolo.main([str(dense), *paths, f"--size={SIDE}", "--macs=0.4", "--epochs=2"])
    assert "of the detections" in capsys.readouterr().out
    assert size(slim / "tuned.pt") == size(slim / "slim.pt") < 0.6 * size(dense)
    assert ultralytics.YOLO(slim / "slim.int8.onnx").names == {0: "disc", 1: "square"}
    files = "slim.pt", "slim.onnx", "slim.int8.onnx", "tuned.pt", "tuned.int8.onnx"
    before, scores = score(dense, shapes), {name: score(slim / name, shapes) for name in files}
    assert before > 0.7 and min(scores.values()) > before - 0.04, (before, scores)


def test_a_detector_with_factors_predicts_exports_and_trains(ultralytics, shapes, tmp_path):
    from integrations import yolo

    dense, slim = shapes / "dense/weights/best.pt", tmp_path / "slim.pt"
    images = yolo.read_images(shapes / "images/train", SIDE, 128)
    cuts = {"target_macs": 0.5, "factorize": True, "round_to": 16}
    assert yolo.compress(dense, images, slim, **cuts).ranks
    found = ultralytics.YOLO(slim).predict(shapes / "images/val/0.png", imgsz=SIDE)[0].boxes
    truth = (shapes / "labels/val/0.txt").read_text().splitlines()
    assert set(found.cls.tolist()) == {int(line[0]) for line in truth}
    files = slim.with_suffix(".onnx"), yolo.fine_tune(slim, shapes / "data.yaml", SIDE, 1)
    assert min(score(file, shapes) for file in files) > score(dense, shapes) - 0.04


@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n", "yolov8n-seg"])
def test_each_family_still_fuses_and_trains_after_every_kind_of_cut(ultralytics, name):
    model, x = ultralytics.YOLO(f"{name}.yaml").model, torch.rand(48, 3, SIDE, SIDE)
    for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    model.train()(x)  # Without statistics, the signal fades away in an untrained model.
    cuts = {"target_macs": 0.6, "factorize": True, "prune_blocks": True}
    report = mtl.MultiTaskLassoPruner(model.eval(), x[:1], calibration=x, **cuts).step()
    assert not any("`fuse`" in reason for reason in report.skipped.values())
    assert report.macs_after <= 0.6 * report.macs_before
    assert report.verdict.task == "detections"
    copy.deepcopy(model).train()(x[:2])
    expected = model(x[:2])[0]
    torch.testing.assert_close(model.fuse()(x[:2])[0], expected, rtol=0.02, atol=0.02)
