"""Experiments that test whether hidden layers can be cut and rescaled.

The names of operations are not trusted for this. A layer can be pruned if cutting neurons gives the
same result as masking them, and it is homogeneous if rescaling them changes nothing. The output of
each consumer, a layer that reads the neurons, is compared as well as the model's. That finds faults
which small weights downstream would hide, and shows in one run which layers have them.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, result_or_error, rounding_tolerance
from tp_mtlasso.model.comparison.distance import OutputError
from tp_mtlasso.model.replacement.stand_ins import bypassing
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.structure.graph.adapters import adapter_of
from tp_mtlasso.structure.graph.layer import HiddenLayer, Role, complement, cut, removed_channels
from tp_mtlasso.structure.graph.norms import masked_norms
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.dispatch.noise import Noise
from tp_mtlasso.utils.dispatch.rehearsal import raising_device_asserts
from tp_mtlasso.utils.trees import tensors

# Each tuple is one rescaling trial, in which the neurons take these powers of two in turn. Powers
# of two rescale without rounding, and they are huge so that even small activations saturate.
_RESCALE_EXPONENTS = ((40, 30, 35), (-20, 2, -3))
_DIFFERS_REASON = (
    "cutting neurons changes the ones that stay: something mixes or reorders the channels, such "
    "as a softmax, a norm, a flip or a shuffle"
)
_CRASH_REASON = (
    "after a trial cut the model fails ({}); something expects the old width, such as a "
    "hard-coded size or a sum with the model's input"
)
_TRAINING_CRASH_REASON = (
    "a branch that runs only in train() expects the old width; remove it first if it is an "
    "auxiliary head"
)


@dataclass(frozen=True)
class _Failure:
    """The outcome of a failed trial.

    Attributes:
        reason: The skip reason to show to the user.
        suspects: The hidden layers that the evidence points to, which may be none.
    """

    reason: str
    suspects: list[HiddenLayer]


@dataclass(frozen=True)
class _Record:
    """The reference outputs of one forward pass.

    Attributes:
        consumers: The output of each call of each layer that reads a tested hidden layer.
        output: The model's output.
    """

    consumers: dict[nn.Module, list[Tensor]]
    output: Any


class Trials:
    """Experiments that run a model on the small batch `probe`, and leave the model as it was."""

    def __init__(self, run: Runner, probe: Any) -> None:
        self._run, self._probe = run, probe
        self._tolerance = rounding_tolerance(run.model)

    def find_uncuttable(self, layers: list[HiddenLayer]) -> dict[HiddenLayer, str]:
        """Return the hidden layers that fail a trial cut, each with its reason.

        A layer fails if cutting differs from masking, or makes the model raise in eval or train
        mode.
        """
        failed = _find_failing_layers(layers, self._try_cut, confirm=True)
        remaining = [layer for layer in layers if layer not in failed]
        # Some models need labels in train mode, and fail there even when nothing is cut.
        if remaining and self._try_training(remaining) and not self._try_training([]):
            failed |= _find_failing_layers(remaining, self._try_training, confirm=True)
        return failed

    def mark_homogeneous(
        self, guesses: dict[HiddenLayer, list[tuple[int, ...]]]
    ) -> list[HiddenLayer]:
        """Return all the hidden layers, with `sources` set on those that can be rescaled.

        `guesses` lists, for each layer, the tuples of port indices that may hold its in-weights.
        The first with which rescaling leaves the outputs unchanged becomes its `sources`.
        """
        marked = {layer: layer for layer in guesses}
        reference = self._record_outputs(guesses) if any(guesses.values()) else _Record({}, None)
        for attempt in itertools.count():
            tried = {
                replace(layer, sources=sources[attempt]): layer
                for layer, sources in guesses.items()
                if attempt < len(sources) and not marked[layer].homogeneous
            }
            if not tried:
                break
            failed = _find_failing_layers(
                list(tried), lambda subset: self._try_rescaling(subset, reference), confirm=False
            )
            marked.update({layer: guess for guess, layer in tried.items() if guess not in failed})
        return list(marked.values())

    def _try_cut(self, layers: list[HiddenLayer]) -> _Failure | None:
        """Cut about half of each layer's neurons, and test that this equals masking them.

        Returns:
            The failure, or None if the outputs agree both for one half and for the other.
        """
        halves = _choose_trial_supports(layers)
        # Each neuron is cut in one of the two runs, so nothing that reads it can go unnoticed.
        for supports in (halves, {layer: layer.dropped(kept) for layer, kept in halves.items()}):
            with tentatively(self._run.model):
                for layer, kept in supports.items():
                    layer.mask(kept)
                with bypassing(masked_norms(supports)):
                    masked = self._record_outputs(layers)
                # A consumer may lose outputs in this cut too, so its reference must lose them.
                for (_, is_input), (port, removed) in removed_channels(supports).items():
                    if not is_input and port.module in masked.consumers:
                        axis = adapter_of(port.module).channel_axis(port.module)
                        remaining = complement(removed, port.size)
                        outputs = masked.consumers[port.module]
                        outputs[:] = [y.index_select(axis, remaining.to(y.device)) for y in outputs]
                cut(self._run.model, (), supports)
                failure = self._compare_with_record(layers, masked, {})
            if failure is not None:
                return failure
        return None

    def _try_rescaling(self, layers: list[HiddenLayer], reference: _Record) -> _Failure | None:
        """Scale the layers' in-weights, and their out-weights inversely, and compare the outputs.

        Returns:
            The failure, or None if the outputs still match `reference`.
        """
        for exponents in _RESCALE_EXPONENTS:
            gains: dict[nn.Module, Tensor] = {}
            with tentatively(self._run.model):
                for layer in layers:
                    cycle = torch.tensor(exponents, dtype=torch.float64, device="cpu")
                    factors = 2 ** cycle[torch.arange(layer.width, device="cpu") % len(cycle)]
                    layer.rescale(factors, 1 / factors)
                    for port in layer.source_ports:
                        gains[port.module] = gains.get(port.module, 1) * port.expand_factors(
                            factors
                        )
                failure = self._compare_with_record(layers, reference, gains)
            if failure is not None:
                return failure
        return None

    def _record_outputs(self, layers: Iterable[HiddenLayer]) -> _Record:
        """Run the model, and return its output and those of the modules that read `layers`."""
        outputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        with tentatively(self._run.model), raising_device_asserts():
            for module in {port.module for layer in layers for port in layer.consumers}:
                module.register_forward_hook(lambda m, _, y: outputs[m].append(y.clone()))
            output = self._run(self._probe)
        return _Record(dict(outputs), output)

    def _compare_with_record(
        self, layers: list[HiddenLayer], record: _Record, gains: dict[nn.Module, Tensor]
    ) -> _Failure | None:
        """Run the changed model, and return a failure if it raises or differs from `record`.

        Args:
            layers: The hidden layers under test, whose consumers' outputs are compared too.
            record: The expected outputs.
            gains: The factor by which each output channel of a module is expected to have been
                scaled. Other modules are expected to be unscaled.

        Returns:
            The failure, or None if everything matches.
        """
        consumers = {port.module for layer in layers for port in layer.consumers}
        expected: dict[nn.Module, Iterator[Tensor]] = {}
        mismatched: set[nn.Module] = set()

        def check(module: nn.Module, _: Any, y: Tensor) -> Tensor:
            """Note whether a consumer's output `y` is wrong, and replace it by the expected one."""
            trailing = [1] * (-1 - adapter_of(module).channel_axis(module))
            gain = gains.get(module, torch.ones(1, device="cpu")).to(y).view(-1, *trailing)
            reference, bias = next(expected[module]), adapter_of(module).intercept(module)
            offset = 0.0 if bias is None else bias.view(-1, *trailing) / gain
            if y.shape != reference.shape or not self._is_close(y / gain, reference, offset):
                mismatched.add(module)
            # Passing the expected output on keeps one layer's fault from affecting the next.
            return reference * gain

        def experiment() -> Any:
            expected.update({module: iter(ys) for module, ys in record.consumers.items()})
            return self._run(self._probe)

        with tentatively(self._run.model):
            for module in consumers & record.consumers.keys():
                module.register_forward_hook(check)
            output = self._run_catching_failure(experiment, layers, _CRASH_REASON)
        if isinstance(output, _Failure):
            return output
        error = OutputError()
        error.add(output, record.output)
        suspects = [
            layer for layer in layers if any(p.module in mismatched for p in layer.consumers)
        ]
        differs = not error.distance().error <= self._tolerance
        if suspects or differs or _integer_outputs_differ(output, record.output):
            return _Failure(_DIFFERS_REASON, suspects)
        return None

    def _is_close(self, actual: Tensor, expected: Tensor, offset: Tensor | float) -> bool:
        """Return whether a layer's output `actual` equals `expected` to within the tolerance.

        The tolerance is relative to the output less its bias, `offset`, since a large bias would
        otherwise hide any fault.
        """
        expected = expected.double()
        size, rounding = expected.norm(), 2 * torch.finfo(actual.dtype).eps
        allowed = self._tolerance * (expected - offset).norm() + rounding * size
        return bool((actual - expected).norm() <= allowed.minimum(self._tolerance * size))

    def _try_training(self, layers: list[HiddenLayer]) -> _Failure | None:
        """Cut about half of each layer, and return a failure if train mode then raises, or None."""
        model = self._run.model
        with tentatively(model):
            cut(model, (), _choose_trial_supports(layers))
            run = enter_train_mode(self._run)
            output = self._run_catching_failure(
                lambda: run(self._probe), layers, _TRAINING_CRASH_REASON
            )
        return output if isinstance(output, _Failure) else None

    def _run_catching_failure(
        self, experiment: Callable[[], Any], layers: list[HiddenLayer], reason: str
    ) -> Any:
        """Return the result of `experiment`, or a `_Failure` if it raises.

        The failure suspects those of `layers` whose neurons had been produced, but not yet read by
        all their consumers. The error is formatted into the template `reason`. This registers hooks
        on the model, which the caller must undo.
        """
        done: set[nn.Module] = set()
        for module in {port.module for layer in layers for port in layer.ports}:
            if isinstance(module, nn.Module):
                module.register_forward_hook(lambda finished, _, __: done.add(finished))
        if not isinstance(output := result_or_error(experiment), Exception):
            return output
        in_progress = [
            layer
            for layer in layers
            if any(port.module in done for port in layer.ports if port.role is Role.PRODUCER)
            and not all(port.module in done for port in layer.consumers)
        ]
        message = str(output).strip().partition("\n")[0][:120]
        return _Failure(reason.format(f"{type(output).__name__}: {message}"), in_progress)


