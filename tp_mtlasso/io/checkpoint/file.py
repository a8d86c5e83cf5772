"""Read and write checkpoints: one safetensors file, with JSON in its metadata.

The tensors are all parameters and buffers, with a tied one under its first name. The metadata has
these keys:

- `tp_mtlasso_format` is the oldest version that can describe the model. That is 4 with `extra` or
  foldable factors, 3 with any other `replaced` than factors, 2 with factors alone, and otherwise 1.
- `replaced` maps a module's name to `by`, and to what that needs. "factors" and "foldable factors"
  have a `rank`. "stand-in", for a removed module, has `zeros`, `nones` and `plain`. "fewer layers"
  lists those `removed`, and "fewer heads" has a `count`. "plain layers" stand for attention or
  stacked experts.
- `extra` is the extra state by its name in the state dict. Each container or array is an object
  whose one key is its kind, and its tensors are stored as `.extra.N`.
- `cuts` is the pruning history, as a record that `load` does not replay.
- `modules` maps each name to its class as `kind`, its `attributes`, and its `dense_widths`, which
  are `[inputs, outputs]` or null.
- `tensors` maps every name of a tensor to the `key` of its values, and to its `strides`.
- `checksum` is a CRC-32 in hexadecimal. It covers each tensor's name, shape, dtype and bytes in the
  order of the names, and then `cuts`, `modules`, `tensors`, and any `replaced` and `extra`.
- `format` is "pt", for other readers.
"""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tp_mtlasso.errors import FileError
from tp_mtlasso.io.checkpoint.layout import ModuleLayout, TensorLayout
from tp_mtlasso.io.checkpoint.replaced import Replacement
from tp_mtlasso.utils.files import PathLike, as_path, writing_atomically
from tp_mtlasso.utils.fingerprint import fingerprint

FORMAT_VERSION = 4
# The versions that brought these kinds of replacement. The other kinds came with version 3.
_FIRST_VERSIONS = {"factors": 2, "foldable factors": 4}
_VERSION_KEY = "tp_mtlasso_format"
# These sections were added in versions 2 and 4, and are left out of the file when they are empty.
_OPTIONAL_SECTIONS = ("replaced", "extra")
_SECTIONS = ("cuts", "modules", "tensors", *_OPTIONAL_SECTIONS)


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file. Every field but `values` is a key of its metadata.

    Attributes:
        cuts: Torch-Pruning's pruning history, which is only a record and is not replayed.
        modules: The class and attributes of each module, by its name.
        tensors: The layout of each parameter and buffer, under every name that it has.
        values: The stored tensors by key, contiguous and on the CPU.
        replaced: What replaces a module of the dense model, by the module's name.
        extra: The encoded extra state, whose tensors are among `values`.
    """

    cuts: list[Any]
    modules: dict[str, ModuleLayout]
    tensors: dict[str, TensorLayout]
    values: dict[str, Tensor]
    replaced: dict[str, Replacement]
    extra: dict[str, Any]


def write_checkpoint(checkpoint: Checkpoint, path: PathLike) -> None:
    """Write `checkpoint` to a safetensors file. If writing fails, any file at `path` is kept."""
    metadata = {
        section: json.dumps(getattr(checkpoint, section), default=asdict, separators=(",", ":"))
        for section in _SECTIONS
        if section not in _OPTIONAL_SECTIONS or getattr(checkpoint, section)
    }
    metadata["checksum"] = _checksum(metadata, checkpoint.values)
    versions = (_FIRST_VERSIONS.get(new["by"], 3) for new in checkpoint.replaced.values())
    # The file states the oldest version that can describe the model, so that older releases can
    # open as many files as possible.
    version = 4 if checkpoint.extra else max(versions, default=1)
    metadata |= {"format": "pt", _VERSION_KEY: str(version)}
    with writing_atomically(path) as draft:
        draft.touch()
        # Keep the default permissions, since safetensors makes a file readable by its owner only.
        mode = draft.stat().st_mode
        try:
            save_file(checkpoint.values, draft, metadata)
        except SafetensorError as error:
            raise OSError(error) from error
        draft.chmod(mode)


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Read a checkpoint file, after checking its format version and its checksum.

    Raises:
        FileError: The file is missing, damaged, not a checkpoint, or in a newer format.
    """
    path = as_path(path)
    if not path.is_file():
        raise FileError(f"There is no file {path}. Pass the path that `save` was given.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION_KEY))
            # The tensors are copied, since Windows cannot replace a file that is still mapped.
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
    """Raise `FileError` if the file has no format version, or one that this release cannot read."""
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
    """Return a CRC-32 of a checkpoint's tensors and JSON sections, as eight hexadecimal digits."""
    text = "".join(metadata.get(section, "") for section in _SECTIONS)
    return f"{zlib.crc32(text.encode(), fingerprint(sorted(values.items()))):08x}"
