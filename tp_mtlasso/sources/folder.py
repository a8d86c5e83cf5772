"""The folder that the command writes, and opening a model by whatever names it."""

import json
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from tp_mtlasso.errors import ArgumentError, FileError, MTLassoWarning, first_line
from tp_mtlasso.export.checkpoint.saving import load_untried, save
from tp_mtlasso.sources.factory import FactorySource
from tp_mtlasso.sources.source import SLIM_WEIGHTS, Source, load_weights
from tp_mtlasso.sources.timm import TimmSource
from tp_mtlasso.sources.transformers import TransformersSource
from tp_mtlasso.utils.files import PathLike, as_path

MANIFEST = "tp_mtlasso.json"
_VERSION = 1
_LOADING = ("pretrained", "checkpoint_path")  # by which timm would open other files


def load_pretrained(folder: PathLike, *, trust_remote_code: bool = False) -> nn.Module:
    """Return the slim model that `tp-mtlasso prune` wrote to `folder`, in eval mode.

    A sentence-transformers model comes with its pooling.

    Args:
        folder: The folder that the command wrote.
        trust_remote_code: Whether to run code that the folder holds or names. A model that was
            pruned as `module:factory` needs this, since that function is called to build it.

    Raises:
        FileError: The folder is damaged, or it names code and `trust_remote_code` is false.
    """
    return reopen(as_path(folder), trusted=trust_remote_code).model


def save_folder(source: Source, pruner: Any, folder: Path) -> str:
    """Returns the name of the call that opens it."""
    described, stock_call = source.save(folder)
    if stock_call is None:
        save(pruner, folder / SLIM_WEIGHTS)
    manifest = {"version": _VERSION, "source": source.kind, "arguments": described}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2), "utf-8")
    return stock_call or "tp_mtlasso.load_pretrained"


def reopen(folder: Path, *, trusted: bool, named: str | None = None) -> Source:
    """Open a folder that `prune` wrote.

    Code that the folder names runs only if it is `trusted`, or if it is the factory that the
    user has `named` themselves.
    """
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, kind, arguments = (manifest[key] for key in ("version", "source", "arguments"))
        arguments = dict(arguments)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FileError(
            f"{folder} is not a folder that `tp-mtlasso prune` wrote ({first_line(error)})."
        ) from error
    if version != _VERSION:
        raise FileError(f"A newer release wrote {folder}, in format {version}: upgrade tp-mtlasso.")
    is_stock = kind == TransformersSource.kind and not (folder / SLIM_WEIGHTS).exists()
    source: Source
    if kind == TransformersSource.kind:
        source = TransformersSource(str(folder), trusted=trusted, weights=is_stock)
    elif kind == TimmSource.kind:
        source = TimmSource(**{k: v for k, v in arguments.items() if k not in _LOADING})
    elif kind == FactorySource.kind and isinstance(name := arguments.get("name"), str):
        # Even an installed module can do harm when it is imported, so no name is safe as such.
        if not trusted and name != named:
            raise FileError(
                f"{folder} names the function {name!r} to build its model, and code that a folder "
                "names runs only if you say so. If you trust it, pass --trust-remote-code, or in "
                "Python trust_remote_code=True."
            )
        source = FactorySource(name, arguments.get("image_size"))
    else:
        raise FileError(f"{folder / MANIFEST} is damaged: it names no known kind of model.")
    if not is_stock:
        load_untried(source.model, folder / SLIM_WEIGHTS, strict=False)
    source.model.eval()
    return source


def names_factory(name: str) -> bool:
    """Return whether a MODEL argument has the form `module:factory`."""
    return ":" in name and not name.startswith("timm:") and not Path(name).exists()


def open_source(
    name: str, weights: Path | None, image_size: int | None, *, trusted: bool
) -> Source:
    source: Source
    is_factory = names_factory(name)
    if image_size is not None and not is_factory:
        raise ArgumentError("--image-size is for module:factory. Other models bring their own.")
    if name.startswith("timm:"):
        source = TimmSource.pretrained(name.removeprefix("timm:"), weights)
    elif is_factory:
        source = FactorySource(name, image_size)
        if weights is not None:
            load_weights(source.model, weights)
        else:
            message = f"With no --weights, the weights are those that {name}() gives the model."
            warnings.warn(message, MTLassoWarning, stacklevel=2)
    elif weights is not None:
        raise ArgumentError("--weights is for module:factory and timm:NAME.")
    elif Path(name, MANIFEST).exists():
        source = reopen(Path(name), trusted=trusted)
    else:
        source = TransformersSource(name, trusted=trusted)
    source.model.eval()
    return source
