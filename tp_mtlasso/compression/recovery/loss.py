"""The distillation loss: match the teacher's outputs, and its last feature map before pooling.

One pooled output says little about a sample, while the feature map has hundreds of positions that
each say as much. The student's channels may have been cut and rescaled, so a linear projection
takes them to the teacher's.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.outputs.tensors import cache_sized, main_outputs, side_outputs
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.tasks.schema import OutputSchema
from tp_mtlasso.model.teacher import Teacher


@dataclass(frozen=True)
class _ForwardResult:
    """One model's output on one batch, and its feature map as rows × channels if it has one."""

    output: Any
    map: Tensor | None


@dataclass(frozen=True)
class Loss:
    """The distillation loss of a student against its teacher, as a function of a batch.

    Its terms are named "squares <output>", "divergence <output>" and "map".

    Attributes:
        run: Runs the student.
        schema: The description of the outputs, each of whose tasks supplies that output's terms.
        map_module: The name of the module that gives the feature map, or None if none is matched.
        projection: The affine map from the student's channels to the teacher's, as
            (student channels + 1) × teacher channels, with the bias last.
        temperatures: The distillation temperature of each output.
        scales: The factor of each term, with which that term starts at its weight.
    """

    run: Runner
    teacher: Teacher
    schema: OutputSchema
    map_module: str | None = None
    projection: Tensor | None = None
    temperatures: Mapping[str, float] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        run: Runner,
        teacher: Teacher,
        schema: OutputSchema,
        batches: list[Any],
        processes: Processes,
    ) -> "Loss":
        """Build the loss, fitting its projection, temperatures and scales on a few `batches`."""
        # All processes take the first one's choices, so that they minimise the same loss.
        map_module = processes.gather(_find_last_map(run, teacher, batches[0]))[0]
        loss = cls(run, teacher, schema, map_module)
        if map_module is not None:
            loss = replace(loss, projection=loss._fit_projection(batches, processes))
        temperatures = processes.gather(_estimate_temperatures(teacher, schema, batches[0]))[0]
        loss = replace(loss, temperatures=temperatures)
        sums: Counter[str] = Counter()
        for batch in batches:
            sums.update({name: float(term) for name, term in loss._compute_terms(batch).items()})
        sums = processes.sum(sums)
        count = processes.sum(len(batches))
        return replace(
            loss, scales={n: loss._weight_of(n) * count / s for n, s in sums.items() if s > 0}
        )

    def __call__(self, batch: Any, *, outputs_only: bool = False) -> Tensor:
        """Run both models on `batch` and return the loss. `outputs_only` omits the map's term."""
        terms = self._compute_terms(batch)
        wanted = (name for name in terms if not (outputs_only and name == "map"))
        return torch.stack([self.scales.get(name, 0.0) * terms[name] for name in wanted]).sum()

    def _weight_of(self, term: str) -> float:
        """Return the value that the term called `term` is scaled to have before training."""
        kind, _, name = term.partition(" ")
        if kind == "squares":
            return self.schema.task_of(name).squared_error_weight
        return TUNING.feature_map_weight if kind == "map" else TUNING.divergence_weight

    def _compute_terms(self, batch: Any) -> dict[str, Tensor]:
        """Run both models on `batch`, and return each unscaled term of the loss by name."""
        slim, dense = self._run_both(batch)
        slim_outputs = main_outputs(slim.output) | side_outputs(slim.output)
        terms = {}
        for name, y in (main_outputs(dense.output) | side_outputs(dense.output)).items():
            slim_rows, dense_rows = (
                self.schema.to_rows(name, t, batch).values for t in (slim_outputs[name], y)
            )
            sum_losses = self.schema.task_of(name).sum_losses
            temperature = self.temperatures.get(name, 1.0)
            parts = zip(cache_sized(slim_rows), cache_sized(dense_rows), strict=True)
            sums = torch.stack([sum_losses(*part, temperature) for part in parts]).sum(0)
            terms[f"squares {name}"], terms[f"divergence {name}"] = sums / max(len(slim_rows), 1)
        if self.projection is not None and slim.map is not None and dense.map is not None:
            projected = torch.addmm(self.projection[-1], slim.map, self.projection[:-1])
            terms["map"] = (projected - dense.map).square().mean()
        return terms

    def _run_both(self, batch: Any) -> tuple[_ForwardResult, _ForwardResult]:
        """Return the student's result on `batch`, and the teacher's."""
        # The teacher runs first, since it swaps the weights that autograd saves.
        with self.teacher.active() as run:
            dense = self._run_model(run, batch)
        return self._run_model(self.run, batch), dense

    def _run_model(self, run: Runner, batch: Any) -> _ForwardResult:
        """Run one model on `batch`, and capture its feature map without padded positions."""
        if self.map_module is None:
            return _ForwardResult(run(batch), None)
        maps: list[Tensor] = []
        module = run.model.get_submodule(self.map_module)
        with module.register_forward_hook(lambda _, __, y: maps.append(y.clone())):
            output = run(batch)
        if not maps:
            return _ForwardResult(output, None)
        last = maps[-1].movedim(_channel_axis(run.model, maps[-1]), -1)
        masks = (real for _, real in self.schema.padding.real_positions(batch))
        real = next((mask for mask in masks if mask.shape == last.shape[:-1]), None)
        rows = last.flatten(0, -2) if real is None else last[real.to(last.device)]
        return _ForwardResult(output, rows)

    def _fit_projection(self, batches: list[Any], processes: Processes) -> Tensor | None:
        """Fit the ridge regression from the student's feature map to the teacher's.

        The result is None if some process has no batch on which the two maps match in size.
        """
        gram: Any = 0
        cross: Any = 0
        for slim, dense in map(self._run_both, batches):
            if slim.map is not None and dense.map is not None and len(slim.map) == len(dense.map):
                features = F.pad(slim.map, (0, 1), value=1)
                gram = gram + (features.T @ features).double()
                cross = cross + (features.T @ dense.map).double()
        if not all(processes.gather(isinstance(gram, Tensor))):
            return None
        gram, cross = processes.sum(gram), processes.sum(cross)
        gram.diagonal().add_(TUNING.projection_ridge * (gram.diagonal() + gram.diagonal().mean()))
        projection: Tensor = torch.linalg.solve(gram, cross)
        return projection.to(next(self.run.model.parameters()))


