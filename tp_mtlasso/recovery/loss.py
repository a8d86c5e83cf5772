"""What the student is to match: the teacher's outputs, and its last map before any pooling.

One pooled output says little about a sample. The map has hundreds of positions that say as much.
Its channels may have been cut and rescaled, so a linear fit takes the student's to the teacher's.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.agreement import divergences
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.error_sums import centred
from tp_mtlasso.model.outputs import (
    cache_sized,
    main_outputs,
    masked_entries,
    side_outputs,
    unmasked,
)
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.task import Task
from tp_mtlasso.model.teacher import Teacher

_WEIGHTS = {"squares": 1.0, "divergence": 1.0, "map": 3.0}
_SQUARES_BESIDE_TOKENS = 0.25  # most of a vocabulary's logits are of words that never come
_RIDGE = 1e-4


@dataclass(frozen=True)
class Seen:
    """One model's results on one batch."""

    output: Any
    map: Tensor | None  # rows × channels


@dataclass(frozen=True)
class Loss:
    run: Runner
    teacher: Teacher
    task: Task
    mapped: str | None = None  # the name of the module that gives the map
    projection: Tensor | None = None  # from the student's channels and a one
    temperatures: Mapping[str, float] = field(default_factory=dict)
    scales: Mapping[str, float] = field(
        default_factory=dict
    )  # of each term, to start at its weight

    @classmethod
    def of(
        cls, run: Runner, teacher: Teacher, task: Task, batches: list[Any], processes: Processes
    ) -> "Loss":
        loss = cls(run, teacher, task, processes.gather(_last_map(run, teacher, batches[0]))[0])
        if loss.mapped is not None:
            loss = replace(loss, projection=loss._fitted_projection(batches, processes))
        loss = replace(
            loss, temperatures=processes.gather(_temperatures(teacher, task, batches[0]))[0]
        )
        sums: Counter[str] = Counter()
        for batch in batches:
            sums.update({name: float(term) for name, term in loss._terms(batch).items()})
        sums = processes.sum(sums)
        count = processes.sum(len(batches))
        return replace(
            loss, scales={n: loss._weight(n) * count / s for n, s in sums.items() if s > 0}
        )

    def __call__(self, batch: Any, *, outputs_only: bool = False) -> Tensor:
        terms = self._terms(batch)
        wanted = (name for name in terms if not (outputs_only and name == "map"))
        return torch.stack([self.scales.get(name, 0.0) * terms[name] for name in wanted]).sum()

    def _weight(self, term: str) -> float:
        kind, _, name = term.partition(" ")
        is_minor = kind == "squares" and self.task.head(name).kind == "tokens"
        return _SQUARES_BESIDE_TOKENS if is_minor else _WEIGHTS[kind]

    def _terms(self, batch: Any) -> dict[str, Tensor]:
        slim, dense = self._both(batch)
        terms, found = {}, main_outputs(slim.output) | side_outputs(slim.output)
        for name, y in (main_outputs(dense.output) | side_outputs(dense.output)).items():
            ours, theirs = (self.task.rows(name, t, batch).values for t in (found[name], y))
            parts = zip(cache_sized(ours), cache_sized(theirs), strict=True)
            sums = torch.stack([self._sums(name, *part) for part in parts]).sum(0) / max(
                len(ours), 1
            )
            terms[f"squares {name}"], terms[f"divergence {name}"] = sums
        if self.projection is not None and slim.map is not None and dense.map is not None:
            projected = torch.addmm(self.projection[-1], slim.map, self.projection[:-1])
            terms["map"] = (projected - dense.map).square().mean()
        return terms

    def _sums(self, name: str, ours: Tensor, theirs: Tensor) -> Tensor:
        """Of the squared errors, and of the divergences if the rows are scores of classes."""
        head, errors = self.task.head(name), ours - theirs
        if (masked := masked_entries(theirs)) is not None:
            errors = errors.masked_fill(masked, 0).nan_to_num(0, 0, 0)
        if head.centred:
            errors = centred(errors, None if masked is None else ~masked)
        if (units := head.units_for(errors)) is not None:
            errors = errors / units.scales.to(errors)
        divergence = errors.new_zeros(())
        if head.kind in ("classes", "tokens"):
            warmth = self.temperatures.get(name, 1.0)
            divergence = divergences(ours / warmth, theirs / warmth, head).sum()
        return torch.stack([errors.square().sum(), divergence])

    def _both(self, batch: Any) -> tuple[Seen, Seen]:
        with self.teacher.active() as run:  # first, since it swaps the weights that autograd saves
            dense = self._seen(run, batch)
        return self._seen(self.run, batch), dense

    def _seen(self, run: Runner, batch: Any) -> Seen:
        if self.mapped is None:
            return Seen(run(batch), None)
        maps: list[Tensor] = []
        module = run.model.get_submodule(self.mapped)
        with module.register_forward_hook(lambda _, __, y: maps.append(y.clone())):
            output = run(batch)
        if not maps:
            return Seen(output, None)
        last = maps[-1].movedim(_channel_axis(run.model, maps[-1]), -1)
        real = next(
            (m for _, m in self.task.padding.real(batch) if m.shape == last.shape[:-1]), None
        )
        return Seen(output, last.flatten(0, -2) if real is None else last[real.to(last.device)])

    def _fitted_projection(self, batches: list[Any], processes: Processes) -> Tensor | None:
        gram: Any = 0
        cross: Any = 0
        for slim, dense in map(self._both, batches):
            if slim.map is not None and dense.map is not None and len(slim.map) == len(dense.map):
                features = F.pad(slim.map, (0, 1), value=1)
                gram = gram + (features.T @ features).double()
                cross = cross + (features.T @ dense.map).double()
        if not all(processes.gather(isinstance(gram, Tensor))):
            return None
        gram, cross = processes.sum(gram), processes.sum(cross)
        gram.diagonal().add_(_RIDGE * (gram.diagonal() + gram.diagonal().mean()))
        projection: Tensor = torch.linalg.solve(gram, cross)
        return projection.to(next(self.run.model.parameters()))


