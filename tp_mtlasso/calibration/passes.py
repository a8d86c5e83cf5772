"""The slim and the dense pass of each batch, brought to one site after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from tp_mtlasso.calibration.calibration import Calibration, Teacher
from tp_mtlasso.calibration.sampling import Lesson, Reading
from tp_mtlasso.calibration.teacher_outputs import Tutor
from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.memory.waiting import Claims, Use, granted
from tp_mtlasso.sequential.streams import Sighting, Stream

_WASTE = 1.2  # what the allocator takes for each byte that a waiting pass holds


@contextmanager
def open_passes(
    calibration: Calibration, agenda: Sequence[Reading], teacher: Teacher | None
) -> Iterator[Passes]:
    sites = [reading.site for reading in agenda]
    with ExitStack() as stack:
        slim, tutor = Stream(calibration.run, sites, edited=teacher is not None), None
        stack.enter_context(slim.open())
        if teacher is not None:
            dense = Stream(teacher.run, map(teacher.counterpart, sites), edited=False)
            tutor = Tutor(teacher, stack.enter_context(dense.open()), agenda)
        yield Passes(calibration, slim, tutor)


@dataclass
class Passes:
    calibration: Calibration
    _slim: Stream
    tutor: Tutor | None
    _claims: Claims = field(default_factory=dict)
    _busy_bytes: float = 0.0  # what the site in hand takes

    @contextmanager
    def at(self, reading: Reading) -> Iterator[None]:
        """For the `calls` of one site. The model must not be edited inside."""
        streams = [self._slim] if self.tutor is None else [self._slim, self.tutor.stream]
        with ExitStack() as stack:
            for stream in streams:
                stack.enter_context(stream.commons.settled())
            self._turn_to(reading)
            yield

    def calls(
        self, reading: Reading, number: int, *, taught_only: bool
    ) -> list[tuple[Sighting, Lesson]]:
        """Each call of the site on one batch, in the slim model and in the dense one."""
        self.calibration.allowance.make_room(self._busy_bytes)
        site, claims, lessons = reading.site, self._claims, []
        if self.tutor is not None:
            wait, room = (Use.DENSE, number) in claims, claims.get((Use.NOTES, number), 0)
            lessons = self.tutor.lessons(reading, number, wait=wait, room=room / _WASTE)
        seen = self._slim.sightings(site, number, self.calibration.samples[number])
        if (Use.SLIM, number) not in claims:
            self._slim.drop(number)
        if [lesson.layout for lesson in lessons] == [reading.layout(s) for s in seen]:
            return list(zip(seen, lessons, strict=True))
        if taught_only:
            return []
        # No teacher, or one that took another route: the site is to go on as it does.
        own = [s if s.y is not None else replace(s, y=site.module.forward(s.x)) for s in seen]
        return [(s, reading.lesson(number, s)) for s in own]

    def _turn_to(self, reading: Reading) -> None:
        """Make room for its work, and decide what the batches may hold after it."""
        site, shape = reading.site, reading.shape
        self._busy_bytes = shape.working_bytes() + self.calibration.gathering_bytes(site, shape)
        self._claims = self._with_room(reading)
        holding = {use: {number for kind, number in self._claims if kind is use} for use in Use}
        self._slim.keep_only(holding[Use.SLIM])
        if self.tutor is not None:
            self.tutor.keep_only(holding[Use.DENSE], holding[Use.NOTES])

    def _with_room(self, reading: Reading) -> Claims:
        calibration, held = self.calibration, dict(self._claims)
        if not calibration.schedule.resumable or reading.site.calls > 1:
            return {}
        live = calibration.schedule.stops[reading.site.module].live_bytes
        each = _WASTE * live * calibration.activations.growth
        sizes = {number: each * volume_of(calibration.samples[number]) for number in reading.shares}
        # Notes outlast the site that made room for them.
        for number, size in self.tutor.noted_bytes.items() if self.tutor else ():
            held[Use.NOTES, number] = max(_WASTE * size, held.get((Use.NOTES, number), 0))
        uses = Use if self.tutor else [Use.SLIM]
        return granted(uses, sizes, held, calibration.memory - self._busy_bytes)
