"""Finding out by experiment whether a library's own layer is a matrix product or a convolution.

Each guess at the layer's form is an adapter. The layer is run on random inputs, and the guess holds
if the outputs are a constant multiple of what it predicts. No data is needed, so a model that is
being loaded gets the same adapters as the one that was pruned.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import inference_state, result_or_error
from tp_mtlasso.model.state import assign, tentatively
from tp_mtlasso.structure.graph.adapters.base import Adapter
from tp_mtlasso.structure.graph.adapters.convolution import ConvAdapter
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.half import to_float32

_CONVOLUTIONS = {
    False: (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    True: (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
}
_SAMPLES = 3
_POSITIONS = 24  # The outputs are compared at about this many positions.
_TOLERANCE = 5e-3  # This relative error allows for TensorFloat-32, which GPUs use by default.


class _Scaled(Adapter):
    """The adapter for a layer that multiplies its weight and its bias by constants.

    The weight's constant is counted as part of the features, so the matrix is the stored weight.
    """

    bias_gain = 1.0

    def features(self, layer: Any, x: Tensor, positions: torch.Size, rows: Tensor) -> Tensor:
        """Return the unscaled layer's features, times the weight's constant."""
        return self.gain * super().features(layer, x, positions, rows)

    def intercept(self, layer: nn.Module) -> Tensor | None:
        """Return the bias times its constant, or None if there is no bias."""
        return None if (bias := self.bias(layer)) is None else self.bias_gain * bias

    def set_intercept(self, layer: nn.Module, intercept: Tensor) -> None:
        """Point the bias at `intercept` divided by its constant."""
        super().set_intercept(layer, intercept / self.bias_gain)


class _ObservedConvolution(ConvAdapter):
    """The adapter for a layer that prepares its input, as by padding it, and then convolves it."""

    def features(self, layer: Any, x: Tensor, positions: torch.Size, rows: Tensor) -> Tensor:
        """Return the patches of the tensor that the layer really convolves when it is given `x`."""
        call = _observe_convolution(layer, x)
        outputs, kernel = len(call["weight"]), call["weight"].shape[2:]
        geometry = {name: call[name] for name in ("stride", "padding", "dilation", "groups")}
        kind = _CONVOLUTIONS[call["transposed"]][len(kernel) - 1]
        plain = kind(outputs, outputs, kernel, bias=False, device="meta", **geometry)
        return super().features(plain, call["input"], positions, rows)


class _ScaledConvolution(_Scaled, _ObservedConvolution):
    """The adapter for a convolution that also scales its weight or its bias."""


@dataclass
class _Convolved(Exception):
    """The signal that a forward pass has reached its convolution, with that call's arguments."""

    arguments: dict[str, Any]


class _StopAtConvolution(compat.DispatchMode):
    """A context in which a convolution raises `_Convolved` instead of running."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten.convolution.default:
            raise _Convolved(compat.arguments_of(function, args, kwargs or {}))
        return function(*args, **kwargs or {})


def _observe_convolution(layer: nn.Module, x: Tensor) -> dict[str, Any]:
    """Return the arguments of the first convolution that `layer` would compute for the input `x`.

    Raises:
        RuntimeError: The layer computes none.
    """
    try:
        with torch.inference_mode(False), _StopAtConvolution():  # type: ignore[no-untyped-call]
            type(layer).forward(layer, x)  # This skips the hooks that a sweep has put on it.
    except _Convolved as signal:
        return signal.arguments
    raise RuntimeError(f"{type(layer).__name__} computes no convolution")


def may_be_matrix_layer(layer: nn.Module) -> bool:
    """Return whether all that `layer` has learnt is one matrix or kernel, and perhaps a bias."""
    own = list(layer.parameters(recurse=False))
    if len(own) not in (1, 2) or len(own) != len(list(layer.parameters())):
        return False
    if any(nn.parameter.is_lazy(p) or p.is_meta or not p.is_floating_point() for p in own):
        return False
    *bias, weight = sorted(parameter.dim() for parameter in own)
    return 2 <= weight <= 5 and bias in ([], [1]) and not isinstance(layer, nn.Embedding)


def discover_adapter(layer: nn.Module, in_axis: int | None = None) -> Adapter | None:
    """Return an adapter that predicts the outputs of `layer`, or None. The layer does not change.

    `may_be_matrix_layer` must hold for it. With `in_axis`, only layouts that have the inputs on
    that axis of the weight are tried.
    """
    weight = max(layer.parameters(), key=Tensor.dim)
    devices = [weight.device] if weight.device.type == "cuda" else []
    with tentatively(layer), inference_state(layer), torch.random.fork_rng(devices):
        for guess in _list_guesses(layer):
            if in_axis is not None and guess.in_axis != in_axis:
                continue
            if isinstance(found := result_or_error(_Experiment(layer, guess)), Adapter):
                return found
    return None


def _list_guesses(layer: nn.Module) -> Iterator[Adapter]:
    """Yield an adapter for each layout that the layer's weight may have."""
    by_rank = sorted(layer.named_parameters(), key=lambda named: -named[1].dim())
    (weight_name, weight), *biases = by_rank
    if weight.dim() == 2:
        layouts = [(0, 1)] if isinstance(layer, nn.Linear) else [(0, 1), (1, 0)]
    else:
        # Only Torch-Pruning's own functions cut the groups of a convolution.
        is_cuttable = isinstance(layer, compat.Convolution) or getattr(layer, "groups", 1) == 1
        layouts = [(0, 1)] * is_cuttable
    for out_axis, in_axis in layouts:
        guess = Adapter() if weight.dim() == 2 else _ObservedConvolution()
        guess.weight_name, guess.bias_name = weight_name, biases[0][0] if biases else "bias"
        guess.out_axis, guess.in_axis = out_axis, in_axis
        guess.out_attribute = _find_size_attribute(layer, "out|units", weight.shape[out_axis])
        guess.in_attribute = _find_size_attribute(
            layer, r"(\b|_)in(put|_|\b)", weight.shape[in_axis]
        )
        yield guess


