"""An ONNX file in ONNX Runtime, with tensors in and tensors out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.errors import FileError, first_line
from tp_mtlasso.utils.trees import named_tensors, shaped_like


@dataclass(frozen=True)
class Port:
    """One input of a file. A dynamic axis has a name, or None, in place of its size."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str | None, ...]

    def takes(self, tensor: Tensor) -> bool:
        """Whether `tensor` fits, at most after a change of precision."""
        sizes = zip(self.shape, tensor.shape, strict=False)
        return (
            tensor.is_floating_point() == self.dtype.is_floating_point
            and tensor.dim() == len(self.shape)
            and all(ours == theirs for ours, theirs in sizes if isinstance(ours, int))
        )

    def __str__(self) -> str:
        sizes = ", ".join(map(str, self.shape))
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}[{sizes}]"


class Runtime:
    """A session on the CPU, with the optimisations that a deployment has by default."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # what goes wrong is raised
        options.intra_op_num_threads = threads or torch.get_num_threads()
        self.name = path.name
        try:
            self._session = onnxruntime.InferenceSession(
                str(path), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:
            remedy = (
                "Its CPU kernels cover float32 best: export `model.float()`."
                if "NOT_IMPLEMENTED" in str(error) or "bfloat16" in str(error)
                else "If it is damaged, or its side file is missing, export it again."
            )
            raise FileError(
                f"ONNX Runtime cannot load {self.name} ({first_line(error)}). {remedy}"
            ) from error
        self.inputs = [self._port(found) for found in self._session.get_inputs()]

    def _port(self, found: Any) -> Port:
        kind = found.type.removeprefix("tensor(").removesuffix(")")
        dtype = getattr(torch, kind, None)
        if not isinstance(dtype, torch.dtype):
            raise FileError(
                f"{self.name} takes {found.name} as {found.type}, which no torch model does. "
                "Check that it is the right file."
            )
        return Port(found.name, dtype, tuple(found.shape))

    def ordered(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        """`inputs` in the order of the file's."""
        return [inputs[name] for name in _paired([port.name for port in self.inputs], inputs)]

    def run(self, inputs: dict[str, Tensor], like: Any) -> Any:
        """The file's outputs, in the structure of `like`, the model's for the same inputs."""
        given = self.ordered(inputs)
        if len(given) != len(self.inputs) or not all(map(Port.takes, self.inputs, given)):
            raise FileError(
                f"{self.name} takes ({', '.join(map(str, self.inputs))}), but the model ran on "
                f"({_described(inputs)}). Check that it is this model's file; for sizes that vary, "
                "export it with `dynamic_shapes`."
            )
        found, expected = self.execute(given), named_outputs(like)
        flat = [found[name] for name in _paired(list(expected), found)]
        if [tensor.shape for tensor in flat] != [tensor.shape for tensor in expected.values()]:
            raise FileError(
                f"{self.name} returns ({_described(found)}) where the model returns "
                f"({_described(expected)}). Check that it is this model's file, exported with the "
                "same `forward_fn`."
            )
        pairs = zip(flat, expected.values(), strict=True)
        return shaped_like(like, [ours.to(theirs.device) for ours, theirs in pairs])

    def execute(self, given: list[Tensor]) -> dict[str, Tensor]:
        names = [found.name for found in self._session.get_outputs()]
        try:
            feed = {
                port.name: tensor.to("cpu", port.dtype).contiguous().numpy()
                for port, tensor in zip(self.inputs, given, strict=True)
            }
            arrays = self._session.run(names, feed)
            return dict(zip(names, map(torch.from_numpy, arrays), strict=True))
        except Exception as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in given)
            raise FileError(
                f"ONNX Runtime cannot run {self.name} on inputs of shape {shapes} "
                f"({first_line(error)}). Export it with an example of that shape."
            ) from error


def _paired(wanted: Sequence[str], offered: dict[str, Tensor]) -> Sequence[str]:
    """Pair by name; a file from another exporter has other names, and then position decides."""
    return wanted if set(wanted) <= set(offered) else list(offered)


def _described(named: dict[str, Tensor]) -> str:
    return ", ".join(str(Port(name, t.dtype, tuple(t.shape))) for name, t in named.items())


def named_outputs(output: Any) -> dict[str, Tensor]:
    """The output's tensors, named after its keys, or `output`, `output_0`, `output_1`, …"""
    if isinstance(output, Tensor):
        return {"output": output}
    prefix = "output_" if isinstance(output, tuple | list) else ""
    return {prefix + name: tensor for name, tensor in named_tensors(output)}
