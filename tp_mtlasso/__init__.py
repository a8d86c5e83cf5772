"""One-shot structured pruning with the multi-task lasso: a plugin for Torch-Pruning."""

from tp_mtlasso.deploy.export import export_onnx
from tp_mtlasso.deploy.verify import Verification, verify_onnx
from tp_mtlasso.errors import (
    ArgumentError,
    DataError,
    FileError,
    InfeasibleError,
    MemoryLimitError,
    ModelError,
    MTLassoError,
    MTLassoWarning,
)
from tp_mtlasso.graph.adapters import Adapter, register_adapter
from tp_mtlasso.lasso.solve import Solution, solve
from tp_mtlasso.model.cost import weight_decay_cost
from tp_mtlasso.pruning.pruner import MultiTaskLassoPruner
from tp_mtlasso.pruning.report import LayerReport, PruningReport
from tp_mtlasso.rebalancing import rebalance, variation_norm

__all__ = [
    "Adapter",
    "ArgumentError",
    "DataError",
    "FileError",
    "InfeasibleError",
    "LayerReport",
    "MTLassoError",
    "MTLassoWarning",
    "MemoryLimitError",
    "ModelError",
    "MultiTaskLassoPruner",
    "PruningReport",
    "Solution",
    "Verification",
    "export_onnx",
    "rebalance",
    "register_adapter",
    "solve",
    "variation_norm",
    "verify_onnx",
    "weight_decay_cost",
]
