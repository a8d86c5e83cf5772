"""Estimating how near two samples must be to count as near-copies.

Distances are in units of the usual distance between two samples. No one threshold suits all data,
since independent points in two dimensions come very near each other by chance.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from tp_mtlasso.data.copies.tuning import TUNING

Points = NDArray[np.floating]  # The shape is samples × coordinates.

RESOLUTION = 1e-6  # Distances that are computed from inner products are only this precise.

_RADII = 0.36 / 1.2 ** np.arange(71)[::-1]  # Neighbours are counted at these rising radii.


@dataclass(frozen=True)
class Neighbourhoods:
    """Statistics of the neighbours that a few hundred query samples have among all samples.

    Attributes:
        count: The number of all samples.
        queries: The coordinates of the query samples.
        neighbours: A query's mean number of neighbours within each of `_RADII`.
        to_nearest: The vector from each query to its nearest neighbour.
        to_near: The vector to the farthest neighbour within `TUNING.near_radius`, for each query
            that has one.
        to_moved: The same within the larger radius of motion.
    """

    count: int
    queries: Points
    neighbours: Points
    to_nearest: Points
    to_near: Points
    to_moved: Points

    @classmethod
    def of(cls, points: Points) -> Neighbourhoods:
        """Measure the neighbourhoods of evenly spaced queries among the rescaled `points`."""
        count = len(points)
        queries = np.arange(0, count, count // TUNING.queries + 1)
        pairs, to_nearest = np.zeros(len(_RADII), np.intp), []
        to_farthest: dict[float, list[Points]] = {
            _RADII[TUNING.motion_step]: [],
            TUNING.near_radius: [],
        }
        for rows in np.array_split(
            queries, min(len(queries) * count // TUNING.distances_per_block + 1, len(queries))
        ):
            squares = squared_distances(points[rows], points)
            squares[np.arange(len(rows)), rows] = np.inf
            bins = (_RADII**2).searchsorted(squares[squares < _RADII[-1] ** 2])
            pairs += np.bincount(bins, minlength=len(_RADII)).cumsum()
            to_nearest.append(points[squares.argmin(1)] - points[rows])
            for radius, offsets in to_farthest.items():
                squares[squares > radius**2] = 0
                has_neighbour = squares.max(1) > RESOLUTION**2
                offsets.append((points[squares.argmax(1)] - points[rows])[has_neighbour])
        to_moved, to_near = map(np.concatenate, to_farthest.values())
        neighbours = pairs / len(queries)
        return cls(
            count, points[queries], neighbours, np.concatenate(to_nearest), to_near, to_moved
        )

    def chance_radius(self) -> float:
        """Return a distance within which independent samples hardly ever lie of each other.

        It depends on the number of samples and on the data's estimated dimension.
        """
        # The directions to neighbours show the dimension better than the whole cloud does, in
        # which the indicator columns of a table would count too.
        dimension = estimate_dimension(
            self.to_near if len(self.to_near) >= TUNING.min_pairs else self.queries
        )
        radius = float(
            min((2 * TUNING.chance_pairs / self.count**2) ** (1 / dimension), TUNING.near_radius)
        )
        inner, outer = self.neighbours[_RADII.searchsorted(radius) + np.array([0, 2])]
        # A steep rise in the count means that the radius reaches the tail of ordinary distances.
        is_tail = outer > 8 * max(inner, 1 / len(self.queries))
        return radius / 2 if is_tail else radius

    def cluster_radius(self) -> float:
        """Return the radius of the clusters of copies in the data, or zero if there are none.

        It is the largest radius at which the number of neighbours levels off.
        """
        neighbours = self.neighbours
        is_noise = estimate_dimension(self.to_nearest) >= TUNING.noise_dimensions
        for step in reversed(range(len(_RADII) - 1)):
            if _RADII[step] <= TUNING.near_radius:
                outer, plausible = (
                    step + TUNING.wide_gap_steps,
                    neighbours[step] >= max(1 / 8, 32 / self.count),
                )
            else:
                outer, plausible = step + 1, is_noise and self._has_scenes(step)
            if plausible and neighbours[step] >= 0.9 * neighbours[outer]:
                edge = int(neighbours.searchsorted(0.75 * neighbours[step]))
                return float(_RADII[min(step, edge + TUNING.wide_gap_steps // 2)])
        return 0.0

    def motion_radius(self) -> float:
        """Return the radius of motion if the samples lie along curves, as frames do, or zero.

        Along a curve the neighbours grow in number about as the radius does, although they lie in
        many directions. Those of independent samples grow as a high power of it.
        """
        inner, outer = self.neighbours[[TUNING.motion_step, TUNING.motion_step + 2]]
        if outer > 2 * inner or not self._has_scenes(TUNING.motion_step):
            return 0.0
        return (
            float(_RADII[TUNING.motion_step])
            if estimate_dimension(self.to_moved) >= TUNING.noise_dimensions
            else 0.0
        )

    def _has_scenes(self, step: int) -> bool:
        """Return whether the samples form many small clusters at the radius `_RADII[step]`.

        That holds if most samples have a neighbour within the radius, yet on average only a small
        share of the data lies within it.
        """
        is_common = np.median(np.linalg.norm(self.to_nearest, axis=1)) < _RADII[step]
        return bool(is_common and self.neighbours[step] <= self.count / TUNING.min_scenes)


def squared_distances(points: Points, others: Points) -> Points:
    """Return the squared Euclidean distances between rows, as a `points` × `others` matrix."""
    squares = points @ others.T
    squares *= -2
    squares += np.einsum("ij,ij->i", points, points)[:, None]
    squares += np.einsum("ij,ij->i", others, others)
    return np.asarray(squares)


def estimate_dimension(vectors: Points) -> float:
    """Estimate how many dimensions the rows of `vectors` span, from the angles between them.

    In d dimensions, the mean squared cosine of two random directions is 1/d.
    """
    if len(vectors) < 2:
        return 1.0
    units = F.normalize(torch.from_numpy(vectors), eps=1e-300)
    cosines = (units @ units.T).fill_diagonal_(0).square().sum() / (len(units) * (len(units) - 1))
    return float((1 / cosines).clamp(1, vectors.shape[1]))
