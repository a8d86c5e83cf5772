"""Reproducible random numbers that leave the process's global generators untouched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.utils import compat
from tp_mtlasso.utils.process import PROCESS_LOCK

# Operators with these words in their names are tagged as random, but draw only to apply dropout.
_RANDOM_ONLY_WITH_DROPOUT = ("attention", "rnn", "lstm", "gru")


class Noise(compat.DispatchMode):
    """A private, seeded source of randomness for the operators that run inside `active()`.

    Only the calling thread is affected.

    Attributes:
        generators: The generator of each device, which is created at the first draw on that device.
        never_draws: Set by the caller once the code is known to draw no random numbers. `active()`
            then does nothing, which is faster.
    """

    supports_higher_order_operators = True

    def __init__(self, seed: int = 0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generators: dict[torch.device, torch.Generator] = {}
        self.never_draws = False
        self._seed = seed
        self._process_id = os.getpid()
        self._is_active = False

    def restart(self, states: dict[torch.device, Tensor] | None = None) -> None:
        """Reset each device's generator to its entry in `states`, or to the seed if it has none."""
        for device, generator in self.generators.items():
            generator.manual_seed(self._seed)
            if states and device in states:
                generator.set_state(states[device])

    def states(self) -> dict[torch.device, Tensor]:
        """Return the current state of each device's generator, to pass to `restart` later."""
        return {device: generator.get_state() for device, generator in self.generators.items()}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make this thread's random operators draw from the private generators inside the block."""
        if self._is_active or self.never_draws:  # Intercepting every operator takes time.
            yield
            return
        try:
            self._is_active, self._process_id = True, os.getpid()
            with self:
                yield
        finally:
            self._is_active = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run the operator `func`, with the private generator if it draws on the CPU or CUDA."""
        kwargs = kwargs or {}
        # A loader's forked workers inherit this mode, and have seeds of their own.
        if not _draws_from_global_generator(func, args, kwargs) or os.getpid() != self._process_id:
            return func(*args, **kwargs)
        input_device = next((arg.device for arg in args if isinstance(arg, Tensor)), "cpu")
        device = torch.device(kwargs.get("device") or input_device)
        if device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        if device.type == "cuda" and device.index is None:  # "cuda" means the current device.
            device = torch.device("cuda", torch.cuda.current_device())
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self._seed)
        generator = self.generators[device]
        if compat.takes_generator(func.overloadpacket):
            return func.overloadpacket(*args, **kwargs | {"generator": generator})
        with _swap_global_generator(generator, device):
            return func(*args, **kwargs)


def _draws_from_global_generator(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether this call of the operator `func` would draw from a global random generator."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    given = compat.arguments_of(func, args, kwargs)
    if any(word in str(func) for word in _RANDOM_ONLY_WITH_DROPOUT):
        return bool(given.get("dropout_p") or (given.get("dropout") and given.get("train")))
    return given.get("generator") is None


@contextmanager
def _swap_global_generator(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Make the global generator of `device` continue the stream of `generator` inside the block.

    This serves operators that have no `generator` argument. Afterwards `generator` has advanced,
    and the global generator has its earlier state back.
    """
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
