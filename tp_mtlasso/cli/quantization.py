"""Int8 files by ONNX Runtime's own tools, beside those in float32."""

import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

import tp_mtlasso as mtl
from tp_mtlasso.data.samples import leading
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import first_line
from tp_mtlasso.export.onnx.difference import Difference
from tp_mtlasso.export.onnx.initializers import read_graph
from tp_mtlasso.export.onnx.runtime import Runtime
from tp_mtlasso.model.calling import evaluating
from tp_mtlasso.utils.process import quietly
from tp_mtlasso.utils.tables import Table

_CALIBRATION_SAMPLES = 64


def side_by_side(
    dense: nn.Module, slim: Path, example: Any, shapes: Any, fitted: list[Any], held_out: list[Any]
) -> list[dict[str, Any]]:
    """Write an int8 file beside `slim`, and measure both against the dense model and its own."""
    with tempfile.TemporaryDirectory() as scratch:
        files = {
            "dense": mtl.export_onnx(
                dense, example, Path(scratch, "dense.onnx"), dynamic_shapes=shapes
            )
        }
        feeds = [Signature(dense).inputs(batch) for batch in leading(fitted, _CALIBRATION_SAMPLES)]
        files["dense int8"] = quantised(files["dense"], feeds, Path(scratch))
        files |= {"slim": slim, "slim int8": quantised(slim, feeds, Path(scratch))}
        times = mtl.onnx_latencies(list(files.values()), Signature(dense).inputs(example))
        return [
            {
                "model": name,
                "milliseconds": 1e3 * seconds,
                "speedup": times[0] / seconds,
                **_measured(path, dense, held_out),
            }
            for (name, path), seconds in zip(files.items(), times, strict=True)
        ]


def as_table(rows: list[dict[str, Any]]) -> str:
    columns = {
        "milliseconds": ".2f",
        "speedup": ".2f",
        "megabytes": ".1f",
        "output_error": ".3f",
        "signal_error": ".3f",
    }
    cells = [
        (row["model"], *(format(row[key], style) for key, style in columns.items())) for row in rows
    ]
    return Table(("model", *(key.replace("_", " ") for key in columns)), cells).text()


def _measured(path: Path, dense: nn.Module, batches: list[Any]) -> dict[str, float]:
    runtime, signature = Runtime(path), Signature(dense)
    with evaluating(dense):
        difference = Difference(signature.run, batches[0])
        for batch in batches:
            difference.add(
                runtime.run(signature.inputs(batch), expected := signature(batch)), expected, batch
            )
    size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
    distance = difference.distance
    return {
        "megabytes": size / 1e6,
        "output_error": distance.error,
        "signal_error": distance.signal_error,
    }


def quantised(path: Path, feeds: list[dict[str, Any]], scratch: Path) -> Path:
    """Convolutions gain only from ranges that are fixed ahead, and transformers lose by those."""
    from onnxruntime import quantization

    target, graph = path.with_suffix(".int8.onnx"), read_graph(path)
    kinds = [node.op_type for node in graph]
    large = any(path.parent.glob(f"{path.name}.*.data"))
    options = {"per_channel": True, "reduce_range": True, "use_external_data_format": large}
    try:
        with quietly():
            if kinds.count("Conv") <= kinds.count("MatMul") + kinds.count("Gemm"):
                quantization.quantize_dynamic(path, target, ["MatMul", "Gather"], **options)
                return target
            quantization.quant_pre_process(
                path, folded := scratch / "folded.onnx", skip_symbolic_shape=True
            )
            arrays = ({name: t.contiguous().numpy() for name, t in feed.items()} for feed in feeds)
            reader = SimpleNamespace(get_next=partial(next, arrays, None))
            quantization.quantize_static(
                folded, target, reader, activation_type=quantization.QuantType.QUInt8, **options
            )
    except Exception as error:
        raise mtl.ModelError(
            f"ONNX Runtime cannot quantise this model ({first_line(error)}). Leave --int8 out."
        ) from error
    return target
