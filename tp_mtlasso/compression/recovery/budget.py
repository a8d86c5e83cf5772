"""How long recovery trains by default, and whether it has to augment its data for that."""

import math
from dataclasses import dataclass

from tp_mtlasso.compression.recovery.tuning import TUNING


@dataclass(frozen=True)
class Workload:
    """The data and the models of one recovery, summed over all processes.

    Attributes:
        samples: The number of samples in an epoch.
        fitted: How many of them the refit used.
        steps_per_epoch: The number of batches in an epoch.
        teacher_macs: The MACs of the teacher's pass on one sample.
        student_macs: The MACs of the student's forward and backward passes on one sample.
        plain_epochs: How often the data can be repeated before it should be augmented. That is
            zero if the user augments it, and infinite if it cannot be augmented.
    """

    samples: int
    fitted: int
    steps_per_epoch: int
    teacher_macs: float
    student_macs: float
    plain_epochs: float

    def count_steps(self, macs: float) -> int:
        """Return how many steps fit in about `macs` MACs, within the bounds on the epochs."""
        first_epoch = self.samples * self._sample_macs
        epochs = macs / first_epoch
        if epochs > 1:
            # The teacher has to run only once on data that is not augmented.
            plain = 1 + (macs - first_epoch) / max(self.samples * self.student_macs, 1)
            epochs = max(epochs, min(plain, self.plain_epochs))
        # New samples teach more than repeated ones, so they are worth going over the budget.
        least = min(TUNING.new_data_budgets * macs / first_epoch, 1)
        least = max(least, TUNING.min_epochs * self.fitted / self.samples)
        return math.ceil(min(max(epochs, least), self._max_epochs) * self.steps_per_epoch)

    @property
    def max_steps(self) -> int:
        """The number of steps after which even a long time limit has nothing more to gain."""
        return TUNING.max_timed_epochs * self.steps_per_epoch

    @property
    def trial_steps(self) -> int:
        """The steps in which training must show a gain. They cost little beside a refit."""
        samples = TUNING.trial_passes * self.fitted * self.teacher_macs / self._sample_macs
        least, most = TUNING.trial_step_bounds
        return min(max(round(samples / self.samples * self.steps_per_epoch), least), most)

    def count_plain_epochs(self, steps: int) -> float:
        """Return how many epochs of a run of `steps` come before any augmentation starts."""
        if not self._can_augment or steps <= math.ceil(self.plain_epochs * self.steps_per_epoch):
            return math.inf
        # New samples teach most as they are. The refit has already learnt what the fitted ones do.
        return self.plain_epochs if self.samples > self.fitted else 0

    @property
    def _can_augment(self) -> bool:
        """Whether there is a way to augment the data."""
        return math.isfinite(self.plain_epochs)

    @property
    def _max_epochs(self) -> int:
        """The most epochs that are run by default."""
        return TUNING.max_augmented_epochs if self._can_augment else TUNING.max_epochs

    @property
    def _sample_macs(self) -> float:
        """The MACs of training on a sample that the teacher has not seen yet."""
        return max(self.teacher_macs + self.student_macs, 1)
