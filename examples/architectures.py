"""How much of each stock architecture can be pruned, and what is skipped and why.

    python examples/architectures.py [NAME ...]

A layer's MACs count if its inputs or its outputs can be cut. The weights are random, since only the
structure matters, so nothing is downloaded. This needs the `test` extra.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers as hf
from diffusers import UNet2DModel
from torch import nn
from torchvision.models import get_model

from tp_mtlasso.compression.report.survey import Survey
from tp_mtlasso.pipeline import survey
from tp_mtlasso.structure.graph.structure import Scope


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


def _detector(name: str) -> Callable[[], nn.Module]:
    return _torchvision(name, weights_backbone=None, min_size=64, max_size=64)


def unet() -> nn.Module:
    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    return UNet2DModel(block_out_channels=(128, 256), down_block_types=down, up_block_types=up)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(1000, 128), nn.Linear(512, 17)
        self.rnn = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.tags(self.rnn(self.words(ids))[0])


_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 1000}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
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
    "timm/ghostnet_100": (partial(timm.create_model, "ghostnet_100"), images),
    "timm/swin_tiny": (partial(timm.create_model, "swin_tiny_patch4_window7_224"), _FULL_SIZE),
    "phi-3, small": (lambda: hf.Phi3ForCausalLM(hf.Phi3Config(**_SMALL)), text),
    "mixtral, small": (lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**_SMALL)), text),
    "wav2vec2-base": (
        lambda: hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config()),
        lambda n: torch.randn(n, 4000),
    ),
    "diffusers U-Net": (
        unet,
        lambda count: (images(count, 32), torch.ones(count, dtype=torch.long)),
    ),
    "retinanet": (_detector("retinanet_resnet50_fpn"), images),
    "faster r-cnn": (_detector("fasterrcnn_mobilenet_v3_large_fpn"), images),
    "two-layer BiLSTM": (Tagger, lambda count: text(count)["input_ids"]),
}


def reach(model: nn.Module, batch: Any) -> Survey:
    return survey(model, batch, Scope(num_heads={}, prune_hidden_size=True))


def skipped_rows(structure: Survey) -> list[tuple[int, str, str]]:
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
    print("| model | parameters | by default | with heads and residual widths |")
    print("|---|--:|--:|--:|")
    for name in names:
        torch.manual_seed(0)
        build, inputs = STOCK[name]
        found = reach(build(), inputs(1))
        row = f"{found.parameters / 1e6:.1f} M | {found.by_channels:.0%} | {found.by_widths:.0%}"
        print(f"| {name} | {row} |", flush=True)
        skipped += [f"| {name} | {n} | `{x}` | {why} |" for n, x, why in skipped_rows(found)]
    print("", *skipped, sep="\n")


if __name__ == "__main__":
    main()
