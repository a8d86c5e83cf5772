"""One-shot structured pruning with the multi-task lasso: a plugin for Torch-Pruning."""

from tp_mtlasso.balance.rebalancing import rebalance, variation_norm
from tp_mtlasso.comparison import Comparison, compare
from tp_mtlasso.errors import (
    ArgumentError,
    DataError,
    FileError,
    InfeasibleError,
    MemoryLimitError,
    MissingPackageError,
    ModelError,
    MTLassoError,
    MTLassoWarning,
)
from tp_mtlasso.export.checkpoint.saving import load, save
from tp_mtlasso.export.onnx.export import export_onnx
from tp_mtlasso.export.onnx.latency import onnx_latencies
from tp_mtlasso.export.onnx.verify import Verification, verify_onnx
from tp_mtlasso.export.pretrained import update_config
from tp_mtlasso.graph.adapters import Adapter, register_adapter
from tp_mtlasso.model.cost import weight_decay_cost
from tp_mtlasso.plugin.frontier import Frontier
from tp_mtlasso.plugin.importance import MultiTaskLassoImportance
from tp_mtlasso.plugin.pruner import MultiTaskLassoPruner
from tp_mtlasso.plugin.recover import recover
from tp_mtlasso.plugin.refit import refit
from tp_mtlasso.plugin.registration import register
from tp_mtlasso.report.layers import LayerReport
from tp_mtlasso.report.report import PruningReport
from tp_mtlasso.solvers.solve import Solution, solve

__all__ = [
    "Adapter",
    "ArgumentError",
    "Comparison",
    "DataError",
    "FileError",
    "Frontier",
    "InfeasibleError",
    "LayerReport",
    "MTLassoError",
    "MTLassoWarning",
    "MemoryLimitError",
    "MissingPackageError",
    "ModelError",
    "MultiTaskLassoImportance",
    "MultiTaskLassoPruner",
    "PruningReport",
    "Solution",
    "Verification",
    "compare",
    "export_onnx",
    "load",
    "onnx_latencies",
    "rebalance",
    "recover",
    "refit",
    "register",
    "register_adapter",
    "save",
    "solve",
    "update_config",
    "variation_norm",
    "verify_onnx",
    "weight_decay_cost",
]
