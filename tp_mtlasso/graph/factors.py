"""The layers that can be given a hidden layer of identity neurons, and giving them one."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.graph.adapters import Conv1DAdapter, adapter_of, find_adapter
from tp_mtlasso.graph.sites import Site
from tp_mtlasso.graph.tracing import Trace
from tp_mtlasso.libraries.peft import is_adapted
from tp_mtlasso.model.calling import Runner, failing, rounding_tolerance
from tp_mtlasso.model.cost import sum_of_squares
from tp_mtlasso.model.distance import output_error
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.regression.low_rank import Rank, Taps, balanced_factors
from tp_mtlasso.replacement.factors import empty_factors, first_axes
from tp_mtlasso.replacement.modules import ancestors, is_looked_into, replace_module
from tp_mtlasso.replacement.names import dense_name
from tp_mtlasso.replacement.unpacked import Unpacked
from tp_mtlasso.utils import compat

_STOCK = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True, eq=False)
class Factorable:
    """A layer, and what each identity neuron would cost as a share of the whole layer."""

    site: Site
    taps: Taps
    first_macs: float
    first_parameters: float
    second: float  # the same share of either

    @property
    def name(self) -> str:
        return self.site.name

    @property
    def width(self) -> int:
        """The least rank that saves nothing, and so stands for the layer in one piece."""
        return math.ceil(1 / (self.first_macs + self.second) - 1e-9)


def find_factorable(
    trace: Trace, sites: Iterable[Site], run: Runner, probe: Any, left: Collection[object]
) -> tuple[list[Factorable], dict[str, str]]:
    """Those among `sites` that are, and reasons for the others. `left` is to stay as it is."""
    by_module, left_ids = {site.module: site for site in sites}, set(map(id, left))
    found, reasons = [], {}
    for module in trace.calls:
        name = trace.name_of(module)
        if name != dense_name(name):
            continue  # a factor, whose neurons are a hidden layer by now
        if reason := _objection(trace, name, module, left_ids):
            reasons[name] = reason
        elif module not in by_module:
            reasons[name] = "it cannot be refitted"
        elif (factorable := _described(by_module[module], trace)).width > 1:
            found.append(factorable)
    for failed in _irreplaceable(found, run, probe):
        found.remove(failed)
        reasons[failed.name] = "the model does more with it than to call it"
    return found, {name: f"it stays in one piece, since {why}" for name, why in reasons.items()}


def can_be_factorised(module: nn.Module) -> bool:
    """By its type. A subclass may do anything besides."""
    return type(module) in _STOCK or isinstance(find_adapter(module), Conv1DAdapter)


def factorise(model: nn.Module, layer: Factorable, rank: int, frozen: Collection[Tensor]) -> None:
    """Replace a layer whose weights have that rank already."""
    module, adapter = layer.site.module, layer.site.adapter
    matrix, bias = adapter.matrix(module)[0], adapter.bias(module)
    halves = balanced_factors(matrix.contiguous(), Rank(layer.taps, rank))
    factors = empty_factors(module, adapter.get_in_channels(module), rank, matrix.shape[1])
    excess = sum(map(sum_of_squares, halves)) / max(sum_of_squares(matrix), 1e-300)
    scale = _absorbed(layer.site, 1 / excess, frozen) if excess > 1 else 1.0
    for factor, half in zip(factors, halves, strict=True):
        adapter_of(factor).set_matrix(factor, half[None] * math.sqrt(scale))
    if bias is not None:
        factors[1].bias = bias
        assign(bias, bias * scale)
    replace_module(model, module, factors)


def factorise_anyhow(model: nn.Module, layer: Factorable, rank: int) -> None:
    """Factors of the right shapes, which hold some of the layer's weights."""
    module, adapter = layer.site.module, layer.site.adapter
    inputs, outputs = adapter.get_in_channels(module), adapter.get_out_channels(module)
    factors, values = empty_factors(module, inputs, rank, outputs), adapter.weight(module).flatten()
    for parameter in factors.parameters():
        parameter.copy_(values[: parameter.numel()].view(parameter.shape))
    replace_module(model, module, factors)


def _absorbed(site: Site, scale: float, frozen: Collection[Tensor]) -> float:
    """Shrink the statistics of the norm after `site` by about `scale`, and return by just what.

    Small factors cost more than their product. Before a BatchNorm their size is arbitrary.
    """
    norm = site.norm
    if norm is None or norm.running_var is None or norm.running_mean is None:
        return 1.0
    if site.adapter.bias(site.module) in frozen:
        return 1.0
    variance = norm.running_var + norm.eps
    scale = min(max(scale, math.sqrt(norm.eps / float(variance.min()))), 1.0)
    assign(norm.running_var, (variance * scale**2 - norm.eps).clamp(min=0))
    assign(norm.running_mean, norm.running_mean * scale)
    return scale


def _objection(trace: Trace, name: str, module: nn.Module, left: set[int]) -> str | None:
    parameters = list(module.parameters())
    if not name:
        return "it is the whole model"
    if module in trace.irregular or compat.has_hooks(module):
        return "it is parametrised, masked or hooked"
    if trace.shared.intersection(parameters):
        return "its weights are tied, or used outside its forward"
    if is_adapted(name) or any(isinstance(m, Unpacked) for m in ancestors(trace.model, name)):
        return "it is part of a LoRA adapter, a recurrent layer, attention or stacked experts"
    if not can_be_factorised(module):
        return f"it is a {type(module).__name__}, and no plain linear layer or convolution"
    if adapter_of(module).groups(module) > 1:
        return "it is a grouped convolution"
    if left.intersection(map(id, [module, *parameters])):
        return "it is frozen, in ignored_layers or not in root_module_types"
    if module is getattr(trace.model, "get_output_embeddings", lambda: None)():
        return "transformers resizes and ties it as the head over the vocabulary"
    if is_looked_into(trace.model, name):
        return "its parent reads its attributes, such as `.weight`"
    return None


def _described(site: Site, trace: Trace) -> Factorable:
    module, axes = site.module, first_axes(site.module)
    kernel = getattr(module, "kernel_size", ())
    a, b = math.prod(kernel[:axes]), math.prod(kernel[axes:])
    inputs, outputs = site.adapter.get_in_channels(module), site.adapter.get_out_channels(module)
    # Along the second factor's axes, the first still has its input's size.
    later, shapes = len(kernel) - axes, trace.shapes[module]
    first = sum(y[: len(y) - later].numel() * x[len(x) - later :].numel() for x, y in shapes)
    positions = first / max(sum(y.numel() for _, y in shapes), 1)
    return Factorable(site, (a, b), positions / (b * outputs), 1 / (b * outputs), 1 / (a * inputs))


def _irreplaceable(layers: list[Factorable], run: Runner, probe: Any) -> list[Factorable]:
    """Those that cannot be wrapped in a Sequential, through which all their calls then go."""

    def survives(layers: list[Factorable]) -> bool:
        calls: Counter[nn.Module] = Counter()
        with tentatively(run.model):
            wrappers = {nn.Sequential(layer.site.module): layer.site.module for layer in layers}
            for wrapper, module in wrappers.items():
                replace_module(run.model, module, wrapper)
                for part in (wrapper, module):
                    part.register_forward_pre_hook(lambda called, _: calls.update([called]))
            error = output_error(run, probe, expected)
        return error <= rounding_tolerance(run.model) and all(
            calls[w] == calls[m] for w, m in wrappers.items()
        )

    expected = run(probe) if layers else None
    return failing(layers, survives)
