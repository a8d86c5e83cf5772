"""`verify` checks every ONNX file, and a folder runs no code that it names without trust."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnx import numpy_helper

import tp_mtlasso as mtl
from tp_mtlasso.api.labels.fingerprints import FittedSamples
from tp_mtlasso.cli.main import main

FACTORY = "tests.networks:untrained_digit_mlp"


@pytest.fixture(scope="module")
def written(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    arguments = ["prune", FACTORY, "--weights", files / "mlp.safetensors", "-o", folder]
    arguments += ["--data", files / "digits.npy", "--ratio", 0.25, "--no-recover", "--int8"]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    return folder


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "slim")


def scramble(path):
    model = onnx.load(path)
    largest = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    values = numpy_helper.to_array(largest)[::-1].copy()
    largest.CopyFrom(numpy_helper.from_array(values, largest.name))
    onnx.save(model, path)


def overwrite(path):
    path.write_bytes(b"no model")


@pytest.mark.parametrize("damage", [scramble, pytest.param(overwrite, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["model.onnx", "model.int8.onnx", "served/copy.onnx"])
def test_one_broken_file_fails_the_folder(name, damage, folder, files, command):
    (folder / "served").mkdir()
    shutil.copy(folder / "model.onnx", folder / "served/copy.onnx")
    data = "--data", files / "digits.npy", "--samples", 200
    arguments = "verify", folder, *data, "--trust-remote-code"
    assert command(*arguments).count(": passed") == 3
    damage(folder / name)
    output = command(*arguments, code=1)
    assert f"{name}: FAILED" in output and output.count(": passed") == 2


@pytest.mark.parametrize("module", ["slim.planted", "planted_beside"])
def test_a_function_that_a_folder_names_runs_only_with_trust(
    module, folder, files, command, monkeypatch
):
    monkeypatch.chdir(folder.parent)
    monkeypatch.syspath_prepend(folder.parent)
    code = "open('ran', 'w').close()\nfrom tests.networks import untrained_digit_mlp as build\n"
    (folder.parent / f"{module.replace('.', '/')}.py").write_text(code)
    manifest = json.loads((folder / "tp_mtlasso.json").read_text())
    manifest["arguments"]["name"] = f"{module}:build"
    (folder / "tp_mtlasso.json").write_text(json.dumps(manifest))

    data = "--data", files / "digits.npy"
    with pytest.raises(mtl.FileError, match="trust_remote_code=True"):
        mtl.load_pretrained(folder)
    for arguments in (
        ["inspect", folder],
        ["verify", folder, *data],
        ["verify", folder, *data, "--against", FACTORY],
        ["prune", folder, *data, "-o", "again"],
        ["compare", folder, *data, "-o", "again"],
    ):
        assert "--trust-remote-code" in command(*arguments, code=2)
    assert not (folder.parent / "ran").exists()
    mtl.load_pretrained(folder, trust_remote_code=True)
    assert (folder.parent / "ran").exists()


def test_the_working_folder_is_not_imported_from_unless_a_factory_is_named(
    files, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    command("inspect", files / "vit")
    assert str(tmp_path) not in sys.path


def test_against_a_dense_model_the_fitted_samples_are_left_out(command, files, tmp_path):
    rows, weights = np.load(files / "digits.npy")[:400], ("--weights", files / "mlp.safetensors")
    np.save(data := tmp_path / "rows.npy", rows)
    options = "--samples", 64, "--ratio", 0.5, "--no-recover", "--fail-on", "never"
    command("prune", FACTORY, *weights, "--data", data, *options, "-o", out := tmp_path / "slim")
    report = json.loads((out / "report.json").read_text())
    between = (report["fit_error"] * report["output_error"]) ** 0.5
    verify = "verify", out, "--against", FACTORY, *weights, "--tolerance", between
    assert "Left out 56 samples" in command(*verify, "--data", data, "--samples", 64, code=1)

    fitted = FittedSamples.read(out)
    np.save(data, [row for row in rows if torch.tensor(row[None]) in fitted])
    assert "fitted on all 56 samples" in command(*verify, "--data", data, code=2)
    (out / "fitted_samples.json").unlink()
    assert "may go unrecognised" in command(*verify, "--data", data)
