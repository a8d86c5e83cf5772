"""A model's time as a function of its widths, fitted to a few measurements of whole models.

Time goes to products, to moving activations, to each call and to what never changes. One rate for
each of these is fitted first, and then each layer's own, as far as the measurements call for it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from tp_mtlasso.reconstruction.student import Student
from tp_mtlasso.size.counts import Sizes
from tp_mtlasso.size.size import ITEM_FIELDS, Size, Widths
from tp_mtlasso.timing.clocks import Clock

_USUAL = np.array([0.7, 0.2, 0.05, 0.05])  # shares of the time, in the order above
_TRUST = 0.03  # in those, against one measurement
_LEAST_RATE = 0.05  # of the usual one
_MULTIPLES = (64, 32, 16, 8, 4, 2)


def fitted(sizes: Sizes, clock: Clock) -> Size:
    """The share of the dense model's time, from all that `clock` has measured."""
    shares, noise = clock.shares, clock.noise / clock.unevenness
    constant = replace(
        sizes.calls,
        amounts=np.ones(1),
        **{f: np.zeros_like(getattr(sizes.calls, f)[:1]) for f in ITEM_FIELDS[1:]},
    )
    parts = [sizes.macs, sizes.activations, sizes.calls, constant]
    parts = [replace(part, amounts=part.amounts / part.total) for part in parts]
    work = parts[0].joined(parts[1:])
    kinds = np.repeat(np.eye(len(parts)), [len(part.amounts) for part in parts], 0)
    items = np.array([work.items(np.array(widths)) for widths in (work.full, *shares)])
    times = np.array([1.0, *shares.values()])
    pooled, _ = nnls(
        np.vstack([items @ kinds, _TRUST * np.eye(len(parts))]), np.append(times, _TRUST * _USUAL)
    )
    rates = kinds @ np.maximum(pooled, _LEAST_RATE * _USUAL)
    # A Gaussian process, in which each item's rate is uncertain in proportion to its size.
    scaled = items * rates
    kernel = scaled @ scaled.T + noise**2 * np.eye(len(times))
    rates *= np.maximum(1 + scaled.T @ np.linalg.solve(kernel, times - scaled.sum(1)), _LEAST_RATE)
    return replace(work, amounts=work.amounts * rates)


def probes(student: Student, options: list[Widths], count: int) -> Iterator[Widths]:
    """About `count` shapes. Each halves, or removes, a stretch of layers of one kind."""
    kinds: dict[object, list[int]] = defaultdict(list)
    for i, layer in enumerate(student.choosable):
        if len(options[i]) > 1:
            kinds[type(layer), getattr(layer, "heads", False)].append(i)
    for members in kinds.values():
        for stretch in np.array_split(members, min(max(count // len(kinds), 1), len(members))):
            widths = np.array([own[0] for own in options])
            widths[stretch] = [options[i][len(options[i]) // 2] for i in stretch]
            yield widths


def multiple_of(clock: Clock, student: Student) -> int:
    """The least step in a width that saves its share of the time. Kernels work in such blocks."""
    if clock.multiple is not None:
        return clock.multiple
    for step in _MULTIPLES:
        wide = [i for i, x in enumerate(student.layers) if x.width >= 2 * step and x.unit == 1]
        if not (wide := [i for i in wide if not student.layers[i].heads]):
            continue
        times = []
        for width in (2 * step, 3 * step // 2, step):
            widths = student.sizes.macs.full.copy()
            widths[wide] = width
            times.append(clock.share(widths))
        if times[0] - times[1] < 0.2 * (times[0] - times[2]):
            return step
    return 1
