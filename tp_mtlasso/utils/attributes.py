"""Overriding an object's attributes for a while, and finding the methods that may use them."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType

Switch = tuple[object, str, object]  # An object, the name of an attribute, and the value to set.


@contextmanager
def overriding_attributes(switches: Iterable[Switch]) -> Iterator[None]:
    """Set each `(object, attribute, value)` inside the block, then restore the old values."""
    with ExitStack() as undo:
        for owner, name, value in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def iterate_methods(kind: type, *, leave_out: str) -> Iterator[tuple[str, FunctionType]]:
    """Yield the name and the undecorated function of each method of `kind` and of its bases.

    Classes from the package or module called `leave_out` are passed over.
    """
    for base in kind.__mro__:
        if not f"{base.__module__}.".startswith(f"{leave_out}."):
            for name, method in vars(base).items():
                bare = inspect.unwrap(method) if inspect.isfunction(method) else None
                if inspect.isfunction(bare):
                    yield name, bare
