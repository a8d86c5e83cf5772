"""The teacher's outputs at each site, which are the targets of the regressions.

No refit changes them. So a pass that cannot wait goes on and caches those of the next few sites,
which are far smaller than its activations.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tp_mtlasso.calibration.sampling import Sampling, SiteOutput
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.sequential.streams import Stream

_Cache = dict[Sampling, list[SiteOutput]]


class TeacherOutputs:
    def __init__(self, teacher: Teacher, sites: Mapping[Sampling, Site]) -> None:
        """`sites` has, in the order of the sweep, the site whose outputs each regression fits."""
        self._teacher, self._order = teacher, list(sites)
        self._sites = {s: _counterpart(site, s, teacher) for s, site in sites.items()}
        self._caches: dict[int, _Cache] = {}  # by the number of their batch
        self.stream = Stream(teacher.run, self._sites.values(), edited=False)

    @property
    def cached_bytes(self) -> dict[int, int]:
        return {number: sum(map(_size, cache.values())) for number, cache in self._caches.items()}

    def at(self, sampling: Sampling, number: int, *, wait: bool, room: float) -> list[SiteOutput]:
        """Of each call on one batch. A pass that may not `wait` caches `room` bytes of others."""
        if sampling in self._caches.get(number, ()):
            return self._caches[number].pop(sampling)
        self._caches.pop(number, None)
        with self._teacher.layer_weights.active():
            outputs = self._computed(sampling, number)
            if not wait:
                self._caches[number] = self._ahead(sampling, number, room)
                self.stream.drop(number)
        return outputs

    def keep_only(self, waiting: Collection[int], cached: Collection[int]) -> None:
        self.stream.keep_only(waiting)
        self._caches = {n: cache for n, cache in self._caches.items() if n in cached}

    def _computed(self, sampling: Sampling, number: int) -> list[SiteOutput]:
        calls = self.stream.calls(
            self._sites[sampling], number, sampling.calibration.samples[number]
        )
        kept = self._teacher.kept_outputs.get(sampling.site.name)
        return [sampling.output(number, call, kept) for call in calls]

    def _ahead(self, sampling: Sampling, number: int, room: float) -> _Cache:
        cache: _Cache = {}
        for later in self._order[self._order.index(sampling) + 1 :]:
            if room <= 0 or later.site.calls > 1:  # which would take the pass to its end
                break
            if number in later.shares:
                room -= _size(outputs := self._computed(later, number))
                if room >= 0:
                    cache[later] = outputs
        return cache


def _counterpart(site: Site, sampling: Sampling, teacher: Teacher) -> Site:
    """The student's `site` in the teacher, which may be a model of its own."""
    student, dense = sampling.calibration.run.model, teacher.run.model
    if dense is student:
        return site
    norms = (dense.get_submodule(n) for n, m in student.named_modules() if m is site.norm)
    norm: Any = next(norms, None)
    return replace(site, module=dense.get_submodule(site.name), norm=norm)


def _size(outputs: list[SiteOutput]) -> int:
    return sum(output.nbytes for output in outputs)
