"""Rewording the library's messages for the command, which has flags and no Python keywords.

A message marks a keyword with backticks. The keyword becomes the flag that stands for it. Where
there is no such flag, the advice that names the keyword is dropped, since nobody could follow it.
"""

import re
import shlex
from pathlib import Path
from typing import Any

_NO_RATIO = "a target other than --ratio"
# Wordings that would not read well if only their keywords were replaced.
PHRASES = {
    "Raise the limit, or": "Free some memory, or",
    "leave `int8` out": "pass --no-int8",
    "Leave `int8` out": "Pass --no-int8",
    "turn `recover` off": "pass --no-recover",
    "`calibration` and `example_inputs`": "--data",
    "`example_inputs` and `calibration`": "--data",
    "`example_inputs` and data": "data",
    "`max_drop`=": "--max-drop ",
    "calibration data": "data",
    " Passing `": " Allowing `",
    "Raise it, pass None, or prune more": "Prune more",
    "and `max_cost_ratio` is": "and the cap is",
    ", in `ignored_layers` or not in `root_module_types`": " or in --ignore",
    "was found in `model`": "was found",
    " Pass `model.merge_and_unload()`": " Merge them into its weights first",
}
# What the command's user knows each keyword as. One with a value is advice to pass that value.
_TRANSLATIONS = {
    "calibration": "--data",
    "ignored_layers": "--ignore",
    "inputs": "--data",
    "int8": "--int8",
    "max_drop": "--max-drop",
    "minutes": "--minutes",
    "pruning_ratio": "--ratio",
    "quality": "--quality",
    "quality='changed'": "--quality changed",
    "quality='close'": "--quality close",
    "ratios": "--ratio",
    "seed": "--seed",
    "speedup": "--speedup",
    "stock": "--stock",
    "target_macs": "--macs",
    "target_params": "--params",
    "threads": "--threads",
    "tolerance": "--tolerance",
    "evaluate": "the score on your labels",
    "example_inputs": "the example input",
    "memory_limit": "the usable memory",
    "model": "the model",
    "factorize=True": "factorised layers (which --stock and --ratio rule out)",
    "prune_hidden_size=True": _NO_RATIO,
    "prune_num_heads=True": _NO_RATIO,
    "recover=True": "recovery (which --no-recover turns off)",
}
# The keywords and functions of the library that the command has no flag for.
_PYTHON_ONLY = frozenset(
    """
    augment batch_fn cost cost_rtol customized_pruners decayed distributed dynamic_shapes error_fn
    exact export_onnx factorize forward_fn global_pruning head_pruning_ratio head_pruning_ratio_dict
    higher_is_better homogeneous_only iterative_steps lam_ratio latency_fn max_cost_ratio
    max_pruning_ratio mtl.save num_heads output_transform progress prune_blocks prune_hidden_size
    prune_num_heads pruning_ratio_dict rank_rtol recover register_adapter repair report.skipped
    root_module_types round_to selection solver task test trust_remote_code unwrapped_parameters
    update_config validation verify_onnx
    """.split()  # noqa: SIM905
)

# Without backticks, only a keyword with a value or an underscore counts, so prose is left alone.
_MENTION = re.compile(
    r"`(?P<quoted>[a-z_.]+(?:=[^`]*)?)`"
    r"|(?<!\S)(?P<bare>[a-z_]+=(?:True|False|None|0\b|\{|')|[a-z]+(?:_[a-z]+)+(?=[,;]?\s|\)?\.?$))"
)
_ALTERNATIVES = re.compile(r"`[\w=]+`(?:, `[\w=]+`)* (or|and) `[\w=]+`")
_PARENTHESES = re.compile(r" \([^()]*\)")
_SENTENCE_BREAK = re.compile(r"(?<=[.?]) (?=[A-Z`'])|(?<=`\.) ")
_CLAUSE_BREAK = re.compile(r"(; (?:or )?|, or |, and )")


