"""A model's preprocessing is found wherever transformers finds it, and all of it is saved."""

import pytest
import torch
import transformers as hf

import tp_mtlasso as mtl
from tests.io.sources.conftest import SIZES, VOCABULARY
from tp_mtlasso.io.readers.records import DataRequest
from tp_mtlasso.io.sources.folder import open_source


def load(folder):
    return open_source(str(folder), None, None, trusted=False)


def test_an_image_processor_is_found_among_a_processors_settings(tmp_path):
    config = hf.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8)
    hf.CLIPVisionModelWithProjection(config).save_pretrained(tmp_path)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16, do_normalize=False)
    hf.CLIPProcessor(images, hf.CLIPTokenizer()).save_pretrained(tmp_path)
    assert not (tmp_path / "preprocessor_config.json").exists()
    pixels = load(tmp_path).inputs.example()["pixel_values"]
    assert pixels.shape == (1, 3, 16, 16) and pixels.min() >= 0


def test_a_tokenizer_may_be_a_vocabulary_alone_but_not_settings_alone(tmp_path):
    hf.BertModel(hf.BertConfig(**SIZES)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    (tmp_path / "texts.txt").write_text("ba be")
    (example,) = load(tmp_path).inputs.read(DataRequest(tmp_path / "texts.txt"))
    assert example.sample["input_ids"].tolist() == [[2, 5, 6, 3]]
    (tmp_path / "vocab.txt").unlink()
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    with pytest.raises(mtl.FileError, match="no vocabulary"):
        load(tmp_path)


def test_a_model_that_reads_text_in_images_is_saved_with_its_tokenizer(tmp_path):
    encoder = hf.ViTConfig(**SIZES, image_size=16, patch_size=8)
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    decoder = hf.TrOCRConfig(vocab_size=35, d_model=16, **sizes)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    hf.VisionEncoderDecoderModel(config).save_pretrained(dense := tmp_path / "dense")
    images = hf.ViTImageProcessor(size={"height": 16, "width": 16})
    hf.TrOCRProcessor(images, hf.BertTokenizer(vocab=VOCABULARY)).save_pretrained(dense)
    load(dense).save(tmp_path / "slim")
    processor = hf.AutoProcessor.from_pretrained(tmp_path / "slim")
    assert processor.batch_decode(torch.tensor([[5, 6]])) == ["ba be"]
    assert processor.image_processor.size["height"] == 16


def test_loading_and_saving_write_no_progress_bars_to_a_log(tmp_path, capsys):
    hf.BertModel(hf.BertConfig(**SIZES)).save_pretrained(tmp_path / "dense")
    was_enabled = hf.logging.is_progress_bar_enabled()
    capsys.readouterr()
    load(tmp_path / "dense").save(tmp_path / "slim")
    assert "%|" not in capsys.readouterr().err
    assert hf.logging.is_progress_bar_enabled() == was_enabled
