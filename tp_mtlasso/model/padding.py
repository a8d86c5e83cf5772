"""Finding a model's padding masks, and which positions of a batch are real rather than padding.

Mask conventions differ, so each mask is tested by experiment: the inputs are changed at the
positions that seem to be padding, which must not affect the outputs at the real positions.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.calling import Runner, named_arguments, only_input, result_or_error
from tp_mtlasso.model.outputs.tensors import zero_masked_entries
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.utils.trees import map_tensors, named_tensors

Axes = tuple[int, int]  # These are a tensor's sample axis and its sequence axis.

# A profile summarises a tensor as one number for each position, with the shape (samples, length).
# The key is the tensor's name and the axes that were assumed. If no axes match the mask, they are
# None and the profile holds the tensor's flattened values.
_Profiles = dict[tuple[str, Axes | None], Tensor]

# An argument whose name ends like this is a padding mask by convention.
_PADDING_MASK_SUFFIXES = ("attention_mask", "padding_mask")
# Torch's masks with these names apply to all samples, so they do not mark padding.
_SHARED_MASK_NAMES = ("src_mask", "tgt_mask", "memory_mask", "attn_mask")
# An input whose name starts like this is not the model's main sequence.
_OTHER_SEQUENCE_PREFIXES = ("decoder", "encoder", "tgt", "memory", "query")
# A mask is tested on this many samples, those with the most padding.
_TEST_SAMPLES = 4
# At most this many values are compared of a tensor that has no sequence axis.
_MAX_COMPARED_VALUES = 1 << 16
# A relative change up to this size is attributed to rounding.
_ROUNDING_TOLERANCE = 1e-3


def mask_names(model: nn.Module) -> list[str]:
    """Return the names of the `forward` arguments that are padding masks by convention."""
    names = inspect.signature(model.forward).parameters
    return [name for name in names if name.endswith(_PADDING_MASK_SUFFIXES)]


def could_mask(value: Tensor, tokens: Tensor) -> bool:
    """Return whether `value` looks like a padding mask for the token ids `tokens`.

    It must have a zero or a one for each token, and switch between them in at least one row, but at
    most once in any row.
    """
    if tokens.is_floating_point() or not tokens.dim() or value.shape != tokens.shape:
        return False
    changes = value[..., 1:] != value[..., :-1]
    return bool(((value == 0) | (value == 1)).all() and changes.any() and changes.sum(-1).max() < 2)


@dataclass(frozen=True)
class Mask:
    """One argument of the model that marks padding, and the tensors that it applies to.

    Attributes:
        name: The name of the argument.
        zero_is_real: Whether zero marks a real position, as in additive masks and in masks that are
            True at padding.
        outputs: The sample and sequence axes of each model output that has these positions, by
            name.
        modules: The names of the layers whose inputs have these positions.
    """

    name: str
    zero_is_real: bool
    outputs: Mapping[str, Axes] = field(default_factory=dict)
    modules: frozenset[str] = frozenset()

    def find_real_positions(self, value: Tensor) -> Tensor:
        """Convert the mask argument `value` to booleans (samples, length), False at padding.

        If the mask has a row for each query, a key is real if any query attends to it.
        """
        real = (value.float().abs() < 0.5) == self.zero_is_real
        return real.flatten(1, -2).any(1) if real.dim() > 2 else real


@dataclass(frozen=True)
class Padding:
    """The padding masks of a model, which tell the real positions of a batch from padded ones.

    A mask's name only suggests its convention, so each mask is tested on the model. `Padding()`
    describes a model without masks.
    """

    model: nn.Module | None = None
    masks: tuple[Mask, ...] = ()

    @classmethod
    def of(cls, run: Runner, batches: Iterable[Any]) -> Padding:
        """Find the model's padding masks by testing the mask arguments in `batches`."""
        return reduce(
            lambda padding, batch: padding.with_masks_of(run, batch), batches, cls(run.model)
        )

    def with_masks_of(self, run: Runner, batch: Any) -> Padding:
        """Return a `Padding` with these masks, and any new ones that mark padding in `batch`."""
        if isinstance(batch, Tensor):
            return self
        known = {mask.name for mask in self.masks}
        new_masks = []
        for name, value in named_arguments(run.model, batch).items():
            if name not in known and _may_mark_padding(name, value):
                new_masks.append(_identify_mask(run, batch, name))
        return Padding(run.model, (*self.masks, *filter(None, new_masks)))

    def real_positions(self, batch: Any) -> Iterator[tuple[Mask, Tensor]]:
        """Yield each known mask in `batch`, with booleans (samples, length), False at padding."""
        given = named_arguments(self.model, batch) if self.model is not None and self.masks else {}
        for mask in self.masks:
            if isinstance(value := given.get(mask.name), Tensor):
                yield mask, mask.find_real_positions(value)

    def at_module(self, batch: Any, name: str, positions: torch.Size) -> Tensor | None:
        """Return which positions of the input to the layer `name` are real, for this batch.

        `positions` is the shape of that input without its feature axis, and of the boolean result.
        The result is None if these are not the positions of a padded sequence.
        """
        applicable = (real for mask, real in self.real_positions(batch) if name in mask.modules)
        layouts = (layout for real in applicable for layout in (real, real.T, real.flatten()))
        return next((layout for layout in layouts if layout.shape == positions), None)

    def at_output(self, batch: Any, name: str, output: Tensor) -> Tensor | None:
        """Return which positions of the model output `name` are real, for this batch.

        The boolean result broadcasts to `output`. It is None if no padding mask applies.
        """
        for mask, real in self.real_positions(batch):
            if (axes := mask.outputs.get(name)) and axes in _matching_axes(output, real):
                return _broadcast_mask(real, output, axes)
        return None


