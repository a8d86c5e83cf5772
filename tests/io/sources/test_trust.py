"""Nothing that someone else's model names is fetched, unpickled or run. The Hub is a mock."""

import json
import pickle
import shutil
import socket
from unittest.mock import Mock

import huggingface_hub
import pytest
import timm
import torch
import transformers as hf
from safetensors.torch import save_model

import tp_mtlasso as mtl
from tests.io.sources.conftest import update_json
from tp_mtlasso.io.sources.folder import open_source

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def attempts(monkeypatch):
    """Refuses every connection and every pickle, and fails the test that tried one."""
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise RuntimeError("This test allows no connection and no pickle.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(torch, "load", refuse)
    monkeypatch.setattr(pickle, "load", refuse)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", refuse)
    yield
    assert not tried


@pytest.fixture
def bert(tmp_path):
    model = hf.BertModel(hf.BertConfig(**SIZES, num_attention_heads=2)).eval()
    model.save_pretrained(tmp_path / "bert")
    torch.save(model.state_dict(), tmp_path / "bert/pytorch_model.bin")
    return tmp_path / "bert"


def load(name):
    return open_source(str(name), None, None, trusted=False).model


def test_a_hub_model_without_safetensors_is_refused_and_not_converted(bert, monkeypatch):
    def find(_, name, *__, **___):
        return str(bert / name) if (bert / name).exists() else None

    def download(repository, name):
        if (path := find(repository, name)) is None:
            raise huggingface_hub.errors.RemoteEntryNotFoundError(name, response=Mock())
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for module in ("configuration_utils", "modeling_utils", "utils.peft_utils"):
        monkeypatch.setattr(f"transformers.{module}.cached_file", find)
    for module in ("configuration_utils", "modeling_utils", "models.auto.configuration_auto"):
        monkeypatch.setattr(
            f"transformers.{module}.resolve_revision", lambda *_, **__: None, raising=False
        )
    assert isinstance(load("someone/bert"), hf.BertModel)
    (bert / "model.safetensors").unlink()
    with pytest.raises(mtl.FileError, match=r"No safetensors.*save_pretrained"):
        load("someone/bert")


def test_shards_load_if_they_are_safetensors_and_are_refused_if_not(bert, tmp_path):
    (dense := load(bert)).save_pretrained(folder := tmp_path / "shards", max_shard_size="2KB")
    torch.testing.assert_close(load(folder).state_dict(), dense.state_dict())
    shutil.copy(bert / "pytorch_model.bin", folder)
    weights = dict.fromkeys(dense.state_dict(), "pytorch_model.bin")
    update_json(folder / "model.safetensors.index.json", weight_map=weights)
    with pytest.raises(mtl.FileError, match="No safetensors"):
        load(folder)


def test_a_pickle_that_the_configuration_or_an_adapter_names_is_refused(bert):
    shutil.copy(bert / "pytorch_model.bin", bert / "adapter_model.bin")
    update_json(bert / "config.json", transformers_weights="adapter_model.bin")
    with pytest.raises(mtl.FileError, match="No safetensors"):
        load(bert)
    (bert / "adapter_config.json").write_text('{"base_model_name_or_path": "someone/else"}')
    with pytest.raises(mtl.FileError, match="merge_and_unload"):
        load(bert)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
@pytest.mark.parametrize("kernel", ["kernels-community/attention", "flash_attention_2"])
def test_an_attention_kernel_on_the_hub_gives_way_to_the_built_in_one(bert, key, kernel):
    expected = load(bert)(ids := torch.arange(8)[None])[0]
    update_json(bert / "config.json", **{key: kernel})
    assert load(bert)(ids)[0].equal(expected)


def test_a_folders_own_generate_is_not_imported(tmp_path):
    config = hf.LlamaConfig(**SIZES, num_attention_heads=2)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    (tmp_path / "custom_generate").mkdir()
    (tmp_path / "custom_generate/generate.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    load(tmp_path).generate(torch.arange(3, 6)[None], max_new_tokens=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "detr", "backbone": "someone/else", "use_timm_backbone": False},
        {"model_type": "detr", "backbone_config": {"backbone": "hf-hub:someone/else"}},
        {"model_type": "timm_wrapper", "architecture": "local-dir:elsewhere"},
        {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "pytorch_model.bin"}},
        {"quantization_config": {"quant_method": "mxfp4"}},
    ],
)
def test_a_configuration_that_names_other_files_needs_trust(bert, settings):
    update_json(bert / "config.json", **settings)
    with pytest.raises(mtl.FileError, match="--trust-remote-code"):
        load(bert)


