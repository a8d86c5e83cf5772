"""Attention as a hidden layer whose neurons are heads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from tp_mtlasso.graph.adapters import find_adapter
from tp_mtlasso.graph.grouping import (
    CandidateGroup,
    Unsupported,
    common_ancestor,
    integer_attributes,
    joint_norm,
    losing_outputs,
    role_of,
)
from tp_mtlasso.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.graph.tracing import Node, Trace, operation, shape_of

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
        inside, edge = _enclosed(trace, node)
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


def _enclosed(trace: Trace, start: Node) -> tuple[set[Node], list[Any]]:
    """The operations around `start`, and the dependencies on the layers at their edge."""
    inside, pending = {start}, [start]
    edge: dict[tuple[Node, Any], Any] = {}
    while pending:
        for dependency in pending.pop().dependencies:
            node = dependency.target
            if not operation(node) and not _normalises_heads(trace, node):
                edge.setdefault((node, dependency.handler), dependency)
            elif node not in inside:
                inside.add(node)
                pending.append(node)
    return inside, list(edge.values())


def _normalises_heads(trace: Trace, node: Node) -> bool:
    """Whether `node` belongs to a norm of the queries or keys, which all heads share."""
    if joint_norm(trace, node) is None:
        return False
    applied = node.outputs if isinstance(node.module, nn.Parameter) else [node]
    return all(len(shape_of(other)) == 4 for other in applied)


def _heads(
    trace: Trace,
    name: str,
    scores: Node,
    inside: set[Node],
    edge: list[Any],
    given: Mapping[nn.Module, int],
) -> list[HiddenLayer]:
    if others := [d.target for d in edge if find_adapter(d.target.module) is None]:
        raise Unsupported(f"its heads are bound to {trace.name(others[0])!r}, which cannot be cut")
    order = list(trace.calls)
    edge = sorted(edge, key=lambda dependency: order.index(dependency.target.module))
    producers = [d for d in edge if role_of(trace, d) is Role.PRODUCER]
    consumers = [d for d in edge if role_of(trace, d) is Role.CONSUMER]
    if len(consumers) != 1 or any(operation(node) == "Output" for node in inside):
        raise Unsupported("its heads do not go to one output projection and nowhere else")
    inner = trace.get_in_channels(consumers[0].target)
    block = common_ancestor(trace.model, [trace.name(d.target) for d in producers])
    count = _count(block, [d.target.module for d in producers], inner, shape_of(scores), given)
    sizes = {dependency: trace.get_out_channels(dependency.target) for dependency in producers}
    # With grouped queries the keys and values stay, and each group loses the same offsets.
    shared = min(sizes.values()) * count // inner if min(sizes.values()) < inner else 0
    if count < 2 or inner % count or (shared and count % shared):
        raise Unsupported(f"it cannot be divided into {count} heads with one to spare")
    width = count // (shared or 1)
    index = (
        torch.arange(inner, device="cpu").view(-1, width, inner // count).transpose(0, 1).flatten(1)
    )
    attributes = tuple((block, a) for a in _following(block, count, inner, shared))

    def layer(interleaved: bool) -> HiddenLayer:
        ports = []
        for dependency, size in sizes.items():
            fused = size // inner
            for part in range(fused):
                head, offset = index // (inner // count), index % (inner // count)
                by_head = (head * fused + part) * (inner // count) + offset
                own = by_head if interleaved else index + part * inner
                ports.append(
                    Port(trace.name(dependency.target), Role.PRODUCER, dependency, own, size)
                )
        ports.append(
            Port(trace.name(consumers[0].target), Role.CONSUMER, consumers[0], index, inner)
        )
        return HiddenLayer(name, tuple(ports), width, shared or 1, True, attributes=attributes)

    # A fused projection holds q, k and v one after the other, or head by head.
    return [layer(False), layer(True)] if max(sizes.values()) > inner else [layer(False)]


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
    equal = [n for n, v in attributes.items() if v == count and not _NOT_A_HEAD_COUNT.search(n)]
    # A window or a stride may be equal by chance, so other names are a last resort.
    named = [name for name in equal if "head" in name]
    yield from named if named or attributes.keys() & _HEAD_SIZES else equal
    yield from (name for name in _INNER_SIZES if attributes.get(name) == inner)
