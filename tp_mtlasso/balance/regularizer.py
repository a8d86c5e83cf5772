"""Training with the variation norm: its gradient, and its proximal step.

Unlike the rest of the package, this writes into the parameters' own memory, as an optimizer does.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.balance.shrinkage import gradient_factors, proximal_factors
from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.samples import arrange
from tp_mtlasso.errors import ArgumentError, ModelError, MTLassoWarning
from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.graph.structure import Scope, find_structure
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.cost import decayed_set
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.utils.arguments import check_number
from tp_mtlasso.utils.half import widened


class Regularizer:
    """The variation norm of a model's homogeneous layers, which are found at the first call."""

    def __init__(self, run: Runner, data: Data, scope: Scope, seed: int) -> None:
        self._run, self._model, self._data, self._seed = run, run.model, data, seed
        self._scope = replace(scope, homogeneous_only=True)
        self._layers: list[_Neurons] = []
        self._traced: list[tuple[Any, ...]] | None = None

    def add_gradient(self, model: nn.Module, loss: Tensor | None, reg: float) -> None:
        self._check_call(model, loss)
        check_number("reg", reg, "[0, inf)")
        layers = self._current_layers()
        with torch.no_grad():
            for layer in layers:
                inward, outward = gradient_factors(*layer.norms())
                for weights, factors in layer.paired(reg * inward, reg * outward):
                    weights.add_to_gradient(factors)

    def shrink(self, lr: float, reg: float) -> None:
        check_number("lr", lr, "[0, inf)")
        check_number("reg", reg, "[0, inf)")
        layers = [layer for layer in self._current_layers() if not layer.frozen]
        if not layers:
            raise ModelError(
                "Every homogeneous layer has a frozen parameter, so none can be shrunk and "
                "rebalanced. Unfreeze one, or use `regularize`."
            )
        with torch.no_grad():
            survivors = [layer.shrink(lr * reg) for layer in layers]
        for layer, alive in zip(layers, survivors, strict=True):
            if not alive.any():
                warnings.warn(
                    f"The proximal step has left no neuron in {layer.name!r}, and training will "
                    "not bring them back. Start again with a lower `reg`.",
                    MTLassoWarning,
                    stacklevel=3,
                )

    def _check_call(self, model: nn.Module, loss: Any) -> None:
        parts = model.modules() if isinstance(model, nn.Module) else ()
        if not any(part is self._model for part in parts):
            raise ArgumentError(
                "`model` must be the one that this pruner was made for, or a wrapper around it."
            )
        if loss is not None and not isinstance(loss, Tensor):
            raise ArgumentError(
                f"`loss` must be a tensor or None, not {loss!r}. Pass a strength as `reg=`."
            )

    def _current_layers(self) -> list[_Neurons]:
        """Traced again whenever the model has been cut, moved, frozen or thawed, by anyone."""
        # The ids cannot be reused, since the layers hold on to the parameters that they act on.
        now = [(id(p), p.shape, p.device, p.requires_grad) for p in self._model.parameters()]
        if now != self._traced:
            self._layers, self._traced = self._trace(), now
        return self._layers

    def _trace(self) -> list[_Neurons]:
        run, data, decayed = self._run, self._data, self._scope.decayed
        with tentatively(self._model), transaction(self._model):
            probe = arrange(run, data.batches, 0.0, self._seed, Processes()).probe
            layers = find_structure(run, data.example, probe, self._scope).layers
        if not layers:
            raise ModelError(
                "This model has no homogeneous hidden layer outside `ignored_layers`, so it has no "
                "variation norm to train with. That takes an activation such as ReLU, with "
                "decayed weights on both sides."
            )
        return [_Neurons(layer, decayed_set(self._model, decayed)) for layer in layers]


@dataclass(frozen=True)
class _Weights:
    """One parameter, and the neurons' places in it."""

    parameter: Tensor
    port: Port
    index: Tensor  # the port's, on the parameter's device
    decayed: bool

    def squares(self) -> Tensor:
        """Each neuron's sum of squares here."""
        view, axis = self._arranged(widened(self.parameter).square())
        others = [other for other in range(1, view.dim()) if other != axis]
        return view.sum(others).flatten()[self.index].sum(1)

    def add_to_gradient(self, factors: Tensor) -> None:
        if self.decayed and self.parameter.requires_grad:
            if self.parameter.grad is None:
                self.parameter.grad = torch.zeros_like(self.parameter)
            view, spread = self._with_channels(factors, rest=0)
            self._arranged(self.parameter.grad)[0].addcmul_(view, spread)

    def scale(self, factors: Tensor) -> None:
        view, spread = self._with_channels(factors, rest=1)
        view.mul_(spread)

    def _arranged(self, tensor: Tensor) -> tuple[Tensor, int]:
        """A view as groups × … × inputs × outputs, and the axis of the port's channels."""
        adapter = find_adapter(self.port.module)
        if adapter is None or self.parameter is not adapter.weight(self.port.module):
            return tensor.view(1, 1, -1), 2
        view = adapter.arranged(self.port.module, tensor)
        return view, view.dim() - (2 if self.port.role is Role.CONSUMER else 1)

    def _with_channels(self, factors: Tensor, rest: float) -> tuple[Tensor, Tensor]:
        """The parameter and the neurons' factors, to broadcast. Other channels get `rest`."""
        view, axis = self._arranged(self.parameter)
        spread = factors.new_full((self.port.size,), rest)
        spread[self.index] = factors[:, None]
        shape = [size if i in (0, axis) else 1 for i, size in enumerate(view.shape)]
        return view, spread.view(shape)


class _Neurons:
    """A homogeneous layer, laid out so that a training step pays a few passes over its weights."""

    def __init__(self, layer: HiddenLayer, decayed: set[Tensor]) -> None:
        def weights_of(ports: list[Port]) -> list[_Weights]:
            return [
                _Weights(parameter, port, port.index.to(parameter.device), parameter in decayed)
                for port in ports
                for parameter in port.parameters()
            ]

        self.name = layer.name
        self._inward, self._outward = weights_of(layer.source_ports), weights_of(layer.consumers)
        self.frozen = not all(w.parameter.requires_grad for w in self._inward + self._outward)
        self._complete = all(weights.decayed for weights in self._inward)
        # Where a residual stream feeds itself, its neurons share weights and would overshoot.
        looped = {p.module for p in layer.source_ports} & {p.module for p in layer.consumers}
        self._stride = 0.5 if looped else 1.0

    def norms(self) -> tuple[Tensor, Tensor]:
        """‖wₖ‖ and ‖vₖ‖."""
        inward, outward = (
            torch.stack([weights.squares() for weights in side if weights.decayed]).sum(0).sqrt()
            for side in (self._inward, self._outward)
        )
        return inward, outward

    def paired(self, inward: Tensor, outward: Tensor) -> list[tuple[_Weights, Tensor]]:
        return [(w, inward) for w in self._inward] + [(w, outward) for w in self._outward]

    def shrink(self, threshold: float) -> Tensor:
        """Take the proximal step, and return which neurons are left."""
        inward, outward = proximal_factors(
            *self.norms(), threshold, complete=self._complete, stride=self._stride
        )
        for weights, factors in self.paired(inward, outward):
            weights.scale(factors)
        return outward != 0
