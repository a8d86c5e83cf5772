"""Once a model is pruned, no failure and no signal throws it away."""

import errno
import io
import json
import os
import re
import shutil
import signal
import sys
import tempfile

import pytest

import tp_mtlasso as mtl
from tests.networks import digits, error, parameters, trained_mlp
from tp_mtlasso.api import delivery
from tp_mtlasso.cli.main import main
from tp_mtlasso.compression.reconstruction.candidates import Reconstructor
from tp_mtlasso.compression.recovery.optimizer import WhitenedAdam
from tp_mtlasso.io.sources.output import OutputFolder

QUICK = "--ratio", 0.25, "--no-recover"


@pytest.fixture(autouse=True)
def _ctrl_c_is_not_ignored():
    """A shell starts background jobs with SIGINT ignored, and the command respects that."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def assert_holds_the_pruned_model(folder):
    slim = mtl.load_pretrained(folder, trust_remote_code=True)
    assert parameters(slim) < 0.75 * parameters(trained_mlp())
    assert error(slim, trained_mlp(), digits()[1]) < 0.05


def names(folder):
    return {file.name for file in folder.iterdir() if not file.name.endswith("-files.json")}


def fail(*_, **__):
    raise RuntimeError("out of luck")


def signal_at(monkeypatch, owner, name, number, call=1):
    """Send a real signal to this process at one call of a function."""
    original, calls = getattr(owner, name), []

    def signalling(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(number)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, signalling)


@pytest.mark.parametrize(
    "stage", ["reopen", pytest.param("check_approximation", marks=pytest.mark.slow)]
)
def test_a_late_failure_keeps_the_model(stage, command, digit_net, tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, stage, fail)
    output = command("prune", *digit_net, *QUICK, "--int8", "-o", tmp_path, code=1)
    assert "out of luck" in output
    assert ("model.int8.onnx" in names(tmp_path)) == (stage == "reopen")
    assert ("model.onnx is verified" in output) == (stage != "reopen")
    report = json.loads((tmp_path / "report.json").read_text())
    assert "out of luck" in report["failures"][0] and report["ship"] is None
    assert_holds_the_pruned_model(tmp_path)


def test_a_failure_in_int8_keeps_the_model(command, digit_net, tmp_path, monkeypatch):
    monkeypatch.setattr("tp_mtlasso.compression.int8.quantizer.Quantizer.quantize", fail)
    output = command("prune", *digit_net, *QUICK, "--int8", "-o", tmp_path, code=1)
    assert "out of luck" in output and "model.int8.onnx" not in names(tmp_path)
    assert_holds_the_pruned_model(tmp_path)


def test_a_failure_in_recovery_keeps_the_model(command, digit_net, tmp_path, monkeypatch):
    monkeypatch.setattr(WhitenedAdam, "step", fail)
    assert "Recovery failed" in command("prune", *digit_net, "--ratio", 0.25, "-o", tmp_path)
    assert_holds_the_pruned_model(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_recovery_keeps_the_training_so_far(
    number, command, digit_net, tmp_path, monkeypatch
):
    handler = signal.getsignal(number)
    signal_at(monkeypatch, WhitenedAdam, "step", number, call=60)
    options = "--ratio", 0.6, "--steps", 2000, "--fail-on", "never", "-o", tmp_path / "slim"
    assert "interrupted after 60" in command("prune", *digit_net, *options, code=128 + number)
    report = json.loads((tmp_path / "slim/report.json").read_text())
    assert report["signal_error"] < report["recovery"]["signal_error_before"]
    assert report["onnx"]["passed"] == (number == signal.SIGINT)
    assert names(tmp_path) == {"slim"} and signal.getsignal(number) == handler
    assert_holds_the_pruned_model(tmp_path / "slim")


def test_a_signal_in_the_export_keeps_the_model_and_the_earlier_one(
    command, digit_net, tmp_path, monkeypatch
):
    command("prune", *digit_net, *QUICK, "-o", out := tmp_path / "slim")
    before = {file: file.read_bytes() for file in out.iterdir()}
    signal_at(monkeypatch, delivery, "deepcopy", signal.SIGTERM)
    command("prune", *digit_net, "--ratio", 0.3, "--no-recover", "-o", out, "--force", code=143)
    assert {file: file.read_bytes() for file in out.iterdir()} == before
    assert names(tmp_path) == {"slim", "slim-2"}
    assert_holds_the_pruned_model(tmp_path / "slim-2")


def test_a_signal_in_the_search_leaves_nothing(command, digit_net, tmp_path, monkeypatch):
    signal_at(monkeypatch, Reconstructor, "build_candidate", signal.SIGTERM)
    output = command("prune", *digit_net, *QUICK, "-o", tmp_path / "slim", code=143)
    assert "Nothing was written" in output and not list(tmp_path.iterdir())


def test_a_disk_that_is_full_is_named_before_the_work(command, digit_net, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    output = command("prune", *digit_net, *QUICK, "-o", tmp_path / "slim", code=2)
    assert "too full" in output and "Pruning" not in output


def test_a_disk_that_fills_up_is_named_and_the_model_goes_elsewhere(
    command, digit_net, tmp_path, monkeypatch
):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(OutputFolder, "publish", no_space)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    output = command("prune", *digit_net, *QUICK, "-o", tmp_path / "slim", code=2)
    assert "the disk is full" in output and "Traceback" not in output
    assert_holds_the_pruned_model(re.search(r"saved to (\S+) instead", output)[1])


def test_a_users_file_of_the_same_name_is_refused_before_the_work(command, digit_net, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    assert "--force" in command("prune", *digit_net, *QUICK, "-o", tmp_path, code=2)
    output = command("prune", *digit_net, *QUICK, "-o", tmp_path, "--force", code=2)
    assert "holds model.onnx" in output and "Pruning" not in output
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_damaged_model_does_not_replace_an_earlier_one(command, digit_net, tmp_path):
    command("prune", *digit_net, *QUICK, "-o", out := tmp_path / "slim")
    options = "--ratio", 0.97, "--no-recover", "-o", out, "--force"
    assert "to keep earlier results" in command("prune", *digit_net, *options, code=1)
    assert_holds_the_pruned_model(out)
    assert "model.onnx" in names(tmp_path / "slim-2")


def test_the_model_is_saved_when_nobody_reads_the_output(digit_net, tmp_path, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with io.TextIOWrapper(io.FileIO(writing, "w"), "utf-8", write_through=True) as broken:
        monkeypatch.setattr(sys, "stdout", broken)
        monkeypatch.setattr(sys, "stderr", broken)
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, ["prune", *digit_net, *QUICK, "-o", tmp_path])))
    assert_holds_the_pruned_model(tmp_path)
