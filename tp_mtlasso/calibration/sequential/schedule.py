"""Find, in a dry run on a few samples, the order of a model's sites and what each will cost.

A site is a linear or convolutional layer at which a forward pass pauses so that it can be refitted.
"""

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.calibration.memory.activations import MemoryTracker
from tp_mtlasso.calibration.memory.plan import Load
from tp_mtlasso.calibration.sequential.streams import Pass, SiteCall, Stream
from tp_mtlasso.data.pieces import count_samples, volume_of
from tp_mtlasso.data.samples import Samples
from tp_mtlasso.model.calling import Runner, global_modes, result_or_error
from tp_mtlasso.model.outputs.tensors import zero_masked_entries
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.graph.sites import Site
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.trees import tensors, with_tensors


@dataclass(frozen=True)
class Stop(Load):
    """A layer (site) at which forward passes pause, with its memory needs and its input's source.

    Attributes:
        source: The first of the consecutive sites that read the very same tensor as this one. It is
            the site's own module if the site before it reads another tensor.
    """

    source: nn.Module


@dataclass(frozen=True)
class Schedule:
    """The order in which forward passes reach the layers to refit, and whether they can be paused.

    Attributes:
        stops: The stop at each layer, in the order of execution.
        resumable: Whether passes can be interleaved without disturbing each other.
        faithful: Whether the dry run gave the same output as an ordinary forward pass.
    """

    stops: dict[nn.Module, Stop]
    resumable: bool
    faithful: bool

    def sites(self, modules: Collection[nn.Module]) -> list[Site]:
        """Return the sites (layers to refit) of `modules`, in the order of execution."""
        return [stop.site for module, stop in self.stops.items() if module in modules]


def make_schedule(run: Runner, sites: Iterable[Site], samples: Samples, output: Any) -> Schedule:
    """Run the model on the probe samples, pausing at each of `sites`, and return their schedule.

    `output` is the model's ordinary output for the probe, which the dry run should reproduce. A
    residual site whose sum is not seen is scheduled as an ordinary site.
    """
    sites = list(sites)
    schedule = result_or_error(lambda: _dry_run(run, sites, samples, output))
    # A sum that is not written with `+` or `add` is not detected. Passes then pause at that site
    # itself, as they do at one that is not residual.
    reached = schedule.stops if isinstance(schedule, Schedule) and schedule.faithful else {}
    if isinstance(schedule, Exception) or any(
        s.residual and s.module not in reached for s in sites
    ):
        plain = [
            site if site.module in reached else replace(site, residual=False) for site in sites
        ]
        schedule = _dry_run(run, plain, samples, output)
    return schedule


def _dry_run(run: Runner, sites: list[Site], samples: Samples, output: Any) -> Schedule:
    """Return the schedule from a run with interleaved passes, or from a lone pass if that fails.

    Interleaving fails if it raises an exception, or does not reproduce the probe's `output`.
    """
    # Activations that a model keeps in a list or a global are shared between interleaved passes.
    schedule = result_or_error(
        lambda: _record_schedule(run, sites, samples, output, resumable=True)
    )
    if isinstance(schedule, Exception) or not schedule.faithful:
        return _record_schedule(run, sites, samples, output, resumable=False)
    return schedule


def _record_schedule(
    run: Runner, sites: list[Site], samples: Samples, output: Any, *, resumable: bool
) -> Schedule:
    """Step a forward pass on the probe through `sites`, and return the schedule that it shows.

    With `resumable`, a pass on a different batch is advanced between the steps, to test whether
    passes disturb each other. The schedule is faithful if the probe's pass still returns `output`.
    """
    probe = samples.probe
    expected, volume = tensors(output), volume_of(probe)
    rows: dict[Site, float] = {}
    live_bytes: dict[Site, float] = {}
    sources = _InputSharing()
    modes = global_modes(run.model)
    with tentatively(run.model), Stream(run, sites, refitting=False).open() as stream:
        probe_pass, other_pass = Pass(stream, probe), Pass(stream, _make_different_batch(samples))
        tracker = MemoryTracker(run.model, probe, lambda: Pass.getcurrent() is probe_pass)
        try:
            while (call := probe_pass.advance(None)) is not None:
                site = call.site
                assert call.y is not None
                count = site.adapter.positions(site.module, call.y).numel()
                rows[site] = rows.get(site, 0) + count / volume
                live_bytes[site] = (
                    tracker.held_by(probe_pass.gr_frame, probe_pass.state.values) / volume
                )
                sources.record(call)
                # Modes such as autocast belong to the thread, and would leak from a waiting pass.
                resumable = resumable and global_modes(run.model) == modes
                if resumable:
                    other_pass.advance(None)
        finally:
            other_pass.abandon()
            probe_pass.abandon()
    actual = tensors(probe_pass.output)
    faithful = len(expected) == len(actual) and all(map(_is_close, expected, actual))
    # An expert may get few of the probe's rows, but on other data as many as all experts together.
    routed_rows = sum(count for site, count in rows.items() if site.routed)
    expert_rows = min(max(rows.values(), default=0), routed_rows)
    rows |= {site: max(expert_rows, 1 / volume) for site in rows if site.routed}
    stops = {
        site.module: Stop(site, rows[site], live_bytes[site], sources.first_reader[site])
        for site in rows
    }
    return Schedule(stops, resumable, faithful)


class _InputSharing:
    """A record of which consecutive layers read the same tensor, as attention's q, k and v do.

    Attributes:
        first_reader: For each site, the first module in the run of sites that read its input.
    """

    def __init__(self) -> None:
        self.first_reader: dict[Site, nn.Module] = {}
        # This is the latest input, its version counter, and the first module that read it.
        self._last: tuple[weakref.ref[Tensor], int, nn.Module] | None = None

    def record(self, call: SiteCall) -> None:
        """Record which module was the first to read this call's input, in its current version."""
        x = call.x
        if self._last is None or self._last[0]() is not x or self._last[1] != compat.version(x):
            self._last = weakref.ref(x), compat.version(x), call.site.module
        self.first_reader[call.site] = self._last[2]


def _is_close(expected: Tensor, actual: Tensor) -> bool:
    """Return whether two outputs are equal up to rounding. Only floats are compared."""
    if not expected.is_floating_point() or expected.equal(actual):
        return True
    atol = 1e-4 * float(zero_masked_entries(expected).abs().max())
    return expected.shape == actual.shape and torch.allclose(expected, actual, 1e-4, atol)


def _make_different_batch(samples: Samples) -> Any:
    """Return a batch that differs from the probe in its values and, if possible, in its size.

    The size must differ too, because some tensors, such as a mask of ones, have no other values.
    """
    count, shared = count_samples(samples.probe), samples.shared
    picks = torch.arange(count - 1 if count > 2 else count + 1, device="cpu") % count
    perturbed = enumerate(map(_perturb, tensors(samples.probe)))
    resized = [t if shared is None or i in shared else t[picks] for i, t in perturbed]
    return with_tensors(samples.probe, resized)


def _perturb(tensor: Tensor) -> Tensor:
    """Return a tensor of the same shape with other values, by flipping it, and halving floats."""
    if tensor.is_floating_point():
        return tensor.flip(0) * 0.5
    return tensor.flip(list(range(tensor.dim())))
