"""Advance the student's and the teacher's forward passes together, from one layer to the next."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.calibration.memory.waiting import Claims, MemoryUse, grant_claims
from tp_mtlasso.calibration.sampling import Sampling, SiteOutput
from tp_mtlasso.calibration.sequential.streams import SiteCall, Stream
from tp_mtlasso.calibration.teacher_outputs import TeacherOutputs
from tp_mtlasso.data.pieces import volume_of

# The allocator uses this many bytes for each byte that a paused pass keeps alive.
_ALLOCATOR_OVERHEAD = 1.2


@dataclass
class Passes:
    """The paused forward passes of the student and the teacher, kept within the memory limit.

    Attributes:
        teacher: The source of the regression targets. If it is None, each layer's targets are its
            own outputs in the student.
        _claims: The memory that each batch may keep until the next site (layer to refit).
        _busy_bytes: The memory that the work on the current site needs.
    """

    calibration: Calibration
    student: Stream
    teacher: TeacherOutputs | None
    _claims: Claims = field(default_factory=dict)
    _busy_bytes: float = 0.0

    @property
    def streams(self) -> list[Stream]:
        """The student's stream of passes, followed by the teacher's if there is a teacher."""
        return [self.student] if self.teacher is None else [self.student, self.teacher.stream]

    @contextmanager
    def reading_layer(self, sampling: Sampling) -> Iterator[None]:
        """Prepare to read one layer with `pair_calls` in the `with` block, and allot its memory.

        The model must not be changed inside the block.
        """
        with ExitStack() as stack:
            for stream in self.streams:
                stack.enter_context(stream.shared.sharing_one_copy())
            self._share_memory(sampling)
            yield

    def pair_calls(
        self, sampling: Sampling, number: int, *, teacher_only: bool
    ) -> list[tuple[SiteCall, SiteOutput]]:
        """Advance both models to one layer on batch `number`, and pair their calls of that layer.

        Each pair is the student's call and the teacher's output at the sampled positions. If there
        is no teacher, or the teacher took another route through the model, the student's own output
        is the target instead. With `teacher_only`, the list is then empty.
        """
        self.calibration.memory.heap.make_room(self._busy_bytes)
        site = sampling.site
        dense = []
        if self.teacher is not None and not site.routed:
            wait = (MemoryUse.DENSE, number) in self._claims
            room = self._claims.get((MemoryUse.OUTPUTS, number), 0)
            dense = self.teacher.outputs_at(
                sampling, number, wait=wait, room=room / _ALLOCATOR_OVERHEAD
            )
        slim_calls = self.student.advance_to(site, number, self.calibration.samples[number])
        if (MemoryUse.SLIM, number) not in self._claims:
            self.student.drop(number)
        if [output.layout for output in dense] == [sampling.layout(s) for s in slim_calls]:
            return list(zip(slim_calls, dense, strict=True))
        if teacher_only:
            return []
        # There is no teacher, or it took another route, so the site is fitted to its own outputs.
        completed = [
            s if s.y is not None else replace(s, y=site.module.forward(s.x)) for s in slim_calls
        ]
        return [(s, sampling.sample_output(number, s)) for s in completed]

    def _share_memory(self, sampling: Sampling) -> None:
        """Reserve memory for a layer's regression, and drop passes and caches that do not fit."""
        memory, shape = self.calibration.memory, sampling.shape
        self._busy_bytes = shape.working_bytes() + memory.gathering_bytes(sampling.site, shape)
        self._claims = self._claims_that_fit(sampling)
        holding = {
            use: {number for kind, number in self._claims if kind is use} for use in MemoryUse
        }
        self.student.keep_only(holding[MemoryUse.SLIM])
        if self.teacher is not None:
            self.teacher.keep_only(holding[MemoryUse.DENSE], holding[MemoryUse.OUTPUTS])

    def _claims_that_fit(self, sampling: Sampling) -> Claims:
        """Return the bytes that each batch may keep in paused passes and caches after this layer.

        Nothing may be kept if passes cannot be interleaved, or if the layer is called several
        times.
        """
        calibration, memory = self.calibration, self.calibration.memory
        current = dict(self._claims)
        if not calibration.schedule.resumable or sampling.site.calls > 1:
            return {}
        bytes_per_element = (
            _ALLOCATOR_OVERHEAD
            * memory.loads[sampling.site.module].live_bytes
            * memory.activations.growth
        )
        sizes = {n: bytes_per_element * volume_of(calibration.samples[n]) for n in sampling.shares}
        # Cached outputs outlast the site that made room for them.
        for number, size in self.teacher.cached_bytes.items() if self.teacher else ():
            current[MemoryUse.OUTPUTS, number] = max(
                _ALLOCATOR_OVERHEAD * size, current.get((MemoryUse.OUTPUTS, number), 0)
            )
        uses = MemoryUse if self.teacher else [MemoryUse.SLIM]
        return grant_claims(uses, sizes, current, memory.for_sweeps - self._busy_bytes)
