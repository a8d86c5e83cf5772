"""Pretrained models, each with data to calibrate on and a score on other data."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]
Run = Callable[[Batch], Tensor]

BATCH = 32


@dataclass(frozen=True)
class Case:
    title: str
    model: nn.Module
    example: Batch  # what is timed
    calibration: list[Batch]
    score: Callable[[Run], float]
    loss: Callable[[Tensor], Tensor]  # of the outputs alone, for Taylor's criterion
    outputs: list[nn.Module]  # the layers whose widths a stock pruner must be told to keep
    heads: dict[nn.Module, int] = field(default_factory=dict)
    dynamic_shapes: Any = None


def classifier(title: str, model: nn.Module, images: Tensor, labels: Tensor) -> Case:
    """Two fifths of the images calibrate, and the others give the accuracy."""
    edge = 2 * len(images) // 5

    def accuracy(run: Run) -> float:
        logits = torch.cat([run({"x": x}) for x in images[edge:].split(BATCH)])
        return 100 * float((logits.argmax(1) == labels[edge:]).double().mean())

    def loss(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, logits.argmax(1))

    batches = [{"x": x} for x in images[:edge].split(BATCH)]
    last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    return Case(title, model.eval(), {"x": images[:1]}, batches, accuracy, loss, last)


def resnet18(photos: Path) -> Case:
    """`photos` has a folder for each ImageNet class, named by its WordNet id."""
    import timm
    from torchvision import datasets, transforms

    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    steps = [transforms.Resize(160), transforms.CenterCrop(160), transforms.ToTensor(), normalise]
    folder = datasets.ImageFolder(photos, transforms.Compose(steps))
    drawn = [folder[i] for i in random.Random(0).sample(range(len(folder)), min(len(folder), 1000))]
    names = timm.data.ImageNetInfo().label_names()
    labels = torch.tensor([names.index(folder.classes[label]) for _, label in drawn])
    return classifier("ResNet-18: accuracy", model, torch.stack([x for x, _ in drawn]), labels)


class MeanPooled(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return F.normalize(torch.einsum("stc,st->sc", tokens, attention_mask.to(tokens)))


def embedder(title: str, encoder: Any, calibration: list[Batch], test: list[Batch]) -> Case:
    """The score is the share of each text's ten nearest neighbours that are kept."""
    model = MeanPooled(encoder).eval()

    @torch.no_grad()
    def neighbours(run: Run) -> Tensor:
        vectors = torch.cat([run(batch) for batch in test])
        similarity = (vectors @ vectors.T).fill_diagonal_(-torch.inf)
        return similarity >= similarity.topk(10).values[:, -1:]

    def kept(run: Run) -> float:
        return 100 * float(neighbours(run)[dense].double().mean())

    def loss(vectors: Tensor) -> Tensor:
        """Each text is to be told from the others in its batch."""
        return F.cross_entropy(5 * vectors @ vectors.T, torch.arange(len(vectors)))

    dense = neighbours(lambda batch: model(**batch))
    layers, count = encoder.encoder.layer, encoder.config.num_attention_heads
    stream = [
        encoder.embeddings,
        *(part for x in layers for part in (x.output, x.attention.output)),
    ]
    outputs = [module for part in stream for module in part.children()]
    heads = {module: count for x in layers for module in x.attention.self.children()}
    heads = {module: count for module in heads if isinstance(module, nn.Linear)}
    example = {name: values[:8] for name, values in calibration[len(calibration) // 2].items()}
    lengths = {name: {1: "length"} for name in example}
    return Case(title, model, example, calibration, kept, loss, outputs, heads, lengths)


def minilm() -> Case:
    """On sentences from the language reference that comes with Python."""
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    prose = re.findall(r"[A-Z][a-z][^.=|*]{30,160}\.", " ".join(" ".join(topics.values()).split()))
    random.Random(0).shuffle(sentences := sorted(set(prose)))

    def batches(texts: list[str]) -> list[Batch]:
        texts = sorted(texts, key=len)
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        starts = range(0, len(texts), BATCH)
        return [dict(tokenizer(texts[i : i + BATCH], **options)) for i in starts]

    encoder = AutoModel.from_pretrained(name, add_pooling_layer=False)
    title = "MiniLM-L6: nearest neighbours kept"
    return embedder(title, encoder, batches(sentences[500:]), batches(sentences[:500]))
