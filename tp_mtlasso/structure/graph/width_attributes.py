"""Guessing which integer attributes of a model hold a layer's width, and so must follow a cut."""

import re
from dataclasses import replace

from torch import nn

from tp_mtlasso.model.replacement.modules import ancestors
from tp_mtlasso.structure.graph.layer import HiddenLayer
from tp_mtlasso.structure.graph.tracing import Trace
from tp_mtlasso.utils.attributes import iterate_methods

_WIDTH_ATTRIBUTE = re.compile("chan|dim|size|feat|width|hidden|planes|d_model")


def common_ancestor(model: nn.Module, names: list[str]) -> nn.Module:
    """Return the innermost module of `model` that strictly contains everything in `names`."""
    paths = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = []
    for parts in paths:
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return model.get_submodule(".".join(shared))


def integer_attributes(module: nn.Module) -> dict[str, int]:
    """Return the module's instance attributes that are plain integers, by name."""
    return {name: value for name, value in vars(module).items() if type(value) is int}


def guess_width_attributes(trace: Trace, layer: HiddenLayer, channels: int) -> list[HiddenLayer]:
    """Return a copy of `layer` that also updates the attributes which seem to hold its width.

    A module around the layer may assert the width, reshape to it, or create a state that wide. An
    attribute counts if it equals `channels` or the number of neurons, is named like a size, and is
    used by the module's methods. The list is empty if there is no such attribute.
    """
    enclosing = {
        module: None for port in layer.ports for module in ancestors(trace.model, port.name)
    }
    attributes = tuple(
        (module, name)
        for module in enclosing
        for name, value in integer_attributes(module).items()
        if value in (channels, layer.width)
        and _WIDTH_ATTRIBUTE.search(name)
        and name in _names_used_by(module)
    )
    return [replace(layer, attributes=attributes)] if attributes else []


def guess_split_attributes(trace: Trace, layer: HiddenLayer, sizes: set[int]) -> list[HiddenLayer]:
    """Return `layer`, and a copy for each attribute that may hold the size of a split's parts.

    `split` most often takes its size from an attribute of an enclosing block, which a cut must then
    update. Any integer attribute with a value in `sizes` gives a guess. Those that `forward` or a
    method calling `split` refers to come before the unchanged `layer`, and the others after it.
    """
    block = common_ancestor(trace.model, [layer.name])
    outermost = common_ancestor(trace.model, [port.name for port in layer.ports])
    likely: list[HiddenLayer] = []
    unlikely: list[HiddenLayer] = []
    for module in outermost.modules() if sizes else ():
        if any(inner is block for inner in module.modules()):
            code = getattr(module.forward, "__code__", None)
            read = _names_used_by(module, "split").union(code.co_names if code else ())
            for name, value in integer_attributes(module).items():
                if value in sizes:
                    guesses = likely if name in read else unlikely
                    guesses.append(replace(layer, attributes=((module, name),)))
    return [*likely, layer, *unlikely]


def _names_used_by(module: nn.Module, calling: str | None = None) -> set[str]:
    """Return the attribute and global names that the methods of a module's class refer to.

    `__init__` and methods inherited from `torch.nn` are left out. If `calling` is given, only the
    methods that refer to that name count.
    """
    methods = iterate_methods(type(module), leave_out="torch.nn")
    names = (set(method.__code__.co_names) for name, method in methods if name != "__init__")
    return {name for used in names if calling is None or calling in used for name in used}
