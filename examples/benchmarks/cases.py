"""The benchmark's pretrained models, each with unlabelled data and a score on other data."""

import json
import random
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

Batch = dict[str, Tensor]
Run = Callable[[Batch], Sequence[Tensor]]  # It returns the outputs of one model or file, in order.

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ANSWERS_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "resnet18.a1_in1k"

BATCH_SIZE = 32
MAX_IMAGES = 1500
MAX_CONTEXT_CHARACTERS = 800  # Such a context fits into one window, together with its question.
MAX_ANSWER_TOKENS = 30
FINE_TUNING_EPOCHS = 3


@dataclass(frozen=True)
class Case:
    """One model, with all that a method needs in order to compress it and to be scored.

    Attributes:
        arguments: The model and its unlabelled data, as the arguments of `tp-mtlasso prune`.
        calibration: The same data as batches, for the methods that are called from Python.
        example: The batch of one sample on which files are timed.
        score: Returns each test sample's score, from 0 to 1.
        loss: A loss that needs only the model's outputs, for Taylor's criterion.
        fixed_layers: The layers whose widths a stock pruner must be told to keep.
        heads: The number of attention heads in each query, key and value layer.
    """

    model: nn.Module
    arguments: list[str]
    calibration: list[Batch]
    example: Batch
    score: Callable[[Run], Tensor]
    loss: Callable[[Any], Tensor]
    fixed_layers: list[nn.Module]
    heads: dict[nn.Module, int] = field(default_factory=dict)

    @property
    def dynamic_shapes(self) -> Any:
        """The axes besides the batch that an exported file must leave open."""
        return {name: {1: "length"} for name in self.example} if self.heads else None


