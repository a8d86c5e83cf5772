"""Run an ONNX file in ONNX Runtime, with torch tensors as inputs and outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp_mtlasso.errors import FileError, first_line
from tp_mtlasso.utils.trees import named_tensors, shaped_like


@dataclass(frozen=True)
class InputSpec:
    """The name, dtype and shape of one input of an ONNX file.

    In `shape`, a dynamic axis has its name, or None, in place of a size.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int | str | None, ...]

    def accepts(self, tensor: Tensor) -> bool:
        """Return whether `tensor` can be fed to this input, at most after a change of precision."""
        sizes = zip(self.shape, tensor.shape, strict=False)
        return (
            tensor.is_floating_point() == self.dtype.is_floating_point
            and tensor.dim() == len(self.shape)
            and all(declared == actual for declared, actual in sizes if isinstance(declared, int))
        )

    def __str__(self) -> str:
        """Return a description such as `input: float32[batch, 3]`."""
        sizes = ", ".join(map(str, self.shape))
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}[{sizes}]"


class Runtime:
    """An ONNX Runtime session on the CPU, with the default optimisations of a deployment.

    Attributes:
        name: The name of the file, for messages.
        inputs: The file's inputs, in order.
    """

    def __init__(self, path: Path, threads: int | None = None) -> None:
        """Load the file, to run on `threads` threads, or by default on as many as torch uses.

        Raises:
            FileError: ONNX Runtime cannot load the file.
        """
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised, so they need not be logged too.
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
        self.inputs = [self._to_input_spec(node_arg) for node_arg in self._session.get_inputs()]

    def _to_input_spec(self, node_arg: Any) -> InputSpec:
        """Convert ONNX Runtime's description of an input to an `InputSpec` with a torch dtype."""
        kind = node_arg.type.removeprefix("tensor(").removesuffix(")")
        dtype = getattr(torch, kind, None)
        if not isinstance(dtype, torch.dtype):
            raise FileError(
                f"{self.name} takes {node_arg.name} as {node_arg.type}, which no torch model does. "
                "Check that it is the right file."
            )
        return InputSpec(node_arg.name, dtype, tuple(node_arg.shape))

    def order_inputs(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        """Return the tensors of `inputs` as a list, in the order in which the file takes them."""
        return [inputs[name] for name in _match_names([spec.name for spec in self.inputs], inputs)]

    def run(self, inputs: dict[str, Tensor], like: Any) -> Any:
        """Run the file on named `inputs`, and return its outputs in the same structure as `like`.

        `like` is the torch model's output for the same inputs. It also decides the devices of the
        results.

        Raises:
            FileError: The file fails to run, or its inputs or outputs do not match the model's.
        """
        given = self.order_inputs(inputs)
        if len(given) != len(self.inputs) or not all(map(InputSpec.accepts, self.inputs, given)):
            raise FileError(
                f"{self.name} takes ({', '.join(map(str, self.inputs))}), but the model ran on "
                f"({_describe_tensors(inputs)}). Check that it is this model's file; for sizes "
                "that vary, export it with `dynamic_shapes`."
            )
        actual, expected = self.execute(given), named_outputs(like)
        flat = [actual[name] for name in _match_names(list(expected), actual)]
        if [tensor.shape for tensor in flat] != [tensor.shape for tensor in expected.values()]:
            raise FileError(
                f"{self.name} returns ({_describe_tensors(actual)}) where the model returns "
                f"({_describe_tensors(expected)}). Check that it is this model's file, "
                "exported with the same `forward_fn`."
            )
        pairs = zip(flat, expected.values(), strict=True)
        return shaped_like(like, [result.to(template.device) for result, template in pairs])

    def execute(self, given: list[Tensor]) -> dict[str, Tensor]:
        """Run the file on tensors in the order of its inputs, and return its outputs by name.

        Each tensor is first moved to the CPU and converted to the dtype that the file declares.
        """
        names = [output.name for output in self._session.get_outputs()]
        try:
            feed = {
                spec.name: tensor.to("cpu", spec.dtype).contiguous().numpy()
                for spec, tensor in zip(self.inputs, given, strict=True)
            }
            arrays = self._session.run(names, feed)
            return dict(zip(names, map(torch.from_numpy, arrays), strict=True))
        except Exception as error:
            shapes = ", ".join(str(list(tensor.shape)) for tensor in given)
            raise FileError(
                f"ONNX Runtime cannot run {self.name} on inputs of shape {shapes} "
                f"({first_line(error)}). Export it with an example of that shape."
            ) from error


def _match_names(wanted: Sequence[str], offered: dict[str, Tensor]) -> Sequence[str]:
    """Return the keys of `offered` that correspond to the names in `wanted`, in that order.

    If a name is missing, as in a file from another exporter, all keys of `offered` are returned in
    their own order, so that position decides.
    """
    return wanted if set(wanted) <= set(offered) else list(offered)


def _describe_tensors(named: dict[str, Tensor]) -> str:
    """Return the name, dtype and shape of each tensor, as text for an error message."""
    return ", ".join(str(InputSpec(name, t.dtype, tuple(t.shape))) for name, t in named.items())


def named_outputs(output: Any) -> dict[str, Tensor]:
    """Return the tensors of a model's output by the names that they have in an ONNX file.

    A mapping keeps its keys, a lone tensor is `output`, and the items of a sequence are `output_0`,
    `output_1` and so on.
    """
    if isinstance(output, Tensor):
        return {"output": output}
    prefix = "output_" if isinstance(output, tuple | list) else ""
    return {prefix + name: tensor for name, tensor in named_tensors(output)}
