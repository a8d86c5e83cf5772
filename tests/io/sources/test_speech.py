"""Speech models are inspected without data, and pruned and exported on a folder of recordings."""

import json

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
import transformers as hf
from click.testing import CliRunner

from tp_mtlasso.cli.main import main
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.folder import open_source

LETTERS = {letter: i for i, letter in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|abcdefg"])}


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def prune(dense, recordings, out):
    options = "--ratio", 0.25, "--stock", "--no-recover", "--fail-on", "never", "--length", 6
    assert "is verified" in command("prune", dense, "--data", recordings, *options, "-o", out)


def noise(count):
    return 0.1 * np.random.default_rng(count).standard_normal(count, np.float32)


@pytest.fixture
def recordings(tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    for number in range(16):
        soundfile.write(folder / f"{number}.wav", noise(1600 + 100 * number), 8000)
    return folder


def save_wav2vec2(folder, *, masked):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (20, 8), "conv_stride": (20, 8)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(
        **sizes | convolutions | positions,
        vocab_size=len(LETTERS),
        num_hidden_layers=1,
        feat_extract_norm="layer" if masked else "group",
        initializer_range=0.3,
    )
    hf.Wav2Vec2ForCTC(config).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps(LETTERS))
    extractor = hf.Wav2Vec2FeatureExtractor(return_attention_mask=masked)
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    hf.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture
def whisper(tmp_path):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(
        **sizes | tokens,
        vocab_size=len(LETTERS),
        d_model=16,
        num_mel_bins=8,
        max_source_positions=50,
        max_target_positions=16,
        begin_suppress_tokens=None,
        init_std=0.3,
    )
    hf.WhisperForConditionalGeneration(config).save_pretrained(folder := tmp_path / "whisper")
    return folder


@pytest.mark.parametrize("masked", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.slow
def test_wav2vec2s_file_takes_any_length_and_its_folder_opens_in_a_pipeline(
    masked, recordings, tmp_path
):
    prune(save_wav2vec2(tmp_path / "dense", masked=masked), recordings, out := tmp_path / "slim")
    recogniser = hf.pipeline("automatic-speech-recognition", str(out), device="cpu")
    assert recogniser.model.config.intermediate_size == 24
    assert set(recogniser(noise(9000))["text"]) & set("abcdefg")
    inputs = recogniser.feature_extractor(
        [noise(9000), noise(2000)], sampling_rate=16000, padding=True, return_tensors="pt"
    )
    session = onnxruntime.InferenceSession(out / "model.onnx")
    (logits,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    expected = recogniser.model(**inputs).logits
    torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=0)


def test_recordings_are_resampled_and_kept_within_lengths_that_the_model_can_take(tmp_path):
    (folder := tmp_path / "recordings").mkdir()
    for name, count in (("click", 8), ("word", 4000), ("talk", 8000 * 40)):
        soundfile.write(folder / f"{name}.wav", noise(count), 8000)
    dense = save_wav2vec2(tmp_path / "dense", masked=False)
    inputs = open_source(str(dense), None, None, trusted=False).inputs
    lengths = [e.sample["input_values"].shape[1] for e in inputs.read(DataRequest(folder))]
    assert sorted(lengths) == [1600, 8000, 30 * 16000] and inputs.task == "transcripts"
    assert "intermediate_dense" in command("inspect", dense)


def test_whisper_is_inspected_even_without_its_feature_extractor(whisper):
    assert "fc1" in command("inspect", whisper)


@pytest.mark.slow
def test_whisper_is_pruned_and_saved_with_its_feature_extractor(whisper, recordings, tmp_path):
    hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(whisper)
    prune(whisper, recordings, out := tmp_path / "slim")
    extractor = hf.AutoFeatureExtractor.from_pretrained(out)
    features = extractor([noise(900), noise(5000)], sampling_rate=16000, return_tensors="pt")
    ids = torch.tensor([[1, 5, 6], [1, 7, 4]])
    inputs = {**features, "decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
    slim = hf.WhisperForConditionalGeneration.from_pretrained(out)
    assert slim.config.encoder_ffn_dim == 24
    session = onnxruntime.InferenceSession(out / "model.onnx")
    logits = session.run(["logits"], {name: x.numpy() for name, x in inputs.items()})[0]
    torch.testing.assert_close(torch.tensor(logits), slim(**inputs).logits, atol=1e-4, rtol=0)