def _may_mark_padding(name: str, value: Any) -> bool:
    """Return whether an argument's name and shape suit a padding mask, and it masks something.

    The values must mark some positions, but not all of them.
    """
    if not isinstance(value, Tensor) or "mask" not in name or name in _SHARED_MASK_NAMES:
        return False
    if value.dim() < 2 or (value.dim() > 2 and not name.endswith(_PADDING_MASK_SUFFIXES)):
        return False
    readings = (
        Mask(name, zero_is_real=True).find_real_positions(value),
        Mask(name, zero_is_real=False).find_real_positions(value),
    )
    return bool(readings[0].any() and readings[1].any())


def _identify_mask(run: Runner, batch: Any, name: str) -> Mask | None:
    """Test by experiment whether the argument `name` is a padding mask, and with which polarity.

    Padding is where the inputs can be changed without affecting the outputs at other positions. If
    the experiment is inconclusive, only an argument with a conventional name is accepted.

    Returns:
        The mask, or None if the argument is not one or the model fails on `batch`.
    """
    guess = _guess_mask(name, named_arguments(run.model, batch)[name])
    if (subset := _select_most_padded(run, batch, guess)) is None:
        return None  # The model fails on this batch, which other checks will report.
    as_guessed = _measure_padding_effects(run, subset, guess)
    if name.endswith(_PADDING_MASK_SUFFIXES) and as_guessed.contained:
        return as_guessed.mask
    inverted = _measure_padding_effects(
        run, subset, replace(guess, zero_is_real=not guess.zero_is_real)
    )
    if as_guessed.contained != inverted.contained:
        return as_guessed.mask if as_guessed.contained else inverted.mask
    return as_guessed.mask if name.endswith(_PADDING_MASK_SUFFIXES) else None


def _guess_mask(name: str, value: Tensor) -> Mask:
    """Return a `Mask` that guesses whether zero marks the real positions in the mask `value`.

    Negative values mean an additive mask. Otherwise a constant row decides, since the longest
    sample usually has no padding. The name is the last resort.
    """
    if value.is_floating_point() and value.min() < 0:
        return Mask(name, zero_is_real=True)
    no_ones, no_zeros = ((value.flatten(1) == level).all(1).any() for level in (0, 1))
    return Mask(name, bool(no_ones) if no_ones != no_zeros else "pad" in name)


