import itertools

import numpy as np

from tp_mtlasso.compression.search.allocation import Path, cheapest_path, even_path
from tp_mtlasso.structure.size import Size

FULL = np.array([8, 6, 5])
ALLOWED = [np.arange(width, 0, -1) for width in FULL]


def test_the_cheapest_path_is_optimal_at_every_total_for_convex_losses():
    rng = np.random.default_rng(0)
    losses = [
        np.append(np.sort(rng.random(w) * 10 ** rng.random()).cumsum()[::-1], 0) for w in FULL
    ]

    def total(widths):
        return sum(loss[width] for loss, width in zip(losses, widths, strict=True))

    path = cheapest_path(ALLOWED, losses, Size.of_neurons(FULL))
    for widths in map(path.__getitem__, range(len(path))):
        rivals = (w for w in itertools.product(*ALLOWED) if sum(w) == widths.sum())
        assert total(widths) == min(map(total, rivals))


def test_the_even_path_passes_through_the_widths_of_every_ratio():
    path = even_path(ALLOWED, FULL)
    visited = {tuple(path[position]) for position in range(len(path))}
    for ratio in (0.1, 0.35, 0.55, 0.7):
        assert tuple((FULL * (1 - ratio)).astype(int)) in visited


def test_a_size_is_bilinear_in_the_widths_on_either_side():
    inputs, outputs = np.array([[0, 0], [1 / 8, 0]]), np.array([[1 / 8, 0], [0, 1 / 6]])
    size = Size.of_hidden_layers(np.array([3.0 * 8, 8.0 * 6]), inputs, outputs, FULL[:2])
    assert np.isclose(size(np.array([4, 5])), 3 * 4 + 4 * 5)
    assert np.allclose(size.slopes(np.array([4, 5])), [3 + 5, 4])


def test_the_room_that_a_large_move_leaves_is_given_back():
    path = Path([np.array([5, 4, 3, 2]), np.array([16, 8])], np.array([0, 0, 0, 1]))
    assert path[path.first_position(lambda widths: widths.sum() <= 12)].tolist() == [2, 8]
    assert path.widest_that_fits(lambda widths: widths.sum() <= 12).tolist() == [4, 8]
