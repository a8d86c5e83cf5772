"""Support for ultralytics' YOLO models. That package is never imported: they are known by name."""

from typing import Any

from torch import Tensor, nn

from tp_mtlasso.utils.attributes import overriding_attributes
from tp_mtlasso.utils.trees import tensors


def find_yolo_head(model: nn.Module) -> Any | None:
    """Return the model's `Detect` head, or one derived from that, or None if it is no YOLO."""
    for module in model.modules():
        kinds = (
            (kind.__module__.partition(".")[0], kind.__name__) for kind in type(module).__mro__
        )
        if ("ultralytics", "Detect") in kinds:
            return module
    return None


def is_yolo(model: nn.Module) -> bool:
    """Return whether `model` is itself an ultralytics network that ends in a `Detect` head."""
    is_theirs = any(kind.__module__.startswith("ultralytics.") for kind in type(model).__mro__)
    return is_theirs and find_yolo_head(model) is not None


def before_suppression(model: nn.Module, batch: Any) -> Tensor | list[Tensor]:
    """Run a YOLO, and return its boxes and scores for every anchor, as its own export does.

    Its feature maps are left out, since no output is ever narrowed. Any masks' prototypes follow.
    So do the raw outputs of a second head, which would otherwise be cut without being refitted.
    """
    head: Any = find_yolo_head(model)
    has_both_heads = all(getattr(head, name, None) is not None for name in ("cv2", "one2one_cv2"))
    # An end-to-end head would keep only the best anchors, in an order that any change upsets.
    is_end_to_end = has_both_heads and head.end2end
    with overriding_attributes([(head, "end2end", False)] if is_end_to_end else []):
        decoded, raw = model(tensors(batch)[0])
    second = {n: y for n, y in raw["one2one"].items() if n != "feats"} if has_both_heads else {}
    outputs = tensors([decoded, second])
    return outputs[0] if len(outputs) == 1 else outputs
