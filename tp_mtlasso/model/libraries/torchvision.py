"""Support for torchvision's detectors, whose final outputs vary in their number of boxes.

They are compared before the post-processing instead, where the shapes are fixed.
"""

from typing import Any

import torch
from torch import Tensor, nn

NOTE = (
    "A detector returns a varying number of boxes, so the errors are those of its heads' outputs "
    "before the post-processing, with a fixed grid of regions in place of any proposals."
)
# The fixed regions are the cells of these grids, each given by its cells along a side of the image.
_GRID_SIZES = (1, 2, 4, 7)
# The mask and keypoint heads get only this many regions: the full image and its four quarters.
_MASK_HEAD_REGIONS = 5


def is_detector(model: nn.Module) -> bool:
    """Return whether `model` is one of torchvision's detection models, or a subclass of one."""
    modules = (kind.__module__ for kind in type(model).__mro__)
    is_detection_class = any(
        module.startswith("torchvision.models.detection") for module in modules
    )
    return is_detection_class and hasattr(model, "transform") and hasattr(model, "backbone")


def before_postprocessing(model: Any, batch: Any) -> dict[str, Tensor]:
    """Run a torchvision detector on `batch`, and return its heads' raw outputs by name.

    The shapes do not depend on what is detected. A two-stage detector's region heads are run on a
    fixed grid of boxes instead of on its proposals.
    """
    images = batch["images"] if isinstance(batch, dict) else batch
    if isinstance(images, tuple) and (isinstance(images[0], list) or images[0].dim() == 4):
        # The tuple holds the call's one argument. It is not a list of images that became a tuple.
        images = images[0]
    images, _ = model.transform(list(images))
    maps = model.backbone(images.tensors)
    maps = {"0": maps} if isinstance(maps, Tensor) else maps
    if not hasattr(model, "rpn"):
        return dict(model.head(list(maps.values())))
    scores, offsets = (
        torch.cat([level.flatten(2) for level in levels], 2)
        for levels in model.rpn.head(list(maps.values()))
    )
    regions = _run_region_heads(model.roi_heads, maps, images)
    return {"objectness": scores, "proposal_regression": offsets, **regions}


def _run_region_heads(heads: Any, maps: dict[str, Tensor], images: Any) -> dict[str, Tensor]:
    """Run a two-stage detector's box, mask and keypoint heads on a fixed grid of regions.

    Args:
        heads: The detector's `roi_heads`.
        maps: The backbone's feature maps.
        images: The `ImageList` that the detector's transform returned.

    Returns:
        Each output by name, with the shape (images, regions, ...).
    """
    sizes = images.image_sizes
    boxes = [_grid_boxes(*size).to(images.tensors) for size in sizes]
    outputs = heads.box_predictor(heads.box_head(heads.box_roi_pool(maps, boxes, sizes)))
    by_name = dict(zip(("class_logits", "box_regression"), outputs, strict=True))
    for kind in ("mask", "keypoint"):
        pool, head, predictor = (
            getattr(heads, f"{kind}_{n}") for n in ("roi_pool", "head", "predictor")
        )
        if pool is not None:
            by_name[kind] = predictor(
                head(pool(maps, [b[:_MASK_HEAD_REGIONS] for b in boxes], sizes))
            )
    return {name: y.unflatten(0, (len(sizes), -1)) for name, y in by_name.items()}


def _grid_boxes(height: int, width: int) -> Tensor:
    """Return the cells of several regular grids over an image, as (x1, y1, x2, y2) in pixels."""
    cells = [
        (x / n, y / n, (x + 1) / n, (y + 1) / n)
        for n in _GRID_SIZES
        for x in range(n)
        for y in range(n)
    ]
    return torch.tensor(cells, device="cpu") * torch.tensor([width, height] * 2, device="cpu")
