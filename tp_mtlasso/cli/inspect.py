"""The subcommand `tp-mtlasso inspect`."""

import re
from typing import Any

import click
import torch

from tp_mtlasso.api.torch_pruning.keywords import check_stock
from tp_mtlasso.cli.advice import rephrase
from tp_mtlasso.cli.common import choose_cuts, load_source
from tp_mtlasso.cli.options import InspectOptions
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.pipeline import survey
from tp_mtlasso.structure.graph.structure import Scope


def run_inspect(options: InspectOptions) -> None:
    """Print what can be pruned in the model, found by tracing it on a synthetic input."""
    source = load_source(options)
    check_model(source.model)
    check_stock(source.model, options.stock, factorize=False)
    shape = options.input_shape
    example = source.inputs.example() if shape is None else _make_random_input(shape)
    cuts: dict[str, Any] = choose_cuts(options.stock)
    scope = Scope(
        num_heads={} if cuts.pop("prune_num_heads") else None, stock=options.stock, **cuts
    )
    found = survey(source.model, example, scope)
    click.echo(rephrase(str(found)))
    click.echo(
        f"--ratio only narrows the hidden layers, which reaches {found.by_channels:.0%}. It cuts "
        "no heads, and the other targets use every kind of cut."
    )


def _make_random_input(shape: str) -> torch.Tensor:
    """Return seeded Gaussian noise of a shape that is written as "1,3,224,224" or "1x64"."""
    if not re.fullmatch(r"\s*[1-9]\d*(\s*[,x]\s*[1-9]\d*)*\s*", shape):
        raise ArgumentError(f"--input-shape takes sizes such as 1,3,224,224, not {shape!r}.")
    sizes = [int(size) for size in re.findall(r"\d+", shape)]
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0), device="cpu")
