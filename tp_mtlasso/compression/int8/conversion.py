"""Converting a float32 graph to int8: equalise, choose each layer's precision, and round."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from tp_mtlasso.calibration.calibration import Calibration
from tp_mtlasso.compression.int8.statistics import (
    InputMoments,
    iterate_input_moments,
    measure_inputs,
    measure_output_weights,
)
from tp_mtlasso.compression.int8.tuning import TUNING
from tp_mtlasso.compression.int8.units import ConvolutionUnit, Precision, ProductUnit, Unit
from tp_mtlasso.data.pieces import count_samples, volume_of
from tp_mtlasso.data.samples import spread_batches
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.io.onnx.int8.channels import equalise_channels, follow_channels, measure_ranges
from tp_mtlasso.io.onnx.int8.convolutions import plan_activations, write_int8_activations
from tp_mtlasso.io.onnx.int8.editing import keep_norms_unfused, tidy
from tp_mtlasso.io.onnx.int8.layers import Convolution, Product, find_convolutions, find_products
from tp_mtlasso.numerics.quantization.ranges import Ranges
from tp_mtlasso.numerics.quantization.rounding import MAX_FEATURES
from tp_mtlasso.numerics.quantization.trade_off import Preference, choose_options
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.sites import Site

Precisions = dict[str, Precision]  # The precision of each layer, by the name of its module.


class Conversion:
    """One float32 graph on its way to int8. The model that it came from must not change meanwhile.

    Making one folds BatchNorms and equalises the convolutions' channels, which keeps the outputs.

    Args:
        graph: The ONNX model, which is edited in place.
        calibration: The torch model, with its description and memory plan.
        example: The batch at whose size the layers are timed.
        batches: The data. Only as much of it is run as is needed.
    """

    def __init__(
        self, graph: ir.Model, calibration: Calibration, example: Any, batches: Sequence[Any]
    ) -> None:
        self._graph, self._calibration = graph, calibration
        self._example, self._batches = example, batches
        self._ranges: Mapping[ir.Value, Ranges] = {}
        self._units = self._find_units()

    def choose_precisions(self, preference: Preference) -> Precisions:
        """Return the precision of each layer that best trades predicted error for measured time."""
        if not self._units:
            return {}
        sites = [site for unit in self._units for site in unit.sites]
        weights = measure_output_weights(
            self._calibration, list(dict.fromkeys(sites)), self._sample(TUNING.gradient_share)
        )
        options = [
            unit.list_options(torch.cat([weights[site] for site in unit.sites]))
            for unit in self._units
        ]
        chosen = choose_options([list(each.values()) for each in options], preference)
        return {
            site.name: list(each)[index]
            for unit, each, index in zip(self._units, options, chosen, strict=True)
            for site in unit.sites
        }

    def finish(self, precision_of: Callable[[str], Precision], free_bytes: float | None) -> None:
        """Round the weights, and rewrite the graph with each layer in the given precision.

        `free_bytes` is the memory for covariances. With None there are none, and each weight is
        rounded alone, which is enough for timing.
        """
        precisions = {unit: precision_of(unit.sites[0].name) for unit in self._units}
        units = [unit for unit in self._units if precisions[unit] is not Precision.FLOAT32]
        convolutions = [unit.convolution for unit in units if isinstance(unit, ConvolutionUnit)]
        grids, integer_nodes = plan_activations(self._graph.graph, convolutions, self._ranges)
        by_site: dict[Site, list[Unit]] = defaultdict(list)
        for unit in units:
            by_site[unit.sites[0]].append(unit)
        moments: Iterable[tuple[Site, InputMoments | None]] = dict.fromkeys(by_site).items()
        if free_bytes is not None and units:
            inputs = {site: sharing[0].inputs for site, sharing in by_site.items()}
            moments = iterate_input_moments(
                self._calibration, inputs, self._example, self._batches, free_bytes
            )
        stage = self._calibration.track_progress(by_site, "Rounding")
        for _, (site, site_moments) in zip(stage, moments, strict=True):
            for unit in by_site[site]:
                unit.write(precisions[unit], site_moments)
        write_int8_activations(self._graph.graph, grids, integer_nodes)
        keep_norms_unfused(self._graph.graph)
        tidy(self._graph)

    def _sample(self, share: float = 1.0) -> list[Any]:
        """Return the batches on which ranges are measured, or the given share of them."""
        if self._calibration.schema.scores_tokens:
            return spread_batches(self._batches, share * TUNING.range_tokens, volume_of)
        return spread_batches(self._batches, share * TUNING.range_samples, count_samples)

    def _find_units(self) -> list[Unit]:
        """Equalise the convolutions, and return the units whose layers have a torch module."""
        graph, run, batches = self._graph.graph, self._calibration.run, self._sample()
        sites = _find_sites_by_weight(run.model)
        convolutions = [c for c in find_convolutions(graph) if c.name in sites]
        if convolutions:
            channels = follow_channels(graph, convolutions)
            feeds = map(Signature(run.model, run.forward_fn).inputs, batches)
            ranges = measure_ranges(self._graph, channels, feeds)
            exponent = TUNING.convolution_exponent
            self._ranges = equalise_channels(convolutions, channels, ranges, exponent)
        by_input: dict[ir.Value, list[Product]] = defaultdict(list)
        for product in find_products(graph):
            if product.name in sites and _is_same_layer(product, sites[product.name]):
                by_input[product.input].append(product)
        groups: list[Sequence[Convolution | Product]] = [[c] for c in convolutions]
        groups += by_input.values()
        groups = [layers for layers in groups if layers[0].matrix.shape[1] <= MAX_FEATURES]
        first_sites = list(dict.fromkeys(sites[layers[0].name] for layers in groups))
        inputs = measure_inputs(self._calibration, first_sites, self._example, batches)
        units: list[Unit] = []
        for layers in groups:
            own, first = [sites[layer.name] for layer in layers], layers[0]
            if own[0] not in inputs:
                continue
            if isinstance(first, Convolution):
                units.append(ConvolutionUnit(own, inputs[own[0]], first, self._ranges))
            else:
                units.append(ProductUnit(own, inputs[own[0]], by_input[first.input]))
        return units


def _find_sites_by_weight(model: nn.Module) -> dict[str, Site]:
    """Return the model's linear and convolutional layers, under each name that their weight has.

    A layer that scales its weight is left out, since the graph multiplies other values.
    """
    by_weight = {
        adapter.weight(module): Site(name, module)
        for name, module in model.named_modules()
        if (adapter := find_adapter(module)) is not None and adapter.gain == 1
    }
    named = model.named_parameters(remove_duplicate=False)
    return {name: by_weight[weight] for name, weight in named if weight in by_weight}


def _is_same_layer(product: Product, site: Site) -> bool:
    """Return whether a node multiplies by the module's matrix, and not by its transpose, say."""
    matrix = site.matrix()
    return matrix.shape == product.matrix.shape and matrix[0, 0].cpu().equal(product.matrix[0, 0])
