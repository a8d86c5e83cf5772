"""Measuring the second moments of each layer's inputs and output gradients, for whitening."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.compression.recovery.optimizer import Whitening, inverse_root
from tp_mtlasso.compression.recovery.tuning import TUNING
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.model.calling import only_input
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.graph.adapters import adapter_of, find_adapter
from tp_mtlasso.utils import linalg
from tp_mtlasso.utils.half import to_float32

_STRIDE = 1_000_003  # This is a prime, so its multiples scatter the rows over the positions.


class _LayerSums:
    """Named running sums of the statistics of one layer's inputs, outputs and gradients."""

    def __init__(self) -> None:
        self.parts: dict[str, Tensor] = {}

    def add(self, **parts: Tensor) -> None:
        """Add each tensor to the running sum of the same name."""
        self.parts |= {name: part + self.parts.get(name, 0) for name, part in parts.items()}

    def mean(self, name: str) -> Tensor:
        """Return the sum called `name`, divided by the number of rows seen."""
        return self.parts[name] / self.parts["count"]

    @cached_property
    def std(self) -> Tensor:
        """The standard deviation of each output channel, with a floor that keeps it positive."""
        variance = self.mean("variance")
        return (variance + TUNING.variance_floor * variance.mean() + 1e-30).sqrt()

    @cached_property
    def sensitivity(self) -> Tensor:
        """The mean squared gradient of the loss per standard deviation of each output channel."""
        return self.parts["gradients"] * self.std.square()


def measure_whitenings(
    model: nn.Module,
    unfrozen: Collection[Tensor],
    backward: Callable[[], object],
    processes: Processes,
) -> dict[Tensor, Whitening]:
    """Return a preconditioner for each trainable weight and bias of the model's matrix layers.

    Embeddings are not trained, because a few samples would move only a few of their rows. Nor are
    norms, because the layers beside them can do their work. Layers that get no finite gradients are
    omitted too.

    Args:
        model: The model to be trained.
        unfrozen: The parameters that may change.
        backward: Runs forward and backward passes on a few batches, during which the layers'
            statistics are gathered.
        processes: The ranks over which the statistics are summed.
    """
    unfrozen = set(unfrozen) - {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    if not (modules := [module for module in model.modules() if _is_trained(module, unfrozen)]):
        return {}
    sums: dict[nn.Module, _LayerSums] = defaultdict(_LayerSums)
    anchor = torch.zeros((), requires_grad=True, device="cpu")

    def record_call(module: nn.Module, args: Any, kwargs: Any, y: Any) -> Any:
        if not torch.is_grad_enabled() or not isinstance(y, Tensor) or not y.numel():
            return y
        with torch.no_grad(), torch.autocast(y.device.type, enabled=False):
            x = to_float32(only_input(args, kwargs))
            sums[module].add(**_measure_forward_sums(module, x, to_float32(y)))
        # This gives the hook a new autograd node, which in-place operations cannot displace.
        y = y + anchor
        y.register_hook(
            lambda gradient: sums[module].add(
                **_measure_gradient_sums(module, to_float32(gradient))
            )
        )
        return y

    with tentatively(model), torch.enable_grad():
        for module in modules:
            module.register_forward_hook(record_call, with_kwargs=True)
        backward()
    modules = [m for m in modules if all(processes.gather("gradients" in sums[m].parts))]
    for part in (part for module in modules for part in sums[module].parts.values()):
        processes.sum_in_place(part)
    modules = [m for m in modules if all(map(is_finite, sums[m].parts.values()))]
    levels = [float(sums[m].sensitivity.mean()) for m in modules]
    floor = TUNING.sensitivity_floor * statistics.median(
        [level for level in levels if level] or [1.0]
    )
    by_module = (_build_whitenings(module, sums.pop(module), floor) for module in modules)
    return {
        p: whitening
        for by_parameter in by_module
        for p, whitening in by_parameter.items()
        if p in unfrozen
    }


def _is_trained(module: nn.Module, unfrozen: Collection[Tensor]) -> bool:
    """Return whether `module` is an unfrozen matrix layer that is not too wide to train."""
    if (adapter := find_adapter(module)) is None or adapter.weight(module) not in unfrozen:
        return False
    return (
        max(adapter.get_in_channels(module), adapter.get_out_channels(module))
        <= TUNING.max_trained_channels
    )


def _sample_positions(positions: torch.Size, device: torch.device) -> Tensor:
    """Return the flat indices of a limited, scattered sample of a layer's output `positions`."""
    return (
        torch.arange(min(positions.numel(), TUNING.whitening_rows), device=device)
        * _STRIDE
        % positions.numel()
    )


def _measure_forward_sums(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Return the sums that whitening needs from one call's input `x` and output `y`.

    They are the number of sampled rows, the Gram matrices of the input channels and of the kernel's
    taps, and each output's variance times the number of rows.
    """
    adapter = adapter_of(module)
    rows = _sample_positions(positions := adapter.positions(module, y), y.device)
    inputs = adapter.get_in_channels(module) // adapter.groups(module)
    features = adapter.features(module, x, positions, rows).unflatten(2, (-1, inputs))
    by_tap = features.transpose(2, 3).flatten(0, 2)
    return {
        "count": y.new_tensor(len(rows)),
        "channels": linalg.gram(features[:, :, features.shape[2] // 2]),
        "taps": by_tap.T @ by_tap,
        "variance": adapter.outputs(module, y, rows).var(0, correction=0) * len(rows),
    }


def _measure_gradient_sums(module: nn.Module, gradient: Tensor) -> dict[str, Tensor]:
    """Return each output channel's squared `gradient`, summed over positions from a sample."""
    adapter = adapter_of(module)
    rows = _sample_positions(positions := adapter.positions(module, gradient), gradient.device)
    return {
        "gradients": adapter.outputs(module, gradient, rows).square().mean(0) * positions.numel()
    }


def _build_whitenings(module: nn.Module, sums: _LayerSums, floor: float) -> dict[Tensor, Whitening]:
    """Return the preconditioners of the layer's weight and bias, from its measured `sums`.

    `floor` is added to each output's sensitivity, to bound the steps of a layer with little effect.
    """
    adapter, taps = adapter_of(module), sums.parts["taps"]
    outputs = sums.std * (sums.sensitivity + sums.sensitivity.mean() + floor).rsqrt()
    outputs = outputs.view(adapter.groups(module), 1, 1, -1)
    nonzero = adapter.arranged(module, adapter.weight(module) != 0)
    whitenings = {
        adapter.weight(module): Whitening(
            partial(adapter.arranged, module),
            outputs,
            inverse_root(sums.mean("channels")),
            inverse_root(taps / taps.diagonal().mean().clamp(min=1e-30)) if len(taps) > 1 else None,
            nonzero if nonzero.float().mean() < TUNING.min_dense_share else None,
        )
    }
    if (bias := adapter.bias(module)) is not None:
        whitenings[bias] = Whitening(lambda tensor: tensor.view(len(outputs), 1, -1), outputs)
    return whitenings
