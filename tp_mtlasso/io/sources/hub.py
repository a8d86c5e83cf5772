"""Access to single files of a model, in a folder or on the Hugging Face Hub."""

from pathlib import Path

from tp_mtlasso.utils.extras import import_optional


def fetch_model_file(model: str, name: str) -> Path | None:
    """Return the local path of the file `name` of a model, or None if it cannot be had.

    `model` is a folder, or a repository on the Hub, from which the file is then downloaded.
    """
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    hub = import_optional("huggingface_hub", "transformers")
    try:
        return Path(hub.hf_hub_download(model, name))
    except (OSError, ValueError, hub.errors.EntryNotFoundError):
        return None
