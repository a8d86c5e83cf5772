"""One piece of work on one model: what all its steps share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from tp_mtlasso.balance.layers import balance, neuron_norms
from tp_mtlasso.calibration.calibration import Calibration, Teacher
from tp_mtlasso.calibration.influence import measure_influence
from tp_mtlasso.calibration.norms import Spread, measure_spreads
from tp_mtlasso.calibration.validation import Referee
from tp_mtlasso.config import Data, Settings
from tp_mtlasso.data.pieces import count_of
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.samples import arrange, leading
from tp_mtlasso.data.shortening import Route, following, shortened
from tp_mtlasso.errors import ArgumentError, ModelError
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.graph.size import count_macs, count_parameters
from tp_mtlasso.graph.structure import Scope, find_structure
from tp_mtlasso.memory.activations import Activations, watched_run
from tp_mtlasso.memory.limit import Allowance, default_limit, parse_limit
from tp_mtlasso.memory.plan import Footprint, Overhead, check_overhead
from tp_mtlasso.model.calling import Runner, device_of
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.cost import decayed_parameters, weight_decay_cost
from tp_mtlasso.model.outputs import OutputError, side_outputs
from tp_mtlasso.model.padding import Padding
from tp_mtlasso.model.state import Snapshot, Values, Workbench, tentatively
from tp_mtlasso.reconstruction.shared_inputs import restorable
from tp_mtlasso.regression.selection import Selector
from tp_mtlasso.sequential.schedule import rehearse
from tp_mtlasso.utils.fingerprint import fingerprint
from tp_mtlasso.utils.trees import tensors

T = TypeVar("T")

_NORM_SAMPLES = 64
_NEARLY_ONE = 0.999


class Job:
    """A model on the workbench, with its structure, its data and the dense model to stay near.

    The dense model is `teacher`'s if there is one. Otherwise it is the model as it came, which is
    rebalanced at once, so that the neurons' scales have no say in what follows.
    """

    def __init__(
        self,
        bench: Workbench,
        data: Data,
        settings: Settings,
        scope: Scope,
        teacher: Teacher | None = None,
    ) -> None:
        self.bench, self.model, self.settings = bench, bench.model, settings
        self.run = Runner(self.model, settings.forward_fn)
        self.selector = Selector(settings.selection, settings.solver)
        self.processes = Processes.current(settings.distributed, device_of(self.model))
        self.unmet: list[str] = []
        limit, dense = self._agreed_limit(), (teacher or self).run
        # The private copy of the data is there already, and leaves less room for freed memory.
        copied = sum(tensor.nbytes for tensor in tensors([data.batches, data.validation]))
        allowance = Allowance(limit - copied)
        self.samples = samples = arrange(
            dense, data.batches, data.validation, settings.seed, self.processes
        )
        probed, route, activations = self._probed(dense)
        self.side_outputs = self._unmeasured_outputs(probed)
        overhead = Overhead.of(bench, activations, data.example, samples)
        check_overhead(max(self.processes.gather(overhead.peak)), limit)

        short = shortened(self.run, samples.probe, route)
        self.structure = find_structure(self.run, data.example, short, scope)
        self.schedule = rehearse(self.run, self.structure.sites.values(), samples, probed)
        self.layers, self.skipped = self._reached_layers()
        self.macs = count_macs(self.structure.trace, self.layers, count_of(data.example))
        self.parameters = count_parameters(self.model, self.layers)

        self.original = Snapshot(self.model)
        self.cost_before = weight_decay_cost(dense.model, decayed=settings.decayed)
        if teacher is None:
            self.balance(self.layers)
        self.cost_balanced = self.cost()
        self.start = Snapshot(self.model)
        self.teacher = teacher or Teacher(self.run, Values(self.model))
        fit, aside = map(self.processes.sum, samples.volumes)
        calibration = Calibration(
            self.run,
            samples,
            self.schedule,
            activations,
            self.processes,
            allowance,
            settings.seed,
            (fit, aside),
        )
        probed_bytes = sum(tensor.nbytes for tensor in tensors(probed))
        self.footprint = Footprint(limit, overhead, calibration, self.layers, probed_bytes)
        self.calibration = replace(calibration, memory=self.footprint.for_sweeps)
        self.referee = Referee(
            self.run,
            self._dense_output,
            settings.error_fn,
            self.processes,
            self.footprint.for_outputs,
        )

    def cost(self) -> float:
        return weight_decay_cost(self.model, decayed=self.settings.decayed)

    def balance(self, layers: Iterable[HiddenLayer]) -> None:
        balance(layers, self._decayed(), self.bench.frozen)

    def in_norms(self, layer: HiddenLayer) -> Tensor:
        """Each neuron's ‖wₖ‖. Penalising ‖wₖ‖‖vₖ‖ is the lasso on unit-norm in-weights."""
        if not layer.homogeneous:
            return torch.ones(layer.width, dtype=torch.float64, device=device_of(self.model))
        norms = neuron_norms(layer, self._decayed())[0]
        return norms.clamp(min=1e-12 * float(norms.max()) or 1.0)

    def ranks_agree(self) -> bool:
        """Whether all processes have the same model, as it now stands, and the same seed."""
        if self.processes.count == 1:
            return True
        weights = fingerprint([*self.model.named_parameters(), *self.model.named_buffers()])
        return len(set(self.processes.gather((weights, self.settings.seed)))) == 1

    def sites(self, modules: Collection[Any]) -> list[Site]:
        """The sites of `modules`, in the order in which a sweep comes to them."""
        return [stop.site for module, stop in self.schedule.stops.items() if module in modules]

    def restorable(
        self, sites: list[Site], starved: Collection[Any], *, penalised: bool
    ) -> dict[Site, list[Site]]:
        """None of them if the dense model is another, whose weights are not those of `sites`."""
        sites = sites if self.teacher.run is self.run else []
        return restorable(sites, starved, self.schedule, self.bench.frozen, penalised=penalised)

    def progress(self, items: Collection[T], what: str) -> Iterator[T]:
        """A bar on a terminal or in a notebook, once the work has taken two seconds."""
        hidden = None if self.settings.progress else True
        with tqdm(items, desc=what, delay=2, leave=False, disable=hidden) as bar:
            yield from bar

    @cached_property
    def weighted(self) -> Calibration:
        """The calibration, with its samples and channels weighed by their influence."""
        batches = self.progress(self.samples.fit + self.samples.validation, "Weighing")
        sites, parts_of = self.sites(self.structure.sites), self.calibration.for_weighing
        with tentatively(self.model):
            self.start.restore()
            influence = measure_influence(
                self.run, sites, batches, self.settings.seed, self.processes, parts_of
            )
        if not influence:
            self.unmet.append(
                "The model's backward pass fails, as it does after some in-place operations, so "
                "all samples and channels count alike. The output error holds, but could be lower."
            )
        return replace(self.calibration, influence=influence)

    @cached_property
    def dense_spreads(self) -> dict[str, Spread]:
        with self.teacher.values.active():
            spreads = self.spreads(self.teacher.run)
        return {name: s.of(self.teacher.kept_outputs.get(name)) for name, s in spreads.items()}

    def spreads(self, run: Runner) -> dict[str, Spread]:
        return measure_spreads(run, leading(self.samples.fit, _NORM_SAMPLES), self.processes)

    def _agreed_limit(self) -> int:
        """The least memory limit among the ranks, once they are known to start alike."""
        if not self.ranks_agree():
            raise ModelError(
                "The ranks differ in their models or in `seed`. Load one checkpoint in all of them "
                "(a BatchNorm's statistics too), or pass distributed=False."
            )
        default = default_limit(device_of(self.model), self.processes.count)
        return min(self.processes.gather(parse_limit(self.settings.memory_limit) or default))

    def _probed(self, dense: Runner) -> tuple[Any, Route, Activations]:
        """The probe's output and route, and the memory of a pass of either model on any batch."""
        probe, largest = self.samples.probe, self.samples.largest
        with following(self.model) as route:
            output, activations = watched_run(self.run, probe)
        if dense is not self.run or largest is not None:
            _, other = watched_run(dense, probe if largest is None else largest)
            activations = activations.or_else(other)
        return output, route, activations

    def _decayed(self) -> set[Tensor]:
        return set(decayed_parameters(self.model, self.settings.decayed).values())

    def _dense_output(self, batch: Any) -> Any:
        with tentatively(self.model):
            self.original.restore()
            return checked_run(self.teacher.run, batch)

    def _unmeasured_outputs(self, output: Any) -> list[str]:
        """Their names. This also tries `error_fn`, which should fail now and not after the work."""
        if self.settings.error_fn is None:
            return list(side_outputs(output))
        error = OutputError(self.settings.error_fn)
        error.add(output, output, Padding())
        if _NEARLY_ONE < error.value < 2 - _NEARLY_ONE:
            raise ArgumentError(
                f"`error_fn` gives {error.value:.3g} for two equal outputs, as a similarity would. "
                "It must be a distance, which is least for those."
            )
        return []

    def _reached_layers(self) -> tuple[list[HiddenLayer], dict[str, str]]:
        layers, skipped = [], dict(self.structure.skipped)
        influence = None
        if self.side_outputs:
            sites = self.sites(self.structure.sites)
            influence = measure_influence(self.run, sites, [self.samples.probe], 0, self.processes)
        for layer in self.structure.layers:
            if not all(port.module in self.schedule.stops for port in layer.consumers):
                skipped[layer.name] = "the model runs it on some inputs only"
            elif influence and all(influence[p.name].channels is None for p in layer.consumers):
                skipped[layer.name] = (
                    "it does not affect the logits, which are all that the output error measures; "
                    "pass a forward_fn that returns all outputs as a tuple"
                )
            else:
                layers.append(layer)
        return layers, skipped
