"""Attention blocks, as hidden layers whose neurons are heads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn

from tp_mtlasso.model.libraries.transformers import HEADS_IN_CONFIG
from tp_mtlasso.model.replacement.modules import ancestors
from tp_mtlasso.structure.graph.adapters import find_adapter
from tp_mtlasso.structure.graph.cutting import is_joint_norm
from tp_mtlasso.structure.graph.grouping import (
    CandidateGroup,
    Unsupported,
    members_losing_outputs,
    role_of,
)
from tp_mtlasso.structure.graph.layer import HiddenLayer, Port, Role
from tp_mtlasso.structure.graph.tracing import Node, Trace, operation_name, shape_of
from tp_mtlasso.structure.graph.width_attributes import common_ancestor, integer_attributes

# These are the names under which attention modules commonly store their sizes.
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_HEAD_SIZES = ("head_dim", "attention_head_size")
_INNER_SIZES = ("all_head_size", "attn_dim", "dim", "embed_dim", "inner_dim", "split_size")
_NOT_A_HEAD_COUNT = re.compile("dim|size|len|idx|index|layer|features|^d_")


def find_attention_groups(
    trace: Trace, num_heads: Mapping[nn.Module, int] | None
) -> Iterator[CandidateGroup]:
    """Yield one candidate group for each attention block in the traced model.

    Args:
        trace: The model's dependency graph.
        num_heads: The head counts that the user gave, by projection or attention module. None means
            that heads are not to be pruned, so every group is yielded with a reason to skip it.
    """
    seen: set[Node] = set()
    for node in trace.nodes():
        kind = operation_name(node)
        if node in seen or not ("Softmax" in kind or "ScaledDotProduct" in kind):
            continue
        inside, boundary = _find_enclosed_region(node)
        seen |= inside
        kinds = {operation_name(other) for other in inside}
        # A softmax without a batched product is not attention. Projections through `F.linear`, as
        # in torchvision's Swin, leave no layer at which to cut.
        if ("Softmax" in kind and "Bmm" not in kinds) or kinds & {"Addmm", "Mm"}:
            continue
        members = members_losing_outputs(trace, boundary)
        called = [layer for layer in trace.calls if any(layer is member for member in members)]
        if not called or any(isinstance(member, nn.MultiheadAttention) for member in members):
            continue
        name = trace.name(trace.module2node[called[0]])
        try:
            layers = _guess_head_layers(trace, name, node, inside, boundary, num_heads or {})
            if num_heads is None:
                raise Unsupported(
                    "it is attention; pass `prune_num_heads=True` to drop whole heads"
                )
            yield CandidateGroup(name, members, layers)
        except Unsupported as reason:
            yield CandidateGroup(name, members, reason=str(reason))


def _find_enclosed_region(start: Node) -> tuple[set[Node], list[Any]]:
    """Return the region of the graph around `start` that is bounded by layers.

    Returns:
        The operations and norms connected to `start`, and Torch-Pruning's dependencies that lead
        from them to the layers and parameters at the region's boundary.
    """
    inside, pending = {start}, [start]
    boundary: dict[tuple[Node, Any], Any] = {}
    while pending:
        for dependency in pending.pop().dependencies:
            node = dependency.target
            # A norm of the queries or keys counts as part of the attention.
            if not operation_name(node) and not is_joint_norm(node.module):
                boundary.setdefault((node, dependency.handler), dependency)
            elif node not in inside:
                inside.add(node)
                pending.append(node)
    return inside, list(boundary.values())


def _guess_head_layers(
    trace: Trace,
    name: str,
    scores: Node,
    inside: set[Node],
    boundary: list[Any],
    given_counts: Mapping[nn.Module, int],
) -> list[HiddenLayer]:
    """Return the ways to read one attention block as a hidden layer whose neurons are heads.

    There are two if a fused projection could have either layout, and otherwise one. Blocks that
    share a table of position biases, as T5's do, form one layer and lose the same heads.

    Args:
        trace: The model's dependency graph.
        name: The name to give the hidden layer.
        scores: The node of the softmax or of the fused attention kernel.
        inside: The nodes between the block's projections.
        boundary: The dependencies that lead to the projections and tables around those nodes.
        given_counts: The head counts that the user gave, by module.

    Raises:
        Unsupported: If the heads cannot be cut.
    """
    order = list(trace.calls)
    tables = [d for d in boundary if isinstance(d.target.module, nn.Parameter | nn.Embedding)]
    boundary = [dependency for dependency in boundary if dependency not in tables]
    if unknown := [d.target for d in boundary if find_adapter(d.target.module) is None]:
        raise Unsupported(
            f"its heads are coupled to {trace.name(unknown[0])!r}, which cannot be cut"
        )
    if inner := [d.target for d in boundary if role_of(trace, d) is Role.CARRIER]:
        raise Unsupported(
            f"its heads pass through {trace.name(inner[0])!r}, such as a depthwise convolution, "
            "and not straight between its projections; `factorize=True` can still thin those"
        )
    boundary.sort(key=lambda dependency: order.index(dependency.target.module))
    producers = [d for d in boundary if role_of(trace, d) is Role.PRODUCER]
    consumers = [d for d in boundary if role_of(trace, d) is Role.CONSUMER]
    widths = {trace.get_in_channels(dependency.target) for dependency in consumers}
    shares_table = len(consumers) > 1 and bool(tables)
    if (
        len(widths) != 1
        or not producers
        or (len(consumers) > 1 and not shares_table)
        or any(operation_name(n) == "Output" for n in inside)
    ):
        raise Unsupported(
            "its heads do not go to one output projection and nowhere else; if the model returns "
            "its attention weights, turn that off while pruning"
        )
    names = [trace.name(dependency.target) for dependency in producers]
    inner_size = widths.pop()
    blocks = [common_ancestor(trace.model, names)]
    if shares_table:
        blocks = list({ancestors(trace.model, name)[-1]: None for name in names})
    count = _count_heads(
        blocks[0], [d.target.module for d in producers], inner_size, shape_of(scores), given_counts
    )
    sizes = {dependency: trace.get_out_channels(dependency.target) for dependency in producers}
    # A layer with one output for each head ends a network that computes such a table.
    tables += [d for d, size in sizes.items() if size == count < inner_size // count]
    sizes = {dependency: size for dependency, size in sizes.items() if dependency not in tables}
    kv_heads = _count_key_value_heads(list(sizes.values()), inner_size, count)
    if count < 2 or inner_size % count or (kv_heads and count % kv_heads):
        raise Unsupported(
            f"it cannot be divided into {count} heads, or has only one; check `num_heads`"
        )
    width, size = count // (kv_heads or 1), inner_size // count
    heads = torch.arange(count, device="cpu").view(-1, width).T
    index = (heads[..., None] * size + torch.arange(size, device="cpu")).flatten(1)
    attributes = tuple(
        (b, a) for b in blocks for a in _find_head_attributes(b, count, inner_size, kv_heads)
    )
    extra_ports = [
        *_find_table_and_norm_ports(
            trace, tables, inside, producers, {count: heads, inner_size: index}
        )
    ]

    def build_layer(interleaved: bool) -> HiddenLayer:
        """Return the hidden layer, with fused projections laid out head by head or not."""
        ports = []
        for dependency, total in sizes.items():
            parts = min(total // inner_size, 1) if kv_heads else total // inner_size
            for part in range(parts):
                by_head = (index // size * parts + part) * size + index % size
                channels = by_head if interleaved else index + part * inner_size
                ports.append(
                    Port(trace.name(dependency.target), Role.PRODUCER, dependency, channels, total)
                )
        ports += [
            Port(trace.name(d.target), Role.CONSUMER, d, index, inner_size) for d in consumers
        ]
        return HiddenLayer(
            name, (*ports, *extra_ports), width, kv_heads or 1, True, attributes=attributes
        )

    # A fused projection holds q, k and v one after the other, or head by head.
    if max(sizes.values()) > inner_size and not kv_heads:
        return [build_layer(interleaved=False), build_layer(interleaved=True)]
    return [build_layer(interleaved=False)]


def _count_key_value_heads(sizes: list[int], inner_size: int, count: int) -> int:
    """Return the number of key and value heads in grouped-query attention, or 0 in any other.

    Those heads are never cut, so the number of query groups stays too.

    Args:
        sizes: The output widths of the query, key and value projections, or of the one fused
            projection.
        inner_size: The total width of all query heads.
        count: The number of query heads.
    """
    key_size = (sizes[0] - inner_size) // 2 if len(sizes) == 1 else min(sizes)
    return key_size * count // inner_size if 0 < key_size < inner_size else 0


def _find_table_and_norm_ports(
    trace: Trace,
    tables: list[Any],
    inside: set[Node],
    producers: list[Any],
    indices: dict[int, Tensor],
) -> Iterator[Port]:
    """Yield a port for each bias table and norm that must be cut along with attention heads.

    These have an entry for each head, or for each channel of all heads. A port records which of a
    module's entries belong to each head.

    Args:
        trace: The model's dependency graph.
        tables: The dependencies that lead to tables of position biases.
        inside: The nodes between the projections, which include any norms.
        producers: The dependencies that lead to layers whose outputs enter the attention.
        indices: The port's index for each of the two sizes that a module may have: the number of
            heads, and their total width.
    """
    count, inner_size = min(indices), max(indices)
    for dependency in tables:
        if (size := trace.get_out_channels(dependency.target)) in indices:
            role = Role.PRODUCER if dependency in producers else Role.CARRIER
            yield Port(trace.name(dependency.target), role, dependency, indices[size], size)
    for node in sorted((n for n in inside if is_joint_norm(n.module)), key=trace.name):
        function, size = trace.get_pruner_of_module(node.module), trace.get_out_channels(node)
        by_head = size == count and any(p.dim() == 2 for p in node.module.parameters())
        if by_head or (size == inner_size == shape_of(node)[-1]):
            cut = tp.Dependency(
                function.prune_out_channels, function.prune_out_channels, node, node
            )
            yield Port(
                trace.name(node), Role.CARRIER, cut, indices[size], size, None if by_head else -1
            )


def _count_heads(
    block: nn.Module,
    producers: list[nn.Module],
    inner_size: int,
    scores_shape: tuple[int, ...],
    given_counts: Mapping[nn.Module, int],
) -> int:
    """Return the number of heads of the attention module `block`.

    A count that the user gave for the block or one of its input projections, `producers`, comes
    first. Then come the block's attributes, and last the shape of its attention scores.
    `inner_size` is the total width of all heads.

    Raises:
        Unsupported: If none of these gives the number.
    """
    stated = [given_counts[layer] for layer in (*producers, block) if layer in given_counts]
    attributes = integer_attributes(block)
    counts = [attributes[name] for name in _HEAD_COUNTS if name in attributes]
    counts += [inner_size // attributes[name] for name in _HEAD_SIZES if name in attributes]
    if len(scores_shape) == 4:  # The shape is samples × heads × queries × keys.
        counts.append(scores_shape[1])
    if not stated and not counts:
        raise Unsupported("its number of heads is unknown; pass num_heads={query_layer: count}")
    return max(stated) if stated else counts[0]


def _find_head_attributes(
    block: nn.Module, count: int, inner_size: int, kv_heads: int
) -> Iterator[str]:
    """Yield the names of an attention block's attributes that scale with its number of heads.

    `count` is the number of query heads and `inner_size` their total width. `kv_heads` is the
    number of key and value heads in grouped-query attention, and otherwise 0.
    """
    attributes = integer_attributes(block)
    if attributes.pop("num_key_value_groups", None) and kv_heads:
        yield "num_key_value_groups"
    if kv_heads:
        attributes.pop("num_key_value_heads", None)
    equal = [n for n, v in attributes.items() if v == count and not _NOT_A_HEAD_COUNT.search(n)]
    # A window or a stride may equal the count by chance, so names without "head" are a last resort.
    named = [name for name in equal if "head" in name]
    yield from named if named or attributes.keys() & _HEAD_SIZES else equal
    if hasattr(block, "qkv_proj") and hasattr(
        getattr(block, "config", None), "num_attention_heads"
    ):
        yield HEADS_IN_CONFIG
    yield from (name for name in _INNER_SIZES if attributes.get(name) == inner_size)
