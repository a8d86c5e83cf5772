import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    """No test depends on what ran before it."""
    torch.manual_seed(0)
