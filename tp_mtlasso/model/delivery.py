"""Between the form in which a model is pruned and that in which its user has it."""

from collections.abc import Collection
from typing import Any

from torch import nn

from tp_mtlasso.errors import ModelError
from tp_mtlasso.libraries.transformers import cache_is_sound, close_gaps
from tp_mtlasso.model.calling import Runner, failing, result_or_error, rounding_tolerance
from tp_mtlasso.model.checks import checked_run
from tp_mtlasso.model.distance import output_error
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.replacement.attention import avoid_nested_tensors
from tp_mtlasso.replacement.unpacked import Unpacked, pack
from tp_mtlasso.utils import compat


def unpack(run: Runner, example: Any, kinds: Collection[Any], left: Collection[Any]) -> None:
    """Replace the modules that one of `kinds` takes, where the model then computes the same."""
    model, left = run.model, set(left)
    found = [
        (module, kind)
        for module in list(model.modules())[1:]
        for kind in kinds
        if kind.takes(module)
        and not compat.has_hooks(module)
        and left.isdisjoint([module, *module.parameters()])
    ]

    def replace_all(chosen: list[Any]) -> None:
        for module, kind in chosen:
            names = [name for name, m in model.named_modules(remove_duplicate=False) if m is module]
            unpacked = kind(module)
            for name in names:
                model.set_submodule(name, unpacked)

    def survives(chosen: list[Any]) -> bool:
        with tentatively(model):
            replace_all(chosen)
            return output_error(run, example, expected) <= rounding_tolerance(model)

    expected = checked_run(run, example) if found else None
    failed = failing(found, survives)
    replace_all([pair for pair in found if pair not in failed])


def check_packing(run: Runner, example: Any) -> None:
    """Raise unless the model computes the same once it is packed again."""
    if not any(isinstance(module, Unpacked) for module in run.model.modules()):
        return
    expected = run(example)
    with tentatively(run.model):
        pack(run.model)
        apart = result_or_error(lambda: output_error(run, example, expected))
    if isinstance(apart, Exception) or not apart <= 10 * rounding_tolerance(run.model):
        raise ModelError(
            f"A recurrent layer or a stack of experts does not take its new widths ({apart}). Set "
            "`round_to`, or put it in `ignored_layers`."
        )


def check_generation(run: Runner, teacher: Teacher, example: Any) -> None:
    """Raise if removing blocks has broken a cache, which no plain forward pass would show."""
    with tentatively(run.model):
        settle(run.model)
        if cache_is_sound(run.model, example):
            return
    with teacher.active() as dense:
        if cache_is_sound(dense.model, example):
            raise ModelError(
                "Without the blocks that were chosen, `generate` fails or goes wrong with its "
                "cache. Put the attention in `ignored_layers`, or leave `prune_blocks` out."
            )


def settle(model: nn.Module) -> None:
    """Pack what can be packed again, and close the gaps in lists of layers."""
    pack(model)
    avoid_nested_tensors(model)
    close_gaps(model)
