import os

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    """No test depends on what ran before it."""
    torch.manual_seed(0)
