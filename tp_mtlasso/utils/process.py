"""State that all threads share, for the few blocks that have no choice but to change it."""

import logging
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

# Held while such state is changed, so that two blocks never put back each other's.
PROCESS_LOCK = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back what other libraries warn of, or log, in this thread."""
    thread = threading.get_ident()

    def is_foreign(record: logging.LogRecord) -> bool:
        return record.thread != thread

    def show(*warning: Any, **keywords: Any) -> None:
        if threading.get_ident() != thread:
            shown(*warning, **keywords)

    with PROCESS_LOCK, warnings.catch_warnings(action="default"), ExitStack() as undo:
        shown, warnings.showwarning = warnings.showwarning, show
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        handlers = {h for logger in loggers for h in getattr(logger, "handlers", ())}
        for handler in filter(None, {*handlers, logging.lastResort}):
            undo.callback(handler.removeFilter, is_foreign)
            handler.addFilter(is_foreign)
        yield


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Without TensorFloat-32, which cuDNN uses by default and which moves outputs by 1e-3."""
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(PROCESS_LOCK)
            # The older `allow_tf32` switches raise once a program has used these.
            cudnn: Any = torch.backends.cudnn
            for backend in (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul):
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield


@contextmanager
def seeded_python(seed: int) -> Iterator[None]:
    """Seed Python's and NumPy's generators for the block, unless other threads may be using them.

    Daemons do not count: notebooks and progress bars always have some.
    """
    with ExitStack() as undo:
        if all(t.daemon or t is threading.current_thread() for t in threading.enumerate()):
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            random.seed(seed)
            np.random.seed(seed)
        yield


class Muted:
    """Stands in for a stream, and passes on what all threads but this one write."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else int(self._stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
