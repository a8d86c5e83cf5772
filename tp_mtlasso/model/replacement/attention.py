"""A replacement for `nn.MultiheadAttention` whose heads can be removed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.model.replacement.unpacked import Unpacked, join_parameters, linear_from


class Attention(Unpacked):
    """`nn.MultiheadAttention` with separate linear layers for the query, key and value.

    The original requires `num_heads * head_dim == embed_dim`. Here the inner width is independent,
    so heads can be removed.
    """

    in_proj_bias = None  # This stops nn.TransformerEncoderLayer from using its fused kernel.

    def __init__(self, packed: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.head_dim = packed.num_heads, packed.head_dim
        self.batch_first, self.dropout = packed.batch_first, packed.dropout
        biases = [None] * 3 if packed.in_proj_bias is None else packed.in_proj_bias.chunk(3)
        parts = map(linear_from, packed.in_proj_weight.chunk(3), biases)
        self.in_proj_q, self.in_proj_k, self.in_proj_v = parts
        self.out_proj = packed.out_proj
        self.take_over(packed, ("in_proj_weight", "in_proj_bias"))

    @classmethod
    def can_replace(cls, module: nn.Module) -> bool:
        """Return whether `module` is a plain `nn.MultiheadAttention` that this class can replace.

        It must have one packed input projection, and neither `add_bias_kv` nor `add_zero_attn`.
        """
        if type(module) is not nn.MultiheadAttention:
            return False
        return (
            module.in_proj_weight is not None and module.bias_k is None and not module.add_zero_attn
        )

    def packed_weights(self) -> dict[str, Tensor] | None:
        """Return the concatenated `in_proj_weight` and any `in_proj_bias`, by name.

        The result is None unless all four projections still have their original square shape.
        """
        parts = self.in_proj_q, self.in_proj_k, self.in_proj_v
        sizes = {
            getattr(m, "weight", torch.empty(0, device="cpu")).shape
            for m in (*parts, self.out_proj)
        }
        if sizes != {(self.packed.embed_dim,) * 2}:
            return None
        names = ("weight", "bias") if self.in_proj_q.bias is not None else ("weight",)
        return {
            f"in_proj_{name}": join_parameters([getattr(m, name) for m in parts]) for name in names
        }

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # This is only a hint about `attn_mask`, so it is ignored.
    ) -> tuple[Tensor, Tensor | None]:
        """Return the attention's output and weights, as `nn.MultiheadAttention.forward` does."""
        time_first = query.dim() == 3 and not self.batch_first
        inputs = (x.transpose(0, 1) if time_first else x for x in (query, key, value))
        q, k, v = (
            project(x).unflatten(-1, (self.num_heads, self.head_dim)).transpose(-3, -2)
            for project, x in zip(
                (self.in_proj_q, self.in_proj_k, self.in_proj_v), inputs, strict=True
            )
        )
        mask = self._merge_masks(attn_mask, key_padding_mask, q)
        weights = None
        dropout = self.dropout if self.training else 0.0
        if need_weights:
            scores = q @ k.mT * self.head_dim**-0.5
            weights = F.dropout(
                (scores if mask is None else scores + mask).softmax(-1), dropout, self.training
            )
            mixed = weights @ v
            if average_attn_weights:
                weights = weights.mean(-3)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        output = self.out_proj(mixed.transpose(-3, -2).flatten(-2))
        return output.transpose(0, 1) if time_first else output, weights

    def _merge_masks(
        self, attn_mask: Tensor | None, key_padding_mask: Tensor | None, q: Tensor
    ) -> Any:
        """Return one additive mask for the attention scores, or None if neither mask is given.

        Args:
            attn_mask: The mask over pairs of a query and a key. True entries become -inf.
            key_padding_mask: The mask over each sample's keys. True entries become -inf.
            q: The queries, of shape ([batch,] heads, length, head_dim).
        """
        if attn_mask is not None and attn_mask.dim() == 3 == q.dim() - 1:
            attn_mask = attn_mask.unflatten(0, (-1, self.num_heads))
        masks = [
            attn_mask,
            None if key_padding_mask is None else key_padding_mask[..., None, None, :],
        ]
        additive = [
            m
            if m.is_floating_point()
            else torch.zeros_like(m, dtype=q.dtype).masked_fill(m, -torch.inf)
            for m in masks
            if m is not None
        ]
        return sum(additive[1:], additive[0]) if additive else None


def avoid_nested_tensors(model: nn.Module) -> None:
    """Turn nested tensors off in each `nn.TransformerEncoder` that contains an `Attention`.

    The encoder would otherwise pass nested tensors, which only torch's fused kernel supports.
    """
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor &= not any(isinstance(m, Attention) for m in module.modules())
