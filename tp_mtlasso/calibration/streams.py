"""Running a model on many batches, one site at a time.

Each batch's forward pass is a greenlet that stops at a site and goes on once that site has been
refitted. So a sweep over all layers costs one pass, for any model. A pass that is not kept, for
want of memory, starts again from the input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.trees import map_tensors

_SUMS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__, Tensor.__radd__}


@dataclass(frozen=True)
class Sighting:
    """One call of a site."""

    site: Site
    x: Tensor
    y: Tensor | None = None  # None in a pass that stops before the site has computed it
    skip: Tensor | None = None  # what a residual site's output is added to


class Pass(greenlet):
    """One batch's forward pass, which runs only as far as it is asked to."""

    def __init__(self, stream: Stream, batch: Any) -> None:
        super().__init__()
        self.stream, self.batch = stream, batch
        self.wanted: Site | None = None  # None stops at every site
        self.output: Any = None
        self.branches: dict[Site, tuple[Sighting, Callable[[], Tensor]]] = {}

    def run(self) -> None:
        self.output = checked_run(self.stream.run, self.batch)

    def advance(self, wanted: Site | None) -> Sighting | None:
        """Go on to the next call of `wanted`, or to the end."""
        self.wanted = wanted
        sighting: Sighting | None = None if self.dead else self.switch()
        return sighting

    def stop_at(self, sighting: Sighting) -> bool:
        if self.wanted not in (None, sighting.site):
            return False
        assert self.parent is not None
        self.parent.switch(sighting)
        return True

    def abandon(self) -> None:
        """Unwind the pass now, which frees its activations and leaves any context it is in."""
        self.throw()
        self.branches.clear()


class Stream:
    """The passes of one model. One that is `edited` stops before a site and heeds its changes."""

    def __init__(self, run: Runner, sites: Iterable[Site], *, edited: bool) -> None:
        self.run, self._sites, self._edited = run, list(sites), edited
        self._passes: dict[int, Pass] = {}

    @contextmanager
    def open(self) -> Iterator[Stream]:
        with ExitStack() as stack:
            for site in self._sites:
                hook = site.module.register_forward_pre_hook
                stack.enter_context(hook(partial(self._before, site), with_kwargs=True))
                after = partial(self._after, site)
                stack.enter_context(site.module.register_forward_hook(after, with_kwargs=True))
                if site.residual:
                    last = site.norm or site.module
                    stack.enter_context(last.register_forward_hook(partial(self._branch, site)))
            stack.callback(self.keep_only, ())
            yield self

    def sightings(self, site: Site, number: int, batch: Any, *, keep: bool) -> list[Sighting]:
        """All calls of `site` on the batch with that number."""
        resumed = number in self._passes
        current = self._passes.setdefault(number, Pass(self, batch))
        found = []
        while (sighting := current.advance(site)) is not None:
            if site.calls == 1:
                found.append(sighting)
                break
            y = (
                None if sighting.y is None else sighting.y.clone()
            )  # the pass may yet overwrite them
            found.append(Sighting(site, sighting.x.clone(), y))
        if current.dead or not keep:
            self._passes.pop(number).abandon()
        if resumed and not found:  # on this batch the site came earlier than usual, if at all
            return self.sightings(site, number, batch, keep=keep)
        return found

    def keep_only(self, numbers: Iterable[int]) -> None:
        for number in self._passes.keys() - set(numbers):
            self._passes.pop(number).abandon()

    def _current(self) -> Pass | None:
        current = getcurrent()
        return current if isinstance(current, Pass) and current.stream is self else None

    def _before(self, site: Site, _: nn.Module, args: Any, kwargs: Any) -> None:
        if (current := self._current()) is not None and self._edited and not site.residual:
            current.stop_at(Sighting(site, only_input(args, kwargs)))

    def _after(self, site: Site, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
        if (current := self._current()) is None:
            return
        sighting = Sighting(site, only_input(args, kwargs), y)

        def again() -> Tensor:
            output: Tensor = site.module.forward(*args, **kwargs)
            return output if site.norm is None else site.norm.forward(output)

        if site.residual:
            current.branches[site] = sighting, again
        elif not self._edited:
            current.stop_at(sighting)

    def _branch(self, site: Site, _: nn.Module, __: Any, output: Tensor) -> Tensor | None:
        if (current := self._current()) is None:
            return None
        sighting, again = current.branches.pop(site)

        def meet(skip: Tensor) -> Tensor:
            stopped = current.stop_at(replace(sighting, skip=skip))
            return again() if stopped and self._edited else output

        branch = output.as_subclass(_Branch)
        branch.plain, branch.meet = output, meet
        return branch


class _Branch(Tensor):
    """A residual branch's output, which reports the tensor that it is added to."""

    plain: Tensor
    meet: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        branch = next((arg for arg in args if isinstance(arg, cls)), None)
        plain, kwargs = map_tensors(lambda t: t.plain if isinstance(t, cls) else t, (args, kwargs))
        if branch is not None and func in _SUMS and len(args) == 2:
            skip = plain[1] if args[0] is branch else plain[0]
            output = branch.meet(skip)
            return func(*((output, skip) if args[0] is branch else (skip, output)), **kwargs or {})
        result = func(*plain, **kwargs or {})
        return branch if branch is not None and result is branch.plain else result  # as in dropout