def _select_most_padded(run: Runner, batch: Any, mask: Mask) -> Any:
    """Return a small batch of the samples with the most padding according to `mask`.

    If the model fails on those, the result is the full batch, or None if it fails on that too.
    """
    real = mask.find_real_positions(named_arguments(run.model, batch)[mask.name])
    rows = real.sum(1).argsort(stable=True)[:_TEST_SAMPLES]

    def select_rows(tensor: Tensor) -> Tensor:
        axis = next((i for i, size in enumerate(tensor.shape[:2]) if size == len(real)), None)
        return tensor if axis is None else tensor.index_select(axis, rows)

    subset = map_tensors(select_rows, batch)
    runs = (
        b for b in (subset, batch) if not isinstance(result_or_error(partial(run, b)), Exception)
    )
    return next(runs, None)


@dataclass(frozen=True)
class _PaddingEffects:
    """The result of changing a model's inputs at the positions that a mask marks as padding.

    Attributes:
        mask: The mask, with the outputs and layers that were found to have its positions.
        contained: Whether the outputs changed at padded positions only.
    """

    mask: Mask
    contained: bool


def _measure_padding_effects(run: Runner, batch: Any, mask: Mask) -> _PaddingEffects:
    """Change the inputs where `mask` marks padding, and return what that affects in the model."""
    real = mask.find_real_positions(named_arguments(run.model, batch)[mask.name])
    outputs, inputs = before = _record_profiles(run, batch, real)
    perturbed = _perturb_padding(run.model, batch, mask.name, real)
    after = (
        None
        if perturbed is None
        else result_or_error(lambda: _record_profiles(run, perturbed, real))
    )
    if not isinstance(after, tuple):  # The experiment failed, so only the shapes can be used.
        padded_outputs, padded_inputs, contained = list(outputs), list(inputs), False
    else:
        padded_outputs, padded_inputs = (
            [key for key in old if key in new and _follows_mask(old[key], new[key], real)]
            for old, new in zip(before, after, strict=True)
        )
        contained = all(
            any(
                _is_unchanged_where_real(y, after[0].get(key), real)
                for key, y in outputs.items()
                if key[0] == name
            )
            for name, _ in outputs
        )
    # An output that is constant only at the real positions shows that the mask is read inverted.
    contained &= not any(
        _is_constant(y, real) and not _is_constant(y, ~real) for y in outputs.values()
    )
    axes = {name: layout for name, layout in reversed(padded_outputs) if layout}
    modules = frozenset(name for name, layout in padded_inputs if layout)
    return _PaddingEffects(replace(mask, outputs=axes, modules=modules), contained)


def _follows_mask(before: Tensor, after: Tensor, real: Tensor) -> bool:
    """Return whether a tensor follows the mask `real`, from its profiles around a padding change.

    `before` and `after` have one number for each position, before and after the padded inputs were
    changed. The tensor follows the mask if it changed mostly at padded positions, or is constant
    there, as if it had been zeroed.
    """
    if not before.shape == after.shape == real.shape:
        return False
    change = (after - before).abs()
    return _is_constant(before, ~real) or bool(change[~real].mean() > 2 * change[real].mean())


def _is_constant(profile: Tensor, where: Tensor) -> bool:
    """Return whether `where` selects at least two entries of `profile`, and all are equal."""
    if profile.shape != where.shape:
        return False
    return int(where.sum()) > 1 and len(profile[where].unique()) == 1


def _is_unchanged_where_real(before: Tensor, after: Tensor | None, real: Tensor) -> bool:
    """Return whether `after` equals `before` at the real positions, up to rounding.

    Tensors that do not have the shape of the mask `real` are compared in full. The result is False
    if `after` is None or has a different shape.
    """
    if after is None or after.shape != before.shape:
        return False
    change = (after - before)[real] if before.shape == real.shape else after - before
    return bool(change.norm() <= _ROUNDING_TOLERANCE * before.norm())