@pytest.mark.parametrize(
    "arguments",
    [
        {"name": "hf-hub:someone/else"},
        {"name": "HF_HUB:someone/else"},
        {"name": "local-dir:elsewhere"},
        {"name": "test_resnet", "pretrained_cfg_overlay": {"file": "weights.bin"}},
    ],
)
def test_a_pruned_timm_folder_cannot_name_another_model(arguments, tmp_path):
    manifest = {"version": 1, "source": "timm", "arguments": arguments}
    (tmp_path / "tp_mtlasso.json").write_text(json.dumps(manifest))
    with pytest.raises(mtl.FileError, match=r"not a timm architecture|open other files"):
        mtl.load_pretrained(tmp_path)


def test_a_timm_folder_is_read_from_its_own_safetensors_alone(tmp_path):
    save_model(dense := timm.create_model("test_resnet"), tmp_path / "model.safetensors")
    torch.save({}, other := tmp_path / "other.bin")
    stated = dense.pretrained_cfg | {"file": str(other), "url": other.as_uri()}
    config = {"architecture": "test_resnet", "pretrained_cfg": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(load(f"timm:{tmp_path}").state_dict(), dense.state_dict())
    update_json(tmp_path / "config.json", model_args={"checkpoint_path": str(other)})
    with pytest.raises(mtl.FileError, match="checkpoint_path"):
        load(f"timm:{tmp_path}")


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_sentence_model_loads_with_no_connection_and_no_kernel(embedder, key, monkeypatch):
    monkeypatch.chdir(embedder.parent)  # A relative path looks like a name on the Hub.
    expected = load(embedder.name)(ids := torch.arange(8)[None])
    update_json(embedder / "config.json", **{key: "kernels-community/attention"})
    assert load(embedder.name)(ids).equal(expected)


@pytest.mark.parametrize("stage", ["", "2_Dense"])
def test_a_sentence_models_pickle_is_refused(embedder, stage):
    (embedder / stage / "model.safetensors").rename(embedder / stage / "pytorch_model.bin")
    with pytest.raises(mtl.FileError, match="No safetensors"):
        load(embedder)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"type": "own.Normalize"}, "--trust-remote-code"),
        ({"type": "sentence_transformers.models.Router"}, "Router module"),
        ({"type": "sentence_transformers.models.Transformer"}, "Transformer module"),
        ({"path": "../elsewhere"}, "not a subfolder"),
    ],
)
def test_a_list_of_modules_cannot_name_code_or_another_folder(embedder, entry, message):
    (embedder / "own.py").write_text(f"open({str(embedder / 'ran')!r}, 'w')")
    *modules, last = json.loads((embedder / "modules.json").read_text())
    (embedder / "modules.json").write_text(json.dumps([*modules, last | entry]))
    with pytest.raises(mtl.FileError, match=message):
        load(embedder)
    assert not (embedder / "ran").exists()


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("2_Dense/config.json", {"activation_function": "own.Activation"}),
        ("config_sentence_transformers.json", {"activation_fn": "torch.seed"}),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.seed"}}),
        ("config.json", {"sbert_ce_default_activation_function": "torch.seed"}),
        ("sentence_bert_config.json", {"tokenizer_name_or_path": "someone/else"}),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method": "half"}}}),
        ("sentence_bert_config.json", {"config_args": {"transformers_weights": "other.bin"}}),
        ("sentence_xlnet_config.json", {"model_kwargs": {"gguf_file": "other.gguf"}}),
        ("tokenizer_config.json", {"processor_class": "BertModel"}),
        ("processor_config.json", {"audio_tokenizer": {"audio_tokenizer_name_or_path": "a/b"}}),
    ],
)
def test_a_sentence_models_settings_that_name_code_or_files_need_trust(embedder, file, settings):
    update_json(embedder / file, **settings)
    with pytest.raises(mtl.FileError, match="--trust-remote-code"):
        load(embedder)
