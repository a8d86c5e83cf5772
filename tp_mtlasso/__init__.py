"""One-shot structured pruning with the multi-task lasso: a plugin for Torch-Pruning."""

from tp_mtlasso.comparison import Comparison, compare
from tp_mtlasso.deploy.checkpoint import load, save
from tp_mtlasso.deploy.export import export_onnx
from tp_mtlasso.deploy.latency import onnx_latencies
from tp_mtlasso.deploy.pretrained import update_config
from tp_mtlasso.deploy.verify import Verification, verify_onnx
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
from tp_mtlasso.graph.adapters import Adapter, register_adapter
from tp_mtlasso.lasso.solve import Solution, solve
from tp_mtlasso.model.cost import weight_decay_cost
from tp_mtlasso.pruning.importance import MultiTaskLassoImportance
from tp_mtlasso.pruning.pruner import MultiTaskLassoPruner
from tp_mtlasso.pruning.refit import refit
from tp_mtlasso.pruning.report import LayerReport, PruningReport
from tp_mtlasso.rebalancing import rebalance, variation_norm
from tp_mtlasso.registration import register

__all__ = [
    "Adapter",
    "ArgumentError",
    "Comparison",
    "DataError",
    "FileError",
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
