"""Tiny models, tokenizers and files for the tests of the kinds of input."""

import csv
import json
import random

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.inputs.choosing import choose_inputs

WORDS = [a + b for a in "bdfghk" for b in "aeiou"]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = {word: index for index, word in enumerate([*SPECIAL, *WORDS, "##x"])}
CLS, SEP, MASK = 2, 3, 4
SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 16, "intermediate_size": 16}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}


def bert_tokenizer():
    return hf.BertTokenizer(vocab=VOCABULARY)


def causal_tokenizer(*, adds_bos):
    words = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        words.post_processor = processors.TemplateProcessing(
            "[CLS] $A", special_tokens=[("[CLS]", CLS)]
        )
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="[CLS]", pad_token="[PAD]")


def build(kind, tokenizer=None, **settings):
    """Return a model of a transformers class, and its inputs."""
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | settings)).eval()
    return model, choose_inputs(model, model, tokenizer=tokenizer or bert_tokenizer())


def sentences(count, words=6, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=words)) for _ in range(count)]


def write_lines(folder, lines, **options):
    (path := folder / "data.txt").write_text("\n".join(lines))
    return DataRequest(path, **options)


def write_table(folder, table, **options):
    with (path := folder / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(table), *zip(*table.values(), strict=True)])
    return DataRequest(path, **options)


def write_json_lines(folder, rows, **options):
    (path := folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return DataRequest(path, **options)


def rows_of(examples, name="input_ids"):
    return sorted(example.sample[name][0].tolist() for example in examples)


def ids_of(text):
    return [VOCABULARY[word] for word in text.split()]
