import functools
import gc
import os

import pytest
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry


def pytest_configure(config):
    """The workers share the cores, so they and their libraries get one thread each."""
    if config.getoption("numprocesses"):
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Spares each full garbage collection the millions of objects that the imports have made."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _one_table_of_onnx_operators():
    """Each export would otherwise spend most of a second on building the same table again."""
    with pytest.MonkeyPatch.context() as patch:
        build = functools.cache(ONNXRegistry.from_torchlib)
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(build))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """No test depends on what ran before it."""
    torch.manual_seed(0)
