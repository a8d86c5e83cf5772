"""Quantising ONNX files to int8 with ONNX Runtime's tools, and measuring what that gains."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tp_mtlasso.data.samples import take_first_batches
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ModelError, first_line
from tp_mtlasso.io.onnx.difference import Difference
from tp_mtlasso.io.onnx.export import export_onnx
from tp_mtlasso.io.onnx.initializers import read_graph
from tp_mtlasso.io.onnx.latency import onnx_latencies
from tp_mtlasso.io.onnx.runtime import Runtime
from tp_mtlasso.model.calling import inference_state
from tp_mtlasso.model.comparison.distance import Distance
from tp_mtlasso.utils.process import suppressing_warnings

# Static quantisation takes the range of each activation from this many samples.
_CALIBRATION_SAMPLES = 64


@dataclass(frozen=True)
class FileMeasurement:
    """The speed, size and accuracy of one ONNX file.

    Attributes:
        model: Which file it is: "dense", "dense int8", "slim" or "slim int8".
        milliseconds: The shortest time that one batch took.
        speedup: How many times as fast the file is as the dense float32 file.
        megabytes: The size on disk, including external data files.
        output_error: The output error against the dense torch model.
        signal_error: The signal error against the dense torch model.
    """

    model: str
    milliseconds: float
    speedup: float
    megabytes: float
    output_error: float
    signal_error: float


def quantize_and_compare(
    dense: nn.Module,
    slim: Path,
    example: Any,
    dynamic_shapes: Any,
    fitted: list[Any],
    held_out: list[Any],
) -> list[FileMeasurement]:
    """Write an int8 file beside `slim`, and measure the dense and slim files in both precisions.

    Args:
        dense: The dense model in float32. Its two files are temporary.
        slim: The slim model's float32 ONNX file.
        example: The batch with which the dense model is exported, and all files are timed.
        dynamic_shapes: The axes that may vary, as `export_onnx` takes them.
        fitted: Batches, of which the first few calibrate the ranges of the activations.
        held_out: The batches on which the errors are measured.

    Returns:
        The measurements of the dense, dense int8, slim and slim int8 files, in that order.
    """
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        dense_file = export_onnx(
            dense, example, scratch / "dense.onnx", dynamic_shapes=dynamic_shapes
        )
        feeds = [
            Signature(dense).inputs(batch)
            for batch in take_first_batches(fitted, _CALIBRATION_SAMPLES)
        ]
        files = {
            "dense": dense_file,
            "dense int8": quantize_onnx(dense_file, feeds, scratch),
            "slim": slim,
            "slim int8": quantize_onnx(slim, feeds, scratch),
        }
        times = onnx_latencies(list(files.values()), Signature(dense).inputs(example))
        measurements = []
        for (name, path), seconds in zip(files.items(), times, strict=True):
            distance = _measure_distance(path, dense, held_out)
            size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
            measurements.append(
                FileMeasurement(
                    model=name,
                    milliseconds=1e3 * seconds,
                    speedup=times[0] / seconds,
                    megabytes=size / 1e6,
                    output_error=distance.error,
                    signal_error=distance.signal_error,
                )
            )
        return measurements


def _measure_distance(path: Path, dense: nn.Module, batches: list[Any]) -> Distance:
    """Return how far an ONNX file's outputs are from the dense model's on `batches`."""
    runtime, signature = Runtime(path), Signature(dense)
    with inference_state(dense):
        difference = Difference(signature.run, batches[0])
        for batch in batches:
            inputs, expected = signature.inputs(batch), signature(batch)
            difference.add(runtime.run(inputs, expected), expected, batch)
    return difference.distance


class _CalibrationReader:
    """Batches in the form in which ONNX Runtime's static quantisation reads them."""

    def __init__(self, feeds: list[dict[str, Tensor]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        """Return the next batch as NumPy arrays by input name, or None after the last one."""
        if (feed := next(self._feeds, None)) is None:
            return None
        return {name: tensor.contiguous().numpy() for name, tensor in feed.items()}


def quantize_onnx(path: Path, feeds: list[dict[str, Tensor]], scratch: Path) -> Path:
    """Write an int8 version of an ONNX file beside it, as `NAME.int8.onnx`, and return its path.

    A graph that is mostly convolutions is quantised statically, since convolutions gain only from
    activation ranges that are fixed in advance. Any other is quantised dynamically, since
    transformers lose by fixed ranges.

    Args:
        path: The float32 file.
        feeds: Batches, as tensors by input name, that calibrate static quantisation.
        scratch: A folder for intermediate files.

    Raises:
        ModelError: ONNX Runtime cannot quantise the file.
    """
    from onnxruntime import quantization

    target = path.with_suffix(".int8.onnx")
    operators = [node.op_type for node in read_graph(path)]
    is_large = any(path.parent.glob(f"{path.name}.*.data"))
    options = {"per_channel": True, "reduce_range": True, "use_external_data_format": is_large}
    try:
        with suppressing_warnings():
            if operators.count("Conv") <= operators.count("MatMul") + operators.count("Gemm"):
                quantization.quantize_dynamic(path, target, ["MatMul", "Gather"], **options)
                return target
            folded = scratch / "folded.onnx"
            quantization.quant_pre_process(path, folded, skip_symbolic_shape=True)
            reader = _CalibrationReader(feeds)
            quantization.quantize_static(
                folded, target, reader, activation_type=quantization.QuantType.QUInt8, **options
            )
    except Exception as error:
        raise ModelError(
            f"ONNX Runtime cannot quantise this model ({first_line(error)}). Leave --int8 out."
        ) from error
    return target
