"""Low-rank factorisation: finding the layers that allow it, and replacing them by two factors.

The channels between the two factors form a new hidden layer with no activation, whose width is the
rank.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, find_failing, rounding_tolerance
from tp_mtlasso.model.comparison.distance import output_error
from tp_mtlasso.model.cost import sum_of_squares
from tp_mtlasso.model.libraries.peft import is_adapted
from tp_mtlasso.model.replacement.factors import empty_factors, first_axes
from tp_mtlasso.model.replacement.modules import ancestors, is_looked_into, replace_module
from tp_mtlasso.model.replacement.names import dense_name
from tp_mtlasso.model.replacement.unpacked import Unpacked
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.numerics.regression.low_rank import Rank, Taps, balanced_factors
from tp_mtlasso.structure.graph.adapters import Conv1DAdapter, adapter_of, find_adapter
from tp_mtlasso.structure.graph.sites import Site
from tp_mtlasso.structure.graph.tracing import Trace
from tp_mtlasso.utils import compat

_PLAIN_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True, eq=False)
class Factorable:
    """A layer that may be factorised, with the cost of each unit of rank.

    Attributes:
        site: The layer, seen as a regression from its inputs to its outputs.
        taps: The number of kernel positions in the first factor and in the second.
        first_macs: The first factor's MACs per unit of rank, as a share of the layer's MACs.
        first_parameters: The first factor's weights per unit of rank, as a share of the layer's
            weights.
        second_share: The second factor's share per unit of rank, which is the same for MACs and for
            weights.
        foldable: Whether the model's own `fuse` or the like needs to fold a norm into the factors.
    """

    site: Site
    taps: Taps
    first_macs: float
    first_parameters: float
    second_share: float
    foldable: bool = False

    @property
    def name(self) -> str:
        """The layer's qualified name in the model."""
        return self.site.name

    @property
    def width(self) -> int:
        """The lowest rank that saves no MACs, which stands for leaving the layer unfactorised."""
        return math.ceil(1 / (self.first_macs + self.second_share) - 1e-9)


def find_factorable(
    trace: Trace, sites: Iterable[Site], run: Runner, probe: Any, excluded: Collection[object]
) -> tuple[list[Factorable], dict[str, str]]:
    """Find the layers that can be replaced by two low-rank factors.

    Args:
        trace: The model's dependency graph.
        sites: The linear and convolutional layers that can be refitted. No others qualify.
        run: The runner that calls the model.
        probe: A small batch on which to test the replacement.
        excluded: The modules and parameters that must stay as they are.

    Returns:
        The layers that can be factorised, and the reason for each other layer, by name. Layers that
        are factors already, or too small to gain at any rank, are in neither.
    """
    by_module, excluded_ids = {site.module: site for site in sites}, set(map(id, excluded))
    layers, reasons = [], {}
    for module in trace.calls:
        name = trace.name_of(module)
        if name != dense_name(name):
            continue  # This is a factor already, so its rank is cut like any hidden layer.
        if reason := _reason_not_to_factorise(trace, name, module, excluded_ids):
            reasons[name] = reason
        elif module not in by_module:
            reasons[name] = "it cannot be refitted"
        elif (factorable := _describe_factors(by_module[module], trace)).width > 1:
            layers.append(factorable)
    for failed in _find_irreplaceable(layers, run, probe):
        layers.remove(failed)
        reasons[failed.name] = "the model does more with it than call it, so it cannot be replaced"
    return layers, {name: f"it is not factorised, because {why}" for name, why in reasons.items()}


def can_be_factorised(module: nn.Module) -> bool:
    """Return whether `module` is a plain linear layer or convolution, or GPT-2's `Conv1D`.

    Subclasses of PyTorch's layers do not count, because their forward may do more.
    """
    return type(module) in _PLAIN_TYPES or isinstance(find_adapter(module), Conv1DAdapter)


