from .api.comparison import Comparison, compare
from .api.frontier import Frontier
from .api.importance import MultiTaskLassoImportance
from .api.pruner import MultiTaskLassoPruner
from .api.recover import recover
from .api.refit import refit
from .api.registration import register
from .compression.report.layers import LayerReport
from .compression.report.report import PruningReport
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
from .io.checkpoint.saving import load, save
from .io.onnx.export import export_onnx
from .io.onnx.latency import onnx_latencies
from .io.onnx.verify import Verification, verify_onnx
from .io.sources.folder import load_pretrained
from .model.cost import weight_decay_cost
from .model.pretrained import update_config
from .numerics.solvers.solve import Solution, solve
from .structure.balance.rebalancing import rebalance, variation_norm
from .structure.graph.adapters import Adapter, register_adapter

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
