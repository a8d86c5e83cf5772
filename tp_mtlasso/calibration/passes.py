"""The student's and the teacher's pass on each batch, brought to one site after another."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.sampling import Sampling, SiteOutput
from tp_mtlasso.calibration.teacher_outputs import TeacherOutputs
from tp_mtlasso.data.pieces import volume_of
from tp_mtlasso.memory.waiting import Claims, Use, granted
from tp_mtlasso.sequential.streams import SiteCall, Stream

_WASTE = 1.2  # what the allocator takes for each byte that a waiting pass holds


@dataclass
class Passes:
    calibration: Calibration
    student: Stream
    teacher: TeacherOutputs | None
    _claims: Claims = field(default_factory=dict)
    _busy_bytes: float = 0.0  # what the site in hand takes

    @property
    def streams(self) -> list[Stream]:
        return [self.student] if self.teacher is None else [self.student, self.teacher.stream]

    @contextmanager
    def at(self, sampling: Sampling) -> Iterator[None]:
        """For the `calls` of one site. The model must not be edited inside."""
        with ExitStack() as stack:
            for stream in self.streams:
                stack.enter_context(stream.shared.settled())
            self._share_memory(sampling)
            yield

    def calls(
        self, sampling: Sampling, number: int, *, teacher_only: bool
    ) -> list[tuple[SiteCall, SiteOutput]]:
        """Each call of the site on one batch in the student, with what the teacher gives for it."""
        self.calibration.memory.heap.make_room(self._busy_bytes)
        site, claims, dense = sampling.site, self._claims, []
        if self.teacher is not None and not site.routed:
            wait, room = (Use.DENSE, number) in claims, claims.get((Use.OUTPUTS, number), 0)
            dense = self.teacher.at(sampling, number, wait=wait, room=room / _WASTE)
        seen = self.student.calls(site, number, self.calibration.samples[number])
        if (Use.SLIM, number) not in claims:
            self.student.drop(number)
        if [output.layout for output in dense] == [sampling.layout(s) for s in seen]:
            return list(zip(seen, dense, strict=True))
        if teacher_only:
            return []
        # No teacher, or one that took another route: the site is to go on as it does.
        own = [s if s.y is not None else replace(s, y=site.module.forward(s.x)) for s in seen]
        return [(s, sampling.output(number, s)) for s in own]

    def _share_memory(self, sampling: Sampling) -> None:
        """Make room for the site's work, and decide what the batches may hold after it."""
        memory, shape = self.calibration.memory, sampling.shape
        self._busy_bytes = shape.working_bytes() + memory.gathering_bytes(sampling.site, shape)
        self._claims = self._with_room(sampling)
        holding = {use: {number for kind, number in self._claims if kind is use} for use in Use}
        self.student.keep_only(holding[Use.SLIM])
        if self.teacher is not None:
            self.teacher.keep_only(holding[Use.DENSE], holding[Use.OUTPUTS])

    def _with_room(self, sampling: Sampling) -> Claims:
        calibration, memory, held = self.calibration, self.calibration.memory, dict(self._claims)
        if not calibration.schedule.resumable or sampling.site.calls > 1:
            return {}
        each = _WASTE * memory.loads[sampling.site.module].live_bytes * memory.activations.growth
        sizes = {n: each * volume_of(calibration.samples[n]) for n in sampling.shares}
        # Cached outputs outlast the site that made room for them.
        for number, size in self.teacher.cached_bytes.items() if self.teacher else ():
            held[Use.OUTPUTS, number] = max(_WASTE * size, held.get((Use.OUTPUTS, number), 0))
        uses = Use if self.teacher else [Use.SLIM]
        return granted(uses, sizes, held, memory.for_sweeps - self._busy_bytes)
