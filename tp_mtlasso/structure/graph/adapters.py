"""Adapters, which present the weights and inputs of each layer type as matrices."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.state import assign
from tp_mtlasso.structure.graph.cutting import NormPruner, is_frozen_norm
from tp_mtlasso.utils import compat


class Adapter(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """A description of a layer type that computes `input @ matrix + bias`.

    With an adapter, layers of that type can be cut, refitted and rescaled like `nn.Linear`.
    Subclass this class, set the attributes that differ from `nn.Linear`'s, and pass an instance to
    `register_adapter`. That is enough for a layer that acts on the last axis of its input. For
    another layout, also override `channel_axis`, `arranged` and `features`.

    An adapter has no state: each method takes the layer as its first argument. It also serves as
    Torch-Pruning's pruning function for the type. Tracing checks the adapter against the layer's
    real output, and skips the layer if they disagree.

    In the shapes below, a *tap* is one position of a convolution's kernel, and "inputs" and
    "outputs" are the channels of one group. A linear layer has one tap and one group.

    Attributes:
        weight_name: The name of the layer's weight parameter.
        bias_name: The name of its bias parameter, which may be missing or None.
        out_axis: The axis of the weight that runs over the output channels.
        in_axis: The axis of the weight that runs over the input channels.
        out_attribute: The name of the layer's attribute that holds its number of output channels. A
            cut updates it if the layer has it. None means that there is none.
        in_attribute: Likewise, for the number of input channels.
    """

    weight_name = "weight"
    bias_name = "bias"
    out_axis = 0
    in_axis = 1
    out_attribute: str | None = "out_features"
    in_attribute: str | None = "in_features"

    def weight(self, layer: nn.Module) -> Tensor:
        """Return the layer's weight parameter, in the layout in which the layer stores it."""
        weight: Tensor = getattr(layer, self.weight_name)
        return weight

    def bias(self, layer: nn.Module) -> Tensor | None:
        """Return the layer's bias parameter, or None if it has none."""
        return getattr(layer, self.bias_name, None)

    def groups(self, layer: nn.Module) -> int:
        """Return the layer's number of channel groups, which is 1 unless it is grouped."""
        return 1

    def channel_axis(self, layer: nn.Module) -> int:
        """Return the channel axis of the layer's input and output, as a negative index."""
        return -1

    def arranged(self, layer: nn.Module, weight: Tensor) -> Tensor:
        """Return a view of `weight` as groups × (any kernel axes) × inputs × outputs.

        Args:
            layer: The layer whose layout `weight` has.
            weight: The layer's weight, or another tensor of that shape, such as its gradient.

        Returns:
            A view and never a copy, because callers write through it.
        """
        return weight.permute(self.in_axis, self.out_axis)[None]

    def features(self, layer: nn.Module, x: Tensor, positions: torch.Size, rows: Tensor) -> Tensor:
        """Return the input values that the layer multiplies by its matrix at some positions.

        Args:
            layer: The layer that was called.
            x: Its input.
            positions: The shape of its output without the channel axis.
            rows: The wanted output positions, as flat indices into `positions`.

        Returns:
            A tensor of groups × rows × (taps · inputs), in which the inputs vary fastest.
        """
        return x.reshape(-1, x.shape[-1]).index_select(0, rows)[None]

    def positions(self, layer: nn.Module, y: Tensor) -> torch.Size:
        """Return the shape of the layer's output `y` without its channel axis."""
        return y.movedim(self.channel_axis(layer), -1).shape[:-1]

    def outputs(self, layer: nn.Module, y: Tensor, rows: Tensor) -> Tensor:
        """Return the layer's output `y` at the flat positions `rows`, as rows × channels."""
        y = y.movedim(self.channel_axis(layer), -1)
        return y.reshape(-1, y.shape[-1]).index_select(0, rows)

    def matrix(self, layer: nn.Module) -> Tensor:
        """Return the layer's weight as groups × (taps · inputs) × outputs."""
        return self.arranged(layer, self.weight(layer)).flatten(1, -2)

    def set_matrix(self, layer: nn.Module, matrix: Tensor) -> None:
        """Set the layer's weight from `matrix`, which is groups × (taps · inputs) × outputs.

        The parameter is pointed at new memory, so its old values are not overwritten.
        """
        weight = torch.empty_like(self.weight(layer))
        view = self.arranged(layer, weight)
        view.copy_(matrix.reshape(view.shape))
        self.weight(layer).data = weight

    def columns(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        """Return the indices of the features that come from the given input channels.

        Args:
            layer: The layer that reads the channels.
            inputs: Channel indices within one group, as neurons × channels of each, ascending along
                each row.

        Returns:
            Indices into the last axis of `features`, as neurons × (taps · channels of each),
            ascending along each row.
        """
        _, *kernel, count, _ = self.arranged(layer, self.weight(layer)).shape
        taps = torch.arange(math.prod(kernel), device=inputs.device)
        return (taps[:, None] * count + inputs[:, None, :]).flatten(1)

    def scale(self, layer: nn.Module, factors: Tensor, *, inputs: bool) -> None:
        """Multiply the layer's weights by one factor for each input or output channel.

        Args:
            layer: The layer to change. Its parameters are pointed at new memory.
            factors: One factor for each channel, over all groups.
            inputs: Whether the factors belong to the input channels. If False, they belong to the
                output channels, and the bias is scaled too.
        """
        weight = self.weight(layer).clone()
        view = self.arranged(layer, weight)
        taps = [1] * (view.dim() - 3)
        view.mul_(factors.to(view).view(len(view), *taps, *((-1, 1) if inputs else (1, -1))))
        self.weight(layer).data = weight
        if not inputs and (bias := self.bias(layer)) is not None:
            assign(bias, bias * factors.to(bias))

    def get_out_channels(self, layer: nn.Module) -> int:
        """Return the layer's number of output channels, over all groups."""
        return self.groups(layer) * self.arranged(layer, self.weight(layer)).shape[-1]

    def get_in_channels(self, layer: nn.Module) -> int:
        """Return the layer's number of input channels, over all groups."""
        return self.groups(layer) * self.arranged(layer, self.weight(layer)).shape[-2]

    def prune_out_channels(self, layer: nn.Module, idxs: Sequence[int]) -> nn.Module:
        """Remove the output channels `idxs` from the weight and bias, and return the layer."""
        if self.bias(layer) is not None:
            self._prune_parameter(layer, self.bias_name, 0, idxs, None)
        self._prune_parameter(layer, self.weight_name, self.out_axis, idxs, self.out_attribute)
        return layer

    def prune_in_channels(self, layer: nn.Module, idxs: Sequence[int]) -> nn.Module:
        """Remove the input channels `idxs` from the weight, and return the layer."""
        self._prune_parameter(layer, self.weight_name, self.in_axis, idxs, self.in_attribute)
        return layer

    def _prune_parameter(
        self, layer: nn.Module, name: str, axis: int, idxs: Sequence[int], attribute: str | None
    ) -> None:
        """Remove entries `idxs` along `axis` from the layer's parameter called `name`.

        The size that remains is stored in the layer's `attribute`, if it has one.
        """
        parameter = getattr(layer, name)
        kept = sorted(set(range(parameter.shape[axis])) - set(idxs))
        setattr(layer, name, self._prune_parameter_and_grad(parameter, kept, axis))
        if attribute is not None and hasattr(layer, attribute):
            setattr(layer, attribute, len(kept))


class Conv1DAdapter(Adapter):
    """The adapter for GPT-2's `Conv1D`, a linear layer whose weight is inputs × outputs."""

    out_axis, in_axis = 1, 0
    out_attribute, in_attribute = "nf", "nx"


class ConvAdapter(Adapter):
    """The adapter for convolutions of any dimension, including grouped and transposed ones."""

    def groups(self, layer: Any) -> int:
        """Return the convolution's number of channel groups."""
        return int(layer.groups)

    def channel_axis(self, layer: Any) -> int:
        """Return the channel axis, just before the spatial axes, as a negative index."""
        return -1 - len(layer.kernel_size)

    def arranged(self, layer: Any, weight: Tensor) -> Tensor:
        """Return a view of `weight` as groups × (kernel axes) × inputs × outputs."""
        grouped: Tensor = weight.unflatten(0, (layer.groups, -1))
        return grouped.movedim((1, 2), (-2, -1) if layer.transposed else (-1, -2))

    def features(self, layer: Any, x: Tensor, positions: torch.Size, rows: Tensor) -> Tensor:
        """Return the patches of `x` under the kernel at the flat output positions `rows`.

        `positions` is the output's shape without its channel axis. The result is groups × rows ×
        (taps · inputs), where a tap is one position of the kernel.
        """
        # Gathering pixels touches only the requested rows, whereas unfolding would copy them all.
        dims = len(layer.kernel_size)
        pixels = x.movedim(-1 - dims, -1).reshape(-1, x.shape[-1 - dims])
        source, is_padding = self._input_positions(
            layer, x.shape[-dims:], positions[-dims:], rows.device
        )
        image, position = rows // len(source), rows % len(source)
        index = image[:, None] * x.shape[-dims:].numel() + source[position]
        patches = pixels.index_select(0, index.flatten())
        patches.index_fill_(0, is_padding[position].flatten().nonzero().flatten(), 0)
        return patches.view(*index.shape, layer.groups, -1).permute(2, 0, 1, 3).flatten(2)

    def _input_positions(
        self, layer: Any, input_size: torch.Size, output_size: torch.Size, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return the input position that each output position reads through each kernel tap.

        Args:
            layer: The convolution.
            input_size: The spatial shape of its input.
            output_size: The spatial shape of its output.
            device: Where the results go.

        Returns:
            The flat input positions, and a mask that is True where the tap reads a zero instead, as
            in padding. Both are output positions × taps.
        """
        source = torch.zeros(1, 1, dtype=torch.long, device="cpu")
        is_padding = torch.zeros(1, 1, dtype=torch.bool, device="cpu")
        for axis, length in enumerate(input_size):
            along = self._input_positions_along(layer, axis, length, output_size[axis])[
                None, :, None, :
            ]
            source = source[:, None, :, None] * length + along.clamp(min=0)
            is_padding = is_padding[:, None, :, None] | (along < 0)
            source, is_padding = (
                source.flatten(2).flatten(0, 1),
                is_padding.flatten(2).flatten(0, 1),
            )
        return source.to(device), is_padding.to(device)

    def _input_positions_along(
        self, layer: Any, axis: int, input_length: int, output_length: int
    ) -> Tensor:
        """Return the input index read by each output index and kernel tap on one spatial axis.

        The result is output length × kernel size, with -1 where the tap reads a zero.
        """
        stride = layer.stride[axis]
        output = torch.arange(output_length, device="cpu")[:, None]
        tap = torch.arange(layer.kernel_size[axis], device="cpu") * layer.dilation[axis]
        if layer.transposed:
            upsampled = output + layer.padding[axis] - tap
            is_valid = (
                (upsampled % stride == 0) & (upsampled >= 0) & (upsampled < input_length * stride)
            )
            return torch.where(is_valid, upsampled // stride, -1)
        padding = self._padding(layer, axis, input_length, output_length)
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        # Padding the indices, counted from 1, shows what any padding mode puts at each position.
        padded = F.pad(
            torch.arange(1.0, input_length + 1, dtype=torch.float64, device="cpu")[None],
            padding,
            mode,
        )
        source: Tensor = padded[0].long()[output * stride + tap] - 1
        return source

    def _padding(
        self, layer: Any, axis: int, input_length: int, output_length: int
    ) -> tuple[int, int]:
        """Return the convolution's padding at the start and at the end of one spatial axis."""
        return compat.padding_of(layer, axis)


class SameConvAdapter(ConvAdapter):
    """The adapter for timm's `Conv2dSame`, which uses TensorFlow's "same" padding."""

    def _padding(
        self, layer: Any, axis: int, input_length: int, output_length: int
    ) -> tuple[int, int]:
        """Return the start and end padding of one axis that just gives `output_length`."""
        span = (layer.kernel_size[axis] - 1) * layer.dilation[axis] + 1
        total = max((output_length - 1) * layer.stride[axis] + span - input_length, 0)
        return total // 2, total - total // 2


def _qualified_name(kind: type) -> str:
    """Return the name of a class, prefixed by the module that defines it."""
    return f"{kind.__module__}.{kind.__qualname__}"


# Types of other libraries are listed by their qualified names, so that they need no import.
_ADAPTERS: dict[type | str, Adapter] = {
    nn.Linear: Adapter(),
    compat.Convolution: ConvAdapter(),
    "transformers.pytorch_utils.Conv1D": Conv1DAdapter(),
    "timm.layers.conv2d_same.Conv2dSame": SameConvAdapter(),
}


def register_adapter(layer_type: type[nn.Module], adapter: Adapter) -> None:
    """Register an adapter, so that layers of a custom type can be pruned and refitted.

    The registration lasts for the whole process, and replaces any earlier one for that type.

    Args:
        layer_type: The class of the layers. Its subclasses use the adapter too, unless they have
            one registered for themselves.
        adapter: An instance of an `Adapter` subclass that describes the type.

    Raises:
        ArgumentError: If `layer_type` is not a subclass of `nn.Module`, or `adapter` is not an
            instance of `Adapter`.
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise ArgumentError(f"`layer_type` must be a subclass of nn.Module, not {layer_type!r}.")
    if not isinstance(adapter, Adapter):
        raise ArgumentError(f"`adapter` must be an instance of Adapter, not {adapter!r}.")
    _ADAPTERS[layer_type] = adapter


def find_adapter(layer: object) -> Adapter | None:
    """Return the adapter for the type of `layer` or its nearest base class, or None."""
    for kind in type(layer).__mro__:
        if (adapter := _ADAPTERS.get(kind) or _ADAPTERS.get(_qualified_name(kind))) is not None:
            return adapter
    return None


def adapter_of(layer: nn.Module) -> Adapter:
    """Return the adapter of a layer that is known to have one."""
    adapter = find_adapter(layer)
    assert adapter is not None, f"{type(layer).__name__} has no adapter"
    return adapter


def pruning_functions(model: nn.Module) -> dict[type, Any]:
    """Return pruning functions, by type, for the layers in `model` that Torch-Pruning lacks.

    These are frozen BatchNorms, and types with an adapter other than linear layers and
    convolutions. The result suits Torch-Pruning's `customized_pruners`.
    """
    functions: dict[type, Any] = {}
    for layer in model.modules():
        adapter = find_adapter(layer)
        if is_frozen_norm(layer):
            functions[type(layer)] = NormPruner()
        elif adapter not in (None, _ADAPTERS[nn.Linear]) and not isinstance(adapter, ConvAdapter):
            functions[type(layer)] = adapter
    return functions
