"""Importing the optional dependencies, which only some users need."""

import importlib
from typing import Any

from tp_mtlasso.errors import MissingPackageError


def import_optional(module: str, extra: str) -> Any:
    """Import and return the optional dependency called `module`.

    Raises:
        MissingPackageError: If the import fails. The message tells the user to install this
            package's extra called `extra`.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(
            f"This needs {module.partition('.')[0]} ({error}). Install it with "
            f"`pip install 'tp-mtlasso[{extra}]'`."
        ) from error
