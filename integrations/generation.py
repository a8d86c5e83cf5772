"""Convert language models for a generation runtime, check their greedy text, and time them.

Each folder is a transformers one, such as `tp-mtlasso prune --stock` writes. For ONNX Runtime
GenAI, `pip install onnxruntime-genai`. For llama.cpp, pass a checkout of it, and have its programs
on the PATH. Run this from the repository's root:

    python -m integrations.generation dense/ slim/ [--llama-cpp llama.cpp/]
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The three most useful things to know about the ocean are"
TOKENS = 32


def run(*command: object) -> str:
    """Run a program and return what it prints. If it fails, stop with its message."""
    result = subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def generate_in_pytorch(folder: Path) -> str:
    """Return the model's greedy continuation of the prompt."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    inputs = tokenizer(PROMPT, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, repetition_penalty=1.0)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def try_llama_cpp(folder: Path, scratch: Path, checkout: Path) -> tuple[str, float]:
    """Return the greedy text of a float32 GGUF file, and the tokens a second of a Q4_K_M one."""
    exact, quantised = scratch / "f32.gguf", scratch / "q4.gguf"
    converter = checkout / "convert_hf_to_gguf.py"
    run(sys.executable, converter, folder, "--outtype", "f32", "--outfile", exact)
    run("llama-quantize", exact, quantised, "Q4_K_M")
    greedy = "--temp", 0, "-no-cnv", "--no-display-prompt", "-ctk", "f32", "-ctv", "f32"
    text = run("llama-completion", "-m", exact, "-p", PROMPT, "-n", TOKENS, "-t", 1, *greedy)
    timing = run("llama-bench", "-m", quantised, "-p", 0, "-n", TOKENS, "-t", 1, "-o", "json")
    return text.replace("[end of text]", ""), max(json.loads(timing)[0]["samples_ts"])


def try_genai(folder: Path, scratch: Path) -> tuple[str, float]:
    """Return the greedy text of a float32 GenAI model, and the tokens a second of an int4 one."""
    for precision in ("fp32", "int4"):
        paths = "-i", folder, "-o", scratch / precision, "-c", scratch / "cache"
        options = "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"
        run(sys.executable, "-m", "onnxruntime_genai.models.builder", *paths, *options)
    speed = max(generate_in_genai(scratch / "int4")[1] for _ in range(5))
    return generate_in_genai(scratch / "fp32")[0], speed


def generate_in_genai(folder: Path) -> tuple[str, float]:
    """Return a GenAI model's greedy text, and its tokens a second on one thread."""
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model = genai.Model(config)
    tokenizer, parameters = genai.Tokenizer(model), genai.GeneratorParams(model)
    prompt = tokenizer.encode(PROMPT)
    parameters.set_search_options(max_length=len(prompt) + TOKENS, repetition_penalty=1.0)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    generator.generate_next_token()
    start = time.perf_counter()
    while not generator.is_done():
        generator.generate_next_token()
    ids = generator.get_sequence(0)[len(prompt) :]
    return tokenizer.decode(ids), (len(ids) - 1) / (time.perf_counter() - start)


def main(argv: Sequence[str] | None = None) -> None:
    """Print each model's text and speed in the runtime, and fail if a text is not PyTorch's."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folders", type=Path, nargs="+", help="transformers folders to convert")
    parser.add_argument("--llama-cpp", type=Path, help="a checkout of llama.cpp, to use that")
    args = parser.parse_args(argv)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

    mismatches = []
    for folder in args.folders:
        with tempfile.TemporaryDirectory() as scratch:
            if args.llama_cpp:
                text, speed = try_llama_cpp(folder, Path(scratch), args.llama_cpp)
            else:
                text, speed = try_genai(folder, Path(scratch))
        print(f"{folder}: {speed:.1f} tokens a second. It writes {text.strip()!r}.")
        if text.strip() != (expected := generate_in_pytorch(folder).strip()):
            mismatches.append(f"{folder} writes {expected!r} in PyTorch.")
    if mismatches:
        raise SystemExit("\n".join(mismatches))
    print("Each model writes the same text as in PyTorch.")


if __name__ == "__main__":
    main()
