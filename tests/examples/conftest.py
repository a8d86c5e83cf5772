"""The examples are scripts that import their neighbours, so their folder goes on the path."""

import importlib
from pathlib import Path

import pytest
from matplotlib.image import imread


@pytest.fixture(scope="session")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        yield importlib.import_module


@pytest.fixture(scope="session")
def quick(example, tmp_path_factory):
    """Runs a script's quick setting, checks that it drew a figure, and returns its results."""

    def run(name):
        figure = tmp_path_factory.mktemp(name) / "figure.png"
        results = example(name).main(["--quick", "--figure", str(figure)])
        assert imread(figure).std() > 0
        return results

    return run


@pytest.fixture(scope="session")
def fashion(example):
    if not example("fashion_mnist").DEBIAN.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
