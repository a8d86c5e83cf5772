"""What an engineer could do without this package: a library's int8, or Torch-Pruning's criteria."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
import torch_pruning as tp
from onnxruntime import quantization
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.flop_counter import FlopCounterMode

from examples.benchmarks.cases import Batch, Case
from tp_mtlasso.utils.trees import tensors

ROUND_TO = 16  # Int8 kernels work on this many channels at a time.
MAX_RATIO = 0.95  # Global ranking must leave something of every layer.
BISECTIONS = 7
SAMPLED_BATCHES = 8  # These give the gradients, the ranges of int8, and the choice of ranking.


def sample_batches(case: Case, count: int = SAMPLED_BATCHES) -> list[Batch]:
    """Return about `count` batches that are spread over the calibration data."""
    return case.calibration[:: max(len(case.calibration) // count, 1)]


class _Reader(quantization.CalibrationDataReader):
    """The calibration data, as ONNX Runtime's quantiser reads it."""

    def __init__(self, case: Case) -> None:
        self._feeds = _iterate_feeds(case)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def _iterate_feeds(case: Case) -> Iterator[dict[str, Any]]:
    """Yield the sampled batches as arrays."""
    return ({name: x.numpy() for name, x in batch.items()} for batch in sample_batches(case))


def _preprocess(source: Path, target: Path) -> Path:
    """Fold BatchNorms and constants, as ONNX Runtime's guide says to do before quantising.

    Its symbolic shape inference fails on MiniLM as torch exports it, and its optimizer for
    transformers made that file no faster, so neither is used.
    """
    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    return target


def can_overflow() -> bool:
    """Return whether this is an x86 processor without VNNI, whose int8 sums can overflow.

    Both quantisers' guides then advise weights of seven bits.
    """
    has = torch.cpu.get_capabilities().get
    return bool(has("avx2") and not (has("avx_vnni") or has("avx512_vnni")))


def quantize_with_onnx_runtime(case: Case, source: Path, target: Path) -> Path:
    """Write an int8 file as the guide advises: dynamic for a transformer, and static for a CNN."""
    prepared = _preprocess(source, target)
    options = {"per_channel": True, "reduce_range": can_overflow()}
    if case.heads:
        quantization.quantize_dynamic(prepared, target, **options)
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            prepared, target, _Reader(case), activation_type=unsigned, **options
        )
    return target


def quantize_with_nncf(case: Case, source: Path, target: Path) -> Path:
    """Write an int8 file with NNCF's post-training quantisation, in its mode for this model."""
    os.environ["NNCF_CI"] = "1"  # NNCF sends no telemetry if this is set.
    import nncf

    feeds = list(_iterate_feeds(case))
    fix = nncf.OverflowFix.ENABLE if can_overflow() else None
    quantized = nncf.quantize(
        onnx.load(_preprocess(source, target)),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if case.heads else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
    )
    onnx.save(quantized, target)
    return target


def measure_macs(model: nn.Module, case: Case) -> float:
    """Return the MACs of `model` on the case's example, as a share of the dense model's."""

    def count(model: nn.Module) -> int:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(**case.example)
        return counter.get_total_flops()

    return count(model) / count(case.model)


def prune_with_stock_criterion(case: Case, macs: float, *, taylor: bool) -> nn.Module:
    """Return a model with at most the share `macs`, and with fresh BatchNorm statistics.

    Channels are ranked within each layer, and then globally. The one with less error is returned.
    """
    if taylor:
        for batch in sample_batches(case):
            case.loss(case.model(**batch)).backward()
    models = []
    for is_global in (False, True):
        options = {"taylor": taylor, "is_global": is_global}
        models.append(cut(case, find_ratio(case, macs, **options), **options).model)
        refresh_batch_norms(models[-1], case)
    case.model.zero_grad()
    return min(models, key=lambda model: _measure_error(model, case))


def find_ratio(case: Case, macs: float, **options: bool) -> float:
    """Return the least ratio at which `cut` with these `options` leaves at most `macs`."""
    low, high = 0.0, MAX_RATIO
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        fits = measure_macs(cut(case, middle, **options).model, case) <= macs
        low, high = (low, middle) if fits else (middle, high)
    return high


def cut(
    case: Case, ratio: float, *, taylor: bool = False, is_global: bool = False
) -> tp.pruner.BasePruner:
    """Cut a copy of the dense model, and return Torch-Pruning's pruner, which holds that copy."""
    model, fixed, heads = copy.deepcopy((case.model, case.fixed_layers, case.heads))
    for copied, parameter in zip(model.parameters(), case.model.parameters(), strict=True):
        copied.grad = parameter.grad
    criteria = tp.importance
    pruner = tp.pruner.BasePruner(
        model,
        case.example,
        criteria.GroupTaylorImportance() if taylor else criteria.GroupMagnitudeImportance(),
        pruning_ratio=ratio,
        max_pruning_ratio=MAX_RATIO,
        global_pruning=is_global,
        isomorphic=is_global,
        ignored_layers=fixed,
        round_to=ROUND_TO,
        forward_fn=lambda model, batch: model(**batch),
        num_heads=heads,
        prune_num_heads=bool(heads),
        prune_head_dims=False,
        head_pruning_ratio=ratio,
    )
    pruner.step()
    model.zero_grad()
    return pruner


def refresh_batch_norms(model: nn.Module, case: Case) -> None:
    """Take the statistics of any BatchNorm afresh, on all of the calibration data."""
    update_bn((list(batch.values()) for batch in case.calibration), model)


@torch.no_grad()
def _measure_error(model: nn.Module, case: Case) -> float:
    """Return the squared difference between the first outputs of `model` and of the dense one."""
    pairs = ((model(**batch), case.model(**batch)) for batch in sample_batches(case))
    return sum(float((tensors(a)[0] - tensors(b)[0]).square().sum()) for a, b in pairs)
