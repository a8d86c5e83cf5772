"""Compute the teacher's outputs at each layer, which are the targets of the regressions.

No refit changes these outputs. So if there is no memory to keep a pass paused, it runs ahead and
caches the outputs of the next few layers, which are far smaller than its activations.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tp_mtlasso.calibration.sampling import Sampling, SiteOutput
from tp_mtlasso.calibration.sequential.streams import Stream
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.structure.graph.sites import Site

_Cache = dict[Sampling, list[SiteOutput]]


class TeacherOutputs:
    """The dense model's sampled outputs at each layer, which are computed on demand or cached."""

    def __init__(self, teacher: Teacher, sites: Mapping[Sampling, Site]) -> None:
        """Prepare the teacher's passes.

        `sites` maps the sampling of each regression, in the order of execution, to the student's
        layer whose outputs in the teacher are the targets.
        """
        self._teacher, self._order = teacher, list(sites)
        self._sites = {s: _site_in_teacher(site, s, teacher) for s, site in sites.items()}
        self._caches: dict[int, _Cache] = {}  # The keys are the numbers of the batches.
        self.stream = Stream(teacher.run, self._sites.values(), refitting=False)

    @property
    def cached_bytes(self) -> dict[int, int]:
        """The bytes of outputs that are cached for each batch, by the number of the batch."""
        return {
            number: sum(map(_total_bytes, cache.values())) for number, cache in self._caches.items()
        }

    def outputs_at(
        self, sampling: Sampling, number: int, *, wait: bool, room: float
    ) -> list[SiteOutput]:
        """Return the teacher's sampled outputs for each call of one layer on batch `number`.

        With `wait`, the teacher's pass stays paused at the layer. Otherwise it caches up to `room`
        bytes of the outputs of later layers, and is then dropped.
        """
        if sampling in self._caches.get(number, ()):
            return self._caches[number].pop(sampling)
        self._caches.pop(number, None)
        with self._teacher.layer_weights.active():
            outputs = self._compute_outputs(sampling, number)
            if not wait:
                self._caches[number] = self._compute_ahead(sampling, number, room)
                self.stream.drop(number)
        return outputs

    def keep_only(self, waiting: Collection[int], cached: Collection[int]) -> None:
        """Keep only the paused passes of the batches in `waiting`, and the caches of `cached`."""
        self.stream.keep_only(waiting)
        self._caches = {n: cache for n, cache in self._caches.items() if n in cached}

    def _compute_outputs(self, sampling: Sampling, number: int) -> list[SiteOutput]:
        """Advance the teacher's pass on one batch to a layer, and return its sampled outputs."""
        calls = self.stream.advance_to(
            self._sites[sampling], number, sampling.calibration.samples[number]
        )
        kept = self._teacher.kept_outputs.get(sampling.site.name)
        return [sampling.sample_output(number, call, kept) for call in calls]

    def _compute_ahead(self, sampling: Sampling, number: int, room: float) -> _Cache:
        """Run the teacher beyond the layer of `sampling`, and return up to `room` bytes of outputs.

        The result has the outputs of the following layers on batch `number`, by their sampling.
        """
        cache: _Cache = {}
        for later in self._order[self._order.index(sampling) + 1 :]:
            # Reading a layer that is called several times would run the pass to its end.
            if room <= 0 or later.site.calls > 1:
                break
            if number in later.shares:
                room -= _total_bytes(outputs := self._compute_outputs(later, number))
                if room >= 0:
                    cache[later] = outputs
        return cache


def _site_in_teacher(site: Site, sampling: Sampling, teacher: Teacher) -> Site:
    """Return the teacher's version of the student's `site`, or `site` if they share one model."""
    student, dense = sampling.calibration.run.model, teacher.run.model
    if dense is student:
        return site
    norms = (dense.get_submodule(n) for n, m in student.named_modules() if m is site.norm)
    norm: Any = next(norms, None)
    return replace(site, module=dense.get_submodule(site.name), norm=norm)


def _total_bytes(outputs: list[SiteOutput]) -> int:
    """Return the total size of `outputs`, in bytes."""
    return sum(output.nbytes for output in outputs)
