"""Which positions of a padded batch are real."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, named_arguments, only_input, result_or_error
from tp_mtlasso.model.outputs import unmasked
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.trees import map_tensors, named_tensors

Axes = tuple[int, int]  # those of the samples and of the positions

# One number for each position of a tensor, in each layout that it could have; or else its values.
_Profiles = dict[tuple[str, Axes | None], Tensor]

_USUAL = ("attention_mask", "padding_mask")
_FOR_ALL_SAMPLES = ("src_mask", "tgt_mask", "memory_mask", "attn_mask")
_OTHER_SEQUENCES = ("decoder", "encoder", "tgt", "memory", "query")
_SAMPLES = 4
_MOST_VALUES = 1 << 16
_ROUNDING = 1e-3


def mask_names(model: nn.Module) -> list[str]:
    """The arguments of `forward` that mark padding."""
    names = inspect.signature(model.forward).parameters
    return [name for name in names if name.endswith(_USUAL)]


def could_mask(value: Tensor, tokens: Tensor) -> bool:
    """Whether `value` holds a zero or a one for each token, and changes once at most in a row."""
    if tokens.is_floating_point() or not tokens.dim() or value.shape != tokens.shape:
        return False
    changes = value[..., 1:] != value[..., :-1]
    return bool(((value == 0) | (value == 1)).all() and changes.any() and changes.sum(-1).max() < 2)


@dataclass(frozen=True)
class Mask:
    """One argument that marks padding, and what its positions belong to."""

    name: str
    zero_is_real: bool  # as in additive masks, and in those that are True at padding
    outputs: Mapping[str, Axes] = field(default_factory=dict)
    modules: frozenset[str] = frozenset()

    def real(self, value: Tensor) -> Tensor:
        """Samples × length. In a mask for each query, a key is real if any query attends to it."""
        real = (value.float().abs() < 0.5) == self.zero_is_real
        return real.flatten(1, -2).any(1) if real.dim() > 2 else real


@dataclass(frozen=True)
class Padding:
    """A model's masks. Their names only suggest a convention, so each is tried on the model."""

    model: nn.Module | None = None
    masks: tuple[Mask, ...] = ()

    @classmethod
    def of(cls, run: Runner, batches: Iterable[Any]) -> Padding:
        return reduce(lambda padding, batch: padding.extended(run, batch), batches, cls(run.model))

    def extended(self, run: Runner, batch: Any) -> Padding:
        """With any masks that `batch` is the first to show in use."""
        if isinstance(batch, Tensor):
            return self
        known, found = {mask.name for mask in self.masks}, []
        for name, value in named_arguments(run.model, batch).items():
            if name not in known and _may_mark_padding(name, value):
                found.append(_tried(run, batch, name))
        return Padding(run.model, (*self.masks, *filter(None, found)))

    def real(self, batch: Any) -> Iterator[tuple[Mask, Tensor]]:
        """Each mask in `batch`, as samples × length and true at real positions."""
        given = named_arguments(self.model, batch) if self.model is not None and self.masks else {}
        for mask in self.masks:
            if isinstance(value := given.get(mask.name), Tensor):
                yield mask, mask.real(value)

    def at_module(self, batch: Any, name: str, positions: torch.Size) -> Tensor | None:
        """A mask of shape `positions`, or None where they are not those of a padded sequence."""
        own = (real for mask, real in self.real(batch) if name in mask.modules)
        layouts = (layout for real in own for layout in (real, real.T, real.flatten()))
        return next((layout for layout in layouts if layout.shape == positions), None)

    def at_output(self, batch: Any, name: str, output: Tensor) -> Tensor | None:
        """A mask that broadcasts to `output`, if it has padded positions."""
        for mask, real in self.real(batch):
            if (axes := mask.outputs.get(name)) and axes in _layouts(output, real):
                return _spread(real, output, axes)
        return None


def _may_mark_padding(name: str, value: Any) -> bool:
    if not isinstance(value, Tensor) or "mask" not in name or name in _FOR_ALL_SAMPLES:
        return False
    if value.dim() < 2 or (value.dim() > 2 and not name.endswith(_USUAL)):
        return False
    zeros = Mask(name, zero_is_real=True).real(value), Mask(name, zero_is_real=False).real(value)
    return bool(zeros[0].any() and zeros[1].any())


def _tried(run: Runner, batch: Any, name: str) -> Mask | None:
    """Padding is where the inputs can be changed without moving the outputs anywhere else."""
    likely = _likely(name, named_arguments(run.model, batch)[name])
    if (few := _few_samples(run, batch, likely)) is None:
        return None  # what is wrong with the batch is for others to say
    first = _effects(run, few, likely)
    if name.endswith(_USUAL) and first.contained:
        return first.mask
    second = _effects(run, few, replace(likely, zero_is_real=not likely.zero_is_real))
    if first.contained != second.contained:
        return first.mask if first.contained else second.mask
    return first.mask if name.endswith(_USUAL) else None


def _likely(name: str, value: Tensor) -> Mask:
    """By its values, or else by its name. The longest sample usually has no padding."""
    if value.is_floating_point() and value.min() < 0:
        return Mask(name, zero_is_real=True)
    no_ones, no_zeros = ((value.flatten(1) == level).all(1).any() for level in (0, 1))
    return Mask(name, bool(no_ones) if no_ones != no_zeros else "pad" in name)


def _few_samples(run: Runner, batch: Any, mask: Mask) -> Any:
    real = mask.real(named_arguments(run.model, batch)[mask.name])
    rows = real.sum(1).argsort(stable=True)[:_SAMPLES]

    def picked(tensor: Tensor) -> Tensor:
        axis = next((i for i, size in enumerate(tensor.shape[:2]) if size == len(real)), None)
        return tensor if axis is None else tensor.index_select(axis, rows)

    few = map_tensors(picked, batch)
    runs = (b for b in (few, batch) if not isinstance(result_or_error(partial(run, b)), Exception))
    return next(runs, None)


