"""The keywords that everything which fits a model shares, checked once."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from torch import nn

from tp_mtlasso.data.example import guess_example, read_example
from tp_mtlasso.data.parsing import BatchFn
from tp_mtlasso.data.reading import Data, own_randomness, read_batches
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.memory.limit import host_limit
from tp_mtlasso.model.calling import ForwardFn, device_of
from tp_mtlasso.model.cost import Decayed
from tp_mtlasso.model.distance import ErrorFn
from tp_mtlasso.model.task import TaskName
from tp_mtlasso.regression.selection import Method
from tp_mtlasso.solvers.backends import Solver
from tp_mtlasso.utils.arguments import check_choice, check_functions, check_integer, check_number
from tp_mtlasso.utils.units import parse_limit

_LARGEST_SEED = 2**63 - 1


Augment = Callable[[Any], Any] | Literal[False] | None
Evaluate = Callable[[nn.Module], Any]
LatencyFn = Callable[[nn.Module], Any]


class Keywords(TypedDict, total=False):
    """`Settings`, as a signature takes them."""

    validation: Any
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
    validation: Any = 0.125
    seed: int = 0
    batch_fn: BatchFn | None = None
    forward_fn: ForwardFn | None = None
    error_fn: ErrorFn | None = None
    task: TaskName | None = None
    decayed: Decayed = "all"
    max_cost_ratio: float | None = 1.0
    repair: bool = True
    selection: Method = "polished"
    solver: Solver = "newton"
    rank_rtol: float = 1e-3
    memory_limit: float | str | None = None
    distributed: bool = True
    progress: bool = True
    # Not among the shared keywords: only the pruner and `recover` take these.
    recover: bool | int = False
    augment: Augment = None
    evaluate: Evaluate | None = None
    higher_is_better: bool = True
    latency_fn: LatencyFn | None = None

    def __post_init__(self) -> None:
        if isinstance(self.validation, numbers.Real) or self.validation is None:
            check_number("validation", self.validation, "[0, 1)")
        if self.max_cost_ratio is not None:
            check_number("max_cost_ratio", self.max_cost_ratio, "(0, inf]")
        if not callable(self.decayed):
            check_choice("decayed", self.decayed, ("all", "weights"))
        check_integer("seed", self.seed, 0, _LARGEST_SEED)
        object.__setattr__(self, "seed", int(self.seed))  # torch's generators refuse numpy's
        check_number("rank_rtol", self.rank_rtol, "(0, 1)")
        check_choice("selection", self.selection, get_args(Method))
        check_choice("task", self.task, (*get_args(TaskName), None))
        check_choice("solver", self.solver, get_args(Solver))
        if self.selection == "greedy" and self.solver != "newton":
            raise ArgumentError("`solver` cannot be honoured: selection='greedy' solves no lasso.")
        check_functions(batch_fn=self.batch_fn, forward_fn=self.forward_fn, error_fn=self.error_fn)
        check_functions(evaluate=self.evaluate, latency_fn=self.latency_fn)
        for switch in ("repair", "distributed", "progress", "higher_is_better"):
            check_choice(switch, getattr(self, switch), (True, False))
        parse_limit(self.memory_limit)
        if not isinstance(self.recover, bool):
            check_integer("recover", self.recover, 0)
        if self.augment is not False:
            check_functions(augment=self.augment)
        if self.augment and not self.recover:
            raise ArgumentError("`augment` cannot be honoured: it serves `recover`, which is off.")
        if self.recover and isinstance(self.validation, numbers.Real) and not self.validation:
            raise ArgumentError(
                "`recover` is judged on samples set aside, so `validation` cannot be 0."
            )

    def read(
        self, model: nn.Module, example: Any, calibration: Any, *, guess: bool = False
    ) -> Data:
        """The user's data. With `guess`, an `example` of None is taken from `calibration`."""
        signature = Signature(model, self.forward_fn)
        if guess and example is None:
            with own_randomness(f"example {self.seed}", calibration, self.batch_fn):
                return self.read(model, *guess_example(calibration, signature, self.batch_fn))
        example = read_example(example)

        # The data waits in main memory, of which a limit for a GPU says nothing.
        limit = parse_limit(self.memory_limit) if device_of(model).type == "cpu" else None
        limit = limit or host_limit()

        def batches(data: Any, what: str) -> list[Any]:
            return read_batches(data, signature, example, self.batch_fn, what, self.seed, limit)

        fitted = batches(calibration, "calibration")
        if isinstance(self.validation, numbers.Real):
            return Data(example, fitted, float(self.validation))
        return Data(example, fitted, batches(self.validation, "validation"))


SETTINGS = tuple(Keywords.__annotations__)
