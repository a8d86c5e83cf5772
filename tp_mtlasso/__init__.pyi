from .balance.rebalancing import rebalance, variation_norm
from .comparison import Comparison, compare
from .errors import (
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
from .export.checkpoint.saving import load, save
from .export.onnx.export import export_onnx
from .export.onnx.latency import onnx_latencies
from .export.onnx.verify import Verification, verify_onnx
from .export.pretrained import update_config
from .graph.adapters import Adapter, register_adapter
from .model.cost import weight_decay_cost
from .plugin.frontier import Frontier
from .plugin.importance import MultiTaskLassoImportance
from .plugin.pruner import MultiTaskLassoPruner
from .plugin.recover import recover
from .plugin.refit import refit
from .plugin.registration import register
from .report.layers import LayerReport
from .report.report import PruningReport
from .solvers.solve import Solution, solve
from .sources.folder import load_pretrained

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
    "load_pretrained",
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
