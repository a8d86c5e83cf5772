"""Access to single files of a model, in a folder or on the Hugging Face Hub."""

import json
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tp_mtlasso.errors import FileError, first_line
from tp_mtlasso.utils.extras import import_optional


def fetch_model_file(model: str, name: str) -> Path | None:
    """Return the local path of the file `name` of a model, or None if the model has no such file.

    `model` is a folder, or a repository on the Hub, from which the file is then downloaded.

    Raises:
        FileError: There is no such model, or it cannot be found out whether it has the file.
    """
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    hub = import_optional("huggingface_hub", "transformers")
    try:
        return Path(hub.hf_hub_download(model, name))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except hub.errors.LocalEntryNotFoundError as error:
        # A mirror answers with a plain 404, which the client takes for a failed connection.
        response = getattr(error.__cause__, "response", None)
        if response is not None and response.status_code == HTTPStatus.NOT_FOUND:
            return None
        # The cache remembers the files that the Hub has said a model lacks.
        if (cached := hub.try_to_load_from_cache(model, name)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        config = hub.try_to_load_from_cache(model, "config.json")
        remedy = "Check the name and the connection."
        if isinstance(config, str):
            remedy = (
                "Connect to the Hub, or, if the cached files are all that the model "
                f"needs, pass their folder as the model: {Path(config).parent}"
            )
        raise FileError(
            f"{model} is not a folder, the Hub cannot be reached, and the cache does not say "
            f"whether the model has a {name}. {remedy}"
        ) from error
    except (OSError, ValueError) as error:
        raise FileError(
            f"Cannot load the model {model}: it is not a folder, and its {name} cannot be fetched "
            f"from the Hub ({first_line(error)}). Check the name and your access to it."
        ) from error


def read_settings(model: str, name: str) -> Any:
    """Return the contents of a model's JSON file `name`, or an empty dict if it has none."""
    if (path := fetch_model_file(model, name)) is None:
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise FileError(f"{path} is damaged ({first_line(error)}).") from error
