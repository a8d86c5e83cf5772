import copy
import itertools
import json
import re
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import save_model
from sentence_transformers import SentenceTransformer

import tp_mtlasso as mtl
from tests.networks import digits, error, parameters, trained_mlp, wide_digit_mlp
from tp_mtlasso.calibration import progress

FACTORY = "tests.networks:untrained_digit_mlp"


def in_onnx(folder, **inputs):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return torch.tensor(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


def test_help_needs_no_torch():
    script = (
        "import sys; from tp_mtlasso.cli.main import main; main(['--help'], standalone_mode=False);"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script + "print('torch' in sys.modules)"]
    )
    assert b"tp-mtlasso prune timm:" in output and output.split()[-1] == b"False"


def test_a_factory_is_pruned_reopened_and_verified(command, digit_net, files, tmp_path):
    output = command(
        "prune", *digit_net, "--macs", 0.3, "--steps", 5, "-o", out := tmp_path / "a/slim"
    )
    assert "The slim model" in output and output.endswith(f"to ship is {out / 'model.onnx'}.\n")
    slim, report, unseen = (
        mtl.load_pretrained(out, trust_remote_code=True),
        json.loads((out / "report.json").read_text()),
        digits()[1],
    )
    assert parameters(slim) == report["params_after"] < 0.33 * parameters(trained_mlp())
    assert error(slim, trained_mlp(), unseen) < 0.05 and (out / "report.png").exists()
    torch.testing.assert_close(in_onnx(out, input=unseen), slim(unseen), atol=1e-4, rtol=0)
    assert "passed" in command("verify", out, "--data", files / "digits.npy", "--trust-remote-code")
    dense = "--against", FACTORY, "--weights", files / "mlp.safetensors"
    assert "FAILED" in command(
        "verify", out, *dense, "--data", files / "digits.npy", "--tolerance", 1e-4, code=1
    )


@pytest.mark.slow
def test_sentence_transformers_opens_a_stock_folder_and_int8_is_set_beside_it(
    command, files, tmp_path
):
    options = "--ratio", 0.25, "--stock", "--int8", "--no-recover", "-o", tmp_path / "slim"
    assert "slim int8" in command(
        "prune", files / "sentences", "--data", files / "text.txt", *options
    )
    encoder, texts = (
        SentenceTransformer(str(tmp_path / "slim")),
        ["ba de fi go hu ka be di fo gu ha ke", "bo"],
    )
    assert encoder[0].auto_model.config.intermediate_size == 24
    inputs = encoder.tokenizer(
        texts, padding=True, return_tensors="pt", return_token_type_ids=False
    )
    expected = encoder.encode(texts, convert_to_tensor=True)
    torch.testing.assert_close(in_onnx(tmp_path / "slim", **inputs), expected)
    torch.testing.assert_close(mtl.load_pretrained(tmp_path / "slim")(**inputs), expected)
    kinds = [node.op_type for node in onnx.load(tmp_path / "slim/model.int8.onnx").graph.node]
    report = json.loads((tmp_path / "slim/report.json").read_text())
    in_int8 = [name for name, precision in report["precisions"].items() if precision != "float32"]
    assert len(report["precisions"]) == 12 and kinds.count("MatMulInteger") == len(in_int8) > 0
    assert [row["model"] for row in report["int8"]] == ["dense", "slim", "slim int8"]
    assert report["speedup"] == report["int8"][-1]["speedup"]


