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
# These norms are recognised by name, because most libraries define their own classes for them.
_JOINT_NORMS = re.compile("(Layer|Group|RMS|Rms)Norm")


def drop(layer: nn.Module, name: str, axis: int, idxs: Sequence[int]) -> None:
    """Remove entries `idxs` along `axis` from the layer's parameter or buffer `name`, if any."""
    if (old := getattr(layer, name, None)) is None:
        return
    kept = torch.ones(old.shape[axis], dtype=torch.bool, device="cpu")
    kept[list(idxs)] = False
    new: Tensor = old.detach().index_select(axis, kept.nonzero().flatten().to(old.device))
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    setattr(layer, name, new)


class NormPruner(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """The pruning function for norms that treat each channel separately, such as BatchNorm.

    It works whichever of the weight, bias and running statistics the norm has.
    """

    def prune_out_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        """Remove channels `idxs` from the norm's parameters and statistics, and return the norm."""
        for name in _STATISTICS:
            drop(layer, name, 0, idxs)
        if hasattr(layer, "num_features"):
            layer.num_features -= len(idxs)
        return layer

    def get_out_channels(self, layer: Any) -> int:
        """Return the norm's number of channels."""
        return int(getattr(layer, "num_features", None) or len(layer.running_mean))

    prune_in_channels = prune_out_channels
    get_in_channels = get_out_channels


class JointNormPruner(tp.pruner.BasePruningFunc):  # type: ignore[misc]
    """The pruning function for the LayerNorm, RMSNorm or GroupNorm of any library.

    Parameters are cut along their first axis, so a weight may also have a row for each head.
    """

    def prune_out_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        """Remove channels `idxs` from the norm, update its size attributes, and return it."""
        before = self.get_out_channels(layer)
        for name, _ in list(layer.named_parameters()):
            drop(layer, name, 0, idxs)
        # `num_groups` matches only if each group is one channel, and then shrinks with them.
        for name in _NORM_SIZES:
            if (size := getattr(layer, name, None)) in (before, (before,)):
                after = before - len(idxs)
                setattr(layer, name, after if isinstance(size, int) else (after,))
        return layer

    def get_out_channels(self, layer: Any) -> int:
        """Return the norm's number of channels, from its parameters or else its attributes."""
        stated = getattr(layer, "normalized_shape", None) or [getattr(layer, "num_channels", 0)]
        return next((len(parameter) for parameter in layer.parameters()), None) or int(stated[0])

    prune_in_channels = prune_out_channels
    get_in_channels = get_out_channels


class GroupedTransposedPruner(tp.pruner.function.ConvPruner):  # type: ignore[misc]
    """The pruning function for grouped transposed convolutions.

    Their weight is all inputs × one group's outputs, the reverse of a plain convolution's.
    """

    def prune_out_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        """Remove output channels `idxs`, the same offsets in each group, and return the layer."""
        drop(layer, "weight", 1, [i for i in idxs if i < layer.weight.shape[1]])
        drop(layer, "bias", 0, idxs)
        layer.out_channels -= len(idxs)
        return layer

    def prune_in_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        """Remove input channels `idxs` from the convolution, and return it."""
        drop(layer, "weight", 0, idxs)
        layer.in_channels -= len(idxs)
        return layer


class MultiplierPruner(tp.pruner.function.ConvPruner):  # type: ignore[misc]
    """The pruning function for depthwise convolutions with several outputs for each input."""

    def prune_out_channels(self, layer: Any, idxs: Sequence[int]) -> Any:
        """Remove output channels `idxs` and the inputs that feed them, and return the layer."""
        inputs = sorted({i // (layer.out_channels // layer.groups) for i in idxs})
        drop(layer, "weight", 0, inputs if layer.transposed else idxs)
        drop(layer, "bias", 0, idxs)
        layer.out_channels -= len(idxs)
        layer.in_channels = layer.groups = layer.groups - len(inputs)
        return layer

    prune_in_channels = prune_out_channels


def is_frozen_norm(layer: object) -> bool:
    """Return whether `layer` is a frozen BatchNorm.

    The test is by name, because torchvision, timm and each detector in transformers define their
    own class.
    """
    return "FrozenBatchNorm" in type(layer).__name__ and hasattr(layer, "running_mean")


def is_joint_norm(layer: object) -> bool:
    """Return whether `layer` is a LayerNorm, RMSNorm or GroupNorm that can be cut.

    Such a norm takes its statistics jointly over several channels. It must have no submodule with
    parameters, and be either PyTorch's own or have a parameter that shows its width.
    """
    named = any(_JOINT_NORMS.search(kind.__name__) for kind in type(layer).__mro__)
    if not named or not isinstance(layer, nn.Module):
        return False
    plain = not any(True for child in layer.children() for _ in child.parameters())
    sized = isinstance(layer, nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)
    return plain and (sized or any(parameter.dim() for parameter in layer.parameters()))


def find_replacement_pruner(layer: object, *, reads_layer: bool) -> Any | None:
    """Return the pruning function to use for `layer`, or None if Torch-Pruning's is right.

    `reads_layer` is False for a layer that reads the model's input, which cannot be narrowed.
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
    # With one output in each group, Torch-Pruning would mistake the convolution for depthwise.
    return tp.pruner.function.ConvPruner() if layer.groups == layer.out_channels else None
