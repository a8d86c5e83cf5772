"""The checkpoint's format: one safetensors file, with JSON in its metadata. See docs/saving.md."""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tp_mtlasso.errors import FileError
from tp_mtlasso.export.checkpoint.layout import ModuleLayout, TensorLayout
from tp_mtlasso.export.checkpoint.replaced import Replacement
from tp_mtlasso.utils.files import PathLike, as_path, writing
from tp_mtlasso.utils.fingerprint import fingerprint

FORMAT_VERSION = 4
_VERSION_KEY = "tp_mtlasso_format"
_LATER_SECTIONS = ("replaced", "extra")  # since versions 2 and 4, and left out when empty
_SECTIONS = ("cuts", "modules", "tensors", *_LATER_SECTIONS)


@dataclass(frozen=True)
class Checkpoint:
    cuts: list[Any]  # Torch-Pruning's pruning history
    modules: dict[str, ModuleLayout]
    tensors: dict[str, TensorLayout]
    values: dict[str, Tensor]  # contiguous, on the CPU
    replaced: dict[str, Replacement]
    extra: dict[str, Any]  # the encoded extra state, whose tensors are among `values`


def write_checkpoint(checkpoint: Checkpoint, path: PathLike) -> None:
    metadata = {
        section: json.dumps(getattr(checkpoint, section), default=asdict, separators=(",", ":"))
        for section in _SECTIONS
        if section not in _LATER_SECTIONS or getattr(checkpoint, section)
    }
    metadata["checksum"] = _checksum(metadata, checkpoint.values)
    versions = (2 if new["by"] == "factors" else 3 for new in checkpoint.replaced.values())
    # The oldest version that can describe the model, so that older releases open what they can.
    version = 4 if checkpoint.extra else max(versions, default=1)
    metadata |= {"format": "pt", _VERSION_KEY: str(version)}
    with writing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would make it readable by its owner alone
        try:
            save_file(checkpoint.values, draft, metadata)
        except SafetensorError as error:
            raise OSError(error) from error
        draft.chmod(mode)


def read_checkpoint(path: PathLike) -> Checkpoint:
    path = as_path(path)
    if not path.is_file():
        raise FileError(f"There is no file {path}. Pass the path that `save` was given.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION_KEY))
            # Copies, since Windows cannot replace a file that is still mapped.
            values = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except FileError:
        raise
    except (SafetensorError, OSError) as error:
        raise FileError(
            f"{path} is truncated, unreadable or not a safetensors file ({error}). Copy it again, "
            "and check that `save` wrote it."
        ) from error
    if metadata.get("checksum") != _checksum(metadata, values):
        raise FileError(f"{path} is damaged or was edited: its checksum is wrong. Copy it again.")
    cuts, modules, tensors, replaced, extra = (json.loads(metadata.get(s, "{}")) for s in _SECTIONS)
    return Checkpoint(
        cuts,
        {name: ModuleLayout(**layout) for name, layout in modules.items()},
        {name: TensorLayout(**layout) for name, layout in tensors.items()},
        values,
        replaced,
        extra,
    )


def _check_version(path: Path, version: str | None) -> None:
    if version is None:
        raise FileError(
            f"{path} holds weights but no cuts, so `save` did not write it. Load it with "
            "`safetensors.torch.load_model`."
        )
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise FileError(
            f"{path} has format version {version}, and this tp-mtlasso reads up to version "
            f"{FORMAT_VERSION}. A newer release wrote it: upgrade tp-mtlasso."
        )


def _checksum(metadata: dict[str, str], values: dict[str, Tensor]) -> str:
    text = "".join(metadata.get(section, "") for section in _SECTIONS)
    return f"{zlib.crc32(text.encode(), fingerprint(sorted(values.items()))):08x}"
