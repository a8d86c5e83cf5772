"""Adapters, which present the weights and inputs of each layer type as matrices."""

from tp_mtlasso.structure.graph.adapters.base import Adapter, Conv1DAdapter
from tp_mtlasso.structure.graph.adapters.lookup import (
    adapter_of,
    find_adapter,
    forget_discoveries,
    pruning_functions,
    register_adapter,
)

__all__ = [
    "Adapter",
    "Conv1DAdapter",
    "adapter_of",
    "find_adapter",
    "forget_discoveries",
    "pruning_functions",
    "register_adapter",
]
