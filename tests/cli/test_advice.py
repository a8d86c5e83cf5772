"""The command's messages name its flags, and never the library's keywords."""

import ast
import inspect
import json
import re
from pathlib import Path

import pytest

import tp_mtlasso as mtl
from tests.networks import digits, trained_mlp
from tp_mtlasso.cli.advice import PHRASES, rephrase
from tp_mtlasso.cli.main import main
from tp_mtlasso.config import SETTINGS

PACKAGE = Path(mtl.__file__).parent
# The command never calls these parts of the library. Of the pruner, it only calls `step`, once.
PYTHON_ONLY = ("api/torch_pruning", "api/importance", "api/refit", "api/recover", "api/pairs")
PYTHON_ONLY += (
    "api/exporting",
    "api/frontier",
    "api/pruner",
    "structure/balance",
    "numerics/solvers",
    "cli/advice",
)
FUNCTIONS = mtl.MultiTaskLassoPruner, mtl.verify_onnx, mtl.export_onnx, mtl.load_pretrained
KEYWORDS = {name for f in FUNCTIONS for name in inspect.signature(f).parameters} | set(SETTINGS)
KEYWORDS -= {"path", "keywords", "folder"}
ANY, COMPOUND = "|".join(KEYWORDS), "|".join(name for name in KEYWORDS if "_" in name)
KEYWORD = re.compile(rf"`({ANY})[`=]|(?<![\w-])({ANY})=|\b({COMPOUND})\b|=(True|False|None)")


def messages():
    """Every string of several words in the source, other than docstrings."""
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).as_posix().startswith(PYTHON_ONLY):
            continue
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        inner = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        inner |= {id(x) for node in nodes if isinstance(node, ast.JoinedStr) for x in node.values}
        for node in (node for node in nodes if id(node) not in inner):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            values = [part.value if isinstance(part, ast.Constant) else "x" for part in parts]
            if " " in (text := "".join(map(str, values))):
                yield text


def test_no_message_in_the_source_names_a_keyword_once_it_is_rephrased():
    naming = [message for message in messages() if KEYWORD.search(message)]
    assert len(naming) > 100
    assert [new for new in map(rephrase, naming) if KEYWORD.search(new)] == []


def test_every_flag_that_a_message_names_exists():
    options = [option for command in main.commands.values() for option in command.params]
    flags = {flag for option in options for flag in option.opts + option.secondary_opts}
    named = {flag for text in messages() for flag in re.findall(r" (--[a-z\d-]+)", rephrase(text))}
    assert len(named) > 10 and named - flags <= {"--help"}


def test_every_reworded_phrase_is_still_in_some_message():
    text = "\n".join(messages()) + (PACKAGE / "api/torch_pruning/keywords.py").read_text("utf-8")
    assert [phrase for phrase in PHRASES if phrase not in text] == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("It moved. Pass `task` to say what the outputs are.", "It moved."),
        (
            "`target_macs` allows 5. Raise it, or relax `ignored_layers`, `max_pruning_ratio` or "
            "`round_to`.",
            "--macs allows 5. Raise it, or relax --ignore.",
        ),
        (
            "It fails. Set `max_pruning_ratio` or `round_to`, or put it in `ignored_layers`.",
            "It fails. Put it in --ignore.",
        ),
        (
            "Prune less. Passing `recover=True` may help.",
            "Prune less. Allowing recovery (which --no-recover turns off) may help.",
        ),
        (
            "Trust it with --trust-remote-code, or in Python trust_remote_code=True.",
            "Trust it with --trust-remote-code.",
        ),
        ("Raise `tolerance`, or pass pruning_ratio=0 to go on.", "Raise --tolerance."),
        ("It fails; pass a `latency_fn`. torch.onnx says no.", "It fails. torch.onnx says no."),
        ("Look in `forward`, and run `verify_onnx`.", "Look in `forward`."),
        ("It is off. Check `error_fn`, and that it is finite.", "It is off."),
        ("It differs (if so, pass strict=False).", "It differs."),
        ("it has no adapter; see `register_adapter`", "it has no adapter"),
        ("A.\nKeep it with `mtl.save`.\n\nB.", "A.\n\nB."),
        *(
            (text, text)
            for text in (
                "Wrote runs/seed=0/round_to, which `from_pretrained` opens.",
                "Name 'task' or 'batch_fn' with --column.",
                "  layer    width",
            )
        ),
    ],
)
def test_advice_is_translated_or_dropped_and_the_rest_stays(message, expected):
    assert rephrase(message) == expected


@pytest.mark.slow
def test_the_output_and_the_report_of_a_damaged_model_name_flags(command, files, tmp_path):
    options = "--ratio", 0.9, "--no-recover", "--ignore", "*.0.mlp", "--fail-on", "never"
    data = "--data", files / "text.txt", "--length", 12
    output = command("prune", files / "llama", *data, *options, "-o", tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    texts = [*report["warnings"], *report["skipped"].values(), *report["out_of_reach"]]
    for text in (output, " ".join([*texts, report["verdict"]["remedies"]])):
        assert not KEYWORD.search(text)
        assert "--no-recover" in text and "--ignore" in text and "other than --ratio" in text


def test_an_error_names_the_flag(command, digit_net, tmp_path):
    output = command("prune", *digit_net, "--macs", 1e-4, "-o", tmp_path, code=1)
    assert "--macs allows" in output and not KEYWORD.search(output)


def test_help_shows_each_subcommands_whole_summary(command):
    assert "..." not in command("--help").partition("Commands:")[2]


@pytest.mark.parametrize(
    ("flag", "keyword"),
    [
        ("ratio", "pruning_ratio"),
        ("macs", "target_macs"),
        ("params", "target_params"),
        ("ignore", "ignored_layers"),
    ],
)
def test_a_flag_that_is_used_in_python_is_answered_with_its_keyword(flag, keyword):
    x = digits()[0]
    with pytest.raises(mtl.ArgumentError, match=f"Did you mean `{keyword}`"):
        mtl.MultiTaskLassoPruner(trained_mlp(), x[:1], calibration=x, **{flag: 0.25})
