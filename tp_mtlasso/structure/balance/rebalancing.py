"""The public `rebalance` and `variation_norm`, which apply Theorem 1 without any data."""

import warnings
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tp_mtlasso.data.example import read_example
from tp_mtlasso.errors import ModelError, MTLassoWarning
from tp_mtlasso.model.calling import ForwardFn, Runner, result_or_error, rounding_tolerance
from tp_mtlasso.model.checks import check_model, run_and_check
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.cost import Decayed, decayed_set
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.structure.balance.layers import balance, neuron_norms
from tp_mtlasso.structure.balance.tuning import TUNING
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.structure import Scope, find_structure, unseen_readers
from tp_mtlasso.structure.graph.tracing import Trace, TraceOptions
from tp_mtlasso.structure.graph.trials import Trials
from tp_mtlasso.utils.arguments import check_functions
from tp_mtlasso.utils.trees import map_tensors

Model = TypeVar("Model", bound=nn.Module)


def rebalance(
    model: Model,
    example_inputs: Any,
    *,
    decayed: Decayed = "all",
    forward_fn: ForwardFn | None = None,
) -> Model:
    """Rescale a model's neurons in place to the least weight-decay cost, keeping its outputs.

    A neuron is *homogeneous* if its activation satisfies σ(cz) = cσ(z) for c > 0, as ReLU does. Its
    in-weights wₖ can then be multiplied, and its out-weights vₖ divided, by the same number. This
    function makes ‖wₖ‖ = ‖vₖ‖ for all such neurons in all layers at once, which gives the least
    cost that rescaling can reach.

    If a neuron's in-weights or out-weights are all zero, the other side is zeroed too. A layer with
    frozen parameters is left alone, unless the whole model is frozen.

    Args:
        model: The module to rescale.
        example_inputs: What the model is called with: a tensor, a tuple or a dict.
        decayed: The parameters that count towards the cost: "all"; "weights", which leaves out
            biases and the parameters of norms; or a predicate of `(name, parameter)`.
        forward_fn: A function `forward_fn(model, inputs)` that calls the model, if the default call
            does not suit it.

    Returns:
        `model` itself.

    Raises:
        ArgumentError: An argument is invalid.
        DataError: `example_inputs` has no tensor, or the model fails on it.
        ModelError: The model is not supported, or rescaling would change its outputs by more than
            rounding. The model is then left as it was.
    """
    check_model(model)
    check_functions(forward_fn=forward_fn)
    run, example = Runner(model, forward_fn), read_example(example_inputs)
    with transaction(model) as active_transaction:
        layers = find_homogeneous_layers(run, example, decayed)
        for message in unseen_readers(Trace(run, example, TraceOptions()), layers):
            warnings.warn(message, MTLassoWarning, stacklevel=2)
        # A noisy input is compared too. The example's only output may be near zero by chance, which
        # would magnify the relative rounding error.
        probes = [example, _add_noise(example, 1, 0)]
        before = list(map(run, probes))
        output_error = OutputError()
        balance(layers, decayed_set(model, decayed), active_transaction.frozen)
        for probe, expected in zip(probes, before, strict=True):
            output_error.add(run(probe), expected)
        error = output_error.distance().error
        if not error <= rounding_tolerance(model):
            raise ModelError(
                f"Rebalancing would change the outputs by {error:.2g}, so it was undone. The "
                "weights may span more orders of magnitude than their dtype can hold. If so, "
                "convert the model to a wider dtype first."
            )
    return model


def variation_norm(
    model: nn.Module,
    example_inputs: Any,
    *,
    decayed: Decayed = "all",
    forward_fn: ForwardFn | None = None,
) -> float:
    """Return the variation norm Σₖ ‖wₖ‖‖vₖ‖ over the neurons of all homogeneous hidden layers.

    Here wₖ and vₖ are the in-weights and out-weights of neuron k. A layer is *homogeneous* if its
    activation satisfies σ(cz) = cσ(z) for c > 0, as ReLU does. This norm is what weight decay
    really penalises in such a layer. The model is not changed.

    Args:
        model: The module to measure.
        example_inputs: What the model is called with: a tensor, a tuple or a dict.
        decayed: The parameters that count towards the norms: "all"; "weights", which leaves out
            biases and the parameters of norms; or a predicate of `(name, parameter)`.
        forward_fn: A function `forward_fn(model, inputs)` that calls the model, if the default call
            does not suit it.

    Returns:
        The norm, which is 0.0 if the model has no homogeneous hidden layer.

    Raises:
        ArgumentError: An argument is invalid.
        DataError: `example_inputs` has no tensor, or the model fails on it.
        ModelError: The model is not supported.
    """
    check_model(model)
    check_functions(forward_fn=forward_fn)
    with tentatively(model), transaction(model):
        layers = find_homogeneous_layers(
            Runner(model, forward_fn), read_example(example_inputs), decayed
        )
        counted = decayed_set(model, decayed)
        return sum((float(torch.dot(*neuron_norms(layer, counted))) for layer in layers), 0.0)


def find_homogeneous_layers(run: Runner, example: Any, decayed: Decayed) -> list[HiddenLayer]:
    """Find the hidden layers whose neurons can be rescaled without changing the model's outputs.

    There is no data, only the example, which is often one sample of zeros. On such an input ReLU6
    looks like ReLU if all its neurons are off, and so does ELU if all are on. So each layer is also
    tested on strong noise of both signs, and a narrow layer with its neurons negated.
    """
    run_and_check(run, example)
    probe = _add_noise(example, 1, 0)
    layers = find_structure(
        run, example, probe, Scope(homogeneous_only=True, decayed=decayed)
    ).layers
    for seed, amplitude in product(
        range(TUNING.noise_draws), (TUNING.noise_amplitude, -TUNING.noise_amplitude)
    ):
        layers = _keep_homogeneous(run, _add_noise(example, amplitude, seed), layers)
    return [
        layer
        for layer in layers
        if layer.width > TUNING.max_negation_width
        or _is_homogeneous_when_negated(run, probe, layer)
    ]


def _add_noise(example: Any, amplitude: float, seed: int) -> Any:
    """Return `example` with seeded noise added to each floating-point tensor in it.

    The noise is uniform between 0 and `amplitude`, which may be negative.
    """
    generator = torch.Generator().manual_seed(seed)

    def noisy(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
        return tensor + amplitude * noise

    return map_tensors(noisy, example)


def _keep_homogeneous(run: Runner, probe: Any, layers: list[HiddenLayer]) -> list[HiddenLayer]:
    """Return those of `layers` that still behave homogeneously on the input `probe`.

    If the model fails on that input, all the layers are returned.
    """
    if isinstance(result_or_error(lambda: run_and_check(run, probe)), Exception):
        return layers  # The model rejects this input, so it proves nothing.
    guesses = {replace(layer, sources=()): [layer.sources] for layer in layers}
    return [layer for layer in Trials(run, probe).mark_homogeneous(guesses) if layer.homogeneous]


def _is_homogeneous_when_negated(run: Runner, probe: Any, layer: HiddenLayer) -> bool:
    """Return whether `layer` still behaves homogeneously with its in-weights temporarily negated.

    Negation puts each neuron on the other side of its activation function.
    """
    if layer.heads:  # Attention has no activation between its value and output projections.
        return True
    with tentatively(run.model):
        layer.rescale(-torch.ones(layer.width, device="cpu"), torch.ones(layer.width, device="cpu"))
        return bool(_keep_homogeneous(run, probe, [layer]))
