"""One file of a model that is a folder, or a name on the Hugging Face Hub."""

from pathlib import Path

from tp_mtlasso.utils.extras import optional


def fetched(model: str, name: str) -> Path | None:
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    hub = optional("huggingface_hub", "transformers")
    try:
        return Path(hub.hf_hub_download(model, name))
    except (OSError, ValueError, hub.errors.EntryNotFoundError):
        return None
