"""One adapter per layer type, which presents its weights and inputs as matrices."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.graph.cutting import NormPruner, is_frozen_norm
from tp_mtlasso.model.state import assign
from tp_mtlasso.utils import compat


class Adapter(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """Describes a layer that computes `input @ matrix + bias` along its last axis.

    Subclass it, set the class attributes that differ from `nn.Linear`'s, and pass an instance to
    `register_adapter`. It is Torch-Pruning's pruning function for the type as well.
    """

    weight_name = "weight"
    bias_name = "bias"  # the attribute may be missing or None
    out_axis = 0  # the axes of the weight
    in_axis = 1
    out_attribute: str | None = "out_features"  # kept up to date, if the layer has them
    in_attribute: str | None = "in_features"

    def weight(self, layer: nn.Module) -> Tensor:
        weight: Tensor = getattr(layer, self.weight_name)
        return weight

    def bias(self, layer: nn.Module) -> Tensor | None:
        return getattr(layer, self.bias_name, None)

    def groups(self, layer: nn.Module) -> int:
        return 1

    def channel_axis(self, layer: nn.Module) -> int:
        """The axis of the channels in the layer's input and output, counted from the end."""
        return -1

    def arranged(self, layer: nn.Module, weight: Tensor) -> Tensor:
        """A view of `weight` as groups × (any axes of kernel taps) × inputs × outputs."""
        return weight.permute(self.in_axis, self.out_axis)[None]

    def features(self, layer: nn.Module, x: Tensor, positions: torch.Size, rows: Tensor) -> Tensor:
        """What the outputs at `rows` are made from, as groups × rows × (taps · inputs).

        `rows` are flat indices into `positions`, the output's shape less its channel axis.
        """
        return x.reshape(-1, x.shape[-1]).index_select(0, rows)[None]

    def positions(self, layer: nn.Module, y: Tensor) -> torch.Size:
        return y.movedim(self.channel_axis(layer), -1).shape[:-1]

    def outputs(self, layer: nn.Module, y: Tensor, rows: Tensor) -> Tensor:
        """The entries of the output `y` at `rows`, as rows × channels."""
        y = y.movedim(self.channel_axis(layer), -1)
        return y.reshape(-1, y.shape[-1]).index_select(0, rows)

    def matrix(self, layer: nn.Module) -> Tensor:
        """The weight as groups × (taps · inputs) × outputs."""
        return self.arranged(layer, self.weight(layer)).flatten(1, -2)

    def set_matrix(self, layer: nn.Module, matrix: Tensor) -> None:
        weight = torch.empty_like(self.weight(layer))
        view = self.arranged(layer, weight)
        view.copy_(matrix.reshape(view.shape))
        self.weight(layer).data = weight

    def columns(self, layer: nn.Module, inputs: Tensor) -> Tensor:
        """The features, in ascending order, that come from each row of input channels."""
        _, *kernel, count, _ = self.arranged(layer, self.weight(layer)).shape
        taps = torch.arange(math.prod(kernel), device=inputs.device)
        return (taps[:, None] * count + inputs[:, None, :]).flatten(1)

    def scale(self, layer: nn.Module, factors: Tensor, *, inputs: bool) -> None:
        """Multiply the weights of each input channel, or the weights and bias of each output."""
        weight = self.weight(layer).clone()
        view = self.arranged(layer, weight)
        taps = [1] * (view.dim() - 3)
        view.mul_(factors.to(view).view(len(view), *taps, *((-1, 1) if inputs else (1, -1))))
        self.weight(layer).data = weight
        if not inputs and (bias := self.bias(layer)) is not None:
            assign(bias, bias * factors.to(bias))

    def get_out_channels(self, layer: nn.Module) -> int:
        return self.groups(layer) * self.arranged(layer, self.weight(layer)).shape[-1]

    def get_in_channels(self, layer: nn.Module) -> int:
        return self.groups(layer) * self.arranged(layer, self.weight(layer)).shape[-2]

    def prune_out_channels(self, layer: nn.Module, idxs: Sequence[int]) -> nn.Module:
        if self.bias(layer) is not None:
            self._drop(layer, self.bias_name, 0, idxs, None)
        self._drop(layer, self.weight_name, self.out_axis, idxs, self.out_attribute)
        return layer

    def prune_in_channels(self, layer: nn.Module, idxs: Sequence[int]) -> nn.Module:
        self._drop(layer, self.weight_name, self.in_axis, idxs, self.in_attribute)
        return layer

    def _drop(
        self, layer: nn.Module, name: str, axis: int, idxs: Sequence[int], attribute: str | None
    ) -> None:
        parameter = getattr(layer, name)
        kept = sorted(set(range(parameter.shape[axis])) - set(idxs))
        setattr(layer, name, self._prune_parameter_and_grad(parameter, kept, axis))
        if attribute is not None and hasattr(layer, attribute):
            setattr(layer, attribute, len(kept))


class Conv1DAdapter(Adapter):
    """GPT-2's `Conv1D`, a linear layer that stores its weight the other way round."""

    out_axis, in_axis = 1, 0
    out_attribute, in_attribute = "nf", "nx"


