"""How much of each stock architecture can be pruned, and what is skipped and why.

    python examples/architectures.py [NAME ...]

Prints the tables of docs/architectures.md. The weights are random, since only the structure
matters, so nothing is downloaded. Needs torchvision, timm and transformers.
"""

import argparse
import re
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
import transformers as hf
from torch import nn
from torchvision.models import get_model

from tp_mtlasso.graph.structure import Scope, Structure, find_structure
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.size.counts import Sizes


def images(count: int, size: int = 64) -> torch.Tensor:
    return torch.randn(count, 3, size, size)


def text(count: int) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(3, 1000, (count, 8))}


def text_pairs(count: int) -> dict[str, torch.Tensor]:
    return text(count) | {"decoder_input_ids": text(count)["input_ids"]}


def speech(count: int) -> dict[str, torch.Tensor]:
    spectrogram = torch.randn(count, 80, 3000)
    return {"input_features": spectrogram, "decoder_input_ids": text(count)["input_ids"]}


def smollm2() -> nn.Module:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = hf.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes, **heads)
    return hf.LlamaForCausalLM(config)


def _torchvision(name: str, **options: Any) -> Callable[[], nn.Module]:
    return partial(get_model, name, **options)


_FULL_SIZE = partial(images, size=224)  # for models whose position embeddings fix the size

# A constructor, and a function that makes a batch of that many inputs.
STOCK: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Any]]] = {
    "alexnet": (_torchvision("alexnet"), images),
    "vgg11_bn": (_torchvision("vgg11_bn"), images),
    "resnet18": (_torchvision("resnet18"), images),
    "resnet50": (_torchvision("resnet50"), images),
    "resnext50_32x4d": (_torchvision("resnext50_32x4d"), images),
    "densenet121": (_torchvision("densenet121"), images),
    "googlenet": (_torchvision("googlenet", init_weights=False), images),
    "mobilenet_v2": (_torchvision("mobilenet_v2"), images),
    "mobilenet_v3_small": (_torchvision("mobilenet_v3_small"), images),
    "efficientnet_b0": (_torchvision("efficientnet_b0"), images),
    "regnet_y_400mf": (_torchvision("regnet_y_400mf"), images),
    "shufflenet_v2_x1_0": (_torchvision("shufflenet_v2_x1_0"), images),
    "convnext_tiny": (_torchvision("convnext_tiny"), images),
    "vit_b_32": (_torchvision("vit_b_32"), _FULL_SIZE),
    "swin_t": (_torchvision("swin_t"), images),
    "deeplabv3_resnet50": (_torchvision("deeplabv3_resnet50", weights_backbone=None), images),
    "timm/resnet26d": (partial(timm.create_model, "resnet26d"), images),
    "timm/tf_efficientnet_b0": (partial(timm.create_model, "tf_efficientnet_b0"), images),
    "timm/vit_tiny_patch16_224": (partial(timm.create_model, "vit_tiny_patch16_224"), _FULL_SIZE),
    "bert-base": (lambda: hf.BertForSequenceClassification(hf.BertConfig()), text),
    "distilbert": (lambda: hf.DistilBertForSequenceClassification(hf.DistilBertConfig()), text),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config()), text),
    "t5-small": (lambda: hf.T5ForConditionalGeneration(hf.T5Config()), text_pairs),
    "llama-135m": (smollm2, text),
    "whisper-tiny": (lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig()), speech),
}


def examine(model: nn.Module, batch: Any) -> tuple[Structure, int]:
    """The model's structure, heads included, and the forward passes that it took to find."""
    passes: list[None] = []
    with model.register_forward_pre_hook(lambda *_: passes.append(None)), transaction(model):
        return find_structure(Runner(model), batch, batch, Scope(num_heads={})), len(passes)


def prunable_share(model: nn.Module, structure: Structure, *, heads: bool) -> float:
    """The share of the parameters that belong to some neuron which can be dropped."""
    size = Sizes.of(structure.trace, structure.layers, 1).parameters
    least = [layer.width if layer.heads and not heads else 0 for layer in structure.layers]
    return 1 - size(np.array(least)) / size(size.full)


def skipped_rows(structure: Structure) -> list[tuple[int, str, str]]:
    """For each kind of reason, its number of groups, the first of them, and the gist."""
    kinds = defaultdict(list)
    for name, reason in structure.skipped.items():
        gist = re.sub(r"'[\w.]+'", "…", re.split(r";| \(|, so |: some", reason)[0])
        kinds[gist].append(name)
    return [(len(names), names[0], gist) for gist, names in kinds.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(STOCK))
    names = parser.parse_args().names or list(STOCK)
    if unknown := set(names) - STOCK.keys():
        parser.error(f"unknown: {', '.join(sorted(unknown))}")

    skipped = ["| model | groups | the first | why |", "|---|--:|---|---|"]
    print("| model | parameters | hidden layers | prunable | with heads | passes | CPU seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        torch.manual_seed(0)
        build, inputs = STOCK[name]
        model, start = build(), time.process_time()
        structure, passes = examine(model, inputs(1))
        seconds = time.process_time() - start
        millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
        plain, both = (prunable_share(model, structure, heads=heads) for heads in (False, True))
        shares = f"{plain:.1%} | " + (f"{both:.1%}" if both > plain else "–")
        row = f"{millions:.1f} M | {len(structure.layers)} | {shares} | {passes} | {seconds:.1f}"
        print(f"| {name} | {row} |", flush=True)
        skipped += [f"| {name} | {n} | `{x}` | {why} |" for n, x, why in skipped_rows(structure)]
    print("", *skipped, sep="\n")


if __name__ == "__main__":
    main()