@dataclass(frozen=True)
class _Effects:
    mask: Mask
    contained: bool  # whether the outputs moved at padded positions alone


def _effects(run: Runner, batch: Any, mask: Mask) -> _Effects:
    """What moves when the inputs are changed where `mask` says that they are padding."""
    real = mask.real(named_arguments(run.model, batch)[mask.name])
    outputs, inputs = before = _watched(run, batch, real)
    other = _with_other_padding(run.model, batch, mask.name, real)
    after = None if other is None else result_or_error(lambda: _watched(run, other, real))
    if not isinstance(after, tuple):  # nothing to go by but the shapes
        padded_outputs, padded_inputs, contained = list(outputs), list(inputs), False
    else:
        padded_outputs, padded_inputs = (
            [key for key in old if key in new and _is_padded(old[key], new[key], real)]
            for old, new in zip(before, after, strict=True)
        )
        contained = all(
            any(_stays(y, after[0].get(key), real) for key, y in outputs.items() if key[0] == name)
            for name, _ in outputs
        )
    # Where only constants would be left to compare, the mask has been read the wrong way round.
    contained &= not any(
        _is_constant(y, real) and not _is_constant(y, ~real) for y in outputs.values()
    )
    axes = {name: own for name, own in reversed(padded_outputs) if own}
    modules = frozenset(name for name, own in padded_inputs if own)
    return _Effects(replace(mask, outputs=axes, modules=modules), contained)


def _is_padded(before: Tensor, after: Tensor, real: Tensor) -> bool:
    """Whether it moves mostly at padded positions, or is constant there, as if it were zeroed."""
    if not before.shape == after.shape == real.shape:
        return False
    moves = (after - before).abs()
    return _is_constant(before, ~real) or bool(moves[~real].mean() > 2 * moves[real].mean())


def _is_constant(profile: Tensor, where: Tensor) -> bool:
    return profile.shape == where.shape and int(where.sum()) > 1 == len(profile[where].unique())


def _stays(before: Tensor, after: Tensor | None, real: Tensor) -> bool:
    if after is None or after.shape != before.shape:
        return False
    moves = (after - before)[real] if before.shape == real.shape else after - before
    return bool(moves.norm() <= _ROUNDING * before.norm())


def _watched(run: Runner, batch: Any, real: Tensor) -> tuple[_Profiles, _Profiles]:
    """Of the outputs, and of the layers' inputs."""
    inputs: _Profiles = {}

    def note(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if (args or kwargs) and isinstance(x := only_input(args, kwargs), Tensor):
            flattened = x.dim() == 2 and len(x) == real.numel()
            inputs.update(_profiles(name, x.unflatten(0, real.shape) if flattened else x, real))

    with tentatively(run.model):
        for name, module in run.model.named_modules():
            if any(p.dim() > 1 for p in module.parameters(recurse=False)):
                module.register_forward_pre_hook(partial(note, name), with_kwargs=True)
        outputs = named_tensors(run(batch))
    return {k: v for n, y in outputs if y.dim() for k, v in _profiles(n, y, real).items()}, inputs


def _profiles(name: str, tensor: Tensor, real: Tensor) -> _Profiles:
    values = unmasked((tensor.abs() if tensor.is_complex() else tensor).float()).nan_to_num(0)
    found: _Profiles = {}
    for axes in _layouts(values, real):
        rows = values.movedim(axes, (0, 1)).reshape(*real.shape, -1)
        ramp = torch.linspace(1, 2, rows.shape[2], device=rows.device)  # a norm fixes a plain sum
        found[name, axes] = (rows * ramp).sum(2).cpu()
    return found or {(name, None): values.flatten()[:_MOST_VALUES].cpu()}


def _with_other_padding(model: nn.Module, batch: Any, mask: str, real: Tensor) -> Any:
    """`batch` with other values at the padded positions of the sequence that `mask` is for."""
    given = {n: v for n, v in named_arguments(model, batch).items() if isinstance(v, Tensor)}
    sequences = {n: v for n, v in given.items() if "mask" not in n and _layouts(v, real)}
    stem = mask.partition("_")[0]  # as in `memory_key_padding_mask` or `decoder_attention_mask`
    own = [v for n, v in sequences.items() if n.startswith(stem)]
    own += [v for n, v in sequences.items() if not n.startswith(_OTHER_SEQUENCES)]
    if not own:
        return None
    layouts = _layouts(x := own[0], real)
    time_first = any(getattr(m, "batch_first", None) is False for m in model.modules())
    inside = _spread(real, x, (1, 0) if time_first and (1, 0) in layouts else layouts[0])
    if x.is_floating_point():
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        other = x + noise.to(x) * (x.abs().mean() + 1e-3)
    else:
        other = torch.where(x == x.max(), x.min(), x.max())
    return map_tensors(lambda t: torch.where(inside, x, other) if t is x else t, batch)


def _layouts(tensor: Tensor, real: Tensor) -> list[Axes]:
    """The ways in which the axes of `tensor` could be those of `real`."""
    possible = (axes for axes in ((0, 1), (1, 0), (0, 2)) if max(axes) < tensor.dim())
    return [(a, b) for a, b in possible if (tensor.shape[a], tensor.shape[b]) == real.shape]


def _spread(real: Tensor, tensor: Tensor, axes: Axes) -> Tensor:
    widened = real.view(*real.shape, *[1] * (tensor.dim() - 2))
    return widened.movedim((0, 1), axes).to(tensor.device)
