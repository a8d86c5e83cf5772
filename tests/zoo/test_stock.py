"""The stock constructors at their full width and depth."""

import pytest
import torch

from examples.architectures import STOCK, reach
from tests.structure.graph.toys import mlp, narrowed, prune, vectors
from tests.zoo.catalogue import as_if_trained
from tests.zoo.test_zoo import assert_deployable, assert_trainable
from tp_mtlasso.model.calling import Runner
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.structure.graph.structure import Scope, find_structure

# The others have tests of their own, for what is particular to each.
EXPORTED = dict(list(STOCK.items())[: list(STOCK).index("timm/ghostnet_100")])


@pytest.mark.slow
@pytest.mark.parametrize(("build", "inputs"), EXPORTED.values(), ids=EXPORTED)
def test_a_stock_model_shrinks_trains_and_deploys(build, inputs, tmp_path):
    model = as_if_trained(build(), inputs(8))
    dense, report = prune(model, inputs, 8, pruning_ratio=0.25, max_cost_ratio=None)
    assert {layer.name for layer in report.layers} <= narrowed(dense, model)
    assert report.params_after < 0.95 * report.params_before
    assert_deployable(model, inputs, tmp_path / "slim.onnx")
    assert_trainable(model, inputs, narrowed(dense, model))


def test_the_share_in_reach_leaves_out_a_layer_between_two_fixed_widths():
    model = torch.nn.Sequential(mlp(), torch.nn.Softmax(1), torch.nn.Linear(3, 6))
    assert reach(model, vectors(2)).reachable == pytest.approx(72 / 90)


def test_the_passes_needed_to_find_the_structure_do_not_grow_with_depth():
    def passes(depth):
        model, calls, x = (
            torch.nn.Sequential(*(mlp(inputs=3) for _ in range(depth))),
            [],
            torch.randn(4, 3),
        )
        model.register_forward_pre_hook(lambda *_: calls.append(None))
        with transaction(model):
            find_structure(Runner(model), x, x, Scope(num_heads={}))
        return len(calls)

    assert passes(2) == passes(12) <= 10
