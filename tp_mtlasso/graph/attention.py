"""Attention as a hidden layer whose neurons are heads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.cutting import is_joint_norm
from tp_mtlasso.graph.grouping import (
    CandidateGroup,
    Unsupported,
    common_ancestor,
    integer_attributes,
    losing_outputs,
    role_of,
)
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of
from tp_mtlasso.libraries.transformers import HEADS_IN_CONFIG
from tp_mtlasso.replacement.modules import ancestors

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_HEAD_SIZES = ("head_dim", "attention_head_size")
_INNER_SIZES = ("all_head_size", "attn_dim", "dim", "embed_dim", "inner_dim", "split_size")
_NOT_A_HEAD_COUNT = re.compile("dim|size|len|idx|index|layer|features|^d_")


def attention_groups(
    trace: Trace, num_heads: Mapping[nn.Module, int] | None
) -> Iterator[CandidateGroup]:
    """One candidate for each attention block. With `num_heads` None, all are left alone."""
    seen: set[Node] = set()
    for node in trace.nodes():
        kind = operation(node)
        if node in seen or not ("Softmax" in kind or "ScaledDotProduct" in kind):
            continue
        inside, edge = _enclosed(node)
        seen |= inside
        kinds = {operation(other) for other in inside}
        # Projections through `F.linear`, as in torchvision's Swin, leave no edge to cut at.
        if ("Softmax" in kind and "Bmm" not in kinds) or kinds & {"Addmm", "Mm"}:
            continue
        members = losing_outputs(trace, edge)
        named = [layer for layer in trace.calls if any(layer is member for member in members)]
        if not named or any(isinstance(member, nn.MultiheadAttention) for member in members):
            continue
        name = trace.name(trace.module2node[named[0]])
        try:
            layers = _heads(trace, name, node, inside, edge, num_heads or {})
            if num_heads is None:
                raise Unsupported("it is attention; pass prune_num_heads=True to drop whole heads")
            yield CandidateGroup(name, members, layers)
        except Unsupported as reason:
            yield CandidateGroup(name, members, reason=str(reason))


def _enclosed(start: Node) -> tuple[set[Node], list[Any]]:
    """The operations around `start`, and the dependencies on the layers at their edge."""
    inside, pending = {start}, [start]
    edge: dict[tuple[Node, Any], Any] = {}
    while pending:
        for dependency in pending.pop().dependencies:
            node = dependency.target
            if not operation(node) and not is_joint_norm(node.module):  # of queries or keys
                edge.setdefault((node, dependency.handler), dependency)
            elif node not in inside:
                inside.add(node)
                pending.append(node)
    return inside, list(edge.values())


def _heads(
    trace: Trace,
    name: str,
    scores: Node,
    inside: set[Node],
    edge: list[Any],
    given: Mapping[nn.Module, int],
) -> list[HiddenLayer]:
    """Blocks that share a table of position biases, as T5's do, lose the same heads."""
    order = list(trace.calls)
    tables = [d for d in edge if isinstance(d.target.module, nn.Parameter | nn.Embedding)]
    edge = [dependency for dependency in edge if dependency not in tables]
    if others := [d.target for d in edge if find_adapter(d.target.module) is None]:
        raise Unsupported(f"its heads are bound to {trace.name(others[0])!r}, which cannot be cut")
    edge.sort(key=lambda dependency: order.index(dependency.target.module))
    producers = [d for d in edge if role_of(trace, d) is Role.PRODUCER]
    consumers = [d for d in edge if role_of(trace, d) is Role.CONSUMER]
    widths = {trace.get_in_channels(dependency.target) for dependency in consumers}
    shares_table = len(consumers) > 1 and bool(tables)
    if (
        len(widths) != 1
        or (len(consumers) > 1 and not shares_table)
        or any(operation(n) == "Output" for n in inside)
    ):
        raise Unsupported("its heads do not go to one output projection and nowhere else")
    names, inner = [trace.name(dependency.target) for dependency in producers], widths.pop()
    blocks = [common_ancestor(trace.model, names)]
    if shares_table:
        blocks = list({ancestors(trace.model, name)[-1]: None for name in names})
    count = _count(blocks[0], [d.target.module for d in producers], inner, shape_of(scores), given)
    sizes = {dependency: trace.get_out_channels(dependency.target) for dependency in producers}
    tables += [d for d, size in sizes.items() if size == count < inner // count]  # a network's
    sizes = {dependency: size for dependency, size in sizes.items() if dependency not in tables}
    shared = _shared_heads(list(sizes.values()), inner, count)
    if count < 2 or inner % count or (shared and count % shared):
        raise Unsupported(f"it cannot be divided into {count} heads with one to spare")
    width, size = count // (shared or 1), inner // count
    heads = torch.arange(count, device="cpu").view(-1, width).T
    index = (heads[..., None] * size + torch.arange(size, device="cpu")).flatten(1)
    attributes = tuple((b, a) for b in blocks for a in _following(b, count, inner, shared))
    carriers = [*_carriers(trace, tables, inside, producers, {count: heads, inner: index})]

    def layer(interleaved: bool) -> HiddenLayer:
        ports = []
        for dependency, total in sizes.items():
            fused = min(total // inner, 1) if shared else total // inner
            for part in range(fused):
                by_head = (index // size * fused + part) * size + index % size
                own = by_head if interleaved else index + part * inner
                ports.append(
                    Port(trace.name(dependency.target), Role.PRODUCER, dependency, own, total)
                )
        ports += [Port(trace.name(d.target), Role.CONSUMER, d, index, inner) for d in consumers]
        return HiddenLayer(
            name, (*ports, *carriers), width, shared or 1, True, attributes=attributes
        )

    # A fused projection holds q, k and v one after the other, or head by head.
    return (
        [layer(False), layer(True)]
        if max(sizes.values()) > inner and not shared
        else [layer(False)]
    )


def _shared_heads(sizes: list[int], inner: int, count: int) -> int:
    """With grouped queries, the heads of keys and values. They stay, and so do the groups."""
    keys = (sizes[0] - inner) // 2 if len(sizes) == 1 else min(sizes)
    return keys * count // inner if 0 < keys < inner else 0


def _carriers(
    trace: Trace,
    tables: list[Any],
    inside: set[Node],
    producers: list[Any],
    indices: dict[int, Tensor],
) -> Iterator[Port]:
    """Tables and norms with an entry for each head, or for each channel of all the heads."""
    count, inner = min(indices), max(indices)
    for dependency in tables:
        if (size := trace.get_out_channels(dependency.target)) in indices:
            role = Role.PRODUCER if dependency in producers else Role.CARRIER
            yield Port(trace.name(dependency.target), role, dependency, indices[size], size)
    for node in sorted((n for n in inside if is_joint_norm(n.module)), key=trace.name):
        function, size = trace.get_pruner_of_module(node.module), trace.get_out_channels(node)
        by_head = size == count and any(p.dim() == 2 for p in node.module.parameters())
        if by_head or (size == inner == shape_of(node)[-1]):
            cut = tp.Dependency(
                function.prune_out_channels, function.prune_out_channels, node, node
            )
            yield Port(
                trace.name(node), Role.CARRIER, cut, indices[size], size, None if by_head else -1
            )


def _count(
    block: nn.Module,
    producers: list[nn.Module],
    inner: int,
    scores: tuple[int, ...],
    given: Mapping[nn.Module, int],
) -> int:
    stated = [given[layer] for layer in (*producers, block) if layer in given]
    attributes = integer_attributes(block)
    counts = [attributes[name] for name in _HEAD_COUNTS if name in attributes]
    counts += [inner // attributes[name] for name in _HEAD_SIZES if name in attributes]
    counts += scores[1:2] if len(scores) == 4 else ()  # samples × heads × queries × keys
    if not stated and not counts:
        raise Unsupported("its number of heads is unknown; pass num_heads={query_layer: count}")
    return max(stated) if stated else counts[0]


def _following(block: nn.Module, count: int, inner: int, shared: int) -> Iterator[str]:
    """The attributes of an attention block that are in proportion to its number of heads."""
    attributes = integer_attributes(block)
    if attributes.pop("num_key_value_groups", None) and shared:
        yield "num_key_value_groups"
    if shared:
        attributes.pop("num_key_value_heads", None)
    equal = [n for n, v in attributes.items() if v == count and not _NOT_A_HEAD_COUNT.search(n)]
    # A window or a stride may be equal by chance, so other names are a last resort.
    named = [name for name in equal if "head" in name]
    yield from named if named or attributes.keys() & _HEAD_SIZES else equal
    if hasattr(block, "qkv_proj") and hasattr(
        getattr(block, "config", None), "num_attention_heads"
    ):
        yield HEADS_IN_CONFIG
    yield from (name for name in _INNER_SIZES if attributes.get(name) == inner)
