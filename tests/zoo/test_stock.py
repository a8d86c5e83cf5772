"""The stock constructors at their full width and depth."""

import pytest
import torch

from examples.architectures import STOCK, examine, prunable_share
from tests.graph.toys import mlp, narrowed, prune, vectors
from tests.zoo.catalogue import as_if_trained
from tests.zoo.test_zoo import assert_deployable, assert_trainable


@pytest.mark.slow
@pytest.mark.parametrize(("build", "inputs"), STOCK.values(), ids=STOCK)
def test_a_stock_model_shrinks_trains_and_deploys(build, inputs, tmp_path):
    model = as_if_trained(build(), inputs(8))
    dense, report = prune(model, inputs, 8, pruning_ratio=0.25, max_cost_ratio=None)
    assert {layer.name for layer in report.layers} <= narrowed(dense, model)
    assert report.params_after < 0.95 * report.params_before
    assert_deployable(model, inputs, tmp_path / "slim.onnx")
    assert_trainable(model, inputs, narrowed(dense, model))


def test_the_prunable_share_is_all_but_the_last_bias_of_an_mlp():
    structure, _ = examine(model := mlp(), vectors(2))
    assert prunable_share(model, structure, heads=False) == pytest.approx(1 - 3 / 83)


def test_the_passes_needed_to_find_the_structure_do_not_grow_with_depth():
    def passes(depth):
        blocks = [mlp(inputs=3) for _ in range(depth)]
        return examine(torch.nn.Sequential(*blocks), torch.randn(4, 3))[1]

    assert passes(2) == passes(12) <= 10
