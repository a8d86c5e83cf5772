"""The keywords that all entry points share, and the checks on their values."""

import numbers
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypedDict, get_args

from tp_mtlasso.compression.reconstruction.candidates import FitOptions
from tp_mtlasso.compression.reconstruction.scoring import ScoringOptions
from tp_mtlasso.compression.recovery.distillation import RecoveryOptions
from tp_mtlasso.data.parsing import BatchFn
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.calling import ForwardFn
from tp_mtlasso.model.comparison.distance import ErrorFn
from tp_mtlasso.model.cost import Decayed
from tp_mtlasso.model.outputs.description import TaskName
from tp_mtlasso.numerics.regression.selection import Method
from tp_mtlasso.numerics.solvers.backends import Solver
from tp_mtlasso.utils.arguments import check_choice, check_functions, check_integer, check_number
from tp_mtlasso.utils.units import parse_limit

_LARGEST_SEED = 2**63 - 1


class Keywords(TypedDict, total=False):
    """The keywords that the pruner, the criterion, `refit` and `recover` all take."""

    validation: Any
    test: Any
    seed: int
    batch_fn: BatchFn | None
    forward_fn: ForwardFn | None
    error_fn: ErrorFn | None
    task: TaskName | None
    decayed: Decayed
    max_cost_ratio: float | None
    repair: bool
    selection: Method
    solver: Solver
    rank_rtol: float
    memory_limit: float | str | None
    distributed: bool
    progress: bool


@dataclass(frozen=True)
class Settings:
    """The user's keywords, checked. Each stage receives only its own group of options.

    The plain fields say how to read the data and call the model, and have their keywords' names.

    Attributes:
        chooses_by_verdict: Whether the target is a grade, for which more samples are held out.
        fit: How neurons are chosen and layers refitted.
        recovery: Whether and how the slim model is distilled afterwards.
        scoring: The user's functions for scoring and timing a model.
    """

    validation: Any = 0.125
    test: Any = None
    seed: int = 0
    batch_fn: BatchFn | None = None
    forward_fn: ForwardFn | None = None
    error_fn: ErrorFn | None = None
    task: TaskName | None = None
    decayed: Decayed = "all"
    memory_limit: float | str | None = None
    distributed: bool = True
    progress: bool = True
    chooses_by_verdict: bool = False
    fit: FitOptions = field(default_factory=FitOptions)
    recovery: RecoveryOptions = field(default_factory=RecoveryOptions)
    scoring: ScoringOptions = field(default_factory=ScoringOptions)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Sort the user's keywords into each stage's options, and raise if a value is invalid."""

        def take_fields_of(options: type) -> dict[str, Any]:
            return {f.name: keywords.pop(f.name) for f in fields(options) if f.name in keywords}

        fit = FitOptions(**take_fields_of(FitOptions))
        scoring = ScoringOptions(**take_fields_of(ScoringOptions))
        recovery = RecoveryOptions(**take_fields_of(RecoveryOptions))
        return cls(**keywords, fit=fit, recovery=recovery, scoring=scoring)

    def __post_init__(self) -> None:
        is_fraction = isinstance(self.validation, numbers.Real)
        if is_fraction or self.validation is None:
            check_number("validation", self.validation, "[0, 1)")
        if not callable(self.decayed):
            check_choice("decayed", self.decayed, ("all", "weights"))
        check_integer("seed", self.seed, 0, _LARGEST_SEED)
        object.__setattr__(self, "seed", int(self.seed))  # Torch's generators refuse numpy's ints.
        check_choice("task", self.task, (*get_args(TaskName), None))
        check_functions(batch_fn=self.batch_fn, forward_fn=self.forward_fn, error_fn=self.error_fn)
        check_choice("distributed", self.distributed, (True, False))
        check_choice("progress", self.progress, (True, False))
        parse_limit(self.memory_limit)
        if self.recovery.recover and is_fraction and not self.validation:
            raise ArgumentError(
                "`recover` needs samples set aside to choose the best weights, so `validation` "
                "cannot be 0. Raise `validation`, or turn `recover` off."
            )


SETTINGS = tuple(Keywords.__annotations__)
