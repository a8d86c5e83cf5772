"""Training with the variation norm: its gradient, and its proximal step.

Unlike the rest of the package, this writes into the parameters' own memory, as an optimizer does.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.data.processes import Processes
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.samples import arrange_samples
from tp_mtlasso.errors import ArgumentError, ModelError, MTLassoWarning
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.cost import decayed_set
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.structure.balance.shrinkage import gradient_factors, proximal_factors
from tp_mtlasso.structure.balance.tuning import TUNING
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.structure.graph.structure import Scope, find_structure
from tp_mtlasso.utils.arguments import check_number
from tp_mtlasso.utils.half import to_float32


class Regularizer:
    """The variation norm Σₖ ‖wₖ‖‖vₖ‖ of a model's homogeneous layers, as a training penalty.

    The layers are found by tracing the model at the first call.
    """

    def __init__(self, run: Runner, data: Data, scope: Scope, seed: int) -> None:
        self._run = run
        self._model = run.model
        self._data = data
        self._seed = seed
        self._scope = replace(scope, homogeneous_only=True)
        self._layers: list[_RegularizedLayer] = []
        self._traced_signature: list[tuple[Any, ...]] | None = None

    def add_gradient(self, model: nn.Module, loss: Tensor | None, reg: float) -> None:
        """Add `reg` times the gradient of the variation norm to the parameters' `.grad`.

        `model` and `loss` are only checked. They are there to match Torch-Pruning's signature.
        """
        self._check_call(model, loss)
        check_number("reg", reg, "[0, inf)")
        layers = self._current_layers()
        with torch.no_grad():
            for layer in layers:
                inward, outward = gradient_factors(*layer.norms())
                for weights, factors in layer.pair_with_factors(reg * inward, reg * outward):
                    weights.add_to_gradient(factors)

    def shrink(self, lr: float, reg: float) -> None:
        """Take a proximal step in place: subtract `lr·reg` from each ‖wₖ‖‖vₖ‖, and rebalance.

        A neuron whose product is no larger than that becomes exactly zero. Layers with a frozen
        parameter are skipped, and a warning names each layer that has no neuron left.

        Raises:
            ModelError: There is no homogeneous layer, or each one has a frozen parameter.
        """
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
        """Raise `ArgumentError` unless `model` and `loss` are valid arguments to `regularize`.

        `model` must be the pruner's model or a wrapper around it, and `loss` a tensor or None.
        """
        parts = model.modules() if isinstance(model, nn.Module) else ()
        if not any(part is self._model for part in parts):
            raise ArgumentError(
                "`model` must be the one that this pruner was made for, or a wrapper around it."
            )
        if loss is not None and not isinstance(loss, Tensor):
            raise ArgumentError(
                f"`loss` must be a tensor or None, not {loss!r}. Pass a strength as `reg=`."
            )

    def _current_layers(self) -> list[_RegularizedLayer]:
        """Return the model's homogeneous layers, tracing it again if its parameters have changed.

        A change is any replacement, cut, move to another device, freezing or unfreezing.
        """
        # The ids cannot be reused, because the layers keep references to their parameters.
        signature = [(id(p), p.shape, p.device, p.requires_grad) for p in self._model.parameters()]
        if signature != self._traced_signature:
            self._layers, self._traced_signature = self._trace(), signature
        return self._layers

    def _trace(self) -> list[_RegularizedLayer]:
        """Trace the model and return its homogeneous layers, or raise `ModelError` if none."""
        run, data, decayed = self._run, self._data, self._scope.decayed
        with tentatively(self._model), transaction(self._model):
            probe = arrange_samples(
                run, replace(data, validation=0.0), self._seed, Processes()
            ).probe
            layers = find_structure(run, data.example, probe, self._scope).layers
        if not layers:
            raise ModelError(
                "This model has no homogeneous hidden layer outside `ignored_layers`, so it has no "
                "variation norm to train with. Such a layer needs an activation like ReLU, with "
                "decayed weights on both sides."
            )
        return [_RegularizedLayer(layer, decayed_set(self._model, decayed)) for layer in layers]


@dataclass(frozen=True)
class _NeuronParameter:
    """One parameter of a hidden layer, with the position of each neuron's channels in it."""

    parameter: Tensor
    port: Port
    index: Tensor  # each neuron's channels (the port's index), on the parameter's device
    decayed: bool  # whether weight decay applies to the parameter

    def squares(self) -> Tensor:
        """Return the sum of squares of each neuron's entries in this parameter."""
        view, axis = self._standard_view(to_float32(self.parameter).square())
        others = [other for other in range(1, view.dim()) if other != axis]
        return view.sum(others).flatten()[self.index].sum(1)

    def add_to_gradient(self, factors: Tensor) -> None:
        """Add each neuron's weights, times its entry in `factors`, to the parameter's `.grad`.

        Nothing is added if the parameter is frozen or is not decayed.
        """
        if self.decayed and self.parameter.requires_grad:
            if self.parameter.grad is None:
                self.parameter.grad = torch.zeros_like(self.parameter)
            view, channel_factors = self._broadcast_factors(factors, default=0)
            self._standard_view(self.parameter.grad)[0].addcmul_(view, channel_factors)

    def scale(self, factors: Tensor) -> None:
        """Multiply each neuron's entries in this parameter by its entry in `factors`, in place."""
        view, channel_factors = self._broadcast_factors(factors, default=1)
        view.mul_(channel_factors)

    def _standard_view(self, tensor: Tensor) -> tuple[Tensor, int]:
        """View the parameter, or its gradient, in the layout groups × … × inputs × outputs.

        Returns:
            The view of `tensor`, and the axis along which the hidden layer's channels lie.
        """
        adapter = find_adapter(self.port.module)
        if adapter is None or self.parameter is not adapter.weight(self.port.module):
            return tensor.view(1, 1, -1), 2
        view = adapter.arranged(self.port.module, tensor)
        return view, view.dim() - (2 if self.port.role is Role.CONSUMER else 1)

    def _broadcast_factors(self, factors: Tensor, default: float) -> tuple[Tensor, Tensor]:
        """Return a view of the parameter, and per-channel factors that broadcast against it.

        `factors` has one entry for each neuron. Channels of other layers get the factor `default`.
        """
        view, axis = self._standard_view(self.parameter)
        channel_factors = factors.new_full((self.port.size,), default)
        channel_factors[self.index] = factors[:, None]
        shape = [size if i in (0, axis) else 1 for i, size in enumerate(view.shape)]
        return view, channel_factors.view(shape)


