"""nn.MultiheadAttention with an inner width of its own, so that it can have fewer heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_mtlasso.replacement.unpacked import Unpacked, linear, packed_from


class Attention(Unpacked):
    in_proj_bias = None  # which keeps nn.TransformerEncoderLayer from its fused kernel

    def __init__(self, packed: nn.MultiheadAttention) -> None:
        super().__init__()
        self.num_heads, self.head_dim = packed.num_heads, packed.head_dim
        self.batch_first, self.dropout = packed.batch_first, packed.dropout
        biases = [None] * 3 if packed.in_proj_bias is None else packed.in_proj_bias.chunk(3)
        parts = map(linear, packed.in_proj_weight.chunk(3), biases)
        self.in_proj_q, self.in_proj_k, self.in_proj_v = parts
        self.out_proj = packed.out_proj
        self.keep(packed, ("in_proj_weight", "in_proj_bias"))

    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        if type(module) is not nn.MultiheadAttention:
            return False
        return (
            module.in_proj_weight is not None and module.bias_k is None and not module.add_zero_attn
        )

    def packed_weights(self) -> dict[str, Tensor] | None:
        parts = self.in_proj_q, self.in_proj_k, self.in_proj_v
        sizes = {
            getattr(m, "weight", torch.empty(0, device="cpu")).shape
            for m in (*parts, self.out_proj)
        }
        if sizes != {(self.packed.embed_dim,) * 2}:
            return None
        names = ("weight", "bias") if self.in_proj_q.bias is not None else ("weight",)
        return {f"in_proj_{name}": packed_from([getattr(m, name) for m in parts]) for name in names}

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,  # only a hint of what `attn_mask` is
    ) -> tuple[Tensor, Tensor | None]:
        time_first = query.dim() == 3 and not self.batch_first
        inputs = (x.transpose(0, 1) if time_first else x for x in (query, key, value))
        q, k, v = (
            project(x).unflatten(-1, (self.num_heads, self.head_dim)).transpose(-3, -2)
            for project, x in zip(
                (self.in_proj_q, self.in_proj_k, self.in_proj_v), inputs, strict=True
            )
        )
        mask, weights = self._mask(attn_mask, key_padding_mask, q), None
        dropout = self.dropout * self.training
        if need_weights:
            scores = q @ k.mT * self.head_dim**-0.5
            weights = F.dropout(
                (scores if mask is None else scores + mask).softmax(-1), dropout, self.training
            )
            mixed, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        output = self.out_proj(mixed.transpose(-3, -2).flatten(-2))
        return output.transpose(0, 1) if time_first else output, weights

    def _mask(self, pairs: Tensor | None, padding: Tensor | None, q: Tensor) -> Any:
        """What is added to the scores, if anything."""
        if pairs is not None and pairs.dim() == 3 == q.dim() - 1:
            pairs = pairs.unflatten(0, (-1, self.num_heads))
        masks = [pairs, None if padding is None else padding[..., None, None, :]]
        added = [
            m
            if m.is_floating_point()
            else torch.zeros_like(m, dtype=q.dtype).masked_fill(m, -torch.inf)
            for m in masks
            if m is not None
        ]
        return sum(added[1:], added[0]) if added else None


def avoid_nested_tensors(model: nn.Module) -> None:
    """nn.TransformerEncoder would hand them to attention that is not its own kernel."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor &= not any(isinstance(m, Attention) for m in module.modules())