def _estimate_temperatures(teacher: Teacher, schema: OutputSchema, batch: Any) -> dict[str, float]:
    """Return a distillation temperature for each main output, from the teacher on `batch`."""
    return {
        name: schema.task_of(name).estimate_temperature(schema.to_rows(name, y, batch).values)
        for name, y in main_outputs(teacher(batch)).items()
    }


def _channel_axis(model: nn.Module, y: Tensor) -> int:
    """Return the likely axis of the channels in `y`, a feature map from inside `model`."""
    sequences_are_convolved = any(isinstance(module, nn.Conv1d) for module in model.modules())
    return 1 if y.dim() > 3 or sequences_are_convolved else -1


def _find_last_map(run: Runner, teacher: Teacher, batch: Any) -> str | None:
    """Return the name of the last module that gives a feature map of equal size in both models.

    The result is None if there is none, or if the model's output has positions itself.
    """

    def record_maps(run: Runner) -> dict[str, torch.Size]:
        """Return the shape of the positions in each module's output, in the order of calls."""
        shapes: dict[str, torch.Size] = {}

        def record(name: str, module: nn.Module, _: Any, y: Any) -> None:
            if isinstance(y, Tensor) and y.is_floating_point() and y.dim() > 2:
                positions = y.movedim(_channel_axis(run.model, y), -1).shape[:-1]
                if positions.numel() > len(y):
                    shapes.pop(name, None)
                    shapes[name] = positions

        with tentatively(run.model):
            for name, module in run.model.named_modules():
                module.register_forward_hook(partial(record, name))
            output = run(batch)
        return {} if any(y.dim() > 2 for y in main_outputs(output).values()) else shapes

    with teacher.active() as dense:
        dense_maps = record_maps(dense)
    slim_maps = record_maps(run)
    return next((n for n in reversed(slim_maps) if dense_maps.get(n) == slim_maps[n]), None)
