"""What the optimizer must know of each layer: its inputs' second moment and its outputs' spread."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.graph.adapters import Adapter, adapter_of, find_adapter
from tp_mtlasso.model.calling import Runner, only_input
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.recovery.optimizer import Metric, inverse_root

_STRIDE = 1_000_003  # a prime, which scatters the rows over the positions
_ROWS = 2048  # from one call
_WIDEST = 8192  # inputs; beyond that they are scaled and not whitened
_FAR_WIDER = 8  # outputs than inputs: a vocabulary, most of which the data never shows


class _Sums:
    def __init__(self) -> None:
        self.parts: dict[str, Tensor] = {}

    def add(self, **parts: Tensor) -> None:
        self.parts = {name: part + self.parts.get(name, 0) for name, part in parts.items()}

    def mean(self, name: str) -> Tensor:
        return self.parts[name] / self.parts["count"]


def measure_metrics(
    run: Runner, batches: Iterable[Any], free: Collection[Tensor], processes: Processes
) -> dict[Tensor, Metric]:
    """For those of the `free` parameters that belong to matrix layers and norms.

    Embeddings, and heads over a vocabulary, are left: a few samples would move a few rows only.
    """
    embedded = {m.weight for m in run.model.modules() if isinstance(m, nn.Embedding)}
    free = set(free) - embedded
    modules = [m for m in run.model.modules() if free.intersection(m.parameters(recurse=False))]
    sums: dict[nn.Module, _Sums] = defaultdict(_Sums)

    def note(module: nn.Module, args: Any, kwargs: Any, y: Any) -> None:
        adapter = find_adapter(module)
        if adapter is not None and isinstance(y, Tensor) and y.numel():
            sums[module].add(**_moments(module, adapter, only_input(args, kwargs), y))

    with tentatively(run.model):
        for module in modules:
            module.register_forward_hook(note, with_kwargs=True)
        for batch in batches:
            run(batch)
    metrics: dict[Tensor, Metric] = {}
    for module in modules:
        held: Iterable[Tensor] = module.parameters(recurse=False)
        own = {p: Metric(_size(p)) for p in held if p in free}
        if all(processes.gather(module in sums)):
            for part in sums[module].parts.values():
                processes.add_up(part)
            own = _of_matrix_layer(module, sums.pop(module), own)
        metrics |= own
    return metrics


def _size(parameter: Tensor) -> Tensor:
    """For a norm's terms, and whatever else has no inputs to go by."""
    return (
        parameter.square().mean().sqrt()
        / math.sqrt(parameter[:1].numel() if parameter.dim() else 1)
        / 4
    )


def _moments(module: nn.Module, adapter: Adapter, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    positions = adapter.positions(module, y)
    count = min(positions.numel(), _ROWS)
    rows = (torch.arange(count, device=y.device) * _STRIDE) % positions.numel()
    inputs = adapter.get_in_channels(module) // adapter.groups(module)
    features = adapter.features(module, x, positions, rows).unflatten(2, (-1, inputs))
    by_channel, by_tap = features.flatten(1, 2), features.transpose(2, 3).flatten(0, 2)
    outputs = adapter.outputs(module, y, rows)
    return {
        "count": y.new_tensor(count),
        "channels": (
            by_channel.mT @ by_channel
            if inputs <= _WIDEST
            else by_channel.square().mean(2).sum(1)[:, None, None]
        )
        / features.shape[2],
        "taps": by_tap.T @ by_tap,
        "variance": outputs.var(0, correction=0) * count,
    }


def _of_matrix_layer(
    module: nn.Module, sums: _Sums, own: dict[Tensor, Metric]
) -> dict[Tensor, Metric]:
    adapter = adapter_of(module)
    weight, bias = adapter.weight(module), adapter.bias(module)
    groups, features, outputs = adapter.matrix(module).shape
    if outputs > max(_FAR_WIDER * features, _WIDEST):
        return {}
    variance = sums.mean("variance")
    spread = (variance + 0.1 * variance.median()).sqrt()
    if weight in own:
        taps, channels = sums.mean("taps"), inverse_root(sums.mean("channels"))
        scale = spread.view(groups, 1, 1, -1) / math.sqrt(features)
        is_white = channels.shape[1] * len(taps) == features
        own[weight] = Metric(
            scale if is_white else scale * channels[..., None],
            partial(adapter.arranged, module),
            channels if is_white else None,
            inverse_root(taps / taps.diagonal().mean().clamp(min=1e-30)) if len(taps) > 1 else None,
        )
    if bias is not None and bias in own:
        own[bias] = Metric(spread / math.sqrt(features))
    return own
