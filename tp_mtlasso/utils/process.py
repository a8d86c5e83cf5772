"""Temporary changes to state that all threads share, for the few places that cannot avoid them."""

import logging
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

# This lock is held while process-wide state is changed, so that one thread never restores a value
# that another thread had set temporarily.
PROCESS_LOCK = threading.RLock()


@contextmanager
def suppressing_warnings() -> Iterator[None]:
    """Suppress this thread's warnings and log messages inside the block, but no other thread's."""
    thread = threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    def show_if_from_other_thread(*warning: Any, **keywords: Any) -> None:
        if threading.get_ident() != thread:
            original_show(*warning, **keywords)

    with PROCESS_LOCK, warnings.catch_warnings(action="default"), ExitStack() as undo:
        original_show, warnings.showwarning = warnings.showwarning, show_if_from_other_thread
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        handlers = {h for logger in loggers for h in getattr(logger, "handlers", ())}
        for handler in filter(None, {*handlers, logging.lastResort}):
            undo.callback(handler.removeFilter, is_from_other_thread)
            handler.addFilter(is_from_other_thread)
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn TensorFloat-32 off inside the block, if `device` is a CUDA device.

    cuDNN uses TensorFloat-32 by default, which changes outputs by about 1e-3.
    """
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(PROCESS_LOCK)
            # The older `allow_tf32` flags raise an error once a program has set `fp32_precision`.
            cudnn: Any = torch.backends.cudnn
            for backend in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


def is_only_thread() -> bool:
    """Return whether no other thread is running that could see a change to a global setting.

    Daemon threads do not count, because notebooks and progress bars always have some.
    """
    return all(t.daemon or t is threading.current_thread() for t in threading.enumerate())


@contextmanager
def seeding_python(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's global generators inside the block, and restore them afterwards.

    Nothing is done if other threads are running, since they may be using the generators.
    """
    with ExitStack() as undo:
        if is_only_thread():
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            random.seed(seed)
            np.random.seed(seed)
        yield


class Muted:
    """A stream wrapper that discards what its creating thread writes, and passes on the rest."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        """Write `text` to the stream, unless the caller is the muted thread. Return its length."""
        return len(text) if threading.get_ident() == self._thread else int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