def sentiment(data: Path, work: Path) -> Case:
    """Return DistilBERT for SST-2, which sees the training sentences without their labels."""
    train, test = (
        [line.rsplit("\t", 1) for line in path.read_text("utf-8").splitlines()]
        for path in (data / "sst2" / "train.tsv", data / "sst2" / "dev.tsv")
    )
    texts = [text for text, _ in train]
    (file := work / "sentences.txt").write_text("\n".join(texts), "utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT_MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT_MODEL)
    test.sort(key=lambda row: len(row[0]))
    batches = tokenize(tokenizer, [[text] for text, _ in test])
    score = score_classes(batches, torch.tensor([int(label) for _, label in test]))
    calibration = tokenize(tokenizer, [[text] for text in texts])
    arguments = [SENTIMENT_MODEL, "--data", str(file)]
    return text_case(model, arguments, calibration, score, lambda y: own_class_loss(y.logits))


def answers(data: Path, work: Path) -> Case:
    """Return DistilBERT for SQuAD. It sees half of XQuAD's articles, and is scored on the rest."""
    articles = json.loads((data / "xquad.en.json").read_text("utf-8"))["data"]
    seen, test = (list_questions(articles[first::2]) for first in (0, 1))
    rows = (json.dumps({"question": question, "context": text}) for question, text, _ in seen)
    (file := work / "questions.jsonl").write_text("\n".join(rows))
    tokenizer = transformers.AutoTokenizer.from_pretrained(ANSWERS_MODEL)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(ANSWERS_MODEL)
    batches = tokenize(tokenizer, [row[:2] for row in test])
    wanted = [tokenizer.encode(answer, add_special_tokens=False) for *_, answer in test]

    def score(run: Run) -> Tensor:
        found = [
            find_answer(*sample, tokenizer.sep_token_id)
            for batch in batches
            for sample in zip(batch["input_ids"], *run(batch), strict=True)
        ]
        return torch.tensor(list(map(overlap_f1, found, wanted)))

    def loss(output: Any) -> Tensor:
        return own_class_loss(output.start_logits) + own_class_loss(output.end_logits)

    calibration = tokenize(tokenizer, [row[:2] for row in seen])
    arguments = [ANSWERS_MODEL, "--data", str(file)]
    return text_case(model, arguments, calibration, score, loss)


def flowers(data: Path, work: Path) -> Case:
    """Return a ResNet-18 that has been fine-tuned on the photos that it is then pruned on."""
    folder, photos = work / "flower-model", ImageFolder(data / "flower_photos")
    classes = len(photos.classes)
    if not (folder / "model.safetensors").exists():
        settings = {"input_size": (3, 160, 160), "crop_pct": 1.0}
        model = timm.create_model(
            IMAGE_MODEL, pretrained=True, num_classes=classes, pretrained_cfg_overlay=settings
        )
        fine_tune(model, *read_images(model, photos, divide_images(photos)[0]))
        config = {"architecture": "resnet18", "num_classes": classes}
        folder.mkdir(exist_ok=True)
        config["pretrained_cfg"] = model.pretrained_cfg | {"num_classes": classes}
        (folder / "config.json").write_text(json.dumps(config))
        save_file(model.state_dict(), folder / "model.safetensors")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return image_case(model, f"timm:{folder}", photos, torch.arange(classes), work)


def imagenet(data: Path, work: Path) -> Case:
    """Return ResNet-18 for all of ImageNet. The photos' folders are named by WordNet id."""
    photos, names = ImageFolder(data / "imagenet"), timm.data.ImageNetInfo().label_names()
    outputs = torch.tensor([names.index(name) for name in photos.classes])
    model = timm.create_model(IMAGE_MODEL, pretrained=True)
    return image_case(model, f"timm:{IMAGE_MODEL}", photos, outputs, work)


def embeddings(_: Path, work: Path) -> Case:
    """Return MiniLM, with sentences from the language reference that comes with Python."""
    prose = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"[A-Z][a-z][^.=|*]{30,160}\.", prose)))
    random.Random(0).shuffle(sentences)
    test, seen = sentences[:500], sentences[500:]
    (file := work / "reference.txt").write_text("\n".join(seen), "utf-8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDING_MODEL)
    encoder = transformers.AutoModel.from_pretrained(EMBEDDING_MODEL, add_pooling_layer=False)
    calibration, batches = (tokenize(tokenizer, [[x] for x in part]) for part in (seen, test))
    return embedding_case(encoder, [EMBEDDING_MODEL, "--data", str(file)], calibration, batches)


class MeanPooled(nn.Module):
    """A text encoder whose embedding is the normalised mean of its tokens' states."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        states = self.encoder(input_ids, attention_mask, token_type_ids).last_hidden_state
        return F.normalize((states * attention_mask[..., None]).sum(1))


def embedding_case(
    encoder: nn.Module, arguments: list[str], calibration: list[Batch], test: list[Batch]
) -> Case:
    """Return a case whose score is the share of each text's ten nearest neighbours that is kept."""
    model = MeanPooled(encoder).eval()

    @torch.no_grad()
    def find_neighbours(run: Run) -> Tensor:
        vectors = torch.cat([run(batch)[0] for batch in test])
        return (vectors @ vectors.T).fill_diagonal_(-torch.inf).topk(10).indices

    def score(run: Run) -> Tensor:
        return (find_neighbours(run)[:, :, None] == wanted[:, None]).any(2).double().mean(1)

    def loss(vectors: Tensor) -> Tensor:
        """Return how hard each text is to tell from the others in its batch."""
        return F.cross_entropy(5 * vectors @ vectors.T, torch.arange(len(vectors)))

    wanted = find_neighbours(lambda batch: [model(**batch)])
    return text_case(model, arguments, calibration, score, loss)


def text_case(
    model: nn.Module,
    arguments: list[str],
    calibration: list[Batch],
    score: Callable[[Run], Tensor],
    loss: Callable[[Any], Tensor],
) -> Case:
    """Return the case of a BERT-like model, which is timed on one text of median length."""
    config = getattr(model, "encoder", model).config
    narrowed = re.compile(r"\.(query|key|value|[qkv]_lin|intermediate\.dense|lin1)$")
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Embedding)}
    fixed = [layer for name, layer in layers.items() if not narrowed.search(name)]
    attention = [x for n, x in layers.items() if narrowed.search(n) and "attention" in n]
    heads = dict.fromkeys(attention, config.num_attention_heads)
    example = {name: ids[:1] for name, ids in calibration[len(calibration) // 2].items()}
    return Case(model.eval(), arguments, calibration, example, score, loss, fixed, heads)


def image_case(model: Any, name: str, photos: ImageFolder, outputs: Tensor, work: Path) -> Case:
    """Return the case of a timm classifier. `outputs` has its class for each folder of `photos`."""
    seen, test = divide_images(photos)
    (folder := work / "photos").mkdir(exist_ok=True)
    for index in seen:
        path = Path(photos.samples[index][0])
        shutil.copyfile(path, folder / f"{index}{path.suffix}")
    calibration = [{"x": x} for x in read_images(model, photos, seen)[0].split(BATCH_SIZE)]
    images, labels = read_images(model, photos, test)
    score = score_classes([{"x": x} for x in images.split(BATCH_SIZE)], outputs[labels])
    arguments, head = [name, "--data", str(folder)], [model.get_classifier()]
    return Case(
        model.eval(), arguments, calibration, {"x": images[:1]}, score, own_class_loss, head
    )


def divide_images(photos: ImageFolder) -> tuple[list[int], list[int]]:
    """Return the indices of the photos that the methods see, and of those that give the score."""
    drawn = random.Random(0).sample(range(len(photos)), min(len(photos), MAX_IMAGES))
    return drawn[: len(drawn) // 2], drawn[len(drawn) // 2 :]


def read_images(model: nn.Module, photos: ImageFolder, indices: list[int]) -> tuple[Tensor, Tensor]:
    """Return some photos as `model` takes them, and the index of each one's folder."""
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([prepare(photos[index][0]) for index in indices])
    return images, torch.tensor(photos.targets)[indices]


def fine_tune(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    """Train all of `model` on the labelled images, which are flipped at random."""
    torch.manual_seed(0)
    orders = (torch.randperm(len(images)) for _ in range(FINE_TUNING_EPOCHS))
    batches = [batch for order in orders for batch in order.split(BATCH_SIZE)]
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(batches))
    for batch in batches:
        x = images[batch].where(torch.rand(len(batch), 1, 1, 1) < 0.5, images[batch].flip(3))
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels[batch]).backward()
        optimizer.step()
        schedule.step()


def tokenize(tokenizer: Any, samples: list[Any]) -> list[Batch]:
    """Return batches of samples that are one or two texts each, from the shortest sample up."""
    samples = sorted(samples, key=lambda texts: len(texts[-1]))
    parts = (samples[i : i + BATCH_SIZE] for i in range(0, len(samples), BATCH_SIZE))
    has_types = "distilbert" not in tokenizer.name_or_path
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": has_types}
    return [dict(tokenizer(*map(list, zip(*part, strict=True)), **options)) for part in parts]


def score_classes(batches: list[Batch], labels: Tensor) -> Callable[[Run], Tensor]:
    """Return a function that gives 1 for each sample that a model gets right, and otherwise 0."""
    return lambda run: (torch.cat([run(x)[0] for x in batches]).argmax(1) == labels).double()


def own_class_loss(logits: Tensor) -> Tensor:
    """Return the cross-entropy with the model's own answers, which stand in for labels."""
    return F.cross_entropy(logits, logits.argmax(1))


def list_questions(articles: list[Any]) -> list[tuple[str, str, str]]:
    """Return each question of SQuAD's format with its context and answer, by context length."""
    rows = [
        (item["question"], paragraph["context"], item["answers"][0]["text"])
        for article in articles
        for paragraph in article["paragraphs"]
        for item in paragraph["qas"]
    ]
    short = [row for row in rows if len(row[1]) < MAX_CONTEXT_CHARACTERS]
    return sorted(short, key=lambda row: len(row[1]))


def find_answer(ids: Tensor, start: Tensor, end: Tensor, separator: int) -> list[int]:
    """Return the tokens of the span in the context whose start and end have the highest scores."""
    first, stop = (ids == separator).nonzero()[:, 0].tolist()
    spans = torch.triu_indices(stop, stop)
    spans = spans[:, (spans[0] > first) & (spans[1] - spans[0] < MAX_ANSWER_TOKENS)]
    left, right = spans[:, (start[spans[0]] + end[spans[1]]).argmax()]
    return ids[left : right + 1].tolist()


def overlap_f1(found: list[int], wanted: list[int]) -> float:
    """Return the F1 between two answers, each taken as a bag of tokens."""
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted))


CASES: dict[str, Callable[[Path, Path], Case]] = {
    "sentiment": sentiment,
    "answers": answers,
    "flowers": flowers,
    "imagenet": imagenet,
    "embeddings": embeddings,
}
