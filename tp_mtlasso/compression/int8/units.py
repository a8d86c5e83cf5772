"""The parts of a graph that each get one precision, with the error and time of every option."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property

import onnx_ir as ir
import torch
from torch import Tensor

from tp_mtlasso.compression.int8.statistics import InputMoments, LayerInputs
from tp_mtlasso.compression.int8.tuning import TUNING
from tp_mtlasso.io.onnx.int8.channels import find_clipped_output
from tp_mtlasso.io.onnx.int8.convolutions import write_int8_weights
from tp_mtlasso.io.onnx.int8.kernel_times import time_convolution, time_elementwise, time_product
from tp_mtlasso.io.onnx.int8.layers import Convolution, Product
from tp_mtlasso.io.onnx.int8.products import (
    InputTransform,
    find_absorbing_node,
    write_int8_products,
)
from tp_mtlasso.numerics.quantization.ranges import (
    Ranges,
    find_equalising_scales,
    find_skew,
    find_token_steps,
    predict_errors,
)
from tp_mtlasso.numerics.quantization.rounding import (
    MAX_BIAS,
    RoundedWeights,
    find_weight_steps,
    round_to_nearest,
    round_with_compensation,
)
from tp_mtlasso.numerics.quantization.trade_off import Option
from tp_mtlasso.structure.graph.sites import Site

# An outlier channel is divided by this, so that it is rounded to zero. Being a power of two, it
# costs the float32 product that reads the channel no precision.
_OUTLIER_SCALE = 2.0**20


class Precision(Enum):
    """How a layer is computed. Only linear layers have the remedies between int8 and float32."""

    INT8 = "int8"
    SCALED = "int8, channel scales"
    OUTLIERS = "int8, channel scales, float32 outliers"
    PER_TOKEN = "int8, token ranges"
    SCALED_PER_TOKEN = "int8, channel scales, token ranges"
    OUTLIERS_PER_TOKEN = "int8, channel scales, float32 outliers, token ranges"
    FLOAT32 = "float32"


_PER_TOKEN = {
    Precision.INT8: Precision.PER_TOKEN,
    Precision.SCALED: Precision.SCALED_PER_TOKEN,
    Precision.OUTLIERS: Precision.OUTLIERS_PER_TOKEN,
}


@dataclass(frozen=True, eq=False)
class Unit(ABC):
    """One convolution, or the linear layers that read one tensor and share its rounding.

    Attributes:
        sites: The torch layers that correspond to the unit's layers in the graph.
        inputs: What those layers read.
    """

    sites: Sequence[Site]
    inputs: LayerInputs

    @abstractmethod
    def list_options(self, output_weights: Tensor) -> dict[Precision, Option]:
        """Return the measured time and the predicted error of each precision that is possible.

        `output_weights` says how much noise in each output of the layers adds to the model's error.
        """

    @abstractmethod
    def write(self, precision: Precision, moments: InputMoments | None) -> None:
        """Round the unit's weights, and put them into the graph.

        Without the `moments` of its input, each weight is rounded alone. That is enough for timing.
        """


@dataclass(frozen=True, eq=False)
class ProductUnit(Unit):
    """Linear layers that read one tensor, as attention's query, key and value layers do.

    Attributes:
        products: The layers in the graph.
        transforms: For each precision, the transform of the input that `list_options` found best.
    """

    products: Sequence[Product]
    transforms: dict[Precision, InputTransform] = field(default_factory=dict)

    def list_options(self, output_weights: Tensor) -> dict[Precision, Option]:
        """Return plain int8, each remedy at its best exponents, and float32."""
        seconds = self._time_precisions()
        stride = math.ceil(len(output_weights) / TUNING.sampled_outputs)
        exact = self._join_weights()[..., ::stride].contiguous()
        # A few outputs may hold most of the weight, so each sampled one gets its neighbours' too.
        output_weights = torch.stack([part.sum() for part in output_weights.split(stride)])
        options = {Precision.FLOAT32: Option(seconds[Precision.FLOAT32], 0.0)}
        for basis, per_token in _PER_TOKEN.items():
            for transform in self._list_transforms(basis):
                weights, scales = _transform_weights(exact, transform)
                rows = self.inputs.rows / scales
                skew = find_skew(rows)
                steps = self.inputs.ranges.rescale(scales).find_dynamic_step()
                errors = predict_errors(
                    weights, rows, output_weights, [steps, find_token_steps(rows, skew)]
                )
                variants = {basis: transform, per_token: replace(transform, token_skew=skew)}
                for (precision, variant), error in zip(variants.items(), errors, strict=True):
                    if precision not in options or error < options[precision].squared_error:
                        options[precision] = Option(seconds[precision], error)
                        self.transforms[precision] = variant
        return options

    def write(self, precision: Precision, moments: InputMoments | None) -> None:
        """Round the weights for the input as `precision` transforms it, and replace the layers."""
        transform = self.transforms.get(precision) or self._guess_transform(precision)
        weights, scales = _transform_weights(self._join_weights(), transform)
        rounded, offsets = _round(weights, find_weight_steps(weights), moments, scales)
        widths = [product.matrix.shape[2] for product in self.products]
        parts = zip(rounded.integers.split(widths, 2), rounded.steps.split(widths, 2), strict=True)
        biases = zip(self.products, offsets.split(widths), strict=True)
        write_int8_products(
            self.products,
            transform,
            [RoundedWeights(*part) for part in parts],
            [offset if p.bias is None else offset + p.bias for p, offset in biases],
        )

    def _time_precisions(self) -> dict[Precision, float]:
        """Return the seconds that the layers take in each precision."""
        rows, channels = self.inputs.positions, self.products[0].matrix.shape[1]
        widths = [product.matrix.shape[2] for product in self.products]
        times = [time_product(rows, channels, width) for width in widths]
        int8, float32 = sum(each.int8 for each in times), sum(each.float32 for each in times)
        # A remedy consists of a few passes over the input and over the outputs.
        input_pass = time_elementwise(rows, channels)
        output_pass = input_pass * sum(widths) / channels
        scaled = int8 + (input_pass if find_absorbing_node(self.products) is None else 0)
        seconds = {
            Precision.INT8: int8,
            Precision.SCALED: scaled,
            Precision.OUTLIERS: scaled + 2 * output_pass,
        }
        per_token = 2 * input_pass + 2 * output_pass
        seconds |= {_PER_TOKEN[basis]: time + per_token for basis, time in seconds.items()}
        return seconds | {Precision.FLOAT32: max(float32, TUNING.min_float_price * int8)}

    @cached_property
    def _largest_weights(self) -> Tensor:
        """The largest magnitude among the weights that read each input channel."""
        return self._join_weights()[0].abs().amax(1)

    def _join_weights(self) -> Tensor:
        """Return the weights of all the layers side by side, as 1 × inputs × outputs."""
        return torch.cat([product.matrix for product in self.products], 2)

    def _list_transforms(self, basis: Precision) -> Iterator[InputTransform]:
        """Yield the candidate transforms of the channels for INT8, SCALED or OUTLIERS."""
        if basis is Precision.INT8:
            yield InputTransform()
            return
        magnitudes = self.inputs.ranges.magnitudes
        largest = self._largest_weights
        count = min(TUNING.outlier_channels, math.ceil(len(magnitudes) / 8))
        outliers = magnitudes.topk(count).indices.sort().values
        for of_inputs, of_weights in TUNING.product_exponents:
            scales = find_equalising_scales(magnitudes, of_inputs)
            scales /= find_equalising_scales(largest, of_weights)
            if basis is Precision.SCALED:
                yield InputTransform(scales)
            else:
                scales[outliers] *= _OUTLIER_SCALE
                yield InputTransform(scales, outliers)

    def _guess_transform(self, precision: Precision) -> InputTransform:
        """Return any transform of the given precision, for a graph that is only to be timed."""
        basis = next(a for a, b in _PER_TOKEN.items() if precision in (a, b))
        transform = next(self._list_transforms(basis))
        return transform if precision is basis else replace(transform, token_skew=1.0)


@dataclass(frozen=True, eq=False)
class ConvolutionUnit(Unit):
    """A convolution whose channels have been equalised. `ranges` are those of the whole graph."""

    convolution: Convolution
    ranges: Mapping[ir.Value, Ranges]

    def list_options(self, output_weights: Tensor) -> dict[Precision, Option]:
        """Return int8 and float32."""
        layer, node, shape = self.convolution, self.convolution.node, self.inputs.shape
        attributes = tuple(
            (name, tuple(x.value) if x.type == ir.AttributeType.INTS else x.value)
            for name, x in node.attributes.items()
        )
        times = time_convolution(shape, tuple(layer.weight.shape), attributes)
        # Between integer layers, a float32 one must also convert its input and its output.
        conversions = 2 * time_elementwise(math.prod(shape) // shape[1], shape[1])
        conversions += 2 * time_elementwise(self.inputs.positions, len(layer.weight))
        float32 = max(times.float32 + conversions, TUNING.min_float_price * times.int8)

        output_weights = (output_weights / layer.output_gains.square()).nan_to_num(0, 0, 0)
        rows = self.inputs.rows / layer.feature_scales
        [error] = predict_errors(layer.matrix, rows, output_weights, [self._step_of(layer.input)])
        error += float(output_weights.sum()) * self._step_of(find_clipped_output(node)) ** 2 / 12
        return {Precision.INT8: Option(times.int8, error), Precision.FLOAT32: Option(float32, 0.0)}

    def write(self, precision: Precision, moments: InputMoments | None) -> None:
        """Round the weights and the bias, and give them to the node."""
        layer, input_step = self.convolution, self._step_of(self.convolution.input)
        weights = layer.matrix
        least = layer.bias.abs().view(layer.groups, 1, -1) / (input_step * MAX_BIAS)
        steps = find_weight_steps(weights).maximum(least)
        rounded, offsets = _round(weights, steps, moments, layer.feature_scales)
        write_int8_weights(layer, rounded, layer.bias + offsets, input_step)

    def _step_of(self, value: ir.Value) -> float:
        """Return the rounding step of a tensor between convolutions."""
        return self.ranges[value].find_static_grid()[0]


def _transform_weights(weights: Tensor, transform: InputTransform) -> tuple[Tensor, Tensor]:
    """Return the weights to round for a transformed input, and that input's scales."""
    if transform.scales is None:
        return weights, weights.new_ones(weights.shape[1])
    factors, outliers = transform.scales, transform.outliers
    factors = factors if outliers is None else factors.index_fill(0, outliers, 0)
    return weights * factors[:, None], transform.scales


def _round(
    weights: Tensor, steps: Tensor, moments: InputMoments | None, scales: Tensor
) -> tuple[RoundedWeights, Tensor]:
    """Round weights that read x / scales, given the moments of x.

    Returns:
        The rounded weights, and what to add to each output's bias so that its mean stays the same.
    """
    if moments is None:
        return round_to_nearest(weights, steps), torch.zeros_like(steps.flatten())
    scales = scales.view(len(weights), 1, -1)
    covariance = (moments.covariance / scales).div_(scales.mT)
    rounded = round_with_compensation(weights, steps, covariance, moments.rows)
    return rounded, (moments.mean / scales @ (weights - rounded.to_float())).flatten()
