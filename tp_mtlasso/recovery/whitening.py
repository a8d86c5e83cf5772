"""The second moments of each layer's inputs, and of the loss's gradients at its outputs."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.graph.adapters import adapter_of, find_adapter
from tp_mtlasso.model.calling import only_input
from tp_mtlasso.model.checks import is_finite
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.recovery.optimizer import Whitening, inverse_root
from tp_mtlasso.recovery.tuning import TUNING
from tp_mtlasso.utils import linalg

_STRIDE = 1_000_003  # a prime, which scatters the rows over the positions


class _Sums:
    def __init__(self) -> None:
        self.parts: dict[str, Tensor] = {}

    def add(self, **parts: Tensor) -> None:
        self.parts |= {name: part + self.parts.get(name, 0) for name, part in parts.items()}

    def mean(self, name: str) -> Tensor:
        return self.parts[name] / self.parts["count"]

    @cached_property
    def spread(self) -> Tensor:
        """Of each output."""
        variance = self.mean("variance")
        return (variance + TUNING.variance_floor * variance.mean() + 1e-30).sqrt()

    @cached_property
    def sensitivity(self) -> Tensor:
        """The mean square of each output's gradient, in units of its spread."""
        return self.parts["gradients"] * self.spread.square()


def measure_whitenings(
    model: nn.Module, free: Collection[Tensor], backward: Callable[[], object], processes: Processes
) -> dict[Tensor, Whitening]:
    """For the `free` weights and biases of matrix layers. `backward` sends some losses back.

    Embeddings are left, since a few samples would move a few rows only, and so are norms, whose
    work the layers beside them can do.
    """
    free = set(free) - {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    if not (modules := [module for module in model.modules() if _is_trained(module, free)]):
        return {}
    sums: dict[nn.Module, _Sums] = defaultdict(_Sums)
    anchor = torch.zeros((), requires_grad=True, device="cpu")

    def note(module: nn.Module, args: Any, kwargs: Any, y: Any) -> Any:
        if not torch.is_grad_enabled() or not isinstance(y, Tensor) or not y.numel():
            return y
        with torch.no_grad():
            sums[module].add(**_of_inputs(module, only_input(args, kwargs), y))
        y = y + anchor  # a node of its own, which in-place operations cannot displace
        y.register_hook(lambda gradient: sums[module].add(**_of_gradient(module, gradient)))
        return y

    with tentatively(model), torch.enable_grad():
        for module in modules:
            module.register_forward_hook(note, with_kwargs=True)
        backward()
    modules = [m for m in modules if all(processes.gather("gradients" in sums[m].parts))]
    for part in (part for module in modules for part in sums[module].parts.values()):
        processes.add_up(part)
    modules = [m for m in modules if all(map(is_finite, sums[m].parts.values()))]
    levels = [float(sums[m].sensitivity.mean()) for m in modules]
    floor = TUNING.sensitivity_floor * statistics.median(
        [level for level in levels if level] or [1.0]
    )
    found = (_whitenings(module, sums.pop(module), floor) for module in modules)
    return {p: whitening for own in found for p, whitening in own.items() if p in free}


def _is_trained(module: nn.Module, free: Collection[Tensor]) -> bool:
    if (adapter := find_adapter(module)) is None or adapter.weight(module) not in free:
        return False
    return (
        max(adapter.get_in_channels(module), adapter.get_out_channels(module))
        <= TUNING.max_trained_channels
    )


def _rows(positions: torch.Size, device: torch.device) -> Tensor:
    return (
        torch.arange(min(positions.numel(), TUNING.whitening_rows), device=device)
        * _STRIDE
        % positions.numel()
    )


def _of_inputs(module: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    adapter = adapter_of(module)
    rows = _rows(positions := adapter.positions(module, y), y.device)
    inputs = adapter.get_in_channels(module) // adapter.groups(module)
    features = adapter.features(module, x, positions, rows).unflatten(2, (-1, inputs))
    by_tap = features.transpose(2, 3).flatten(0, 2)
    return {
        "count": y.new_tensor(len(rows)),
        "channels": linalg.gram(features[:, :, features.shape[2] // 2]),
        "taps": by_tap.T @ by_tap,
        "variance": adapter.outputs(module, y, rows).var(0, correction=0) * len(rows),
    }


def _of_gradient(module: nn.Module, gradient: Tensor) -> dict[str, Tensor]:
    adapter = adapter_of(module)
    rows = _rows(positions := adapter.positions(module, gradient), gradient.device)
    return {
        "gradients": adapter.outputs(module, gradient, rows).square().mean(0) * positions.numel()
    }


def _whitenings(module: nn.Module, sums: _Sums, floor: float) -> dict[Tensor, Whitening]:
    adapter, taps = adapter_of(module), sums.parts["taps"]
    outputs = sums.spread * (sums.sensitivity + sums.sensitivity.mean() + floor).rsqrt()
    outputs = outputs.view(adapter.groups(module), 1, 1, -1)
    nonzero = adapter.arranged(module, adapter.weight(module) != 0)
    found = {
        adapter.weight(module): Whitening(
            partial(adapter.arranged, module),
            outputs,
            inverse_root(sums.mean("channels")),
            inverse_root(taps / taps.diagonal().mean().clamp(min=1e-30)) if len(taps) > 1 else None,
            nonzero if nonzero.float().mean() < TUNING.min_dense_share else None,
        )
    }
    if (bias := adapter.bias(module)) is not None:
        found[bias] = Whitening(lambda tensor: tensor.view(len(outputs), 1, -1), outputs)
    return found
