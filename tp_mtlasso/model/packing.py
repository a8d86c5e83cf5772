"""Converting a model between the form in which it is pruned and the form that the user gets."""

from collections.abc import Collection
from typing import Any

from torch import nn

from tp_mtlasso.errors import ModelError
from tp_mtlasso.model.calling import Runner, find_failing, result_or_error, rounding_tolerance
from tp_mtlasso.model.checks import run_and_check
from tp_mtlasso.model.comparison.distance import output_error
from tp_mtlasso.model.libraries.transformers import close_gaps, is_cache_consistent
from tp_mtlasso.model.replacement.attention import avoid_nested_tensors
from tp_mtlasso.model.replacement.unpacked import Unpacked, repack
from tp_mtlasso.model.state import tentatively
from tp_mtlasso.model.teacher import Teacher
from tp_mtlasso.utils import compat


def unpack(run: Runner, example: Any, kinds: Collection[Any], ignored: Collection[Any]) -> None:
    """Replace packed modules, such as LSTMs, with equivalent plain layers that can be pruned.

    A module stays as it is if it has hooks, or if replacing it would change the model's output.

    Args:
        run: The runner of the model, which is changed in place.
        example: The batch on which the outputs are compared.
        kinds: The subclasses of `Unpacked` to use as replacements.
        ignored: Modules to leave packed, and parameters whose modules are to be left packed.
    """
    model = run.model
    ignored = set(ignored)
    replaceable = [
        (module, kind)
        for module in list(model.modules())[1:]
        for kind in kinds
        if kind.can_replace(module)
        and not compat.has_hooks(module)
        and ignored.isdisjoint([module, *module.parameters()])
    ]

    def replace_all(chosen: list[Any]) -> None:
        for module, kind in chosen:
            names = [name for name, m in model.named_modules(remove_duplicate=False) if m is module]
            unpacked = kind(module)
            for name in names:
                model.set_submodule(name, unpacked)

    def keeps_output(chosen: list[Any]) -> bool:
        with tentatively(model):
            replace_all(chosen)
            return output_error(run, example, expected) <= rounding_tolerance(model)

    expected = run_and_check(run, example) if replaceable else None
    failed = find_failing(replaceable, keeps_output)
    replace_all([pair for pair in replaceable if pair not in failed])


def check_packing(run: Runner, example: Any) -> None:
    """Raise `ModelError` unless the model gives the same output once its modules are repacked.

    The model is left unpacked.
    """
    if not any(isinstance(module, Unpacked) for module in run.model.modules()):
        return
    expected = run(example)
    with tentatively(run.model):
        repack(run.model)
        error = result_or_error(lambda: output_error(run, example, expected))
    if isinstance(error, Exception) or not error <= 10 * rounding_tolerance(run.model):
        raise ModelError(
            "A recurrent layer or a stack of experts fails or gives different outputs with its new "
            f"widths (error: {error}). Set `round_to`, or put that layer in `ignored_layers`."
        )


def check_generation(run: Runner, teacher: Teacher, example: Any) -> None:
    """Raise `ModelError` if removing blocks has broken `generate` with the key-value cache.

    A plain forward pass would not show this. Nothing is raised if the dense model fails too.
    """
    with tentatively(run.model):
        finalise_modules(run.model)
        if is_cache_consistent(run.model, example):
            return
    with teacher.active() as dense:
        if is_cache_consistent(dense.model, example):
            raise ModelError(
                "After the chosen blocks are removed, `generate` fails or gives wrong results with "
                "its key-value cache. Put the attention modules in `ignored_layers`, or leave "
                "`prune_blocks` out."
            )


def finalise_modules(model: nn.Module) -> None:
    """Put a pruned model in its final form, in place.

    Unpacked modules are repacked where possible, and removed layers are deleted from their lists.
    """
    repack(model)
    avoid_nested_tensors(model)
    close_gaps(model)
