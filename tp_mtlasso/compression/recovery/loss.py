"""The distillation loss: match the teacher's outputs, and its last feature map before pooling.

One pooled output says little about a sample, while the feature map has hundreds of positions that
each say as much. The student's channels may have been cut and rescaled, so a linear projection
takes them to the teacher's.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.compression.recovery.targets import Response, TargetStore
from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import Runner, device_of, result_or_error
from tp_mtlasso.model.outputs.tensors import cache_sized, main_outputs, side_outputs
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.tasks.schema import OutputSchema
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils.dispatch.kernels import suits_mixed_precision
from tp_mtlasso.utils.half import to_float32
from tp_mtlasso.utils.trees import map_tensors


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
        store: Where the teacher's responses are kept. With None, it runs on every batch.
        mixed_precision: Whether both models run in bfloat16 when gradients are wanted.
    """

    run: Runner
    teacher: Teacher
    schema: OutputSchema
    map_module: str | None = None
    projection: Tensor | None = None
    temperatures: Mapping[str, float] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)
    store: TargetStore | None = None
    mixed_precision: bool = False

    @classmethod
    def of(
        cls,
        run: Runner,
        teacher: Teacher,
        schema: OutputSchema,
        batches: list[Any],
        processes: Processes,
        store: TargetStore,
    ) -> "Loss":
        """Build the loss, fitting its projection, temperatures and scales on a few `batches`."""
        # All processes take the first one's choices, so that they minimise the same loss.
        map_module = processes.gather(_find_last_map(run, teacher, batches[0]))[0]
        loss = cls(run, teacher, schema, map_module, store=store)
        if map_module is not None:
            loss = replace(loss, projection=loss._fit_projection(batches, processes))
        temperatures = processes.gather(_estimate_temperatures(teacher, schema, batches[0]))[0]
        loss = replace(loss, temperatures=temperatures)
        sums: Counter[str] = Counter()
        for batch in batches:
            sums.update({name: float(term) for name, term in loss._compute_terms(batch).items()})
        sums = processes.sum(sums)
        count = processes.sum(len(batches))
        scales = {n: loss._weight_of(n) * count / s for n, s in sums.items() if s > 0}
        loss = replace(loss, scales=scales)
        is_safe = suits_mixed_precision(run.model) and loss._is_clear_of_rounding(batches[0])
        return replace(loss, mixed_precision=all(processes.gather(is_safe)))

    def __call__(self, batch: Any) -> Tensor:
        """Run both models on `batch`, and return the loss of the outputs and that of the map."""
        terms = self._compute_terms(batch, self.mixed_precision and torch.is_grad_enabled())
        scaled = {name: self.scales.get(name, 0.0) * term for name, term in terms.items()}
        of_map = [scaled.pop("map")] if "map" in scaled else []
        of_outputs = torch.stack(list(scaled.values())).sum()
        return torch.stack([of_outputs, *(of_map or [torch.zeros_like(of_outputs)])])

    def _is_clear_of_rounding(self, batch: Any) -> bool:
        """Return whether the student's loss on `batch` is about the same in bfloat16."""
        exact = self._compute_terms(batch)
        rounded = result_or_error(partial(self._compute_terms, batch, True))
        return not isinstance(rounded, Exception) and all(
            rounded[name] <= TUNING.max_rounded_loss * term for name, term in exact.items()
        )

    def _weight_of(self, term: str) -> float:
        """Return the value that the term called `term` is scaled to have before training."""
        kind, _, name = term.partition(" ")
        if kind == "squares":
            return self.schema.task_of(name).squared_error_weight
        return TUNING.feature_map_weight if kind == "map" else TUNING.divergence_weight

    def _compute_terms(self, batch: Any, rounded: bool = False) -> dict[str, Tensor]:
        """Return each unscaled term of the loss by name. With `rounded`, bfloat16 is used."""
        slim, dense = self._run_both(batch, rounded)
        terms = {}
        for name, dense_rows in dense.outputs.items():
            slim_rows = slim.outputs[name]
            sum_losses = self.schema.task_of(name).sum_losses
            temperature = self.temperatures.get(name, 1.0)
            parts = zip(cache_sized(slim_rows), cache_sized(dense_rows), strict=True)
            sums = torch.stack([sum_losses(*part, temperature) for part in parts]).sum(0)
            terms[f"squares {name}"], terms[f"divergence {name}"] = sums / max(len(slim_rows), 1)
        if self.projection is not None and slim.map is not None and dense.map is not None:
            projected = torch.addmm(self.projection[-1], slim.map, self.projection[:-1])
            terms["map"] = (projected - dense.map).square().mean()
        return terms

    def _run_both(self, batch: Any, rounded: bool = False) -> tuple[Response, Response]:
        """Return the student's response to `batch`, and the teacher's."""

        def ask_teacher() -> Response:
            with self.teacher.active() as run:
                return self._run_model(run, batch, rounded)

        # The teacher runs first, since it swaps the weights that autograd saves.
        store, name = self.store, str(self.map_module)
        dense = ask_teacher() if store is None else store.look_up(batch, name, ask_teacher)
        slim = self._run_model(self.run, batch, rounded)
        device = next(iter(slim.outputs.values())).device
        return slim, map_tensors(lambda tensor: tensor.to(device), dense)

    def _run_model(self, run: Runner, batch: Any, rounded: bool) -> Response:
        """Run one model on `batch`, and return its outputs and its map without padded positions."""
        maps: list[Tensor] = []
        with ExitStack() as stack:
            if self.map_module is not None:
                module = run.model.get_submodule(self.map_module)
                hook = module.register_forward_hook(lambda _, __, y: maps.append(y.clone()))
                stack.enter_context(hook)
            if rounded:
                # Inside a transaction, autocast would go on using its casts of the old weights.
                device = device_of(run.model).type
                stack.enter_context(torch.autocast(device, torch.bfloat16, cache_enabled=False))
            output = run(batch)
        outputs = {
            name: self.schema.to_rows(name, to_float32(y), batch).values
            for name, y in (main_outputs(output) | side_outputs(output)).items()
        }
        if not maps:
            return Response(outputs, None)
        last = to_float32(maps[-1]).movedim(_channel_axis(run.model, maps[-1]), -1)
        masks = (real for _, real in self.schema.padding.real_positions(batch))
        real = next((mask for mask in masks if mask.shape == last.shape[:-1]), None)
        rows = last.flatten(0, -2) if real is None else last[real.to(last.device)]
        return Response(outputs, rows)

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
