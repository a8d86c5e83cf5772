"""Finding near-copies among samples of real numbers, such as video frames and sensor rows."""

from collections.abc import Iterator

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.spatial.distance import pdist
from torch import Tensor

from tp_mtlasso.data.copies.neighbourhoods import (
    BLOCK,
    RESOLUTION,
    Neighbourhoods,
    Points,
    estimate_dimension,
    squared_distances,
)

Links = NDArray[np.intp]  # 2 × pairs: the numbers of a sample and of a near-copy of it

NO_LINKS: Links = np.empty((2, 0), np.intp)

_SKETCH_WIDTH = 64
_THUMBNAIL_SIDE = 16
_FEWEST_COLUMNS = 4  # that must share a table's variance, for distances in its own units to count
_FEWEST_IN_PATTERN = 8  # nonzero values, for two proportional samples to be no coincidence
_FEWEST_DIRECTIONS = 3  # in which the patterns must vary, for their sizes to be a mere gain
_LEAF = 256
_TREES = 4
_LINKS_PER_SAMPLE = 4


def sketch(values: Tensor) -> Points:
    """Reduce each sample to at most 64 numbers, keeping the distances between samples roughly.

    Images become thumbnails first, so that noise and a shift by a pixel count for little.
    """
    values = values.detach().float()
    if values.dim() >= 4:
        values = values.movedim(-1, 1) if values.shape[-1] <= 4 < values.shape[1] else values
        if min(values.shape[-2:]) >= 2 * _THUMBNAIL_SIDE:
            values = F.adaptive_avg_pool2d(values.flatten(1, -3), _THUMBNAIL_SIDE)
    rows = np.nan_to_num(values.reshape(len(values), -1).numpy(), posinf=0, neginf=0)
    rows *= np.sign(np.random.default_rng(0).random(rows.shape[1], np.float32) - 0.5)
    if rows.shape[1] <= _SKETCH_WIDTH:
        return np.asarray(rows)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % _SKETCH_WIDTH)))
    return np.asarray(rows.reshape(len(rows), -1, _SKETCH_WIDTH).sum(1))


def link_values(inputs: list[Points], order: NDArray[np.intp]) -> Links:
    """Link each sample to its first few near-copies, all numbered by their places in `order`.

    `inputs` has the sketches of each tensor. What counts as near does not depend on `order`.
    """
    return np.hstack([_link_by_distance(inputs, order), _link_by_pattern(inputs, order)])


def _link_by_distance(inputs: list[Points], order: NDArray[np.intp]) -> Links:
    """Link the samples whose values are nearly equal."""
    points = np.hstack([_rescale(sketches) for sketches in inputs])
    spreads = points.std(0)
    points, spreads = points[:, spreads > 0], spreads[spreads > 0]
    if not points.size:
        return NO_LINKS
    if spreads.max() <= 4 * spreads.min():
        return _link_points(_rescale(points), order)
    # A table's largest unit would hide its other columns. But standardising also magnifies the
    # noise in columns that are otherwise constant, so both views are needed.
    views = [points / spreads]
    if np.square(spreads / spreads.max()).sum() >= _FEWEST_COLUMNS:
        views.append(points)
    return np.hstack([_link_points(_rescale(view), order) for view in views])


def _link_by_pattern(inputs: list[Points], order: NDArray[np.intp]) -> Links:
    """Link the samples that differ by a gain, such as an image's brightness or a sound's volume.

    Only distinct clusters count here, since ordinary samples come nearer once their size is gone.
    """
    patterns = [_remove_gain(sketches) for sketches in inputs]
    if all(pattern is sketches for pattern, sketches in zip(patterns, inputs, strict=True)):
        return NO_LINKS
    points = _rescale(np.hstack([_rescale(pattern) for pattern in patterns]))
    radius = Neighbourhoods.of(points).cluster_radius()
    return _link_within(points[order], np.full(len(points), radius))


def _remove_gain(sketches: Points) -> Points:
    """Scale each sample to unit length, or return `sketches` itself if the lengths are content.

    They are content in narrow or sparse rows, in a table that a few columns dominate, and in data
    that varies along only a few directions.
    """
    if np.median(np.count_nonzero(sketches, axis=1)) < _FEWEST_IN_PATTERN:
        return sketches
    points = sketches.astype(np.float64)
    variances = points.var(0)
    if variances.sum() <= _FEWEST_COLUMNS * variances.max():
        return sketches
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), np.finfo(float).tiny)
    subset = points[:: len(points) // _LEAF + 1]
    return points if estimate_dimension(subset - subset.mean(0)) >= _FEWEST_DIRECTIONS else sketches


def _rescale(points: Points) -> Points:
    """Centre the points and make their usual distance one, whatever their outliers are."""
    some = points[:: len(points) // _LEAF + 1].astype(np.float64)
    distances = pdist(some)
    distances = distances[distances > 0]
    usual = np.quantile(distances, 0.75) if len(distances) else 1.0
    return np.asarray((points - np.median(some, 0)) / usual)


def _link_points(points: Points, order: NDArray[np.intp]) -> Links:
    found = Neighbourhoods.of(points)
    points = points[order]
    # Skewed data is crowded around its median, where a chance neighbour is that much nearer.
    crowding = np.minimum(2 * np.linalg.norm(points, axis=1), 1) ** 2
    radii = np.maximum(
        found.chance_radius() * crowding, max(found.cluster_radius(), found.motion_radius())
    )
    return _link_within(points, radii)


def _link_within(points: Points, radii: Points) -> Links:
    """Link each point to the first few others that lie within its radius."""
    if radii.max() < RESOLUTION:
        return NO_LINKS
    links = [NO_LINKS]
    for leaf in _leaves(points):
        step = max(BLOCK // len(leaf), 1)
        for rows in np.split(leaf, range(step, len(leaf), step)):
            near = squared_distances(points[rows], points[leaf]) < radii[rows, None] ** 2
            near[np.arange(len(rows)), leaf.searchsorted(rows)] = False
            if near.any():
                own, other = np.nonzero(near & (near.cumsum(1) <= _LINKS_PER_SAMPLE))
                links.append(np.stack([rows[own], leaf[other]]))
    return np.hstack(links)


def _leaves(points: Points) -> Iterator[NDArray[np.intp]]:
    """Yield sets of samples to compare: all if they are few, or else the leaves of random trees."""
    if len(points) <= 2 * _TREES * _LEAF:
        yield np.arange(len(points))
        return
    random = np.random.default_rng(0)
    nodes = [np.arange(len(points))] * _TREES
    while nodes:
        if len(node := nodes.pop()) <= _LEAF:
            yield np.sort(node)
            continue
        first, second = points[random.choice(node, 2, replace=False)]
        cut = int(len(node) * random.uniform(0.3, 0.7))
        nodes += np.split(node[np.argpartition(points[node] @ (first - second), cut)], [cut])