@pytest.mark.slow
@pytest.mark.parametrize("stock", [["--stock"], []])
def test_a_language_model_opens_and_generates_with_its_cache(stock, command, files, tmp_path):
    options = "--params", 0.6, "--length", 12, "--steps", 2, *stock, "-o", tmp_path / "slim"
    said = command(
        "prune", files / "llama", "--data", files / "text.txt", *options, "--fail-on", "never"
    )
    assert ("convert_hf_to_gguf.py" if stock else "prune again with --stock") in said
    assert "times as fast" not in said or "for reading a prompt" in said
    slim = (hf.AutoModelForCausalLM.from_pretrained if stock else mtl.load_pretrained)(
        tmp_path / "slim"
    )
    ids = hf.AutoTokenizer.from_pretrained(tmp_path / "slim")(
        "ba de fi", return_tensors="pt"
    ).input_ids
    assert slim.generate(ids, max_new_tokens=5).equal(
        slim.generate(ids, max_new_tokens=5, use_cache=False)
    )
    found = in_onnx(tmp_path / "slim", input_ids=ids, attention_mask=torch.ones_like(ids))
    torch.testing.assert_close(found, slim(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_timm_model_is_pruned_on_a_folder_of_images(command, files, tmp_path):
    save_model(dense := timm.create_model("test_resnet"), weights := tmp_path / "net.safetensors")
    options = (
        "--ratio",
        0.5,
        "--no-recover",
        "--int8",
        "-o",
        tmp_path / "slim",
    )
    output = command(
        "prune", "timm:test_resnet", "--weights", weights, "--data", files / "photos", *options
    )
    assert "is verified" in output and (tmp_path / "slim/model.int8.onnx").exists()
    assert mtl.load_pretrained(tmp_path / "slim").num_features == dense.num_features // 2


@pytest.mark.slow
def test_without_a_terminal_the_command_prints_progress_and_the_library_does_not(
    command, digit_net, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(progress, "monotonic", itertools.count(step=1.25).__next__)
    output = command("prune", *digit_net, "--ratio", 0.25, "--steps", 12, "-o", tmp_path)
    lines = re.findall(r"^Recovering: (\d+)% done(?:, about (\d+) s left)?", output, re.M)
    assert len(lines) == 4  # At 1.25 seconds for each per cent, there is room for four lines.
    share, seconds = map(int, lines[-2])
    assert seconds == pytest.approx(125 * (1 - share / 100), abs=2)
    samples = digits()[0]
    model = copy.deepcopy(trained_mlp())
    mtl.MultiTaskLassoPruner(model, samples[:1], calibration=samples, pruning_ratio=0.25).step()
    assert capsys.readouterr() == ("", "")


def test_inspect_needs_no_data(command, files):
    output = command("inspect", files / "vit")
    assert "2 attention layers can be cut" in output and "6 residual blocks can be" in output
    assert "take 100% of the MACs" in output and "It cuts no heads" in output
    assert "--input-shape takes" in command("inspect", FACTORY, "--input-shape", "wide", code=2)
    assert "2 hidden layers can be" in command("inspect", FACTORY, "--input-shape", "1,64")


@pytest.mark.slow
def test_compare_writes_a_table_and_a_picture(command, files, tmp_path):
    output = command(
        "compare", files / "vit", "--data", files / "photos", "--ratio", 0.5, "-o", tmp_path
    )
    dense, magnitude, _, lasso = json.loads((tmp_path / "comparison.json").read_text())
    assert dense["metric"] == 1 > lasso["metric"] > magnitude["metric"]
    assert "magnitude + refit" in output and (tmp_path / "comparison.png").exists()


@pytest.mark.parametrize(
    ("flags", "code"), [([], 1), pytest.param(["--fail-on", "never"], 0, marks=pytest.mark.slow)]
)
def test_a_damaged_model_is_written_and_fails_the_run(flags, code, command, digit_net, tmp_path):
    options = "--ratio", 0.97, "--no-recover", *flags, "-o", tmp_path
    output = command("prune", *digit_net, *options, code=code)
    assert "Do not ship" in output and (tmp_path / "model.onnx").exists()
    assert f"with values from {digits()[0].min():.3g} to {digits()[0].max():.3g}" in output


@pytest.mark.parametrize(
    ("extra", "code", "cause"),
    [
        (["--macs", 0.5, "--ratio", 0.5], 2, "one target"),
        (["--macs", 1e-4], 1, "the narrowest model"),
        (["--stock"], 2, "no transformers model"),
        (["--weights", __file__], 2, "a pickle can run code"),
        (["--data", __file__], 2, "is none of"),
        (["--ignore", "head"], 2, "names no layer"),
        (["--device", "abacus"], 2, "cannot be used"),
        (["--force", "-o", "."], 2, "not to be replaced"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(
    extra, code, cause, command, digit_net, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert cause in command("prune", *digit_net, "-o", tmp_path / "slim", *extra, code=code)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_names_its_install_line(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install 'tp-mtlasso[timm]'" in command("inspect", "timm:resnet18", code=2)


def test_code_and_pickles_in_a_models_folder_are_not_run(command, files, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    )
    assert "--trust-remote-code" in command("inspect", tmp_path, code=2)
    (model := hf.AutoModel.from_pretrained(files / "sentences")).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert "safetensors" in command("inspect", tmp_path, code=2) and not (tmp_path / "ran").exists()


def test_with_no_target_it_ships_the_fastest_close_model(command, tmp_path):
    torch.manual_seed(0)
    save_model(wide_digit_mlp(), weights := tmp_path / "wide.safetensors")
    np.save(data := tmp_path / "digits.npy", digits()[0].numpy())
    model = "tests.networks:wide_digit_mlp", "--weights", weights
    options = "--batch-size", 64, "--steps", 5, "-o", tmp_path / "slim"
    output = command("prune", *model, "--data", data, *options)
    report = json.loads((tmp_path / "slim/report.json").read_text())
    assert report["verdict"]["grade"] == "close" and report["verdict"]["unseen"]
    assert report["trials"][0]["kind"] == "int8 alone" and report["speedup"] > 2
    assert "on 1 CPU thread(s), at a batch size of 64" in output
    outcomes = re.findall(r"^Tried .*, which (passes|leaves no margin|fails)\.$", output, re.M)
    assert len(outcomes) == len(report["trials"]) and "passes" in outcomes
    path = tmp_path / "slim" / report["ship"]
    assert f"The file to ship is {path}." in output
    session = onnxruntime.InferenceSession(path)
    [logits] = session.run(None, {"input": (unseen := digits()[1]).numpy()})
    assert (logits.argmax(1) == trained_mlp()(unseen).argmax(1).numpy()).mean() > 0.96


def test_the_time_left_is_not_guessed_from_the_first_seconds_of_a_stage(monkeypatch):
    monkeypatch.setattr(progress, "monotonic", iter([0, 25, 35, 65]).__next__)
    with progress.reporting_progress((lines := []).append):
        list(itertools.islice(progress.report_progress(range(4), "Rounding"), 3))
    assert lines == ["Rounding: 25% done", "Rounding: 50% done, about 40 s left"]
