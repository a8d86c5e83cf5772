"""The adapter for convolutions, whose features are the patches under the kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_mtlasso.structure.graph.adapters.base import Adapter
from tp_mtlasso.utils import compat


class ConvAdapter(Adapter):
    """The adapter for convolutions of any dimension, including grouped and transposed ones."""

    def groups(self, layer: Any) -> int:
        """Return the convolution's number of channel groups."""
        return int(getattr(layer, "groups", 1))

    def channel_axis(self, layer: Any) -> int:
        """Return the channel axis, just before the spatial axes, as a negative index."""
        return 1 - self.weight(layer).dim()

    def arranged(self, layer: Any, weight: Tensor) -> Tensor:
        """Return a view of `weight` as groups × (kernel axes) × inputs × outputs."""
        grouped: Tensor = weight.unflatten(0, (self.groups(layer), -1))
        transposed = getattr(layer, "transposed", False)
        return grouped.movedim((1, 2), (-2, -1) if transposed else (-1, -2))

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
        padding = compat.padding_of(layer, axis)
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        # Padding the indices, counted from 1, shows what any padding mode puts at each position.
        padded = F.pad(
            torch.arange(1.0, input_length + 1, dtype=torch.float64, device="cpu")[None],
            padding,
            mode,
        )
        source: Tensor = padded[0].long()[output * stride + tap] - 1
        return source
