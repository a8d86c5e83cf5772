"""The errors and the warning that the package raises.

Each error also derives from the built-in exceptions that callers would expect for its cause, so
`except ValueError` works as well as `except MTLassoError`.
"""


class MTLassoError(Exception):
    """The base class of every error that the package raises.

    After such an error, the model and any files are as they were before the call. The message says
    what was wrong, where, and what to do.
    """


class ArgumentError(MTLassoError, ValueError, TypeError):
    """An argument is unknown, has the wrong type, is out of range or conflicts with another.

    This is also a `ValueError` and a `TypeError`.
    """


class DataError(MTLassoError, ValueError, RuntimeError):
    """The data is empty, contains NaN or infinity, or is not what the model takes as input.

    This is also a `ValueError` and a `RuntimeError`.
    """


class ModelError(MTLassoError, ValueError):
    """The model cannot be traced, run, pruned or exported.

    For example, the model may be compiled, quantized, or placed on several devices. This is also a
    `ValueError`.
    """


class InfeasibleError(MTLassoError, ValueError):
    """No solution meets the requested target or constraints.

    This is also a `ValueError`.
    """


class MemoryLimitError(MTLassoError, MemoryError):
    """The work or the data needs more memory than is available or `memory_limit` allows.

    This is also a `MemoryError`.
    """


class FileError(MTLassoError, OSError, ValueError):
    """A file cannot be written or read, or was saved from a different model.

    This is also an `OSError` and a `ValueError`.
    """


class MissingPackageError(MTLassoError, ImportError):
    """An optional dependency is needed but is not installed.

    The message says what to install. This is also an `ImportError`.
    """


class MTLassoWarning(UserWarning):
    """A warning that the result is usable, but may not be as good as it looks.

    To treat such results as failures, call `warnings.simplefilter("error", MTLassoWarning)`.
    """


def first_line(error: BaseException) -> str:
    """Return an exception's type and the first line of its message, to quote in another error.

    The line is cut to 400 characters and has no final full stop. The full text stays in the
    traceback.
    """
    line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {line[:400].rstrip('. ')}"
