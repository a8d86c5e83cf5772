"""Finding near-copies among samples of real numbers, such as video frames and sensor rows."""

from collections.abc import Iterator

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.spatial.distance import pdist
from torch import Tensor

from tp_mtlasso.data.copies.neighbourhoods import (
    RESOLUTION,
    Neighbourhoods,
    Points,
    estimate_dimension,
    squared_distances,
)
from tp_mtlasso.data.copies.tuning import TUNING

Links = NDArray[np.intp]  # Each column of this 2 × pairs array indexes two near-copies.

NO_LINKS: Links = np.empty((2, 0), np.intp)


def make_sketches(values: Tensor) -> Points:
    """Reduce each sample in `values` to a row of at most 64 numbers, roughly keeping distances.

    Images become thumbnails first, so that noise and a shift by a pixel count for little. The
    values then get random signs and are summed into the columns.
    """
    values = values.detach().float()
    if values.dim() >= 4:
        values = values.movedim(-1, 1) if values.shape[-1] <= 4 < values.shape[1] else values
        if min(values.shape[-2:]) >= 2 * TUNING.thumbnail_side:
            values = F.adaptive_avg_pool2d(values.flatten(1, -3), TUNING.thumbnail_side)
    rows = np.nan_to_num(values.reshape(len(values), -1).numpy(), posinf=0, neginf=0)
    rows *= np.sign(np.random.default_rng(0).random(rows.shape[1], np.float32) - 0.5)
    if rows.shape[1] <= TUNING.sketch_width:
        return np.asarray(rows)
    rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % TUNING.sketch_width)))
    return np.asarray(rows.reshape(len(rows), -1, TUNING.sketch_width).sum(1))


def link_values(inputs: list[Points], order: NDArray[np.intp]) -> Links:
    """Return pairs of real-valued near-copies, as a 2 × pairs array of positions in `order`.

    Args:
        inputs: For each input tensor, its sketches as a samples × width matrix.
        order: A permutation of the samples. Each is linked to its first few near-copies in this
            order, but what counts as near does not depend on it.
    """
    return np.hstack([_link_by_distance(inputs, order), _link_by_pattern(inputs, order)])


def _link_by_distance(inputs: list[Points], order: NDArray[np.intp]) -> Links:
    """Return pairs of samples whose sketches are nearly equal, as positions in `order`."""
    points = np.hstack([_rescale(sketches) for sketches in inputs])
    deviations = points.std(0)
    points, deviations = points[:, deviations > 0], deviations[deviations > 0]
    if not points.size:
        return NO_LINKS
    if deviations.max() <= 4 * deviations.min():
        return _link_points(_rescale(points), order)
    # A table's largest unit would hide its other columns. But standardising also magnifies the
    # noise in columns that are otherwise constant, so both views are needed.
    views = [points / deviations]
    if np.square(deviations / deviations.max()).sum() >= TUNING.min_dominant_columns:
        views.append(points)
    return np.hstack([_link_points(_rescale(view), order) for view in views])


def _link_by_pattern(inputs: list[Points], order: NDArray[np.intp]) -> Links:
    """Return pairs of samples that differ only by a gain, as positions in `order`.

    A gain is a factor such as an image's brightness or a sound's volume. Only distinct clusters
    count here, since ordinary samples also come nearer once they are normalised.
    """
    patterns = [_remove_gain(sketches) for sketches in inputs]
    if all(pattern is sketches for pattern, sketches in zip(patterns, inputs, strict=True)):
        return NO_LINKS
    points = _rescale(np.hstack([_rescale(pattern) for pattern in patterns]))
    radius = Neighbourhoods.of(points).cluster_radius()
    return _link_within(points[order], np.full(len(points), radius))


def _remove_gain(sketches: Points) -> Points:
    """Scale each row to unit length, or return `sketches` itself if the lengths carry information.

    They do so in narrow or sparse rows, in a table that a few columns dominate, and in data that
    varies along only a few directions.
    """
    if np.median(np.count_nonzero(sketches, axis=1)) < TUNING.min_pattern_values:
        return sketches
    points = sketches.astype(np.float64)
    variances = points.var(0)
    if variances.sum() <= TUNING.min_dominant_columns * variances.max():
        return sketches
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), np.finfo(float).tiny)
    subset = points[:: len(points) // TUNING.leaf_size + 1]
    return (
        points
        if estimate_dimension(subset - subset.mean(0)) >= TUNING.min_pattern_dimensions
        else sketches
    )


def _rescale(points: Points) -> Points:
    """Centre `points` on their median, and scale them so that the usual pairwise distance is one.

    The usual distance is the upper quartile, which outliers do not affect.
    """
    subset = points[:: len(points) // TUNING.leaf_size + 1].astype(np.float64)
    distances = pdist(subset)
    distances = distances[distances > 0]
    usual = np.quantile(distances, 0.75) if len(distances) else 1.0
    return np.asarray((points - np.median(subset, 0)) / usual)


def _link_points(points: Points, order: NDArray[np.intp]) -> Links:
    """Choose a near-copy radius for the rescaled `points`, and return the pairs that lie within it.

    The result is a 2 × pairs array of positions in `order`.
    """
    neighbourhoods = Neighbourhoods.of(points)
    points = points[order]
    # Skewed data is crowded around its median, where a chance neighbour is that much nearer.
    crowding = np.minimum(2 * np.linalg.norm(points, axis=1), 1) ** 2
    radii = np.maximum(
        neighbourhoods.chance_radius() * crowding,
        max(neighbourhoods.cluster_radius(), neighbourhoods.motion_radius()),
    )
    return _link_within(points, radii)


def _link_within(points: Points, radii: Points) -> Links:
    """Return index pairs that link each point to the first few others within its radius."""
    if radii.max() < RESOLUTION:
        return NO_LINKS
    links = [NO_LINKS]
    for leaf in _split_into_leaves(points):
        step = max(TUNING.distances_per_block // len(leaf), 1)
        for rows in np.split(leaf, range(step, len(leaf), step)):
            near = squared_distances(points[rows], points[leaf]) < radii[rows, None] ** 2
            near[np.arange(len(rows)), leaf.searchsorted(rows)] = False
            if near.any():
                row, column = np.nonzero(near & (near.cumsum(1) <= TUNING.links_per_sample))
                links.append(np.stack([rows[row], leaf[column]]))
    return np.hstack(links)


def _split_into_leaves(points: Points) -> Iterator[NDArray[np.intp]]:
    """Yield sorted sets of indices, within each of which all points are to be compared.

    That is one set if the points are few, and otherwise the leaves of random projection trees.
    """
    if len(points) <= 2 * TUNING.trees * TUNING.leaf_size:
        yield np.arange(len(points))
        return
    random = np.random.default_rng(0)
    nodes = [np.arange(len(points))] * TUNING.trees
    while nodes:
        if len(node := nodes.pop()) <= TUNING.leaf_size:
            yield np.sort(node)
            continue
        first, second = points[random.choice(node, 2, replace=False)]
        cut = int(len(node) * random.uniform(0.3, 0.7))
        nodes += np.split(node[np.argpartition(points[node] @ (first - second), cut)], [cut])
