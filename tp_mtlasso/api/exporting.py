"""Writing the model that a pruner's step judged to an ONNX file."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tp_mtlasso.data.pieces import unwrap_stack
from tp_mtlasso.data.reading import Data
from tp_mtlasso.data.signature import Signature
from tp_mtlasso.errors import ArgumentError, ModelError
from tp_mtlasso.io.onnx.axes import DynamicShapes, propose_dynamic_shapes
from tp_mtlasso.io.onnx.export import export_onnx
from tp_mtlasso.io.onnx.int8.file import Int8File
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.state import is_learnt, named_state, tentatively
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.utils.files import PathLike
from tp_mtlasso.utils.fingerprint import fingerprint


@dataclass(frozen=True)
class JudgedFile:
    """A step's int8 file, with a checksum of the weights and norm statistics after the step."""

    file: Int8File
    checksum: int

    @classmethod
    def of(cls, file: Int8File) -> JudgedFile:
        """Record `file`, whose torch model must be in its final state."""
        state = named_state(file.signature.model)
        return cls(file, fingerprint((name, x) for name, x in state if is_learnt(name, x)))

    def write(self, path: PathLike, dynamic_shapes: DynamicShapes | None) -> Path:
        """Write the file, or raise `ArgumentError` if the torch model is no longer the same."""
        if self.of(self.file).checksum != self.checksum:
            raise ArgumentError(
                "The model's weights have changed since the step, so its int8 file is out of date. "
                "Make a new one, with a pruner that has `pruning_ratio=0` and `int8=True`."
            )
        return self.file.write(path, dynamic_shapes)


def export_in_float32(
    run: Runner, data: Data, path: PathLike, dynamic_shapes: DynamicShapes | None
) -> Path:
    """Export the runner's model in float32, by default with the dynamic axes that `data` needs."""
    export = partial(export_onnx, run.model, data.example, path, forward_fn=run.forward_fn)
    with tentatively(run.model), transaction(run.model):
        if dynamic_shapes is not None:
            return export(dynamic_shapes=dynamic_shapes)
        signature, batches = Signature(run.model, run.forward_fn), map(unwrap_stack, data.batches)
        *general, needed = propose_dynamic_shapes(signature, data.example, batches)
        for shapes in general:
            try:
                return export(dynamic_shapes=shapes)
            except ModelError:
                continue
        return export(dynamic_shapes=needed)
