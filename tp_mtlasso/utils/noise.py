"""Random numbers that are not drawn from the generators which the whole process shares."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.utils import compat
from tp_mtlasso.utils.process import PROCESS_LOCK

_QUIET_WITHOUT_DROPOUT = ("attention", "rnn", "lstm", "gru")


class Noise(compat.DispatchMode):
    """Gives its own generators to the random operators that this thread runs inside `supplied`."""

    supports_higher_order_operators = True

    def __init__(self, seed: int = 0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generators: dict[torch.device, torch.Generator] = {}  # made at the first draw
        self.is_needless = False  # to be set once it is known that nothing is drawn
        self._seed, self._process, self._supplying = seed, os.getpid(), False

    def restart(self, states: dict[torch.device, Tensor] | None = None) -> None:
        """Go back to the seed, or to earlier `states`."""
        for device, generator in self.generators.items():
            generator.manual_seed(self._seed)
            if states and device in states:
                generator.set_state(states[device])

    def states(self) -> dict[torch.device, Tensor]:
        return {device: generator.get_state() for device, generator in self.generators.items()}

    @contextmanager
    def supplied(self) -> Iterator[None]:
        if self._supplying or self.is_needless:  # watching every operator takes time
            yield
            return
        try:
            self._supplying, self._process = True, os.getpid()
            with self:
                yield
        finally:
            self._supplying = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A loader's forked workers inherit this mode, and have seeds of their own.
        if not _draws(func, args, kwargs) or os.getpid() != self._process:
            return func(*args, **kwargs)
        like = next((arg.device for arg in args if isinstance(arg, Tensor)), "cpu")
        device = torch.device(kwargs.get("device") or like)
        if device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        if device.type == "cuda" and device.index is None:  # "cuda" means the current device
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self._seed)
        generator = self.generators[device]
        if compat.takes_generator(func.overloadpacket):
            return func.overloadpacket(*args, **kwargs | {"generator": generator})
        with _lent(generator, device):
            return func(*args, **kwargs)


def _draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    given = compat.arguments_of(func, args, kwargs)
    if any(word in str(func) for word in _QUIET_WITHOUT_DROPOUT):
        return bool(given.get("dropout_p") or (given.get("dropout") and given.get("train")))
    return given.get("generator") is None


@contextmanager
def _lent(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Let `generator` stand in for the shared one, for an operator that takes no other."""
    shared = torch.default_generator
    if device.type == "cuda":
        shared = torch.cuda.default_generators[device.index]
    with PROCESS_LOCK:
        state = shared.get_state()
        try:
            shared.set_state(generator.get_state())
            yield
        finally:
            generator.set_state(shared.get_state())
            shared.set_state(state)
