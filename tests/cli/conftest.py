"""Tiny local models and data, and the command in this process."""

import json
import random

import numpy as np
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_model
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.networks import digits, trained_mlp
from tp_mtlasso.cli.main import main

WORDS = [a + b for a in "bdfghk" for b in "aeiou"]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0, "eos_token_id": 1}


@pytest.fixture
def command():
    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


@pytest.fixture
def digit_net(files):
    """The arguments that name a trained classifier of digits, and its data."""
    factory = "tests.networks:untrained_digit_mlp"
    return factory, "--weights", files / "mlp.safetensors", "--data", files / "digits.npy"


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("files"), random.Random(0)
    torch.manual_seed(0)
    lines = (" ".join(draw.choices(WORDS, k=draw.randint(3, 9))) for _ in range(200))
    (folder / "text.txt").write_text("\n".join(lines))
    words = Tokenizer(
        models.WordLevel({w: i for i, w in enumerate(["<pad>", "<unk>", *WORDS])}, "<unk>")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    llama = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=2))
    for name, model in (("llama", llama), ("sentences", hf.BertModel(hf.BertConfig(**SIZES)))):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    _add_pooling(folder / "sentences")
    hf.ViTForImageClassification(
        hf.ViTConfig(**SIZES, image_size=16, patch_size=8)
    ).save_pretrained(folder / "vit")
    hf.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder / "vit")
    (folder / "photos").mkdir()
    for number, pixels in enumerate(torch.randint(256, (24, 4, 4, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).resize((20, 24)).save(folder / f"photos/{number}.png")
    np.save(folder / "digits.npy", digits()[0].double().numpy())
    save_model(trained_mlp(), folder / "mlp.safetensors")
    return folder


def _add_pooling(folder):
    stages = (("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize"))
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(stages)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
