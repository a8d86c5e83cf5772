"""A reader of the recordings in a folder, at any depth, in mono and at the model's rate."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from tp_mtlasso.io.readers.folders import read_folder
from tp_mtlasso.io.readers.records import DataRequest, Record
from tp_mtlasso.utils.extras import import_optional

_SUFFIXES = {
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".sph"),
    # libsndfile cannot decode these. They are tried, so that they get a warning.
    *(".m4a", ".aac", ".wma", ".webm"),
}


def read_audio(request: DataRequest, rate: int) -> Iterator[Record]:
    """Return an iterator over all the recordings of a folder, in a random order.

    Each is a float32 array of `rate` values a second: the mean of the file's channels, on a scale
    from -1 to 1. Damaged and empty recordings are left out with a warning. A record's label is the
    name of its class folder.
    """
    return read_folder(request, "recordings", _SUFFIXES, partial(_load_mono, rate=rate))


def _load_mono(path: Path, rate: int) -> np.ndarray:
    """Return the recording at `path` in mono at `rate`, or raise `OSError` if it has none."""
    soundfile, soxr = import_optional("soundfile", "audio"), import_optional("soxr", "audio")
    try:
        channels, stored_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise OSError(f"{error} Convert it to WAV or FLAC.") from error
    mono: np.ndarray = channels.mean(axis=1)
    if stored_rate != rate:
        mono = soxr.resample(mono, stored_rate, rate)
    if not mono.size:
        raise OSError("it is empty")
    return mono