def _temperatures(teacher: Teacher, task: Task, batch: Any) -> dict[str, float]:
    """At which a classifier is unsure. Of samples that it was trained on it is all too sure."""
    scores = {
        n: y for n, y in main_outputs(teacher(batch)).items() if task.head(n).kind == "classes"
    }
    spreads = {n: centred(unmasked(task.rows(n, y, batch).values)).std() for n, y in scores.items()}
    return {name: max(float(spread), 1.0) for name, spread in spreads.items()}


def _channel_axis(model: nn.Module, y: Tensor) -> int:
    sequences_are_convolved = any(isinstance(module, nn.Conv1d) for module in model.modules())
    return 1 if y.dim() > 3 or sequences_are_convolved else -1


def _last_map(run: Runner, teacher: Teacher, batch: Any) -> str | None:
    """The last module of both models whose output has positions, if the model's own has none."""

    def maps(run: Runner) -> dict[str, torch.Size]:
        found: dict[str, torch.Size] = {}

        def note(name: str, module: nn.Module, _: Any, y: Any) -> None:
            if isinstance(y, Tensor) and y.is_floating_point() and y.dim() > 2:
                positions = y.movedim(_channel_axis(run.model, y), -1).shape[:-1]
                if positions.numel() > len(y):
                    found.pop(name, None)
                    found[name] = positions

        with tentatively(run.model):
            for name, module in run.model.named_modules():
                module.register_forward_hook(partial(note, name))
            output = run(batch)
        return {} if any(y.dim() > 2 for y in main_outputs(output).values()) else found

    with teacher.active() as dense:
        theirs = maps(dense)
    return next(
        (name for name, own in reversed(maps(run).items()) if theirs.get(name) == own), None
    )