def factorise(model: nn.Module, layer: Factorable, rank: int, frozen: Collection[Tensor]) -> None:
    """Replace `layer` in `model` by two factors, given that its weight already has rank `rank`.

    The model's outputs stay the same. If the factors have a larger sum of squares than the weight
    and a BatchNorm follows, they are scaled down together with the norm's statistics, unless the
    layer's bias is among the `frozen` parameters.
    """
    module, adapter = layer.site.module, layer.site.adapter
    matrix, bias = adapter.matrix(module)[0], adapter.bias(module)
    halves = balanced_factors(matrix.contiguous(), Rank(layer.taps, rank))
    factors = empty_factors(
        module, adapter.get_in_channels(module), rank, matrix.shape[1], foldable=layer.foldable
    )
    excess = sum(map(sum_of_squares, halves)) / max(sum_of_squares(matrix), 1e-300)
    scale = _shrink_norm_statistics(layer.site, 1 / excess, frozen) if excess > 1 else 1.0
    for factor, half in zip(factors, halves, strict=True):
        adapter_of(factor).set_matrix(factor, half[None] * math.sqrt(scale))
    if bias is not None:
        factors[1].bias = bias
        assign(bias, bias * scale)
    replace_module(model, module, factors)


def factorise_anyhow(model: nn.Module, layer: Factorable, rank: int) -> None:
    """Replace `layer` in `model` by factors of rank `rank` that have only the right shapes.

    The factors are filled with some of the layer's weights, so the outputs are meaningless.
    """
    module, adapter = layer.site.module, layer.site.adapter
    inputs, outputs = adapter.get_in_channels(module), adapter.get_out_channels(module)
    factors, values = empty_factors(module, inputs, rank, outputs), adapter.weight(module).flatten()
    for parameter in factors.parameters():
        parameter.copy_(values[: parameter.numel()].view(parameter.shape))
    replace_module(model, module, factors)


def _shrink_norm_statistics(site: Site, scale: float, frozen: Collection[Tensor]) -> float:
    """Adjust the BatchNorm after a layer for outputs that shrink by about `scale`.

    Small factors cost more weight decay than their product, but before a BatchNorm their scale is
    arbitrary.

    Returns:
        The factor by which the caller must now multiply the layer's outputs. It is above `scale` if
        the running variance would otherwise turn negative, and 1 if there is no norm or the layer's
        bias is in `frozen`.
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


def _reason_not_to_factorise(
    trace: Trace, name: str, module: nn.Module, excluded_ids: set[int]
) -> str | None:
    """Return why `module` cannot be factorised, or None if its type and use allow it.

    `excluded_ids` has the ids of the modules and parameters that must stay as they are.
    """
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
        return f"it is a {type(module).__name__}, not a plain linear layer or convolution"
    if adapter_of(module).groups(module) > 1:
        return "it is a grouped convolution"
    if excluded_ids.intersection(map(id, [module, *parameters])):
        return "it is frozen, in `ignored_layers` or not in `root_module_types`"
    if module is getattr(trace.model, "get_output_embeddings", lambda: None)():
        return "it is the head over the vocabulary, which transformers resizes and ties"
    if is_looked_into(trace.model, name):
        return "its parent reads its attributes, such as `.weight`"
    return None


def _describe_factors(site: Site, trace: Trace) -> Factorable:
    """Return a layer's `Factorable`: how its kernel divides, and what each unit of rank costs."""
    module, axes = site.module, first_axes(site.module)
    kernel = getattr(module, "kernel_size", ())
    first_taps, second_taps = math.prod(kernel[:axes]), math.prod(kernel[axes:])
    inputs, outputs = site.adapter.get_in_channels(module), site.adapter.get_out_channels(module)
    # Along the second factor's axes, the first factor's output still has the size of the input.
    second_axes, shapes = len(kernel) - axes, trace.shapes[module]
    first_size = sum(
        y[: len(y) - second_axes].numel() * x[len(x) - second_axes :].numel() for x, y in shapes
    )
    position_ratio = first_size / max(sum(y.numel() for _, y in shapes), 1)
    return Factorable(
        site,
        (first_taps, second_taps),
        position_ratio / (second_taps * outputs),
        1 / (second_taps * outputs),
        1 / (first_taps * inputs),
    )


def _find_irreplaceable(layers: list[Factorable], run: Runner, probe: Any) -> list[Factorable]:
    """Return the layers that the model does not allow to be replaced by an `nn.Sequential`.

    Each layer is wrapped in one as a test. It fails if the model then raises, gives other outputs
    on the batch `probe`, or calls the layer without going through the wrapper.
    """

    def can_wrap(layers: list[Factorable]) -> bool:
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
    return find_failing(layers, can_wrap)
