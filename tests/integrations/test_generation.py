"""A pruned language model converts for the generation runtimes, and writes PyTorch's text there."""

import os
from pathlib import Path

import pytest
import transformers as hf

import tp_mtlasso as mtl
from integrations import generation

pytestmark = [pytest.mark.ecosystem, pytest.mark.download]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The first layers of SmolLM2, with fewer heads and narrower feed-forward layers."""
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("slim")
    model = hf.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2, dtype="float32")
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(Path(generation.__file__).read_text(), return_tensors="pt").input_ids
    x = ids[0, :1024].view(-1, 32)
    cuts = {"pruning_ratio": 0.3, "prune_num_heads": True, "stock": True}
    with pytest.warns(mtl.MTLassoWarning):  # So little data damages the model.
        mtl.MultiTaskLassoPruner(model, x[:1], calibration=x, **cuts).step()
    assert model.config.num_attention_heads < 9 and model.config.intermediate_size == 1024
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def test_onnx_runtime_genai_writes_the_same_text(folder, capsys):
    pytest.importorskip("onnxruntime_genai")
    generation.main([str(folder)])
    assert "the same text as in PyTorch" in capsys.readouterr().out


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP names no checkout")
def test_llama_cpp_writes_the_same_text(folder, capsys):
    generation.main([str(folder), "--llama-cpp", os.environ["LLAMA_CPP"]])
    assert "the same text as in PyTorch" in capsys.readouterr().out
