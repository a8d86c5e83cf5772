"""The command trains on all of its data, goes on after a kill, and can be shared among ranks."""

import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import tp_mtlasso as mtl
from tests.networks import digits, error, trained_mlp
from tp_mtlasso.api.labels.fingerprints import FittedSamples
from tp_mtlasso.compression.recovery.optimizer import WhitenedAdam
from tp_mtlasso.io.sources.inputs import arrays

ROOT = Path(__file__).parents[2]
KILLED_AT_STEP_150 = """
import itertools, os, signal
from tp_mtlasso.cli.main import main
from tp_mtlasso.compression.recovery.optimizer import WhitenedAdam
step, calls = WhitenedAdam.step, itertools.count(1)
WhitenedAdam.step = lambda self: step(self) if next(calls) < 150 else os.kill(0, signal.SIGKILL)
main()
"""


def read_report(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
def test_recovery_trains_on_the_rest_of_the_data_but_not_on_what_judges(
    command, digit_net, tmp_path, monkeypatch
):
    monkeypatch.setattr(arrays, "TUNING", replace(arrays.TUNING, default_table_rows=150))
    rows = np.load(digit_net[-1])[:700]
    np.save(data := tmp_path / "twice.npy", np.concatenate([rows, rows]))
    options = "--data", data, "--ratio", 0.5, "--steps", 30, "-o", (out := tmp_path / "slim")
    output = command("prune", *digit_net[:-2], *options)
    assert (
        int(re.search(r"Read ([\d,]+) more samples for recovery", output)[1].replace(",", "")) > 500
    )
    trained = FittedSamples.read(out)
    untouched = sum(torch.tensor(row[None]) not in trained for row in rows)
    assert read_report(out)["verdict"]["samples"] <= untouched < 350


@pytest.mark.skipif(sys.platform == "win32", reason="It needs SIGKILL.")
@pytest.mark.slow
def test_the_same_command_goes_on_after_a_kill(command, digit_net, tmp_path, monkeypatch):
    # The widths of this target depend on timings, which the second run must not take anew.
    options = "--speedup", 1.5, "--batch-size", 256, "--steps", 240, "--fail-on", "never"
    arguments = ["prune", *digit_net, *options, "-o", tmp_path / "slim"]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_AT_STEP_150, *map(str, arguments)],
        cwd=ROOT,
        start_new_session=True,
        check=False,
    )
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "slim").exists()

    step, steps = WhitenedAdam.step, []
    monkeypatch.setattr(WhitenedAdam, "step", lambda self: steps.append(step(self)))
    done = int(re.search(r"Resuming recovery after the (\d+) steps", command(*arguments))[1])
    report = read_report(tmp_path / "slim")
    assert 115 < done < 150 and done + len(steps) == report["recovery"]["steps"] == 240
    assert report["signal_error"] < report["recovery"]["signal_error_before"]
    assert [path.name for path in tmp_path.iterdir()] == ["slim"]


@pytest.mark.slow
def test_two_ranks_share_the_work_and_the_first_one_writes(digit_net, tmp_path):
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    program = "--local-addr=127.0.0.1", "--no-python", Path(sys.executable).with_name("tp-mtlasso")
    options = "--ratio", 0.85, "--steps", 60, "--fail-on", "never", "-o", tmp_path / "slim"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    result = subprocess.run(
        list(map(str, [*launcher, *program, "prune", *digit_net, *options])),
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert (result.stdout + result.stderr).count("Pruning\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["slim"]
    report = read_report(tmp_path / "slim")
    assert report["verdict"]["samples"] == len(digits()[0]) // 8 and report["onnx"]["passed"]
    assert report["signal_error"] < report["recovery"]["signal_error_before"]
    slim = mtl.load_pretrained(tmp_path / "slim", trust_remote_code=True)
    assert error(slim, trained_mlp(), digits()[1]) == pytest.approx(report["output_error"], rel=0.3)


def test_only_one_option_sets_the_length_of_recovery(command, digit_net, tmp_path):
    output = command("prune", *digit_net, "--minutes", 1, "--no-recover", "-o", tmp_path, code=2)
    assert "--minutes and --no-recover each" in output
