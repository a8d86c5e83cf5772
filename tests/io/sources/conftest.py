"""Tiny models as sentence-transformers' earlier releases laid them out."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

WORDS = [a + b for a in "bdfghk" for b in "aeiou"]
VOCABULARY = {w: i for i, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 16, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}


def write_json(path, settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(settings))


def update_json(path, **settings):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | settings)


@pytest.fixture
def embedder(tmp_path):
    """The folder of a cased BERT with mean pooling, a Dense module and a normalisation."""
    hf.BertModel(hf.BertConfig(**SIZES)).save_pretrained(folder := tmp_path / "embedder")
    hf.BertTokenizer(vocab=VOCABULARY, do_lower_case=False).save_pretrained(folder)
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(("Transformer", "Pooling", "Dense", "Normalize"))
    ]
    write_json(folder / "modules.json", modules)
    pooling = {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling/config.json", pooling)
    dense = {"in_features": 16, "out_features": 6, "bias": True}
    dense["activation_function"] = "torch.nn.modules.activation.Tanh"
    write_json(folder / "2_Dense/config.json", dense)
    weights = {"linear.weight": torch.randn(6, 16) / 4, "linear.bias": torch.randn(6) / 4}
    save_file(weights, folder / "2_Dense/model.safetensors")
    return folder
