"""Run a model on many batches, one site (linear or convolutional layer) at a time.

Each batch's forward pass is a greenlet that pauses at a site, and resumes once that site has been
refitted. So a sweep over all layers costs one forward pass, for any model. If there is not enough
memory to keep a paused pass, it starts again from the input.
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

from tp_mtlasso.calibration.sequential.branches import Branch
from tp_mtlasso.calibration.sequential.pass_state import PassState, SharedState
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.replacement.modules import wrap_forward
from tp_mtlasso.model.replacement.stand_ins import Bypasses
from tp_mtlasso.structure.graph.sites import Site
from tp_mtlasso.utils import compat


@dataclass(frozen=True)
class SiteCall:
    """The tensors of one call of a site (a linear or convolutional layer) in a forward pass.

    Attributes:
        x: The layer's input.
        y: The layer's output, or None if the pass paused before computing it.
        skip: The tensor that the output is added to, if the layer ends a residual branch.
    """

    site: Site
    x: Tensor
    y: Tensor | None = None
    skip: Tensor | None = None


class Pass(greenlet):
    """One batch's forward pass, as a greenlet that runs only as far as it is asked to.

    Attributes:
        wanted: The site at which to pause next, or None to pause at every site.
        output: The model's output, once the pass has finished.
        fallback_call: Returns the latest call of the wanted residual site without its skip
            connection, for a batch on which the pass never reaches the sum.
    """

    def __init__(self, stream: Stream, batch: Any) -> None:
        super().__init__()
        self.gr_context = contextvars.copy_context()  # A greenlet starts with an empty context.
        self.stream, self.batch = stream, batch
        self.state = PassState(stream.shared)
        self.wanted: Site | None = None
        self.output: Any = None
        self.fallback_call: Callable[[], SiteCall | None] | None = None

    def run(self) -> None:
        """Run the model on the batch and store its output. This is the body of the greenlet."""
        self.output = run_and_check(self.stream.run, self.batch)

    def advance(self, wanted: Site | None) -> SiteCall | None:
        """Resume the pass until the next call of the layer `wanted`, and return that call.

        If `wanted` is None, the pass pauses at any site. Return None if the pass finishes instead.
        """
        self.wanted = wanted
        call: SiteCall | None = None if self.dead else self.state.run_in_state(self.switch)
        return call

    def pause_at(self, call: SiteCall) -> None:
        """Pause the pass and hand `call` to the caller of `advance`, if its site is wanted."""
        if self.wanted in (None, call.site):
            assert self.parent is not None
            self.parent.switch(call)

    def abandon(self) -> None:
        """Unwind the pass now, which frees its activations and exits any context that it is in."""
        self.state.run_in_state(self.throw)


class Stream:
    """The pausable forward passes of one model, with at most one for each batch."""

    def __init__(
        self,
        run: Runner,
        sites: Iterable[Site],
        *,
        refitting: bool,
        bypassed: Bypasses | None = None,
    ) -> None:
        """Prepare to run the model with passes that pause at `sites`. `open` installs the hooks.

        Args:
            refitting: Whether the sites' weights may change while the passes are paused. If so, a
                pass pauses before a site computes its output, and continues with the new weights.
            bypassed: For each module that these passes skip, the function to call in its place.
        """
        self.run, self._sites, self._refitting = run, list(sites), refitting
        self._bypassed = bypassed or {}
        self.shared = SharedState(run)
        self._passes: dict[int, Pass] = {}

    @contextmanager
    def open(self) -> Iterator[Stream]:
        """Install the hooks that pause passes at the sites, for the duration of the `with` block.

        On exit, the hooks are removed and all paused passes are abandoned.
        """
        with ExitStack() as stack:
            for site in self._sites:
                self._install_hooks(site, stack)
            for module, stand_in in self._bypassed.items():
                wrap_forward(module, partial(self._bypass, stand_in), stack)
            stack.callback(self.keep_only, ())
            yield self

    def advance_to(self, site: Site, number: int, batch: Any) -> list[SiteCall]:
        """Advance a batch's forward pass to the layer `site`, and return all calls of that layer.

        `number` identifies the batch, so that its paused pass is resumed if there is one. The pass
        then stays paused at the site, unless the model calls the site several times, in which case
        it runs to the end. The list is empty if the batch never reaches the site.
        """
        resumed = number in self._passes
        if not resumed:
            self._passes[number] = Pass(self, batch)
        current = self._passes[number]
        calls = []
        while (call := current.advance(site)) is not None:
            if site.calls == 1:
                calls.append(call)
                break
            # The tensors are copied, since the rest of the pass may overwrite them.
            y = None if call.y is None else call.y.clone()
            calls.append(SiteCall(site, call.x.clone(), y))
        if not calls and current.fallback_call is not None:
            # The site was called, but this batch took another route from there to the sum.
            calls = list(filter(None, [current.fallback_call()]))
        current.fallback_call = None
        if current.dead:
            self.drop(number)
        if resumed and not calls:
            # On this batch the site may have come earlier than usual, so try a new pass.
            return self.advance_to(site, number, batch)
        return calls

    def drop(self, number: int) -> None:
        """Abandon the paused pass of batch `number`, if there is one, to free its memory."""
        if number in self._passes:
            self._passes.pop(number).abandon()

    def keep_only(self, numbers: Iterable[int]) -> None:
        """Abandon all paused passes except those of the batches with these numbers."""
        for number in self._passes.keys() - set(numbers):
            self.drop(number)

    def _current_pass(self) -> Pass | None:
        """Return the running pass if it belongs to this stream, and None otherwise."""
        current = getcurrent()
        return current if isinstance(current, Pass) and current.stream is self else None

    def _install_hooks(self, site: Site, undo: ExitStack) -> None:
        """Hook the site's module so that passes pause there, and add the clean-up to `undo`."""
        module, stop = site.module, partial(self._pause_hook, site)
        if site.residual:
            wrap_forward(module, partial(self._defer_forward, site), undo)
            if site.norm is not None:
                wrap_forward(site.norm, _defer_norm, undo)
        elif self._refitting:
            undo.enter_context(module.register_forward_pre_hook(stop, with_kwargs=True))
        else:
            undo.enter_context(module.register_forward_hook(stop, with_kwargs=True))

    def _bypass(
        self, stand_in: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Call `stand_in` in this stream's passes, and the module's real `forward` in any other.

        The teacher's passes go through the same modules, and must not skip them.
        """
        return (forward if self._current_pass() is None else stand_in)(*args, **kwargs)

    def _pause_hook(self, site: Site, _: nn.Module, args: Any, kwargs: Any, y: Any = None) -> None:
        """Pause this stream's running pass at `site`, if wanted, as a forward hook or pre-hook."""
        if (current := self._current_pass()) is not None:
            current.pause_at(SiteCall(site, only_input(args, kwargs), y))

    def _defer_forward(
        self, site: Site, forward: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap a residual layer's `forward`, and return a lazy `Branch` in place of its output.

        The pass then pauses where the branch is added to the skip connection. Outside this stream's
        passes, `forward` is called as usual.
        """
        if (current := self._current_pass()) is None:
            return forward(*args, **kwargs)
        x = only_input(args, kwargs)
        output = cache(lambda: forward(*args, **kwargs))
        version = compat.version(x)

        def is_input_unchanged() -> bool:
            return compat.version(x) == version

        def compute_at_sum(skip: Tensor) -> Tensor:
            if is_input_unchanged():  # An overwritten input is of no use for a refit.
                current.pause_at(SiteCall(site, x, None if self._refitting else output(), skip))
            return forward(*args, **kwargs) if self._refitting else output()

        def call_without_skip() -> SiteCall | None:
            return SiteCall(site, x, forward(*args, **kwargs)) if is_input_unchanged() else None

        if current.wanted is site:
            current.fallback_call = call_without_skip
        return Branch.of(output, compute_at_sum)


def _defer_norm(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call a norm's `forward`, or defer the call if its input is a lazy residual `Branch`."""
    x = only_input(args, kwargs)
    return x.apply_layer(forward) if isinstance(x, Branch) else forward(*args, **kwargs)
