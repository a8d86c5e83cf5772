"""An ONNX graph that can be called like the torch model that it came from."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError
from tp_mtlasso.io.onnx.runtime import Runtime
from tp_mtlasso.model.calling import device_of, inference_state
from tp_mtlasso.utils.trees import named_tensors, shaped_like


class OnnxModule(nn.Module):
    """A module that runs an ONNX graph on the CPU, with the arguments and results of its model.

    If the model is called through a `forward_fn`, this module takes a batch and returns what that
    function does.

    Args:
        runtime: A session of the exported model.
        signature: The torch model, and how it is called.
        example: A batch, which shows the names of the inputs and the structure of the output.
    """

    def __init__(self, runtime: Runtime, signature: Signature, example: Any) -> None:
        super().__init__()
        self._runtime, self._signature = runtime, signature
        self._names = list(signature.inputs(example))
        with inference_state(signature.model):
            self._example_output = signature(example)
        # Evaluation loops often ask a model for its configuration, or for a parameter's device.
        self.config = getattr(signature.model, "config", None)
        self.anchor = nn.Parameter(torch.zeros(0, device=device_of(signature.model)), False)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the graph. Arguments that are not tensors are ignored, since it has fixed those."""
        positional = args[0] if self._signature.forward_fn and len(args) == 1 else args
        return self._run_named(self._signature.inputs(positional) | dict(named_tensors(kwargs)))

    def run_batch(self, batch: Any) -> Any:
        """Run the graph on a batch in the form of the example."""
        return self._run_named(self._signature.inputs(batch))

    def _run_named(self, inputs: dict[str, torch.Tensor]) -> Any:
        """Run the graph on tensors by name, or raise `ArgumentError` unless it takes just those."""
        if inputs.keys() != set(self._names):
            raise ArgumentError(
                f"The ONNX file takes {self._names}, as `example_inputs` has them, but it was "
                f"called with {list(inputs)}. Call it with just those inputs."
            )
        outputs = self._runtime.execute([inputs[name] for name in self._names]).values()
        return shaped_like(self._example_output, [y.to(self.anchor.device) for y in outputs])
