"""How near two samples must be to count as near-copies.

Distances are in units of the usual distance between two samples. No one threshold suits all data,
since independent points in two dimensions come very near each other by chance.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

Points = NDArray[np.floating]  # samples × coordinates

RESOLUTION = 1e-6  # of distances that are computed from inner products
BLOCK = 1 << 18  # distances that are computed at once

_QUERIES = 256
_RADII = 0.36 / 1.2 ** np.arange(71)[::-1]  # at which neighbours are counted, in rising order
_NEAR = 0.08  # two handwritten digits of 8 × 8 pixels come as near as 0.1
_MOTION_STEP = -5  # the radius of 0.17, within which a moving scene is still the same
_WIDE_GAP = 8  # steps of `_RADII`, a factor of four
_CHANCE_PAIRS = 1e-3  # that independent samples are expected to have within the radius
_FEWEST_SCENES = 16  # fewer loose clusters than this are taken for classes
_NOISE_DIMENSIONS = 8  # a loose cluster with fewer is a category of a table, and not noise
_FEWEST_PAIRS = 8  # to estimate anything from


@dataclass(frozen=True)
class Neighbourhoods:
    """The surroundings of a few hundred of the samples, the queries, among all of them."""

    count: int  # of all samples
    queries: Points
    neighbours: Points  # the mean number within each of `_RADII`
    to_nearest: Points  # from each query to its nearest neighbour
    to_near: Points  # to the farthest one within `_NEAR`, from the queries that have one
    to_moved: Points  # likewise within the radius of motion

    @classmethod
    def of(cls, points: Points) -> Neighbourhoods:
        count = len(points)
        queries = np.arange(0, count, count // _QUERIES + 1)
        pairs, to_nearest = np.zeros(len(_RADII), np.intp), []
        to_farthest: dict[float, list[Points]] = {_RADII[_MOTION_STEP]: [], _NEAR: []}
        for rows in np.array_split(queries, min(len(queries) * count // BLOCK + 1, len(queries))):
            squares = squared_distances(points[rows], points)
            squares[np.arange(len(rows)), rows] = np.inf
            bins = (_RADII**2).searchsorted(squares[squares < _RADII[-1] ** 2])
            pairs += np.bincount(bins, minlength=len(_RADII)).cumsum()
            to_nearest.append(points[squares.argmin(1)] - points[rows])
            for radius, found in to_farthest.items():
                squares[squares > radius**2] = 0
                has_neighbour = squares.max(1) > RESOLUTION**2
                found.append((points[squares.argmax(1)] - points[rows])[has_neighbour])
        to_moved, to_near = map(np.concatenate, to_farthest.values())
        neighbours = pairs / len(queries)
        return cls(
            count, points[queries], neighbours, np.concatenate(to_nearest), to_near, to_moved
        )

    def chance_radius(self) -> float:
        """Return a distance that independent samples hardly reach, in the data's dimension."""
        # The directions to neighbours show the dimension better than the whole cloud does, in
        # which the indicator columns of a table would count too.
        dimension = estimate_dimension(
            self.to_near if len(self.to_near) >= _FEWEST_PAIRS else self.queries
        )
        radius = float(min((2 * _CHANCE_PAIRS / self.count**2) ** (1 / dimension), _NEAR))
        inner, outer = self.neighbours[_RADII.searchsorted(radius) + np.array([0, 2])]
        is_tail = outer > 8 * max(inner, 1 / len(self.queries))  # of the ordinary distances
        return radius / 2 if is_tail else radius

    def cluster_radius(self) -> float:
        """Return the radius at which the number of neighbours last levels off, or zero."""
        neighbours = self.neighbours
        is_noise = estimate_dimension(self.to_nearest) >= _NOISE_DIMENSIONS
        for step in reversed(range(len(_RADII) - 1)):
            if _RADII[step] <= _NEAR:
                outer, plausible = step + _WIDE_GAP, neighbours[step] >= max(1 / 8, 32 / self.count)
            else:
                outer, plausible = step + 1, is_noise and self._has_scenes(step)
            if plausible and neighbours[step] >= 0.9 * neighbours[outer]:
                edge = int(neighbours.searchsorted(0.75 * neighbours[step]))
                return float(_RADII[min(step, edge + _WIDE_GAP // 2)])
        return 0.0

    def motion_radius(self) -> float:
        """Return the radius of motion if the samples lie along curves, as frames do, or zero.

        Along a curve the neighbours grow in number about as the radius does, although they lie in
        many directions. Those of independent samples grow as a high power of it.
        """
        inner, outer = self.neighbours[[_MOTION_STEP, _MOTION_STEP + 2]]
        if outer > 2 * inner or not self._has_scenes(_MOTION_STEP):
            return 0.0
        return (
            float(_RADII[_MOTION_STEP])
            if estimate_dimension(self.to_moved) >= _NOISE_DIMENSIONS
            else 0.0
        )

    def _has_scenes(self, step: int) -> bool:
        """Return whether most samples have neighbours within a radius, and none has very many."""
        is_common = np.median(np.linalg.norm(self.to_nearest, axis=1)) < _RADII[step]
        return bool(is_common and self.neighbours[step] <= self.count / _FEWEST_SCENES)


def squared_distances(some: Points, others: Points) -> Points:
    """Return a matrix with a row for each of `some`, and a column for each of `others`."""
    squares = some @ others.T
    squares *= -2
    squares += np.einsum("ij,ij->i", some, some)[:, None]
    squares += np.einsum("ij,ij->i", others, others)
    return np.asarray(squares)


def estimate_dimension(vectors: Points) -> float:
    """Estimate how many dimensions `vectors` span: in d of them the mean squared cosine is 1/d."""
    if len(vectors) < 2:
        return 1.0
    units = F.normalize(torch.from_numpy(vectors), eps=1e-300)
    cosines = (units @ units.T).fill_diagonal_(0).square().sum() / (len(units) * (len(units) - 1))
    return float((1 / cosines).clamp(1, vectors.shape[1]))
