"""Every error and warning that the package raises."""


class MTLassoError(Exception):
    """The base of all errors. The model and any files are as they were before the call."""


class ArgumentError(MTLassoError, ValueError, TypeError):
    """An argument is unknown, of the wrong type, out of range or at odds with another."""


class DataError(MTLassoError, ValueError, RuntimeError):
    """The data is empty, not finite, or not what the model takes."""


class ModelError(MTLassoError, ValueError):
    """The model cannot be traced, run or narrowed."""


class InfeasibleError(MTLassoError, ValueError):
    """No solution meets the target or the constraints."""


class MemoryLimitError(MTLassoError, MemoryError):
    """The work needs more memory than `memory_limit` allows."""


class FileError(MTLassoError, OSError, ValueError):
    """A file cannot be written or read, or belongs to another model."""


class MissingPackageError(MTLassoError, ImportError):
    """An optional dependency is needed and not installed."""


class MTLassoWarning(UserWarning):
    """The result is usable, but not as good as it may look."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, whose full text stays in the traceback."""
    line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {line[:400].rstrip('. ')}"
