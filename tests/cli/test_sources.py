"""What the command feeds each kind of model, and what it saves with it."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_model
from tokenizers import Tokenizer

import tp_mtlasso as mtl
from tests.cli.conftest import SIZES, WORDS
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.folder import open_source

QUICK = "--ratio", 0.25, "--no-recover", "--fail-on", "never"
VOCABULARY = {w: i for i, w in enumerate(["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]", *WORDS])}
TEXT = SIZES | {"vocab_size": len(VOCABULARY)}
PAIRS = ["ba de", "fi go hu ka", "be"], ["di fo gu ha ke bo", "da", "ki ko ku"]


def save(model, folder):
    model.eval().save_pretrained(folder)
    hf.BertTokenizer(vocab=VOCABULARY).save_pretrained(folder)
    return folder


def read(folder, data, count=24):
    source = open_source(str(folder), None, None, trusted=False)
    return source, [e.sample for e in source.inputs.read(DataRequest(data, count, length=12))]


def in_onnx(folder, inputs):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return torch.tensor(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


@pytest.fixture
def ranker(tmp_path):
    torch.manual_seed(0)
    config = hf.BertConfig(**TEXT | {"num_hidden_layers": 1}, num_labels=1)
    return save(hf.BertForSequenceClassification(config), tmp_path / "ranker")


@pytest.mark.slow
def test_a_rankers_file_scores_pairs_and_one_without_segments_fails(
    command, ranker, files, tmp_path
):
    texts = (files / "text.txt").read_text().splitlines()
    rows = map(",".join, zip(texts[:16] * 4, texts[-64:], strict=True))
    (tmp_path / "pairs.csv").write_text("\n".join(["query,passage", *rows]))
    data, out = ("--data", tmp_path / "pairs.csv"), tmp_path / "slim"
    assert "is verified" in command("prune", ranker, *data, *QUICK, "-o", out)
    pairs = dict(hf.AutoTokenizer.from_pretrained(out)(*PAIRS, padding=True, return_tensors="pt"))
    slim = mtl.load_pretrained(out)
    torch.testing.assert_close(in_onnx(out, pairs), slim(**pairs).logits)
    del pairs["token_type_ids"]
    shapes = {name: {1: "length"} for name in pairs}
    mtl.export_onnx(slim, pairs, out / "model.onnx", dynamic_shapes=shapes)
    assert "does not take token_type_ids" in command("verify", out, *data, code=1)


def test_a_sentence_model_takes_segments_but_needs_none(files, tmp_path):
    shutil.copytree(files / "sentences", folder := tmp_path / "sentences")
    source, samples = read(
        save(encoder := hf.BertModel(hf.BertConfig(**TEXT)), folder), files / "text.txt"
    )
    assert not any(sample["token_type_ids"].any() for sample in samples)
    pair = source.inputs.vary(source.inputs.batch(samples))[-2]
    assert pair["token_type_ids"].any()
    for inputs in (pair, {name: pair[name] for name in ("input_ids", "attention_mask")}):
        expected = torch.nn.functional.normalize(encoder(**inputs).last_hidden_state.mean(1))
        torch.testing.assert_close(source.model(**inputs), expected)


def test_a_model_gets_no_input_that_it_does_not_read(files, tmp_path):
    config = hf.DistilBertConfig(vocab_size=35, dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    _, samples = read(save(hf.DistilBertModel(config), tmp_path), files / "text.txt")
    assert list(samples[0]) == ["input_ids", "attention_mask"]


def test_token_ids_in_an_array_get_the_tokenizers_other_inputs(ranker, tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(5, 35).reshape(10, 3))
    _, samples = read(ranker, tmp_path / "ids.npy")
    assert list(samples[0]) == ["input_ids", "attention_mask", "token_type_ids"]


def test_a_language_model_is_checked_on_batches_in_which_its_mask_matters(files):
    source, samples = read(files / "llama", files / "text.txt", 8)
    batch = source.inputs.vary(source.inputs.batch(samples))[1]
    masked, unmasked = source.model(**batch).logits, source.model(batch["input_ids"]).logits
    assert (masked - unmasked)[:, -1].abs().max() > 0.01


@pytest.fixture
def detector(tmp_path):
    """The folders of a model, and of photos of two shapes."""
    torch.manual_seed(0)
    backbone = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], out_indices=[1])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.DetrConfig(
        backbone_config=backbone, d_model=8, num_queries=3, init_std=0.3, **sizes
    )
    hf.DetrForObjectDetection(config).save_pretrained(dense := tmp_path / "dense")
    processor = hf.DetrImageProcessor(size={"shortest_edge": 16, "longest_edge": 32})
    processor.save_pretrained(dense)
    (photos := tmp_path / "photos").mkdir()
    for number, pixels in enumerate(torch.randint(256, (16, 4, 4, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).resize((16, 20 + number % 2 * 8)).save(
            photos / f"{number}.png"
        )
    return dense, photos


def test_a_detector_is_checked_on_masked_images(detector):
    source, samples = read(*detector)
    mask = source.inputs.vary(samples)[-1]["pixel_mask"]
    assert mask.float().mean((1, 2)).tolist() == [1, 0.5, 0.5]
    assert source.inputs.dynamic_axes(samples[0]).keys() == {"pixel_values", "pixel_mask"}


@pytest.mark.slow
def test_a_detectors_file_takes_masked_images_of_any_size(command, detector, tmp_path):
    (dense, photos), out = detector, tmp_path / "slim"
    assert "is verified" in command("prune", dense, "--data", photos, *QUICK, "-o", out)
    processor = hf.AutoImageProcessor.from_pretrained(out)
    image = Image.open(photos / "0.png")
    inputs = dict(processor([image, image.resize((30, 16))], return_tensors="pt"))
    expected = mtl.load_pretrained(out)(**inputs).logits
    torch.testing.assert_close(in_onnx(out, inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("limit", [None, 40])
def test_a_tokenizer_is_saved_with_its_own_truncation_and_padding(limit, ranker, files, tmp_path):
    if limit:
        (own := Tokenizer.from_file(str(ranker / "tokenizer.json"))).enable_truncation(limit)
        own.enable_padding(length=limit)
        own.save(str(ranker / "tokenizer.json"))
    source, samples = read(ranker, files / "text.txt")
    source.inputs.vary(source.inputs.batch(samples))
    source.save(tmp_path / "slim")
    saved = Tokenizer.from_file(str(tmp_path / "slim/tokenizer.json"))
    assert [len(saved.encode("ba " * n)) for n in (1, 100)] == [limit or 3, limit or 102]


def test_timms_model_args_survive_being_pruned_twice(command, files, tmp_path, monkeypatch):
    monkeypatch.setattr("tp_mtlasso.api.delivery.Delivery._export", lambda _: None)
    monkeypatch.setattr("tp_mtlasso.api.delivery.Delivery._check_export", lambda _: None)
    arguments = {"depth": 1, "img_size": 32}
    model = timm.create_model("test_vit", num_classes=5, **arguments)
    config = {"architecture": "test_vit", "num_classes": 5, "model_args": arguments}
    config["pretrained_cfg"] = model.pretrained_cfg | {"input_size": (3, 32, 32)}
    (dense := tmp_path / "dense").mkdir()
    (dense / "config.json").write_text(json.dumps(config))
    save_model(model, dense / "model.safetensors")
    for name, out in ((f"timm:{dense}", "once"), (tmp_path / "once", "twice")):
        command("prune", name, "--data", files / "photos", *QUICK, "-o", tmp_path / out)
    slim = mtl.load_pretrained(tmp_path / "twice")
    assert len(slim.blocks) == 1 and slim(torch.ones(1, 3, 32, 32)).shape == (1, 5)


def t5_config():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return hf.T5Config(vocab_size=35, decoder_start_token_id=0, initializer_factor=4.0, **sizes)


def test_a_decoder_reads_the_start_token_and_the_dense_models_own_output(files, tmp_path):
    torch.manual_seed(0)
    dense = hf.T5ForConditionalGeneration(t5_config())
    source, samples = read(save(dense, tmp_path), files / "text.txt", 8)
    for sample in samples:
        text = dense.generate(sample["input_ids"], max_new_tokens=12)
        assert sample["decoder_input_ids"].equal(text[:, :-1]) and text[0, 0] == 0
    (batch,) = source.inputs.batch(samples)
    assert batch["decoder_attention_mask"].sum() == sum(
        s["decoder_input_ids"].numel() for s in samples
    )


def test_an_encoder_decoder_that_classifies_makes_its_own_decoder_inputs(files, tmp_path):
    _, samples = read(
        save(hf.T5ForSequenceClassification(t5_config()), tmp_path), files / "text.txt"
    )
    assert list(samples[0]) == ["input_ids", "attention_mask"]
    _, samples = read(save(hf.T5Model(t5_config()), tmp_path), files / "text.txt")
    assert samples[0]["decoder_input_ids"][0].tolist() == [0, *samples[0]["input_ids"][0, :-1]]
