"""Running a model on many batches, one site at a time.

Each batch's forward pass is a greenlet that stops at a site and goes on once that site has been
refitted. So a sweep over all layers costs one pass, for any model. A pass that is not kept, for
want of memory, starts again from the input.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.replacement.modules import wrap_forward
from tp_mtlasso.replacement.stand_ins import Bypasses
from tp_mtlasso.sequential.branches import Branch
from tp_mtlasso.sequential.pass_state import PassState, SharedState
from tp_mtlasso.utils import compat


@dataclass(frozen=True)
class SiteCall:
    """One call of a site."""

    site: Site
    x: Tensor
    y: Tensor | None = None  # None in a pass that stops before the site has computed it
    skip: Tensor | None = None  # what a residual site's output is added to


class Pass(greenlet):
    """One batch's forward pass, which runs only as far as it is asked to."""

    def __init__(self, stream: Stream, batch: Any) -> None:
        super().__init__()
        self.gr_context = contextvars.copy_context()  # a greenlet would start with none
        self.stream, self.batch = stream, batch
        self.state = PassState(stream.shared)
        self.wanted: Site | None = None  # None stops at every site
        self.output: Any = None
        self.unsummed: Callable[[], SiteCall | None] | None = None  # a call of the wanted branch

    def run(self) -> None:
        self.output = checked_run(self.stream.run, self.batch)

    def advance(self, wanted: Site | None) -> SiteCall | None:
        """Go on to the next call of `wanted`, or to the end."""
        self.wanted = wanted
        call: SiteCall | None = None if self.dead else self.state.during(self.switch)
        return call

    def stop_at(self, call: SiteCall) -> None:
        if self.wanted in (None, call.site):
            assert self.parent is not None
            self.parent.switch(call)

    def abandon(self) -> None:
        """Unwind the pass now, which frees its activations and leaves any context it is in."""
        self.state.during(self.throw)


class Stream:
    """The passes of one model. One that is `edited` stops before a site and heeds its changes."""

    def __init__(
        self,
        run: Runner,
        sites: Iterable[Site],
        *,
        edited: bool,
        bypassed: Bypasses | None = None,
    ) -> None:
        self.run, self._sites, self._edited = run, list(sites), edited
        self._bypassed = bypassed or {}
        self.shared = SharedState(run)
        self._passes: dict[int, Pass] = {}

    @contextmanager
    def open(self) -> Iterator[Stream]:
        with ExitStack() as stack:
            for site in self._sites:
                self._watch(site, stack)
            for module, stand_in in self._bypassed.items():
                wrap_forward(module, partial(self._bypass, stand_in), stack)
            stack.callback(self.keep_only, ())
            yield self

    def calls(self, site: Site, number: int, batch: Any) -> list[SiteCall]:
        """All calls of `site` on the batch with that number, whose pass then waits if it can."""
        resumed = number in self._passes
        if not resumed:
            self._passes[number] = Pass(self, batch)
        current, found = self._passes[number], []
        while (call := current.advance(site)) is not None:
            if site.calls == 1:
                found.append(call)
                break
            # Copies, since the pass may yet overwrite them.
            y = None if call.y is None else call.y.clone()
            found.append(SiteCall(site, call.x.clone(), y))
        if not found and current.unsummed is not None:  # this batch took another route to the sum
            found = list(filter(None, [current.unsummed()]))
        current.unsummed = None
        if current.dead:
            self.drop(number)
        if resumed and not found:  # on this batch the site came earlier than usual, if at all
            return self.calls(site, number, batch)
        return found

    def drop(self, number: int) -> None:
        if number in self._passes:
            self._passes.pop(number).abandon()

    def keep_only(self, numbers: Iterable[int]) -> None:
        for number in self._passes.keys() - set(numbers):
            self.drop(number)

    def _current(self) -> Pass | None:
        current = getcurrent()
        return current if isinstance(current, Pass) and current.stream is self else None

    def _watch(self, site: Site, undo: ExitStack) -> None:
        module, stop = site.module, partial(self._stop, site)
        if site.residual:
            wrap_forward(module, partial(self._put_off, site), undo)
            if site.norm is not None:
                wrap_forward(site.norm, _put_off_norm, undo)
        elif self._edited:
            undo.enter_context(module.register_forward_pre_hook(stop, with_kwargs=True))
        else:
            undo.enter_context(module.register_forward_hook(stop, with_kwargs=True))

    def _bypass(
        self, stand_in: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The teacher's passes go through the same modules, and are not to skip them."""
        return (forward if self._current() is None else stand_in)(*args, **kwargs)

    def _stop(self, site: Site, _: nn.Module, args: Any, kwargs: Any, y: Any = None) -> None:
        if (current := self._current()) is not None:
            current.stop_at(SiteCall(site, only_input(args, kwargs), y))

    def _put_off(
        self, site: Site, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        if (current := self._current()) is None:
            return forward(*args, **kwargs)
        x, output = only_input(args, kwargs), cache(lambda: forward(*args, **kwargs))
        version = compat.version(x)

        def is_intact() -> bool:
            return compat.version(x) == version

        def meet(skip: Tensor) -> Tensor:
            if is_intact():  # or else the sum is no place to stop
                current.stop_at(SiteCall(site, x, None if self._edited else output(), skip))
            return forward(*args, **kwargs) if self._edited else output()

        def alone() -> SiteCall | None:
            return SiteCall(site, x, forward(*args, **kwargs)) if is_intact() else None

        if current.wanted is site:
            current.unsummed = alone
        return Branch.of(output, meet)


def _put_off_norm(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    x = only_input(args, kwargs)
    return x.through(forward) if isinstance(x, Branch) else forward(*args, **kwargs)
