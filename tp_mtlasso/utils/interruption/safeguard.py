"""Keeps signals and late failures from throwing away a model that has already been pruned.

Only the command turns this on. A program that calls the library keeps its own signal handlers,
and there any exception undoes the step.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
_NOTICE = b"\nStopping as soon as the pruned model is saved. Press Ctrl-C again to discard it.\n"


class _ForgivingStream:
    """A stream that drops its text once nobody reads it, where a plain one would raise.

    Ctrl-C also ends the `tee` that the output is piped to, and a terminal can be closed.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Write `text`, ignoring any `OSError`, and return its length."""
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        """Flush the stream, ignoring any `OSError`."""
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Safeguard:
    """A handler that turns terminating signals into `KeyboardInterrupt`, or defers them.

    Attributes:
        received: The number of the last signal, or None. Long loops stop early once it is set.
        is_protecting: Whether there is finished work that has not been saved yet.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.is_protecting = False
        self._is_handling = False

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """Handle Ctrl-C, SIGTERM and SIGHUP inside the block, so that clean-up code runs.

        Errors in writing to stdout and stderr, such as a broken pipe, are also ignored there.
        """
        self.received, self._is_handling = None, True
        in_main_thread = threading.current_thread() is threading.main_thread()
        with ExitStack() as undo:
            undo.callback(self._turn_off)
            undo.enter_context(redirect_stdout(_ForgivingStream(sys.stdout)))
            undo.enter_context(redirect_stderr(_ForgivingStream(sys.stderr)))
            for number in _SIGNALS if in_main_thread else ():
                if signal.getsignal(number) is not signal.SIG_IGN:  # `nohup` ignores SIGHUP.
                    undo.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    @property
    def stop_requested(self) -> bool:
        """Whether a signal has been deferred, so that optional work should end now."""
        return self.is_protecting and self.received is not None

    def protect(self) -> None:
        """Defer signals from now on. This does nothing outside the signal-handling block."""
        self.is_protecting = self._is_handling

    def release(self) -> None:
        """Let signals raise again, now that the work is saved."""
        self.is_protecting = False

    def _turn_off(self) -> None:
        """Record that signals are no longer handled or deferred."""
        self._is_handling = self.is_protecting = False

    def _handle(self, number: int, _: object) -> None:
        """Record the signal `number`, and raise `KeyboardInterrupt` unless it is to be deferred.

        While unsaved work is protected, only a notice is printed. A second Ctrl-C always raises,
        and a repeat of any other signal is ignored.
        """
        # `timeout` sends SIGTERM twice, so only a second Ctrl-C counts as insisting.
        insists = number == self.received == signal.SIGINT
        is_repeated, self.received = self.received == number, number
        if insists or not (self.is_protecting or is_repeated):
            raise KeyboardInterrupt
        if not is_repeated:
            with suppress(OSError):
                os.write(2, _NOTICE)  # `print` is not safe to call from a signal handler.


SAFEGUARD = Safeguard()
