"""The interface of an adapter, which as it stands describes a linear layer."""

import math
from collections.abc import Sequence

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.model.state import assign
from tp_mtlasso.utils.linalg import product


class Adapter(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """A description of a layer type that computes `input @ matrix + bias`.

    With an adapter, layers of that type can be cut, refitted and rescaled like `nn.Linear`. Most
    layer types need none, since they are found out by experiment. For one that is not,
    subclass this class, set the attributes that differ from `nn.Linear`'s, and pass an instance to
    `register_adapter`. That is enough for a layer that acts on the last axis of its input. For
    another layout, also override `channel_axis`, `arranged` and `features`.

    One adapter serves all layers of its type, so each method takes the layer as its first argument.
    It is also Torch-Pruning's pruning function for the type. Tracing checks the adapter against the
    layer's real output, and skips the layer if they disagree.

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
        gain: The constant by which the layer multiplies its weight. `features` must include it.
    """

    weight_name = "weight"
    bias_name = "bias"
    out_axis = 0
    in_axis = 1
    out_attribute: str | None = "out_features"
    in_attribute: str | None = "in_features"
    gain = 1.0

    def weight(self, layer: nn.Module) -> Tensor:
        """Return the layer's weight parameter, in the layout in which the layer stores it."""
        weight: Tensor = getattr(layer, self.weight_name)
        return weight

    def bias(self, layer: nn.Module) -> Tensor | None:
        """Return the layer's bias parameter, or None if it has none."""
        return getattr(layer, self.bias_name, None)

    def intercept(self, layer: nn.Module) -> Tensor | None:
        """Return what the layer adds to each output. That is its bias, unless it scales it."""
        return self.bias(layer)

    def set_intercept(self, layer: nn.Module, intercept: Tensor) -> None:
        """Point the layer's bias at the values with which it adds `intercept` to its outputs."""
        bias = self.bias(layer)
        assert bias is not None
        assign(bias, intercept)

    @property
    def is_plain_product(self) -> bool:
        """Whether the layer multiplies its input as it comes, with no kernel and no scale."""
        return type(self).features is Adapter.features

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

    def predict(self, layer: nn.Module, x: Tensor, positions: torch.Size, rows: Tensor) -> Tensor:
        """Return features times matrix, as rows × channels. The arguments are as in `features`."""
        by_group = product(self.features(layer, x, positions, rows), self.matrix(layer))
        return by_group.transpose(0, 1).flatten(1)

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