def _find_size_attribute(layer: nn.Module, pattern: str, size: int) -> str | None:
    """Return the name, matching `pattern`, of an attribute of `layer` that equals `size`."""
    named = (name for name, value in vars(layer).items() if type(value) is int and value == size)
    return next((name for name in named if re.search(pattern, name)), None)


@dataclass(frozen=True)
class _Experiment:
    """A test of one guess at a layer's form. It changes the layer's values."""

    layer: nn.Module
    guess: Adapter

    def __call__(self) -> Adapter | None:
        """Return the guess with any constants that it needs, or None if it does not hold."""
        layer, guess, generator = self.layer, self.guess, torch.Generator().manual_seed(0)
        weight, bias = guess.weight(layer), guess.bias(layer)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(weight)

        # Zeros show no layout, and a square matrix may be symmetric, as an identity is.
        if not weight.any() or weight.shape == (len(weight), len(weight)):
            assign(weight, draw(*weight.shape))
        if weight.dim() == 2:
            x = draw(_SAMPLES, guess.get_in_channels(layer))
        else:
            x = draw(1, guess.get_in_channels(layer), *(2 * n + 5 for n in weight.shape[2:]))
        bias_gain: float | None = 1.0
        if bias is not None:
            assign(bias, draw(*bias.shape))
            at_zero = self._run(0 * x)[0]
            bias_gain = _find_multiple(at_zero, bias.expand_as(at_zero))
            assign(bias, 0 * bias)
        gain = _find_multiple(*self._run(x))
        # A layer that normalises or clamps its weight may give a multiple, but not a constant one.
        assign(weight, 16 * weight)
        if not gain or not bias_gain or gain != _find_multiple(*self._run(x)):
            return None
        if gain == bias_gain == 1:
            return guess
        scaled = _Scaled() if weight.dim() == 2 else _ScaledConvolution()
        scaled.__dict__.update(vars(guess), gain=gain, bias_gain=bias_gain)
        return scaled

    def _run(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the layer's outputs at a few positions, and the guess's prediction of them."""
        y = type(self.layer).forward(self.layer, x.clone())
        positions = self.guess.positions(self.layer, y)
        count = positions.numel()
        rows = torch.arange(0, count, max(count // _POSITIONS, 1), device=y.device)
        predicted = self.guess.predict(self.layer, x, positions, rows)
        return self.guess.outputs(self.layer, y, rows), predicted


def _find_multiple(actual: Tensor, expected: Tensor) -> float | None:
    """Return the number c for which `actual` is c × `expected`, or None if there is none."""
    tolerance = max(_TOLERANCE, 2 * torch.finfo(actual.dtype).eps)
    if actual.shape != expected.shape:
        return None
    actual, expected = to_float32(actual), to_float32(expected)
    best = float((actual * expected).sum() / expected.square().sum())
    holds = ((actual - c * expected).norm() <= tolerance * actual.norm() for c in (1.0, best))
    return next((c for c, fits in zip((1.0, best), holds, strict=True) if fits), None)
