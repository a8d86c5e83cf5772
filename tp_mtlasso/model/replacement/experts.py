"""A replacement for transformers' stacked experts, with separate layers for each expert."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.model.replacement.unpacked import Unpacked, join_parameters, linear_from

_STACKED_NAMES = ("gate_up_proj", "down_proj")


def is_stack_of_experts(module: nn.Module) -> bool:
    """Return whether `module` has "Experts" in its class name and holds a 3-D parameter."""
    stacked = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    return stacked and "Experts" in type(module).__name__


class Experts(Unpacked):
    """The experts of a mixture, each with separate `gate`, `up` and `down` linear layers.

    This replaces a transformers module that stacks all experts in two 3-D parameters:
    `gate_up_proj` of shape (experts, 2 * width, hidden) and `down_proj` of shape (experts, hidden,
    width).
    """

    multiple = 8  # The grouped matrix product needs rows that are a multiple of 16 bytes.

    def __init__(self, packed: Any) -> None:
        super().__init__()
        self.act_fn = packed.act_fn
        self.separate = nn.ModuleList()
        for gate_up, down in zip(packed.gate_up_proj, packed.down_proj, strict=True):
            layers = map(linear_from, (*gate_up.chunk(2), down))
            self.separate.append(
                nn.ModuleDict(dict(zip(("gate", "up", "down"), layers, strict=True)))
            )
        self.take_over(packed, _STACKED_NAMES)

    @classmethod
    def can_replace(cls, module: nn.Module) -> bool:
        """Return whether `module` stacks gated experts in a layout that this class replaces."""
        shapes = {name: p.shape for name, p in module.named_parameters()}
        if tuple(shapes) != _STACKED_NAMES or not hasattr(module, "act_fn"):
            return False
        *count, outputs, width = shapes["down_proj"]
        takes_routing = len(inspect.signature(module.forward).parameters) == 3
        return (
            takes_routing
            and len(count) == 1
            and shapes["gate_up_proj"] == (*count, 2 * width, outputs)
        )

    def peers(self) -> list[nn.Module]:
        """Return every expert's gate layer. Their widths must be equal to stack them again."""
        return [expert.get_submodule("gate") for expert in self.separate]

    def packed_weights(self) -> dict[str, Tensor] | None:
        """Return the stacked `gate_up_proj` and `down_proj`, or None if expert shapes differ."""
        weights = [list(expert.parameters()) for expert in self.separate]
        if len({tuple(weight.shape for weight in expert) for expert in weights}) > 1:
            return None
        gate_up = join_parameters([join_parameters(expert[:2]) for expert in weights], stack=True)
        down = join_parameters([expert[2] for expert in weights], stack=True)
        return dict(zip(_STACKED_NAMES, (gate_up, down), strict=True))

    def packed_sizes(self) -> dict[str, int]:
        """Return new values for the size attributes of the stacked module, from its weights."""
        outputs, width = self.packed.down_proj.shape[1:]
        sizes = {"hidden_dim": outputs, "intermediate_dim": width}
        return {name: size for name, size in sizes.items() if hasattr(self.packed, name)}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return, for each token, the weighted sum of the outputs of the experts it is routed to.

        Args:
            hidden_states: The tokens, of shape (tokens, hidden).
            top_k_index: The experts chosen for each token, of shape (tokens, k).
            top_k_weights: The router's weight for each choice, of shape (tokens, k).
        """
        total = torch.zeros_like(hidden_states)
        for number, expert in enumerate(self.separate):
            tokens, ranks = torch.where(top_k_index == number)
            gate, up, down = expert.children()
            x = hidden_states[tokens]
            y = down(self.act_fn(gate(x)) * up(x)) * top_k_weights[tokens, ranks, None]
            total = total.index_add(0, tokens, y.to(total.dtype))
        return total
