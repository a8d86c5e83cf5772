"""The products and solves that go by strips, against torch's own."""

import pytest
import torch

from tp_mtlasso.utils import linalg

SIZES = [5, linalg.STRIP_ROWS + 1, 3 * linalg.STRIP_ROWS, 3 * linalg.STRIP_ROWS + 7]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("groups", [(), (2,)])
def test_the_gram_matrix_is_the_full_product(size, groups):
    matrix = torch.randn(*groups, 2 * linalg.STRIP_ROWS, size).double()
    torch.testing.assert_close(linalg.gram(matrix), matrix.mT @ matrix)


@pytest.mark.parametrize("size", SIZES)
def test_the_inverse_and_the_solve_undo_the_matrix(size):
    root, right = torch.randn(2 * size, size).double(), torch.randn(size, 3).double()
    matrix = root.T @ root
    factor = linalg.cholesky(matrix.clone())
    torch.testing.assert_close(linalg.cholesky_inverse(factor) @ matrix, torch.eye(size).double())
    torch.testing.assert_close(matrix @ linalg.cholesky_solve(factor, right), right)


def test_one_indefinite_group_leaves_no_factor():
    assert linalg.cholesky(torch.stack([torch.eye(3), -torch.eye(3)])) is None
