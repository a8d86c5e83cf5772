"""How to call the detectors whose usual outputs cannot be compared or cut as they are."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tp_mtlasso.model.libraries.torchvision import before_postprocessing, is_detector
from tp_mtlasso.model.libraries.ultralytics import before_suppression, is_yolo


def choose_forward_fn(model: nn.Module) -> Callable[[nn.Module, Any], Any] | None:
    """Return the `forward_fn` that `model` gets by default, which for most models is None."""
    if is_detector(model):
        return before_postprocessing
    return before_suppression if is_yolo(model) else None