def rephrase(text: str) -> str:
    """Return a message or a report as the command prints it. Lines that become empty are removed.

    Example:
        >>> rephrase("Raise `target_macs`, or relax `ignored_layers` or `round_to`. Pass `task`.")
        'Raise --macs, or relax --ignore.'
    """
    for phrase, replacement in PHRASES.items():
        text = text.replace(phrase, replacement)
    lines = ((line, _rephrase_line(line)) for line in text.split("\n"))
    return "\n".join(new for old, new in lines if new or not old)


def rephrase_all(tree: Any) -> Any:
    """Return nested dicts and lists with every message in them reworded, and empty ones removed."""
    if isinstance(tree, dict):
        return {rephrase(key) or key: rephrase_all(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [new for new in map(rephrase_all, tree) if new != ""]
    return rephrase(tree) if isinstance(tree, str) else tree


def _rephrase_line(line: str) -> str:
    """Drop the advice in `line` that has no flag, and translate the remaining keywords."""
    line = _PARENTHESES.sub(lambda aside: "" if _names_python(aside[0]) else aside[0], line)
    line = _ALTERNATIVES.sub(_shorten_alternatives, line)
    sentences = filter(None, map(_drop_python_advice, _SENTENCE_BREAK.split(line)))
    return " ".join(_MENTION.sub(_translate, sentence) for sentence in sentences)


def _shorten_alternatives(match: re.Match[str]) -> str:
    """Return a list such as "`a`, `b` or `c`" without the keywords that have no flag."""
    items = re.findall(r"`[^`]+`", match[0])
    kept = [item for item in items if not _names_python(item)]
    if len(kept) in (0, len(items)):  # With none left, the whole clause is dropped later.
        return match[0]
    return f" {match[1]} ".join(filter(None, [", ".join(kept[:-1]), kept[-1]]))


def _drop_python_advice(sentence: str) -> str:
    """Return `sentence` without the clauses that name a keyword which has no flag."""
    if not _names_python(sentence):
        return sentence
    parts = ["", *_CLAUSE_BREAK.split(sentence.removesuffix("."))]
    kept, is_dropped = [], False
    for joint, clause in zip(parts[::2], parts[1::2], strict=True):
        # A clause after "and" continues the one before it, and makes no sense alone.
        is_dropped = _names_python(clause) or (is_dropped and joint == ", and ")
        if not is_dropped:
            kept.append((joint, clause))
    if not kept:
        return ""
    (joint, first), *others = kept
    if joint and sentence[0].isupper():
        first = first[0].upper() + first[1:]
    return first + "".join(map("".join, others)) + "." * sentence.endswith(".")


def _names_python(text: str) -> bool:
    """Return whether `text` names a keyword, or a keyword's value, that no flag stands for."""
    for match in _MENTION.finditer(text):
        mention = match["quoted"] or match["bare"]
        if mention not in _TRANSLATIONS and (mention in _PYTHON_ONLY or "=" in mention):
            return True
    return False


def _translate(match: re.Match[str]) -> str:
    """Return the command's words for a keyword. Other code, such as `forward`, stays as it is."""
    words = _TRANSLATIONS.get(match["quoted"] or match["bare"], match[0])
    begins_sentence = match.start() == 0 and match.string.endswith(".")
    return words[0].upper() + words[1:] if begins_sentence and words != match[0] else words


def describe_serving(folder: Path, onnx_file: str, stock: bool) -> str:
    """Return the advice on how to generate text with the language model in `folder`."""
    opening = (
        f"{folder / onnx_file} has no key-value cache, so it suits scoring texts and not "
        "generating them."
    )
    if not stock:
        return (
            f"{opening} `tp_mtlasso.load_pretrained` opens a model that generates in PyTorch. For "
            "llama.cpp or ONNX Runtime GenAI, prune again with --stock, which keeps to the shapes "
            "that they can convert."
        )
    path = shlex.quote(str(folder))
    return (
        f"{opening} To serve generation, convert the folder for llama.cpp or for ONNX Runtime "
        "GenAI, if they support its architecture:\n"
        f"  python llama.cpp/convert_hf_to_gguf.py {path} --outtype q8_0 --outfile slim.gguf\n"
        f"  python -m onnxruntime_genai.models.builder -i {path} -o slim-genai -p int4 -e cpu"
    )
