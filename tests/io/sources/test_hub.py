"""A file that cannot be fetched is not taken for one that is absent. The Hub is switched off."""

import shutil
from unittest.mock import Mock

import huggingface_hub
import pytest

import tp_mtlasso as mtl
from tp_mtlasso.io.sources.folder import open_source
from tp_mtlasso.io.sources.hub import fetch_model_file

NAME, COMMIT = "someone/embedder", "0" * 40


@pytest.fixture
def cached(embedder, tmp_path, monkeypatch):
    """The repository's folder in an offline cache that holds all of its files."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--someone--embedder"
    shutil.copytree(embedder, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    return repository


def test_a_model_whose_modules_are_unknown_is_not_loaded_as_a_bare_encoder(cached):
    (cached / "snapshots" / COMMIT / "modules.json").unlink()
    with pytest.raises(mtl.FileError, match=rf"modules\.json.*{COMMIT}"):
        open_source(NAME, None, None, trusted=False)


def test_a_model_whose_prompts_are_unknown_is_not_loaded_without_them(cached):
    with pytest.raises(mtl.FileError, match=r"config_sentence_transformers\.json"):
        open_source(NAME, None, None, trusted=False)


def test_the_cache_answers_for_the_files_that_it_has_or_knows_to_be_absent(cached):
    (cached / ".no_exist" / COMMIT).mkdir(parents=True)
    (cached / ".no_exist" / COMMIT / "absent.json").touch()
    assert fetch_model_file(NAME, "absent.json") is None
    assert fetch_model_file(NAME, "modules.json").is_file()


def test_a_mirror_says_that_a_file_is_absent_only_by_a_404(cached, monkeypatch):
    errors, response = huggingface_hub.errors, Mock(status_code=404)

    def fail(*_):
        raise errors.LocalEntryNotFoundError("") from errors.HfHubHTTPError("", response=response)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    assert fetch_model_file(NAME, "other.json") is None
    response.status_code = 502
    with pytest.raises(mtl.FileError, match=r"other\.json"):
        fetch_model_file(NAME, "other.json")


def test_an_error_of_the_hub_is_reported(monkeypatch):
    def fail(*_):
        raise OSError("503 Service Unavailable")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(mtl.FileError, match=r"modules\.json.*503"):
        fetch_model_file(NAME, "modules.json")
