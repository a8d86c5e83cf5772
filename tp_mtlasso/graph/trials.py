"""Trust experiments, not the names of operations.

A layer can be pruned if cutting neurons gives what masking them gives, and it is homogeneous if
rescaling them changes nothing. Each consumer's output is compared as well as the model's, which
finds faults that small weights downstream would hide and tells in one run which layers have them.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.graph.adapters import adapter_of
from tp_mtlasso.graph.layer import HiddenLayer, Role, complement, cut, removed_channels
from tp_mtlasso.graph.norms import masked_norms
from tp_mtlasso.model.calling import Runner, result_or_error, rounding_tolerance
from tp_mtlasso.model.distance import OutputError
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.replacement.stand_ins import bypassing
from tp_mtlasso.utils import compat
from tp_mtlasso.utils.dispatch.rehearsal import raising_device_asserts
from tp_mtlasso.utils.noise import Noise
from tp_mtlasso.utils.trees import tensors

# Powers of two rescale without rounding. They are huge so that even faint activations saturate.
_EXPONENTS = ((40, 30, 35), (-20, 2, -3))
_DIFFERS = (
    "cutting neurons changes the ones that stay: something mixes or reorders the channels, such "
    "as a softmax, a norm, a flip or a shuffle"
)
_CRASHES = (
    "after a trial cut the model fails ({}); something expects the old width, such as a "
    "hard-coded size or a sum with the model's input"
)
_CRASHES_IN_TRAINING = (
    "a branch that runs in train() alone expects the old width; remove it first if it is an "
    "auxiliary head"
)


@dataclass(frozen=True)
class _Failure:
    reason: str
    suspects: list[HiddenLayer]  # empty if nothing points to any


@dataclass(frozen=True)
class _Record:
    consumers: dict[nn.Module, list[Tensor]]
    output: Any


class Trials:
    """Experiments on a model, which each leave it as it was."""

    def __init__(self, run: Runner, probe: Any) -> None:
        self._run, self._probe = run, probe
        self._tolerance = rounding_tolerance(run.model)

    def uncuttable(self, layers: list[HiddenLayer]) -> dict[HiddenLayer, str]:
        """The layers that cannot be cut, with the reasons."""
        failed = _sift(layers, self._cut, confirm=True)
        rest = [layer for layer in layers if layer not in failed]
        # Some models need labels in train mode, and fail there even when nothing is cut.
        if rest and self._train(rest) and not self._train([]):
            failed |= _sift(rest, self._train, confirm=True)
        return failed

    def homogeneous(self, guesses: dict[HiddenLayer, list[tuple[int, ...]]]) -> list[HiddenLayer]:
        """The layers, each with the first guess at its in-weights that bears rescaling."""
        found = {layer: layer for layer in guesses}
        reference = self._record(guesses) if any(guesses.values()) else _Record({}, None)
        for attempt in itertools.count():
            tried = {
                replace(layer, sources=sources[attempt]): layer
                for layer, sources in guesses.items()
                if attempt < len(sources) and not found[layer].homogeneous
            }
            if not tried:
                break
            failed = _sift(list(tried), lambda some: self._rescale(some, reference), confirm=False)
            found.update({layer: guess for guess, layer in tried.items() if guess not in failed})
        return list(found.values())

    def _cut(self, layers: list[HiddenLayer]) -> _Failure | None:
        halves = _irregular_halves(layers)
        # Each neuron goes in one of the two runs, so nothing that reads it can stay hidden.
        for supports in (halves, {layer: layer.dropped(kept) for layer, kept in halves.items()}):
            with tentatively(self._run.model):
                for layer, kept in supports.items():
                    layer.mask(kept)
                with bypassing(masked_norms(supports)):
                    masked = self._record(layers)
                for (_, inward), (port, gone) in removed_channels(supports).items():
                    if not inward and port.module in masked.consumers:
                        axis = adapter_of(port.module).channel_axis(port.module)
                        stay = complement(gone, port.size)
                        outputs = masked.consumers[port.module]
                        outputs[:] = [y.index_select(axis, stay.to(y.device)) for y in outputs]
                cut(self._run.model, (), supports)
                failure = self._compare(layers, masked, {})
            if failure is not None:
                return failure
        return None

    def _rescale(self, layers: list[HiddenLayer], reference: _Record) -> _Failure | None:
        for exponents in _EXPONENTS:
            gains: dict[nn.Module, Tensor] = {}
            with tentatively(self._run.model):
                for layer in layers:
                    cycle = torch.tensor(exponents, dtype=torch.float64, device="cpu")
                    factors = 2 ** cycle[torch.arange(layer.width, device="cpu") % len(cycle)]
                    layer.rescale(factors, 1 / factors)
                    for port in layer.source_ports:
                        gains[port.module] = gains.get(port.module, 1) * port.spread(factors)
                failure = self._compare(layers, reference, gains)
            if failure is not None:
                return failure
        return None

    def _record(self, layers: Iterable[HiddenLayer]) -> _Record:
        outputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        with tentatively(self._run.model), raising_device_asserts():
            for module in {port.module for layer in layers for port in layer.consumers}:
                module.register_forward_hook(lambda m, _, y: outputs[m].append(y.clone()))
            output = self._run(self._probe)
        return _Record(dict(outputs), output)

    def _compare(
        self, layers: list[HiddenLayer], record: _Record, gains: dict[nn.Module, Tensor]
    ) -> _Failure | None:
        consumers = {port.module for layer in layers for port in layer.consumers}
        expected: dict[nn.Module, Iterator[Tensor]] = {}
        wrong: set[nn.Module] = set()

        def check(module: nn.Module, _: Any, y: Tensor) -> Tensor:
            trailing = [1] * (-1 - adapter_of(module).channel_axis(module))
            gain = gains.get(module, torch.ones(1, device="cpu")).to(y).view(-1, *trailing)
            right, bias = next(expected[module]), adapter_of(module).bias(module)
            offset = 0.0 if bias is None else bias.view(-1, *trailing) / gain
            if y.shape != right.shape or not self._close(y / gain, right, offset):
                wrong.add(module)
            return right * gain  # so that one layer's fault does not spread to the next

        def experiment() -> Any:
            expected.update({module: iter(ys) for module, ys in record.consumers.items()})
            return self._run(self._probe)

        with tentatively(self._run.model):
            for module in consumers & record.consumers.keys():
                module.register_forward_hook(check)
            output = self._survived(experiment, layers, _CRASHES)
        if isinstance(output, _Failure):
            return output
        error = OutputError()
        error.add(output, record.output)
        suspects = [layer for layer in layers if any(p.module in wrong for p in layer.consumers)]
        moved = not error.distance().error <= self._tolerance
        if suspects or moved or _relabelled(output, record.output):
            return _Failure(_DIFFERS, suspects)
        return None

    def _close(self, found: Tensor, expected: Tensor, offset: Tensor | float) -> bool:
        """Relative to what the inputs give, since a large `offset` would hide any fault."""
        expected = expected.double()
        size, rounding = expected.norm(), 2 * torch.finfo(found.dtype).eps
        room = self._tolerance * (expected - offset).norm() + rounding * size
        return bool((found - expected).norm() <= room.minimum(self._tolerance * size))

    def _train(self, layers: list[HiddenLayer]) -> _Failure | None:
        """Whether the model still runs in train mode after a cut."""
        model = self._run.model
        with tentatively(model):
            cut(model, (), _irregular_halves(layers))
            run = in_training(self._run)
            output = self._survived(lambda: run(self._probe), layers, _CRASHES_IN_TRAINING)
        return output if isinstance(output, _Failure) else None

    def _survived(
        self, experiment: Callable[[], Any], layers: list[HiddenLayer], reason: str
    ) -> Any:
        """The output, or a failure that suspects the layers which were made but not yet read."""
        done: set[nn.Module] = set()
        for module in {port.module for layer in layers for port in layer.ports}:
            if isinstance(module, nn.Module):
                module.register_forward_hook(lambda finished, _, __: done.add(finished))
        if not isinstance(output := result_or_error(experiment), Exception):
            return output
        under_way = [
            layer
            for layer in layers
            if any(port.module in done for port in layer.ports if port.role is Role.PRODUCER)
            and not all(port.module in done for port in layer.consumers)
        ]
        message = str(output).strip().partition("\n")[0][:120]
        return _Failure(reason.format(f"{type(output).__name__}: {message}"), under_way)


def in_training(run: Runner) -> Runner:
    """Put the model in train mode, for a trial that the caller undoes."""
    for tensor in (*run.model.parameters(), *run.model.buffers()):
        tensor.data = tensor.data.clone()  # moving averages are updated in place
    for module in run.model.modules():  # but the norms, which refuse a lone sample
        module.training = not isinstance(module, compat.ChannelNorm)
    return replace(run, noise=Noise())  # dropout draws, whatever eval mode does


def _relabelled(found: Any, expected: Any) -> bool:
    """Whether an output of integers has changed by more than a few near ties would explain."""
    return any(
        ours.shape != theirs.shape or bool((ours != theirs).sum() > theirs.numel() / 4)
        for ours, theirs in zip(tensors(found), tensors(expected), strict=False)
        if not theirs.is_floating_point() and not theirs.is_complex()
    )


def _sift(
    layers: list[HiddenLayer],
    trial: Callable[[list[HiddenLayer]], _Failure | None],
    *,
    confirm: bool,
) -> dict[HiddenLayer, str]:
    """The layers that fail `trial`. The others have passed it together.

    Unless `confirm` is set, a layer is taken to have failed once its own consumers say so.
    """
    failed: dict[HiddenLayer, str] = {}
    while (rest := [layer for layer in layers if layer not in failed]) and (failure := trial(rest)):
        consumers = [port.module for layer in failure.suspects for port in layer.consumers]
        evident = not confirm and consumers and len(set(consumers)) == len(consumers)
        found = {}
        if len(rest) > 1 and not evident:
            found = {x: alone.reason for x in failure.suspects if (alone := trial([x]))}
            for half in () if found else (rest[: len(rest) // 2], rest[len(rest) // 2 :]):
                found.update(_sift(half, trial, confirm=confirm))
        # Layers that fail only in each other's company are all left alone.
        failed.update(found or dict.fromkeys(failure.suspects or rest, failure.reason))
    return failed


def _irregular_halves(layers: list[HiddenLayer]) -> dict[HiddenLayer, Tensor]:
    """About half of the neurons, with the first and without the last, which no flip preserves.

    Layers of one width keep different numbers, in a pattern with no period. That shows those that
    must stay equal for a reason that autograd does not see, such as a mask that they share.
    """
    generator = torch.Generator().manual_seed(0)
    earlier: Counter[int] = Counter()
    halves = {}
    for layer in layers:
        choices, place = max(layer.width // 2, 2), earlier[layer.width]
        digit_sum = sum(place // choices**power for power in range(place.bit_length()))
        count = (layer.width - 1) // 2 - (choices - 1) // 2 + digit_sum % choices
        earlier[layer.width] += 1
        middle = 1 + torch.randperm(layer.width - 2, generator=generator, device="cpu")[:count]
        halves[layer] = torch.cat([middle.new_zeros(1), middle.sort().values])
    return halves
