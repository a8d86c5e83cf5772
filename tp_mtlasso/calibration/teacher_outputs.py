"""Running the dense model for its lessons.

No refit changes them. So a pass that cannot wait goes on and notes those of the next few sites,
which are far smaller than its activations.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tp_mtlasso.calibration.calibration import Teacher
from tp_mtlasso.calibration.sampling import Lesson, Reading
from tp_mtlasso.sequential.streams import Stream

Notes = dict[Reading, list[Lesson]]


class Tutor:
    def __init__(self, teacher: Teacher, stream: Stream, agenda: Sequence[Reading]) -> None:
        self._teacher, self.stream, self._agenda = teacher, stream, agenda
        self._notes: dict[int, Notes] = {}  # by the number of their batch

    @property
    def noted_bytes(self) -> dict[int, int]:
        return {number: sum(map(_size, notes.values())) for number, notes in self._notes.items()}

    def lessons(self, reading: Reading, number: int, *, wait: bool, room: float) -> list[Lesson]:
        """Of each call on one batch. A pass that may not `wait` leaves `room` bytes of notes."""
        if reading in self._notes.get(number, ()):
            return self._notes[number].pop(reading)
        self._notes.pop(number, None)
        with self._teacher.values.active():
            lessons = self._taught(reading, number)
            if not wait:
                self._notes[number] = self._ahead(reading, number, room)
                self.stream.drop(number)
        return lessons

    def keep_only(self, waiting: Collection[int], noted: Collection[int]) -> None:
        self.stream.keep_only(waiting)
        self._notes = {number: notes for number, notes in self._notes.items() if number in noted}

    def _taught(self, reading: Reading, number: int) -> list[Lesson]:
        site, batch = self._teacher.counterpart(reading.site), reading.calibration.samples[number]
        kept = None if site is reading.site else self._teacher.kept_outputs.get(reading.site.name)
        return [reading.lesson(number, s, kept) for s in self.stream.sightings(site, number, batch)]

    def _ahead(self, reading: Reading, number: int, room: float) -> Notes:
        notes: Notes = {}
        for later in self._agenda[self._agenda.index(reading) + 1 :]:
            if room <= 0 or later.site.calls > 1:  # which would take the pass to its end
                break
            if number in later.shares:
                room -= _size(lessons := self._taught(later, number))
                if room >= 0:
                    notes[later] = lessons
        return notes


def _size(lessons: list[Lesson]) -> int:
    return sum(lesson.nbytes for lesson in lessons)
