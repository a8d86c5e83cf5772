"""`tp-mtlasso inspect`."""

import re
from typing import Any

import click
import torch

from tp_mtlasso.cli.common import source_of
from tp_mtlasso.cli.prune import all_cuts
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.graph.structure import Scope
from tp_mtlasso.model.checks import check_model
from tp_mtlasso.pipeline import survey
from tp_mtlasso.plugin.keywords import check_stock


def run(options: Any) -> bool:
    source = source_of(options)
    check_model(source.model)
    check_stock(source.model, options.stock, factorize=False)
    example = source.example() if options.input_shape is None else _noise(options.input_shape)
    cuts: dict[str, Any] = all_cuts(options.stock)
    scope = Scope(
        num_heads={} if cuts.pop("prune_num_heads") else None, stock=options.stock, **cuts
    )
    click.echo(survey(source.model, example, scope))
    return True


def _noise(shape: str) -> torch.Tensor:
    if not re.fullmatch(r"\s*[1-9]\d*(\s*[,x]\s*[1-9]\d*)*\s*", shape):
        raise ArgumentError(f"--input-shape takes sizes such as 1,3,224,224, not {shape!r}.")
    sizes = [int(size) for size in re.findall(r"\d+", shape)]
    return torch.randn(sizes, generator=torch.Generator().manual_seed(0), device="cpu")
