"""Folders that earlier releases of the command wrote still open."""

import json
from pathlib import Path

import pytest
import torch

import tp_mtlasso as mtl
from tp_mtlasso.io.sources.folder import open_source, reopen

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("kind", ["factory", "transformers"])
def test_a_folder_of_version_1_gives_the_outputs_that_it_gave_when_written(kind):
    recorded = json.loads((FIXTURES / "folder-1/outputs.json").read_text())[kind]
    model = mtl.load_pretrained(FIXTURES / "folder-1" / kind, trust_remote_code=kind == "factory")
    output = model(torch.tensor(recorded["input"]))
    torch.testing.assert_close(getattr(output, "logits", output), torch.tensor(recorded["output"]))


def test_a_sentence_model_of_version_1_gives_the_embeddings_that_it_gave_when_written():
    recorded = json.loads((FIXTURES / "folder-1/outputs.json").read_text())["sentences"]
    ids = torch.tensor(recorded["input"])
    embeddings = mtl.load_pretrained(FIXTURES / "folder-1/sentences")(ids, (ids > 0).long())
    torch.testing.assert_close(embeddings, torch.tensor(recorded["output"]))


def test_an_earlier_sentence_model_has_a_second_output_only_once_it_is_exported_again():
    folder, batch = FIXTURES / "folder-1/sentences", {"input_ids": torch.tensor([[2, 7, 3]])}
    assert reopen(folder, trusted=False).export_fn is None
    source = open_source(str(folder), None, None, trusted=False)
    assert list(source.export_fn(source.model, batch)) == ["output", "last_hidden_state"]
