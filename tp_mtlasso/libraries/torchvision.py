"""torchvision's detectors, up to their post-processing, after which the boxes vary in number."""

from typing import Any

import torch
from torch import Tensor, nn

NOTE = (
    "A detector returns a varying number of boxes, so the errors are those of its heads' outputs "
    "before the post-processing, with a fixed grid of regions in place of any proposals."
)
_GRIDS = (1, 2, 4, 7)  # regions along each side of an image
_MASKED_REGIONS = 5


def is_detector(model: nn.Module) -> bool:
    modules = (kind.__module__ for kind in type(model).__mro__)
    from_there = any(module.startswith("torchvision.models.detection") for module in modules)
    return from_there and hasattr(model, "transform") and hasattr(model, "backbone")


def before_postprocessing(model: Any, batch: Any) -> dict[str, Tensor]:
    images = batch["images"] if isinstance(batch, dict) else batch
    if isinstance(images, tuple) and (isinstance(images[0], list) or images[0].dim() == 4):
        images = images[0]  # the one argument, and not a list of images that became a tuple
    images, _ = model.transform(list(images))
    maps = model.backbone(images.tensors)
    maps = {"0": maps} if isinstance(maps, Tensor) else maps
    if not hasattr(model, "rpn"):
        return dict(model.head(list(maps.values())))
    scores, offsets = (
        torch.cat([level.flatten(2) for level in levels], 2)
        for levels in model.rpn.head(list(maps.values()))
    )
    regions = _regions(model.roi_heads, maps, images)
    return {"objectness": scores, "proposal_regression": offsets, **regions}


def _regions(heads: Any, maps: dict[str, Tensor], images: Any) -> dict[str, Tensor]:
    sizes, like = images.image_sizes, images.tensors
    boxes = [_grid(*size).to(like) for size in sizes]
    outputs = heads.box_predictor(heads.box_head(heads.box_roi_pool(maps, boxes, sizes)))
    found = dict(zip(("class_logits", "box_regression"), outputs, strict=True))
    for kind in ("mask", "keypoint"):
        pool, head, predictor = (
            getattr(heads, f"{kind}_{n}") for n in ("roi_pool", "head", "predictor")
        )
        if pool is not None:
            found[kind] = predictor(head(pool(maps, [b[:_MASKED_REGIONS] for b in boxes], sizes)))
    return {name: y.unflatten(0, (len(sizes), -1)) for name, y in found.items()}


def _grid(height: int, width: int) -> Tensor:
    cells = [
        (x / n, y / n, (x + 1) / n, (y + 1) / n) for n in _GRIDS for x in range(n) for y in range(n)
    ]
    return torch.tensor(cells, device="cpu") * torch.tensor([width, height] * 2, device="cpu")
