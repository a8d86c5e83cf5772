"""Narrow the feed-forward layers of a causal language model, and show its perplexity and a sample.

With --ratio the output opens with stock `from_pretrained`, and with --params by `load_pretrained`.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import tp_mtlasso as mtl
from tp_mtlasso.cli.output import OutputFolder
from tp_mtlasso.sources.folder import save_folder
from tp_mtlasso.sources.transformers import TransformersSource


def read_text(path: Path) -> str:
    """Without a byte-order mark, blank lines or spaces at the ends of lines, and with \\n."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8 text.")
    if "\0" in text:
        sys.exit(f"{path} is binary or UTF-16. Save it as UTF-8 text.")
    return "\n".join(line.rstrip() for line in text.splitlines() if line.strip())


def windows(text: str, tokenizer: Any, length: int, count: int) -> Tensor:
    """Up to `count` runs of `length` tokens that do not overlap, from all over the text."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if (available := len(ids) // length) < 4:
        sys.exit(f"The text has only {len(ids)} tokens. Give more text, or a smaller --length.")
    order = torch.randperm(available, generator=torch.Generator().manual_seed(0))
    return ids[: available * length].view(available, length)[order[:count]]


@torch.no_grad()
def perplexity(model: Any, rows: Tensor) -> float:
    losses = [float(model(row[None], labels=row[None]).loss) for row in rows]
    return math.exp(sum(losses) / len(losses))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name such as distilbert/distilgpt2, or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file of text like what the model will see")
    parser.add_argument("output", type=Path, help="a new or empty folder")
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--ratio", type=float, default=0.25, help="share of each layer to cut")
    target.add_argument("--params", type=float, help="share of all parameters to keep")
    parser.add_argument("--round-to", type=int, default=8, help="widths are multiples of this")
    parser.add_argument("--samples", type=int, default=256, help="windows to calibrate on")
    parser.add_argument("--held-out", type=int, default=16, help="other windows, for perplexity")
    parser.add_argument("--length", type=int, default=128, help="tokens in a window")
    parser.add_argument("--prompt", default="The history of", help="for a sample of the result")
    args = parser.parse_args(argv)
    if min(args.samples, args.held_out, args.length - 1) < 1:
        parser.error("--samples and --held-out must be at least 1, and --length at least 2")
    if args.output.is_file() or any(args.output.glob("*")):
        parser.error(f"{args.output} is in use; give a new or empty folder")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    text = read_text(args.text)
    source = TransformersSource(args.model, trusted=False)
    model, tokenizer = source.model, AutoTokenizer.from_pretrained(args.model)
    rows = windows(text, tokenizer, args.length, args.samples + args.held_out)
    held = max(len(rows) * args.held_out // (args.samples + args.held_out), 1)
    held_out, calibration = rows[:held], {"input_ids": rows[held:]}

    target = (
        {"pruning_ratio": args.ratio} if args.params is None else {"target_params": args.params}
    )
    pruner = mtl.MultiTaskLassoPruner(
        model, {"input_ids": rows[:1]}, calibration=calibration, round_to=args.round_to, **target
    )
    before = perplexity(model, held_out)
    print(pruner.step())

    with OutputFolder.open(args.output, "prune", force=False) as output:
        opener = save_folder(source, pruner, output.draft)
        print(f"Wrote {output.publish()}, which {opener} opens.")

    slim = mtl.load_pretrained(args.output)
    after = perplexity(slim, held_out)
    print(
        f"Perplexity on {held_out.numel():,} held-out tokens: {before:.2f} dense, {after:.2f} slim."
    )
    prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    print(tokenizer.decode(slim.generate(**prompt, max_new_tokens=24, do_sample=False)[0]))


if __name__ == "__main__":
    try:
        main()
    except mtl.MTLassoError as error:
        sys.exit(str(error))
