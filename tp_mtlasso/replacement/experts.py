"""A mixture's experts, stacked in 3-D parameters as transformers has them, as separate layers."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tp_mtlasso.replacement.unpacked import Unpacked, linear, packed_from

_STACKED = ("gate_up_proj", "down_proj")


def is_stack_of_experts(module: nn.Module) -> bool:
    stacked = any(parameter.dim() == 3 for parameter in module.parameters(recurse=False))
    return stacked and "Experts" in type(module).__name__


class Experts(Unpacked):
    multiple = 8  # a grouped product takes rows of 16 bytes

    def __init__(self, packed: Any) -> None:
        super().__init__()
        self.act_fn, self.separate = packed.act_fn, nn.ModuleList()
        for gate_up, down in zip(packed.gate_up_proj, packed.down_proj, strict=True):
            layers = map(linear, (*gate_up.chunk(2), down))
            self.separate.append(
                nn.ModuleDict(dict(zip(("gate", "up", "down"), layers, strict=True)))
            )
        self.keep(packed, _STACKED)

    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        shapes = {name: p.shape for name, p in module.named_parameters()}
        if tuple(shapes) != _STACKED or not hasattr(module, "act_fn"):
            return False
        *count, outputs, width = shapes["down_proj"]
        routed = len(inspect.signature(module.forward).parameters) == 3
        return routed and len(count) == 1 and shapes["gate_up_proj"] == (*count, 2 * width, outputs)

    def peers(self) -> list[nn.Module]:
        return [expert.get_submodule("gate") for expert in self.separate]

    def packed_weights(self) -> dict[str, Tensor] | None:
        weights = [list(expert.parameters()) for expert in self.separate]
        if len({tuple(weight.shape for weight in own) for own in weights}) > 1:
            return None
        gate_up = packed_from([packed_from(own[:2]) for own in weights], stack=True)
        return dict(
            zip(
                _STACKED,
                (gate_up, packed_from([own[2] for own in weights], stack=True)),
                strict=True,
            )
        )

    def packed_sizes(self) -> dict[str, int]:
        outputs, width = self.packed.down_proj.shape[1:]
        sizes = {"hidden_dim": outputs, "intermediate_dim": width}
        return {name: size for name, size in sizes.items() if hasattr(self.packed, name)}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states)
        for number, expert in enumerate(self.separate):
            tokens, places = torch.where(top_k_index == number)
            gate, up, down = expert.children()
            x = hidden_states[tokens]
            y = down(self.act_fn(gate(x)) * up(x)) * top_k_weights[tokens, places, None]
            total = total.index_add(0, tokens, y.to(total.dtype))
        return total
