"""A Llama of a billion parameters in bfloat16 loses a quarter of its MLPs, on 8,192 tokens.

The weights and tokens are random, since time and memory hardly depend on them. The peak is that of
the whole process, with the libraries and the dense model.
"""

import argparse
import time
import warnings

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tp_mtlasso as mtl
from examples.benchmarks.memory import peak_bytes


def main(layers: int, words: int, length: int, device: str) -> None:
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    ids = torch.randint(words, (8192 // length, length))
    weights = sum(parameter.nbytes for parameter in model.parameters())

    def step() -> None:
        example, data = {"input_ids": ids[:1]}, {"input_ids": ids}
        print(mtl.MultiTaskLassoPruner(model, example, calibration=data, pruning_ratio=0.25).step())

    before, start = psutil.Process().memory_info().rss, time.process_time()
    peak = before + peak_bytes(step)
    print(
        f"{weights / 1e9:.2f} GB of weights: peak {peak / 1e9:.2f} GB, or {peak / weights:.2f} "
        f"times, in {(time.process_time() - start) / 60:.1f} minutes of CPU time"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--words", type=int, default=32000, help="in the vocabulary")
    parser.add_argument("--length", type=int, default=256, help="of each sequence")
    parser.add_argument("--device", default="cpu")
    warnings.simplefilter("ignore", mtl.MTLassoWarning)
    main(**vars(parser.parse_args()))
