"""Opening a model by the command's MODEL argument, and saving and reopening a slim model."""

import json
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from tp_mtlasso.errors import ArgumentError, FileError, MTLassoWarning, first_line
from tp_mtlasso.io.checkpoint.saving import load_untried, save
from tp_mtlasso.io.sources.factory import FactorySource
from tp_mtlasso.io.sources.hub import fetch_model_file
from tp_mtlasso.io.sources.sentences import MODULES, SentenceSource
from tp_mtlasso.io.sources.source import SLIM_WEIGHTS, Source, load_weights
from tp_mtlasso.io.sources.timm import TimmSource
from tp_mtlasso.io.sources.transformers import TransformersSource
from tp_mtlasso.utils.files import PathLike, as_path

MANIFEST = "tp_mtlasso.json"
_VERSION = 1
_TIMM_LOADING_KEYS = ("pretrained", "checkpoint_path")  # These make timm open other files.


def load_pretrained(folder: PathLike, *, trust_remote_code: bool = False) -> nn.Module:
    """Return the slim model that `tp-mtlasso prune` wrote to `folder`, in eval mode.

    A sentence-transformers model takes its tokenizer's output, and returns the embeddings. A
    CrossEncoder returns an output with `logits`, which its `activation` turns into scores.

    Args:
        folder: The folder that the command wrote.
        trust_remote_code: Whether to run code that the folder holds or names. A model that was
            pruned as `module:factory` needs this, since that function is called to build it.

    Returns:
        The slim model, on the CPU.

    Raises:
        FileError: The folder is damaged, or it names code and `trust_remote_code` is false.
        MissingPackageError: The model's library, such as timm or transformers, is not installed.
    """
    return reopen(as_path(folder), trusted=trust_remote_code).model


def save_folder(source: Source, pruner: Any, folder: Path) -> str:
    """Write the pruned model and a manifest to `folder`, and return the call that opens it.

    The result is a name to show the user, such as "BertModel.from_pretrained".
    """
    saved = source.save(folder)
    if saved.stock_loader is None:
        save(pruner, folder / SLIM_WEIGHTS)
    manifest = {"version": _VERSION, "source": source.kind, "arguments": saved.arguments}
    if source.export_fn is not None:
        manifest["extra_outputs"] = True
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2), "utf-8")
    return saved.stock_loader or "tp_mtlasso.load_pretrained"


def reopen(
    folder: Path, *, trusted: bool, allowed_factory: str | None = None, to_prune: bool = False
) -> Source:
    """Load the slim model, in eval mode, from a folder that `tp-mtlasso prune` wrote.

    Args:
        folder: The folder that the command wrote.
        trusted: Whether any code that the folder holds or names may run.
        allowed_factory: A `module:factory` that may run even without trust, because the user has
            named it themselves.
        to_prune: Whether the model will be exported anew. If not, its `export_fn` is the one with
            which the folder's own ONNX file was made.

    Raises:
        FileError: The folder is damaged or too new, or it names code that may not run.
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
        source = _open_transformers(str(folder), trusted=trusted, with_weights=is_stock)
    elif kind == TimmSource.kind:
        source = TimmSource(**{k: v for k, v in arguments.items() if k not in _TIMM_LOADING_KEYS})
    elif kind == FactorySource.kind and isinstance(name := arguments.get("name"), str):
        # Even an installed module can do harm when it is imported, so no name is safe by itself.
        if not trusted and name != allowed_factory:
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
    if not to_prune and not manifest.get("extra_outputs"):
        source.export_fn = None
    source.model.eval()
    return source


def _open_transformers(name: str, *, trusted: bool, with_weights: bool = True) -> Source:
    """Load a model with the library that saved it: sentence-transformers, or else transformers."""
    source_class = SentenceSource if fetch_model_file(name, MODULES) else TransformersSource
    return source_class(name, trusted=trusted, with_weights=with_weights)


def is_factory_name(name: str) -> bool:
    """Return whether a MODEL argument has the form `module:factory`."""
    return ":" in name and not name.startswith("timm:") and not Path(name).exists()


def open_source(
    name: str, weights: Path | None, image_size: int | None, *, trusted: bool
) -> Source:
    """Load the model that the command's MODEL argument names, in eval mode.

    Args:
        name: `timm:NAME`, `module:factory`, a folder that `prune` wrote, or a transformers name
            or folder.
        weights: A safetensors file for a factory or a timm model. None keeps the model's own.
        image_size: The size of the images that a factory's model takes, or None.
        trusted: Whether code that the model's folder holds or names may run.
    """
    source: Source
    is_factory = is_factory_name(name)
    if image_size is not None and not is_factory:
        raise ArgumentError(
            "--image-size is only for module:factory. Other models know their size."
        )
    if name.startswith("timm:"):
        source = TimmSource.from_pretrained(name.removeprefix("timm:"), weights)
    elif is_factory:
        source = FactorySource(name, image_size)
        if weights is not None:
            load_weights(source.model, weights)
        else:
            message = f"With no --weights, the weights are those that {name}() gives the model."
            warnings.warn(message, MTLassoWarning, stacklevel=2)
    elif weights is not None:
        raise ArgumentError("--weights is only for module:factory and timm:NAME.")
    elif Path(name, MANIFEST).exists():
        source = reopen(Path(name), trusted=trusted, to_prune=True)
    else:
        source = _open_transformers(name, trusted=trusted)
    source.model.eval()
    return source