class _RegularizedLayer:
    """A homogeneous layer's parameters, indexed so that each training step is cheap."""

    def __init__(self, layer: HiddenLayer, decayed: set[Tensor]) -> None:
        def weights_of(ports: list[Port]) -> list[_NeuronParameter]:
            return [
                _NeuronParameter(
                    parameter, port, port.index.to(parameter.device), parameter in decayed
                )
                for port in ports
                for parameter in port.parameters()
            ]

        self.name = layer.name
        self._inward = weights_of(layer.source_ports)
        self._outward = weights_of(layer.consumers)
        self.frozen = not all(w.parameter.requires_grad for w in self._inward + self._outward)
        self._all_decayed = all(weights.decayed for weights in self._inward)
        # Where a residual stream feeds itself, its neurons share weights and would overshoot.
        self_feeding = {p.module for p in layer.source_ports} & {p.module for p in layer.consumers}
        self._balance_step = TUNING.self_feeding_step if self_feeding else 1.0

    def norms(self) -> tuple[Tensor, Tensor]:
        """Return the norms ‖wₖ‖ and ‖vₖ‖ of each neuron's in-weights and out-weights.

        Only the weights that weight decay applies to are counted.
        """
        inward, outward = (
            torch.stack([weights.squares() for weights in side if weights.decayed]).sum(0).sqrt()
            for side in (self._inward, self._outward)
        )
        return inward, outward

    def pair_with_factors(
        self, inward: Tensor, outward: Tensor
    ) -> list[tuple[_NeuronParameter, Tensor]]:
        """Pair each in-parameter with the factors `inward`, each out-parameter with `outward`."""
        return [(w, inward) for w in self._inward] + [(w, outward) for w in self._outward]

    def shrink(self, threshold: float) -> Tensor:
        """Reduce each neuron's ‖wₖ‖‖vₖ‖ by `threshold` in place, to zero at most, and rebalance it.

        Returns:
            A boolean mask of the neurons that survive.
        """
        inward, outward = proximal_factors(
            *self.norms(), threshold, all_decayed=self._all_decayed, balance_step=self._balance_step
        )
        for weights, factors in self.pair_with_factors(inward, outward):
            weights.scale(factors)
        return outward != 0
