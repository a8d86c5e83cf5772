"""A model's time as a function of its widths, fitted to a few measurements of whole models.

Time goes to multiply-accumulates, to moving activations, to each call's overhead and to a constant.
One rate is fitted for each of these first, and then each layer's rate is adjusted as far as the
measurements require.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from tp_mtlasso.compression.reconstruction.student import Student
from tp_mtlasso.compression.timing.clocks import Clock
from tp_mtlasso.structure.counts import Sizes
from tp_mtlasso.structure.size import ITEM_FIELDS, Size, Widths

# These are the typical shares of the time for MACs, activations, calls and the constant.
_PRIOR_SHARES = np.array([0.7, 0.2, 0.05, 0.05])
_PRIOR_WEIGHT = 0.03  # The weight of the typical shares, relative to one measurement.
_MIN_RATE = 0.05  # No fitted rate falls below this share of its prior value.
_MULTIPLES = (64, 32, 16, 8, 4, 2)  # The kernel block sizes that are tested, largest first.


def fit_latency_model(sizes: Sizes, clock: Clock, uncut_share: float) -> Size:
    """Fit a latency model to all of the measurements of `clock`.

    The result maps a widths array to the predicted share of the dense model's time.
    `uncut_share` is that share at the full widths, which is 1 except with int8.
    """
    shares, noise = clock.shares, clock.noise / clock.unevenness
    constant = replace(
        sizes.calls,
        amounts=np.ones(1),
        **{f: np.zeros_like(getattr(sizes.calls, f)[:1]) for f in ITEM_FIELDS[1:]},
    )
    parts = [sizes.macs, sizes.activations, sizes.calls, constant]
    parts = [replace(part, amounts=part.amounts / part.total) for part in parts]
    work = parts[0].concatenate(parts[1:])
    kinds = np.repeat(np.eye(len(parts)), [len(part.amounts) for part in parts], 0)
    items = np.array([work.items(np.array(widths)) for widths in (work.full, *shares)])
    times = np.array([uncut_share, *shares.values()]) / uncut_share
    pooled, _ = nnls(
        np.vstack([items @ kinds, _PRIOR_WEIGHT * np.eye(len(parts))]),
        np.append(times, _PRIOR_WEIGHT * _PRIOR_SHARES),
    )
    rates = kinds @ np.maximum(pooled, _MIN_RATE * _PRIOR_SHARES)
    # This is a Gaussian process: each item's rate is uncertain in proportion to its size.
    scaled = items * rates
    kernel = scaled @ scaled.T + noise**2 * np.eye(len(times))
    rates *= np.maximum(1 + scaled.T @ np.linalg.solve(kernel, times - scaled.sum(1)), _MIN_RATE)
    return replace(work, amounts=work.amounts * rates * uncut_share)


def draw_probe_shapes(student: Student, options: list[Widths], count: int) -> Iterator[Widths]:
    """Yield about `count` widths arrays to time, from which each layer's cost can be fitted.

    Each halves, or removes, a run of consecutive layers of one kind, and leaves the rest widest.
    """
    kinds: dict[object, list[int]] = defaultdict(list)
    for i, layer in enumerate(student.choosable):
        if len(options[i]) > 1:
            kinds[type(layer), getattr(layer, "heads", False)].append(i)
    for members in kinds.values():
        for stretch in np.array_split(members, min(max(count // len(kinds), 1), len(members))):
            widths = np.array([choices[0] for choices in options])
            widths[stretch] = [options[i][len(options[i]) // 2] for i in stretch]
            yield widths


def find_width_step(clock: Clock, student: Student) -> int:
    """Return the number of channels that widths should be a multiple of in order to save time.

    Kernels work in blocks of channels. Unless the clock knows the block size, this finds by timing
    the largest step of which half saves almost nothing, or else returns 1.
    """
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
            times.append(clock.time_share(widths))
        if times[0] - times[1] < 0.2 * (times[0] - times[2]):
            return step
    return 1
