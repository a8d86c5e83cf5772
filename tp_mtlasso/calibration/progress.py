"""Progress as plain lines of text, for logs, where a bar cannot be shown.

Nothing is reported outside `reporting_progress`, which only the command enters.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30


@dataclass
class _Reporter:
    """The function that takes the lines, and the time of the last line, which all stages share."""

    write_line: Callable[[str], None]
    last_line_time: float


_REPORTER: ContextVar[_Reporter | None] = ContextVar("progress_reporter", default=None)


@contextmanager
def reporting_progress(write_line: Callable[[str], None]) -> Iterator[None]:
    """Pass lines on the progress of long stages to `write_line`, at most one every 30 seconds."""
    token = _REPORTER.set(_Reporter(write_line, monotonic()))
    try:
        yield
    finally:
        _REPORTER.reset(token)


def report_line(line: str) -> None:
    """Report a finding at once, if that is inside `reporting_progress`."""
    if (reporter := _REPORTER.get()) is not None:
        reporter.last_line_time = monotonic()
        reporter.write_line(line)


def report_progress(items: Collection[T], stage: str) -> Iterator[T]:
    """Yield `items`, and inside `reporting_progress` report the share done and the time left."""
    reporter, start = _REPORTER.get(), monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = monotonic()
        if reporter is not None and now - reporter.last_line_time >= _SECONDS_BETWEEN_LINES:
            reporter.last_line_time = now
            reporter.write_line(_describe_progress(stage, done, len(items), now - start))


def _describe_progress(stage: str, done: int, total: int, seconds: float) -> str:
    """Return a line such as "Recovering: 25% done, about 3 min left", given the time so far."""
    share = f"{stage}: {100 * done // total}% done"
    if done == total or seconds < _SECONDS_BETWEEN_LINES:  # A stage's first steps are untypical.
        return share
    remaining = math.ceil(seconds * (total - done) / done)
    duration = f"{remaining} s" if remaining < 90 else f"{round(remaining / 60)} min"
    return f"{share}, about {duration} left"