def enter_train_mode(run: Runner) -> Runner:
    """Put the model in train mode for a trial, and return a runner for it.

    Norms with per-channel statistics stay in eval mode. The caller must restore the model, as
    `tentatively` does.
    """
    for tensor in (*run.model.parameters(), *run.model.buffers()):
        tensor.data = tensor.data.clone()  # Moving averages are updated in place.
    for module in run.model.modules():
        # In train mode these norms would reject a batch of one sample.
        module.training = not isinstance(module, compat.ChannelNorm)
    return replace(run, noise=Noise())  # Dropout draws random numbers, even if eval mode does not.


def _integer_outputs_differ(actual: Any, expected: Any) -> bool:
    """Return whether any integer output, such as labels, changed shape or over a quarter of values.

    Fewer changes than that could come from near ties.
    """
    return any(
        new.shape != old.shape or bool((new != old).sum() > old.numel() / 4)
        for new, old in zip(tensors(actual), tensors(expected), strict=False)
        if not old.is_floating_point() and not old.is_complex()
    )


def _find_failing_layers(
    layers: list[HiddenLayer],
    trial: Callable[[list[HiddenLayer]], _Failure | None],
    *,
    confirm: bool,
) -> dict[HiddenLayer, str]:
    """Return the hidden layers that fail `trial`, each with its reason.

    The layers are tried together. After a failure the suspects are tried alone, and if none fails,
    the list is bisected. The layers that are not returned have passed the trial together.

    Args:
        layers: The hidden layers to test.
        trial: A function that tests several layers at once, and returns None if they pass.
        confirm: Whether a suspect must also fail alone. If False, a wrong output of a consumer that
            it shares with no other suspect is proof enough.
    """
    failed: dict[HiddenLayer, str] = {}
    while (remaining := [layer for layer in layers if layer not in failed]) and (
        failure := trial(remaining)
    ):
        consumers = [port.module for layer in failure.suspects for port in layer.consumers]
        is_evident = not confirm and consumers and len(set(consumers)) == len(consumers)
        culprits = {}
        if len(remaining) > 1 and not is_evident:
            culprits = {x: alone.reason for x in failure.suspects if (alone := trial([x]))}
            for half in (
                ()
                if culprits
                else (remaining[: len(remaining) // 2], remaining[len(remaining) // 2 :])
            ):
                culprits.update(_find_failing_layers(half, trial, confirm=confirm))
        # Layers that fail only when they are tried together are all skipped.
        failed.update(culprits or dict.fromkeys(failure.suspects or remaining, failure.reason))
    return failed


def _choose_trial_supports(layers: list[HiddenLayer]) -> dict[HiddenLayer, Tensor]:
    """Return the neurons that each layer keeps in a trial cut: a seeded choice of about half.

    The first neuron is always kept and the last never is, so no flip maps the choice to itself.
    Layers of equal width keep different numbers, in a pattern with no period. That exposes layers
    that must stay equally wide for a reason that autograd does not see, such as a shared mask.
    """
    generator = torch.Generator().manual_seed(0)
    seen_widths: Counter[int] = Counter()
    halves = {}
    for layer in layers:
        choices, place = max(layer.width // 2, 2), seen_widths[layer.width]
        digit_sum = sum(place // choices**power for power in range(place.bit_length()))
        count = (layer.width - 1) // 2 - (choices - 1) // 2 + digit_sum % choices
        seen_widths[layer.width] += 1
        middle = 1 + torch.randperm(layer.width - 2, generator=generator, device="cpu")[:count]
        halves[layer] = torch.cat([middle.new_zeros(1), middle.sort().values])
    return halves
