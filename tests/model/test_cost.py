import pytest
from torch import nn

import tp_mtlasso as mtl


def twos():
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm((2, 3)), nn.BatchNorm1d(2), nn.Linear(3, 3))
    model[3].weight = model[0].weight
    for tensor in model.state_dict().values():
        tensor.fill_(2)
    return model


@pytest.mark.parametrize(
    ("decayed", "count"),
    [("all", 9 + 3 + 12 + 4 + 3), ("weights", 9), (lambda name, _: name.startswith("2."), 4)],
)
def test_each_decayed_parameter_counts_once_and_no_buffer_does(decayed, count):
    assert mtl.weight_decay_cost(twos(), decayed=decayed) == 4 * count


def test_half_precision_does_not_overflow():
    layer = nn.Linear(1024, 1024, bias=False).half()
    nn.init.constant_(layer.weight, 512)
    assert mtl.weight_decay_cost(layer) == 512**2 * 1024**2


def test_an_unknown_rule_is_refused():
    with pytest.raises(mtl.ArgumentError, match="`decayed` must"):
        mtl.weight_decay_cost(twos(), decayed="biases")