class ConvAdapter(Adapter):
    """Convolutions in any number of dimensions, grouped and transposed ones too."""

    def groups(self, layer: Any) -> int:
        return int(layer.groups)

    def channel_axis(self, layer: Any) -> int:
        return -1 - len(layer.kernel_size)

    def arranged(self, layer: Any, weight: Tensor) -> Tensor:
        grouped: Tensor = weight.unflatten(0, (layer.groups, -1))
        return grouped.movedim((1, 2), (-2, -1) if layer.transposed else (-1, -2))

    def features(self, layer: Any, x: Tensor, positions: torch.Size, rows: Tensor) -> Tensor:
        # Gathering whole pixels touches only the rows asked for, which unfolding would not.
        dims = len(layer.kernel_size)
        pixels = x.movedim(-1 - dims, -1).reshape(-1, x.shape[-1 - dims])
        source, outside = self._sources(layer, x.shape[-dims:], positions[-dims:], rows.device)
        image, place = rows // len(source), rows % len(source)
        index = image[:, None] * x.shape[-dims:].numel() + source[place]
        patches = pixels.index_select(0, index.flatten())
        patches.index_fill_(0, outside[place].flatten().nonzero().flatten(), 0)
        return patches.view(*index.shape, layer.groups, -1).permute(2, 0, 1, 3).flatten(2)

    def _sources(
        self, layer: Any, before: torch.Size, after: torch.Size, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """For each output position and tap, the input position it reads, and if that is a zero."""
        source = torch.zeros(1, 1, dtype=torch.long, device="cpu")
        outside = torch.zeros(1, 1, dtype=torch.bool, device="cpu")
        for axis, length in enumerate(before):
            along = self._sources_along(layer, axis, length, after[axis])[None, :, None, :]
            source = source[:, None, :, None] * length + along.clamp(min=0)
            outside = outside[:, None, :, None] | (along < 0)
            source, outside = source.flatten(2).flatten(0, 1), outside.flatten(2).flatten(0, 1)
        return source.to(device), outside.to(device)

    def _sources_along(self, layer: Any, axis: int, before: int, after: int) -> Tensor:
        stride = layer.stride[axis]
        output = torch.arange(after, device="cpu")[:, None]
        tap = torch.arange(layer.kernel_size[axis], device="cpu") * layer.dilation[axis]
        if layer.transposed:
            spread = output + layer.padding[axis] - tap
            hit = (spread % stride == 0) & (spread >= 0) & (spread < before * stride)
            return torch.where(hit, spread // stride, -1)
        margins = self._margins(layer, axis, before, after)
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        padded = F.pad(
            torch.arange(1.0, before + 1, dtype=torch.float64, device="cpu")[None], margins, mode
        )
        source: Tensor = padded[0].long()[output * stride + tap] - 1
        return source

    def _margins(self, layer: Any, axis: int, before: int, after: int) -> tuple[int, int]:
        """The padding at the start and at the end of one axis."""
        return compat.padding_of(layer, axis)


class SameConvAdapter(ConvAdapter):
    """timm's `Conv2dSame`, which pads as TensorFlow does: by just what its output needs."""

    def _margins(self, layer: Any, axis: int, before: int, after: int) -> tuple[int, int]:
        span = (layer.kernel_size[axis] - 1) * layer.dilation[axis] + 1
        total = max((after - 1) * layer.stride[axis] + span - before, 0)
        return total // 2, total - total // 2


def _qualified(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


# A name stands for a type that is not worth importing.
_ADAPTERS: dict[type | str, Adapter] = {
    nn.Linear: Adapter(),
    compat.Convolution: ConvAdapter(),
    "transformers.pytorch_utils.Conv1D": Conv1DAdapter(),
    "timm.layers.conv2d_same.Conv2dSame": SameConvAdapter(),
}


def register_adapter(layer_type: type[nn.Module], adapter: Adapter) -> None:
    """Let layers of `layer_type`, and of its subclasses, be pruned and refitted."""
    if not (isinstance(layer_type, type) and issubclass(layer_type, nn.Module)):
        raise ArgumentError(f"`layer_type` must be a subclass of nn.Module, not {layer_type!r}.")
    if not isinstance(adapter, Adapter):
        raise ArgumentError(f"`adapter` must be an instance of Adapter, not {adapter!r}.")
    _ADAPTERS[layer_type] = adapter


def find_adapter(layer: object) -> Adapter | None:
    for kind in type(layer).__mro__:
        if (adapter := _ADAPTERS.get(kind) or _ADAPTERS.get(_qualified(kind))) is not None:
            return adapter
    return None


def adapter_of(layer: nn.Module) -> Adapter:
    adapter = find_adapter(layer)
    assert adapter is not None, f"{type(layer).__name__} has no adapter"
    return adapter


def pruning_functions(model: nn.Module) -> dict[type, Any]:
    """What Torch-Pruning needs in order to cut the types in `model` that it does not know."""
    functions: dict[type, Any] = {}
    for layer in model.modules():
        adapter = find_adapter(layer)
        if is_frozen_norm(layer):
            functions[type(layer)] = NormPruner()
        elif adapter not in (None, _ADAPTERS[nn.Linear]) and not isinstance(adapter, ConvAdapter):
            functions[type(layer)] = adapter
    return functions