def _record_profiles(run: Runner, batch: Any, real: Tensor) -> tuple[_Profiles, _Profiles]:
    """Run the model, and return profiles of its outputs and of its weight layers' inputs.

    A profile summarises a tensor as one number for each position of the mask `real`.
    """
    inputs: _Profiles = {}

    def record_input(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        if (args or kwargs) and isinstance(x := only_input(args, kwargs), Tensor):
            flattened = x.dim() == 2 and len(x) == real.numel()
            inputs.update(
                _compute_profiles(name, x.unflatten(0, real.shape) if flattened else x, real)
            )

    with tentatively(run.model):
        for name, module in run.model.named_modules():
            if any(p.dim() > 1 for p in module.parameters(recurse=False)):
                module.register_forward_pre_hook(partial(record_input, name), with_kwargs=True)
        outputs = named_tensors(run(batch))
    return {
        k: v for n, y in outputs if y.dim() for k, v in _compute_profiles(n, y, real).items()
    }, inputs


def _compute_profiles(name: str, tensor: Tensor, real: Tensor) -> _Profiles:
    """Summarise `tensor` as one number for each position of the mask `real`.

    Returns:
        A profile (samples, length) under `(name, axes)` for each pair of axes that matches the
        mask. If none does, the tensor's first values under `(name, None)`.
    """
    values = zero_masked_entries(
        (tensor.abs() if tensor.is_complex() else tensor).float()
    ).nan_to_num(0)
    profiles: _Profiles = {}
    for axes in _matching_axes(values, real):
        rows = values.movedim(axes, (0, 1)).reshape(*real.shape, -1)
        # The sum is weighted, because a plain sum is constant after a normalisation layer.
        ramp = torch.linspace(1, 2, rows.shape[2], device=rows.device)
        profiles[name, axes] = (rows * ramp).sum(2).cpu()
    return profiles or {(name, None): values.flatten()[:_MAX_COMPARED_VALUES].cpu()}


def _perturb_padding(model: nn.Module, batch: Any, mask: str, real: Tensor) -> Any:
    """Return `batch` with different input values at the padded positions of one sequence.

    `mask` is the name of the mask argument, and `real` is False at its padding. The result is None
    if no input matches the mask.
    """
    given = {n: v for n, v in named_arguments(model, batch).items() if isinstance(v, Tensor)}
    sequences = {n: v for n, v in given.items() if "mask" not in n and _matching_axes(v, real)}
    # The first word is the sequence, as in `memory_key_padding_mask` or `decoder_attention_mask`.
    stem = mask.partition("_")[0]
    matching = [v for n, v in sequences.items() if n.startswith(stem)]
    matching += [v for n, v in sequences.items() if not n.startswith(_OTHER_SEQUENCE_PREFIXES)]
    if not matching:
        return None
    x = matching[0]
    layouts = _matching_axes(x, real)
    time_first = any(getattr(m, "batch_first", None) is False for m in model.modules())
    is_real = _broadcast_mask(real, x, (1, 0) if time_first and (1, 0) in layouts else layouts[0])
    if x.is_floating_point():
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        perturbed = x + noise.to(x) * (x.abs().mean() + 1e-3)
    else:
        perturbed = torch.where(x == x.max(), x.min(), x.max())
    return map_tensors(lambda t: torch.where(is_real, x, perturbed) if t is x else t, batch)


def _matching_axes(tensor: Tensor, real: Tensor) -> list[Axes]:
    """Return the (sample axis, sequence axis) pairs of `tensor` that match the mask `real`."""
    possible = (axes for axes in ((0, 1), (1, 0), (0, 2)) if max(axes) < tensor.dim())
    return [(a, b) for a, b in possible if (tensor.shape[a], tensor.shape[b]) == real.shape]


def _broadcast_mask(real: Tensor, tensor: Tensor, axes: Axes) -> Tensor:
    """Reshape the mask `real` (samples, length) to broadcast to `tensor` along the given `axes`."""
    reshaped = real.view(*real.shape, *[1] * (tensor.dim() - 2))
    return reshaped.movedim((0, 1), axes).to(tensor.device)
