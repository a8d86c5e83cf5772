"""Theorem 1 on its own: the variation norm, and the rescaling that weight decay would arrive at."""

import warnings
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.balance.layers import balance, neuron_norms
from tp_mtlasso.data.example import read_example
from tp_mtlasso.errors import ModelError, MTLassoWarning
from tp_mtlasso.graph.layer import HiddenLayer
from tp_mtlasso.graph.structure import Scope, find_structure, unseen_readers
from tp_mtlasso.graph.tracing import Trace, TraceOptions
from tp_mtlasso.graph.trials import Trials
from tp_mtlasso.model.calling import ForwardFn, Runner, result_or_error, rounding_tolerance
from tp_mtlasso.model.checks import check_model, checked_run
from tp_mtlasso.model.cost import Decayed, decayed_set
from tp_mtlasso.model.distance import OutputError
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.utils.arguments import check_functions
from tp_mtlasso.utils.trees import map_tensors

Model = TypeVar("Model", bound=nn.Module)

_AMPLITUDE, _DRAWS = 30.0, 3
_NARROW = 16  # so few neurons may all be on one side by chance


def rebalance(
    model: Model,
    example_inputs: Any,
    *,
    decayed: Decayed = "all",
    forward_fn: ForwardFn | None = None,
) -> Model:
    """Rescale each homogeneous neuron in place, so that ‖wₖ‖ = ‖vₖ‖ in all layers at once.

    The outputs stay, and the weight-decay cost becomes the least that rescaling can give. A
    neuron whose in-weights or out-weights are all zero has the others zeroed too. A layer with
    frozen parameters is left alone, unless the whole model is frozen. Returns `model`.
    """
    check_model(model)
    check_functions(forward_fn=forward_fn)
    run, example = Runner(model, forward_fn), read_example(example_inputs)
    with transaction(model) as edit:
        layers = homogeneous_layers(run, example, decayed)
        for message in unseen_readers(Trace(run, example, TraceOptions()), layers):
            warnings.warn(message, MTLassoWarning, stacklevel=2)
        # One sample's one output may be near zero by chance, and would then magnify the rounding.
        probes = [example, _with_noise(example, 1, 0)]
        before, apart = list(map(run, probes)), OutputError()
        balance(layers, decayed_set(model, decayed), edit.frozen)
        for probe, expected in zip(probes, before, strict=True):
            apart.add(run(probe), expected)
        if not (error := apart.distance().error) <= rounding_tolerance(model):
            raise ModelError(
                f"Rebalancing would change the outputs by {error:.2g}, so it was undone. The "
                "weights may span more orders of magnitude than their dtype can hold."
            )
    return model


def variation_norm(
    model: nn.Module,
    example_inputs: Any,
    *,
    decayed: Decayed = "all",
    forward_fn: ForwardFn | None = None,
) -> float:
    """Σₖ ‖wₖ‖‖vₖ‖ over the neurons of all homogeneous hidden layers."""
    check_model(model)
    check_functions(forward_fn=forward_fn)
    with tentatively(model), transaction(model):
        layers = homogeneous_layers(
            Runner(model, forward_fn), read_example(example_inputs), decayed
        )
        counted = decayed_set(model, decayed)
        return sum((float(torch.dot(*neuron_norms(layer, counted))) for layer in layers), 0.0)


def homogeneous_layers(run: Runner, example: Any, decayed: Decayed) -> list[HiddenLayer]:
    """Found without data, from the example, which is often one sample of zeros.

    ReLU6 passes for ReLU while all its neurons are off, and ELU while all are on. So each layer
    is tried on strong noise of both signs too, and a narrow one with its neurons negated.
    """
    checked_run(run, example)
    probe = _with_noise(example, 1, 0)
    layers = find_structure(
        run, example, probe, Scope(homogeneous_only=True, decayed=decayed)
    ).layers
    for seed, amplitude in product(range(_DRAWS), (_AMPLITUDE, -_AMPLITUDE)):
        layers = _confirmed(run, _with_noise(example, amplitude, seed), layers)
    return [
        layer for layer in layers if layer.width > _NARROW or _survives_negation(run, probe, layer)
    ]


def _with_noise(example: Any, amplitude: float, seed: int) -> Any:
    generator = torch.Generator().manual_seed(seed)

    def noisy(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return tensor + amplitude * torch.rand(tensor.shape, generator=generator, device="cpu").to(
            tensor
        )

    return map_tensors(noisy, example)


def _confirmed(run: Runner, probe: Any, layers: list[HiddenLayer]) -> list[HiddenLayer]:
    if isinstance(result_or_error(lambda: checked_run(run, probe)), Exception):
        return layers  # the model takes no such input
    guesses = {replace(layer, sources=()): [layer.sources] for layer in layers}
    return [layer for layer in Trials(run, probe).homogeneous(guesses) if layer.homogeneous]


def _survives_negation(run: Runner, probe: Any, layer: HiddenLayer) -> bool:
    if layer.heads:  # there is no activation between V and O
        return True
    with tentatively(run.model):
        layer.rescale(-torch.ones(layer.width, device="cpu"), torch.ones(layer.width, device="cpu"))
        return bool(_confirmed(run, probe, [layer]))
