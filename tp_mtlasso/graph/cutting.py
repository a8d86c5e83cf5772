"""Pruning functions for the layers that Torch-Pruning cuts wrongly or does not know."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.utils import compat

_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_NORM_SIZES = ("normalized_shape", "num_channels", "num_groups", "dim", "hidden_size")
_JOINT_NORMS = re.compile("(Layer|Group|RMS|Rms)Norm")  # most libraries have classes of their own


def drop(layer: nn.Module, name: str, axis: int, idxs: Sequence[int]) -> None:
    """Remove entries from a parameter or a buffer, if the layer has it."""
    if (old := getattr(layer, name, None)) is None:
        return
    kept = torch.ones(old.shape[axis], dtype=torch.bool, device="cpu")
    kept[list(idxs)] = False
    new: Tensor = old.detach().index_select(axis, kept.nonzero().flatten().to(old.device))
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    setattr(layer, name, new)


class NormPruner(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """Any norm that treats each channel alone, whichever of the usual tensors it has."""

    def prune_out_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        for name in _STATISTICS:
            drop(layer, name, 0, idxs)
        if hasattr(layer, "num_features"):
            layer.num_features -= len(idxs)
        return layer

    def get_out_channels(self, layer: Any) -> int:
        return int(getattr(layer, "num_features", None) or len(layer.running_mean))

    prune_in_channels = prune_out_channels
    get_in_channels = get_out_channels


class JointNormPruner(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """LayerNorm, RMSNorm or GroupNorm, of any library. A weight may have a row for each head."""

    def prune_out_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        before = self.get_out_channels(layer)
        for name, _ in list(layer.named_parameters()):
            drop(layer, name, 0, idxs)
        for name in _NORM_SIZES:  # a group for each channel goes with its channel
            if (size := getattr(layer, name, None)) in (before, (before,)):
                after = before - len(idxs)
                setattr(layer, name, after if isinstance(size, int) else (after,))
        return layer

    def get_out_channels(self, layer: Any) -> int:
        stated = getattr(layer, "normalized_shape", None) or [getattr(layer, "num_channels", 0)]
        return next((len(parameter) for parameter in layer.parameters()), None) or int(stated[0])

    prune_in_channels = prune_out_channels
    get_in_channels = get_out_channels


class GroupedTransposedPruner(tp.pruner.function.ConvPruner):  # type: ignore[misc]
    """The weight is all inputs × one group's outputs: the reverse of a plain convolution's."""

    def prune_out_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        drop(layer, "weight", 1, [i for i in idxs if i < layer.weight.shape[1]])
        drop(layer, "bias", 0, idxs)
        layer.out_channels -= len(idxs)
        return layer

    def prune_in_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        drop(layer, "weight", 0, idxs)
        layer.in_channels -= len(idxs)
        return layer


class MultiplierPruner(tp.pruner.function.ConvPruner):  # type: ignore[misc]
    """A depthwise convolution with several outputs for each input. `idxs` are outputs."""

    def prune_out_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        inputs = sorted({i // (layer.out_channels // layer.groups) for i in idxs})
        drop(layer, "weight", 0, inputs if layer.transposed else idxs)
        drop(layer, "bias", 0, idxs)
        layer.out_channels -= len(idxs)
        layer.in_channels = layer.groups = layer.groups - len(inputs)
        return layer

    prune_in_channels = prune_out_channels


def is_frozen_norm(layer: object) -> bool:
    """torchvision, timm and each detector in transformers have a class of their own for this."""
    return "FrozenBatchNorm" in type(layer).__name__ and hasattr(layer, "running_mean")


def is_joint_norm(layer: object) -> bool:
    """Whether it takes statistics over several channels, and has no layers inside."""
    named = any(_JOINT_NORMS.search(kind.__name__) for kind in type(layer).__mro__)
    if not named or not isinstance(layer, nn.Module):
        return False
    plain = not any(True for child in layer.children() for _ in child.parameters())
    sized = isinstance(layer, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
    return plain and (sized or any(parameter.dim() for parameter in layer.parameters()))


def correction(layer: object, *, reads_layer: bool) -> Any | None:
    """The pruning function to use in place of Torch-Pruning's, if one is needed.

    `reads_layer` is false for a layer that reads the model's input, which cannot be narrowed.
    """
    if isinstance(layer, compat.ChannelNorm):
        usual = isinstance(layer, tp.ops.TORCH_BATCHNORM) and layer.bias is not None
        return None if usual else NormPruner()
    if not isinstance(layer, compat.Convolution) or layer.groups == 1:
        return None
    if layer.groups == layer.in_channels == layer.out_channels:
        return None
    if layer.groups == layer.in_channels and reads_layer:
        return MultiplierPruner()
    if layer.transposed:
        return GroupedTransposedPruner()
    # With one output in each group it would pass for depthwise.
    return tp.pruner.function.ConvPruner() if layer.groups == layer.out_channels else None
