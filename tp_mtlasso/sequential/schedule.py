"""A dry run of the sweep on a few samples: the order of the stops, and what each will take."""

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.pieces import count_of, volume_of
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.memory.activations import MemoryTracker
from tp_mtlasso.memory.plan import Load
from tp_mtlasso.model.calling import Runner, global_modes, result_or_error
from tp_mtlasso.model.outputs import unmasked
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.sequential.streams import Pass, SiteCall, Stream
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors, with_tensors


@dataclass(frozen=True)
class Stop(Load):
    """A site at which the passes wait."""

    source: nn.Module  # the first of the consecutive sites that read the very same tensor


@dataclass(frozen=True)
class Schedule:
    stops: dict[nn.Module, Stop]  # in the order in which they come
    resumable: bool  # whether passes can be interleaved without disturbing each other
    faithful: bool  # whether the dry run gave the output of a plain run

    def sites(self, modules: Collection[nn.Module]) -> list[Site]:
        """The sites of `modules`, in the order in which a sweep comes to them."""
        return [stop.site for module, stop in self.stops.items() if module in modules]


def make_schedule(run: Runner, sites: Iterable[Site], samples: Samples, output: Any) -> Schedule:
    """`output` is the model's for the probe."""
    sites = list(sites)
    schedule = result_or_error(lambda: _dry_run(run, sites, samples, output))
    # A sum that is not written with `+` or `add` goes unseen; such a site stops as any other.
    met = schedule.stops if isinstance(schedule, Schedule) and schedule.faithful else {}
    if isinstance(schedule, Exception) or any(s.residual and s.module not in met for s in sites):
        plain = [site if site.module in met else replace(site, residual=False) for site in sites]
        schedule = _dry_run(run, plain, samples, output)
    return schedule


def _dry_run(run: Runner, sites: list[Site], samples: Samples, output: Any) -> Schedule:
    # Activations that a model keeps in a list or a global are shared between interleaved passes.
    schedule = result_or_error(lambda: _interleaved(run, sites, samples, output, resumable=True))
    if isinstance(schedule, Exception) or not schedule.faithful:
        return _interleaved(run, sites, samples, output, resumable=False)
    return schedule


def _interleaved(
    run: Runner, sites: list[Site], samples: Samples, output: Any, *, resumable: bool
) -> Schedule:
    """Run the probe in step with a different batch, and see whether it comes out the same."""
    probe = samples.probe
    expected, volume = tensors(output), volume_of(probe)
    rows: dict[Site, float] = {}
    live: dict[Site, float] = {}
    sources, modes = _Sources(), global_modes(run.model)
    with tentatively(run.model), Stream(run, sites, edited=False).open() as stream:
        ours, other = Pass(stream, probe), Pass(stream, _partner(samples))
        tracker = MemoryTracker(run.model, probe, lambda: Pass.getcurrent() is ours)
        try:
            while (call := ours.advance(None)) is not None:
                site = call.site
                assert call.y is not None
                count = site.adapter.positions(site.module, call.y).numel()
                rows[site] = rows.get(site, 0) + count / volume
                live[site] = tracker.held_by(ours.gr_frame, ours.state.values) / volume
                sources.note(call)
                # Modes such as autocast belong to the thread, and would leak from a waiting pass.
                resumable = resumable and global_modes(run.model) == modes
                if resumable:
                    other.advance(None)
        finally:
            other.abandon()
            ours.abandon()
    same = len(expected) == len(found := tensors(ours.output)) and all(map(_same, expected, found))
    # However few of the probe's rows an expert got, it may get as many as all together.
    shared = sum(count for site, count in rows.items() if site.routed)
    most = min(max(rows.values(), default=0), shared)
    rows |= {site: max(most, 1 / volume) for site in rows if site.routed}
    stops = {site.module: Stop(site, rows[site], live[site], sources.of[site]) for site in rows}
    return Schedule(stops, resumable, same)


class _Sources:
    """Which sites read the tensor that the site before them read, as attention's q, k and v do."""

    def __init__(self) -> None:
        self.of: dict[Site, nn.Module] = {}
        self._last: tuple[weakref.ref[Tensor], int, nn.Module] | None = None

    def note(self, call: SiteCall) -> None:
        x = call.x
        if self._last is None or self._last[0]() is not x or self._last[1] != compat.version(x):
            self._last = weakref.ref(x), compat.version(x), call.site.module
        self.of[call.site] = self._last[2]


def _same(expected: Tensor, found: Tensor) -> bool:
    if not expected.is_floating_point() or expected.equal(found):
        return True
    noise = 1e-4 * float(unmasked(expected).abs().max())
    return expected.shape == found.shape and torch.allclose(expected, found, 1e-4, noise)


def _partner(samples: Samples) -> Any:
    """Other values than the probe's, and more or fewer: a mask of ones has no other values."""
    count, shared = count_of(samples.probe), samples.shared
    picks = torch.arange(count - 1 if count > 2 else count + 1, device="cpu") % count
    found = enumerate(map(_disturbed, tensors(samples.probe)))
    resized = [t if shared is None or i in shared else t[picks] for i, t in found]
    return with_tensors(samples.probe, resized)


def _disturbed(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        return tensor.flip(0) * 0.5
    return tensor.flip(list(range(tensor.dim())))
