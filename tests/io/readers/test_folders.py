"""Folders of images and recordings are read as people see and hear them, and drawn fairly."""

from itertools import islice, product

import numpy as np
import pytest
import soundfile
from PIL import Image, PngImagePlugin

import tp_mtlasso as mtl
from tp_mtlasso.io.readers.audio import read_audio
from tp_mtlasso.io.readers.images import read_images
from tp_mtlasso.io.readers.records import DataRequest


def paint(path, red=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (1, 1), (red, 0, 0)).save(path)


def test_images_are_as_a_viewer_shows_them_and_other_files_are_passed_over(tmp_path, save):
    grey = Image.fromarray(np.arange(0, 240, 20, dtype=np.uint8).reshape(3, 4))
    (tmp_path / "cats").mkdir()
    grey.save(tmp_path / "cats/grey.PNG")
    grey.convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    (exif := Image.Exif())[0x0112] = 6
    grey.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    (info := PngImagePlugin.PngInfo()).add_text("XML:com.adobe.xmp", "x" * 2_000_000, zip=True)
    grey.save(tmp_path / "edited.png", pnginfo=info, icc_profile=bytes(2_000_000))
    for stray in ("notes.txt", ".DS_Store", "._alpha.png", "broken.jpg"):
        save(stray, "no image")
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    with pytest.warns(mtl.MTLassoWarning, match="broken.jpg"):
        images = [record.values[0].tobytes() for record in read_images(DataRequest(tmp_path))]
    assert images == [grey.convert("RGB").tobytes()] * 5
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.parametrize("above", ["", "photos", "train"])
def test_a_sample_has_every_class_though_the_files_have_the_same_names(above, tmp_path):
    for kind, clip, frame in product(range(5), range(20), range(2)):
        paint(tmp_path / above / f"class{kind}/clip{clip}/frame{frame}.png", kind)
    if above == "train":
        paint(tmp_path / "test/class0/frame0.png")
    records = islice(read_images(DataRequest(tmp_path, needs_labels=True)), 40)
    found = {(record.values[0].getpixel((0, 0))[0], record.label) for record in records}
    assert found == {(kind, f"class{kind}") for kind in range(5)}


def test_links_are_followed_but_cause_no_repeats(tmp_path):
    root = tmp_path / "root"
    for red, name in enumerate(["root/cats/a.png", "outside/b.png", "unrelated/c.png"]):
        paint(tmp_path / name, red)
    links = {"all": "cats", "dogs": "../outside", "cats/up": "..", "top": "..", "loop": "loop"}
    for name, target in (links | {"cats/b.png": "a.png"}).items():
        (root / name).symlink_to(target)
    (root / "cats/c.png").hardlink_to(root / "cats/a.png")
    records = read_images(DataRequest(root, needs_labels=True))
    found = sorted((record.values[0].getpixel((0, 0))[0], record.label) for record in records)
    assert found == [(0, "cats"), (1, "dogs")]


def test_a_folder_without_images_or_classes_is_refused(tmp_path):
    with pytest.raises(mtl.DataError, match="holds no images"):
        next(read_images(DataRequest(tmp_path)))
    paint(tmp_path / "a.png")
    with pytest.raises(mtl.DataError, match="named after its class"):
        next(read_images(DataRequest(tmp_path, needs_labels=True)))


@pytest.mark.parametrize(
    ("name", "rate", "gains"),
    [("a.wav", 16_000, [1]), ("a.FLAC", 44_100, [0.5, 1.5]), ("a.wav", 8_000, [0, 1.5, 1.5])],
)
def test_a_recording_becomes_mono_at_the_models_rate(name, rate, gains, tmp_path, save):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate)
    save("broken.m4a", "no sound")
    with pytest.warns(mtl.MTLassoWarning, match="broken.m4a"):
        (record,) = read_audio(DataRequest(tmp_path), 16_000)
    (sound,) = record.values
    assert sound.dtype == np.float32
    np.testing.assert_allclose(sound[200:-200], tone(16_000)[200:-200], atol=1e-3)
