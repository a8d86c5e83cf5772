import gc
import os

import pytest
import torch


def pytest_configure(config):
    """The workers share the cores, so they and their libraries get one thread each."""
    if config.getoption("numprocesses"):
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Spares each full garbage collection the millions of objects that the imports have made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    """No test depends on what ran before it."""
    torch.manual_seed(0)
