"""Models that sentence-transformers has saved. That library itself is the oracle."""

import copy
import json
import random
import shutil

import onnxruntime
import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch import nn

import tp_mtlasso as mtl
from tests.io.sources.conftest import SIZES, VOCABULARY, WORDS, update_json, write_json
from tp_mtlasso.cli.main import main
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.folder import open_source, reopen, save_folder

TEXTS = ["BA de fi go hu ka", "Be", "ki KO ku"]
PAIRS = [("ba de", "di fo gu ha ke bo"), ("fi go hu ka", "da"), ("be", "ki ko ku")]
PROMPTS = {"query": "ku ku ku ", "document": "do "}


def load(folder):
    return open_source(str(folder), None, None, trusted=False)


def encode(folder, texts=TEXTS):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, convert_to_tensor=True)


def draw_texts(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, 9))) for _ in range(count)]


def read(source, folder, texts, **options):
    (folder / "texts.txt").write_text("\n".join(texts))
    return [e.sample for e in source.inputs.read(DataRequest(folder / "texts.txt", **options))]


def prune(folder, data, out, *options):
    arguments = folder, "--data", data, "-o", out, "--no-recover", "--fail-on", "never", *options
    result = CliRunner().invoke(main, ["prune", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0 and "is verified" in result.output, result.output
    return result.output


def run_onnx(folder, inputs):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    arrays = session.run(
        None, {port.name: inputs[port.name].numpy() for port in session.get_inputs()}
    )
    return {p.name: torch.tensor(x) for p, x in zip(session.get_outputs(), arrays, strict=True)}


def add_settings(folder, **pooling):
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 9, "do_lower_case": True})
    settings = {"prompts": PROMPTS, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", settings)
    write_json(folder / "1_Pooling/config.json", {"embedding_dimension": 16, **pooling})


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("mode", ["cls", "max", "weightedmean", "lasttoken"])
def test_a_model_embeds_the_users_texts_as_the_library_does(
    mode, side, include_prompt, embedder, tmp_path
):
    add_settings(embedder, pooling_mode=mode, include_prompt=include_prompt)
    update_json(embedder / "tokenizer_config.json", padding_side=side)
    source = load(embedder)
    (batch,) = source.inputs.batch(read(source, tmp_path, TEXTS))
    assert batch["input_ids"].shape == (3, 9)
    torch.testing.assert_close(source.model(**batch), encode(embedder, sorted(TEXTS, key=len)))


def test_a_model_without_a_default_prompt_is_fitted_with_each_prompt_and_none(embedder, tmp_path):
    write_json(embedder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    source = load(embedder)
    samples = read(source, tmp_path, [f"ba {text}" for text in draw_texts(40)], length=5)
    assert {source.inputs.describe(sample)[1:3] for sample in samples} == {"ku", "do", "ba"}
    assert {sample["input_ids"].shape[1] for sample in samples} == {5}


def test_embeddings_are_shortened_if_the_settings_say_so(embedder):
    write_json(embedder / "config_sentence_transformers.json", {"truncate_dim": 4})
    inputs = hf.AutoTokenizer.from_pretrained(embedder)(TEXTS, padding=True, return_tensors="pt")
    embeddings = load(embedder).model(**inputs)
    assert embeddings.shape == (3, 4)
    torch.testing.assert_close(embeddings, encode(embedder))


def test_an_encoder_whose_configuration_names_a_masked_language_model_loads(embedder, tmp_path):
    hf.MPNetModel(hf.MPNetConfig(**SIZES)).save_pretrained(embedder)
    update_json(embedder / "config.json", architectures=["MPNetForMaskedLM"])
    source = load(embedder)
    (sample,) = read(source, tmp_path, TEXTS[:1])
    torch.testing.assert_close(source.model(**sample), encode(embedder, TEXTS[:1]))


def test_missing_weights_are_refused_and_not_drawn_at_random(embedder):
    weights = load_file(embedder / "model.safetensors")
    del weights["encoder.layer.0.output.dense.weight"]
    save_file(weights, embedder / "model.safetensors", {"format": "pt"})
    with pytest.raises(mtl.FileError, match=r"no weights for encoder\.layer\.0\.output"):
        load(embedder)


def test_a_copy_of_the_model_runs_its_own_weights(embedder):
    model, ids = load(embedder).model, torch.tensor([[2, 7, 9, 3]])
    before, duplicate = model(ids), copy.deepcopy(model)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    assert duplicate(ids).equal(before) and not model(ids).allclose(before)


@pytest.mark.slow
def test_a_stock_folder_opens_in_the_library_and_its_file_has_both_outputs(embedder, tmp_path):
    add_settings(embedder, pooling_mode="mean", include_prompt=False)
    (data := tmp_path / "texts.txt").write_text("\n".join(draw_texts(96)))
    said = prune(embedder, data, out := tmp_path / "slim", "--ratio", 0.25, "--stock")
    assert "which SentenceTransformer opens" in said and "it/s" not in said
    assert reopen(out, trusted=False).export_fn is not None
    slim = SentenceTransformer(str(out), device="cpu")
    assert slim.transformers_model.config.intermediate_size == 24
    features = slim.preprocess(TEXTS, prompt=PROMPTS["query"])
    assert slim.tokenizer.unk_token_id not in features["input_ids"]
    outputs = run_onnx(out, features)
    assert list(outputs) == ["output", "last_hidden_state"]
    torch.testing.assert_close(outputs["output"], encode(out))
    torch.testing.assert_close(outputs["last_hidden_state"], slim[0](features)["token_embeddings"])


@pytest.mark.parametrize(
    "options",
    [
        {"stock": True, "prune_hidden_size": True, "pruning_ratio": 0.25},
        {"factorize": True, "prune_num_heads": True, "target_macs": 0.4},
    ],
)
def test_a_saved_model_with_a_dense_module_gives_the_pruned_models_embeddings(
    options, embedder, tmp_path
):
    if "stock" in options:  # Llama's configuration can describe a narrower stream, unlike BERT's.
        hf.LlamaModel(hf.LlamaConfig(**SIZES)).save_pretrained(embedder)
    source = load(embedder)
    batches = source.inputs.batch(read(source, tmp_path, draw_texts(128)))
    pruner = mtl.MultiTaskLassoPruner(source.model, batches[0], calibration=batches, **options)
    pruner.step()
    (out := tmp_path / "slim").mkdir()
    loader = save_folder(source, pruner, out)
    inputs = hf.AutoTokenizer.from_pretrained(out)(TEXTS, padding=True, return_tensors="pt")
    expected = source.model(**inputs)
    torch.testing.assert_close(mtl.load_pretrained(out)(**inputs), expected)
    assert (loader == "SentenceTransformer") == ("stock" in options)
    if "stock" in options:
        torch.testing.assert_close(encode(out), expected)
        width = source.model.encoder.config.hidden_size
        assert SentenceTransformer(str(out))[1].get_embedding_dimension() == width < 16


@pytest.mark.slow
def test_a_cross_encoder_keeps_its_activation_and_its_prompt(tmp_path):
    config = hf.BertConfig(**SIZES, num_labels=1)
    hf.BertForSequenceClassification(config).save_pretrained(plain := tmp_path / "plain")
    hf.BertTokenizer(vocab=VOCABULARY).save_pretrained(plain)
    settings = {"activation_fn": nn.Tanh(), "prompts": PROMPTS, "default_prompt_name": "query"}
    CrossEncoder(str(plain), **settings).save(str(tmp_path / "dense"), create_model_card=False)
    rows = zip(draw_texts(24) * 4, draw_texts(96, seed=1), strict=True)
    (data := tmp_path / "pairs.csv").write_text("\n".join(["query,passage", *map(",".join, rows)]))
    said = prune(tmp_path / "dense", data, out := tmp_path / "slim", "--ratio", 0.25, "--stock")
    assert "which CrossEncoder opens" in said and "'ku ku ku " in said
    slim = CrossEncoder(str(out), device="cpu")
    scores = slim.predict(PAIRS, convert_to_tensor=True)[:, None]
    features = slim.preprocess(PAIRS, prompt=PROMPTS["query"])
    outputs = run_onnx(out, features)
    torch.testing.assert_close(outputs["scores"], scores)
    torch.testing.assert_close(outputs["logits"].tanh(), scores)
    model = mtl.load_pretrained(out)
    inputs = {name: x for name, x in features.items() if torch.is_tensor(x)}
    torch.testing.assert_close(model.activation(model(**inputs).logits), scores)


OWN_STAGE = """
from sentence_transformers.base.modules import Module

class Negate(Module):
    def forward(self, features):
        return features | {"sentence_embedding": -features["sentence_embedding"]}

    def save(self, output_path, *args, **kwargs):
        self.save_config(output_path)
"""


def test_a_trusted_models_own_module_runs_and_is_saved(embedder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    expected = -load(embedder).model(ids := torch.tensor([[2, 7, 9, 3]]))
    (embedder / "own.py").write_text(OWN_STAGE)
    modules = json.loads((embedder / "modules.json").read_text())
    modules.append({"idx": 4, "name": "4", "path": "4_Negate", "type": "own.Negate"})
    write_json(embedder / "modules.json", modules)
    source = open_source(str(embedder), None, None, trusted=True)
    (out := tmp_path / "slim").mkdir()
    save_folder(source, None, out)
    shutil.rmtree(embedder)
    torch.testing.assert_close(mtl.load_pretrained(out, trust_remote_code=True)(ids), expected)
    with pytest.raises(mtl.FileError, match=r"own\.Negate.*--trust-remote-code"):
        mtl.load_pretrained(out)
