"""Results that would be wrong, or less than was asked for, without a word."""

import copy

import pytest
import torch
import torch_pruning as tp
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, mlp, prune, same_state, trained_mlp, widths


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.classes, self.boxes = mlp(6, 24, 8), mlp(8, 12, 2), mlp(8, 12, 4)
        with torch.no_grad():  # the classes read one feature, and the boxes all eight
            self.classes[0].weight[:, 1:] = 0

    def forward(self, x):
        features = self.trunk(x)
        return {"logits": self.classes(features), "boxes": self.boxes(features)}


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second = nn.Linear(6, 12), nn.Linear(12, 3), nn.Linear(12, 2)

    def forward(self, x, second=False):
        return (self.second if second else self.first)(self.trunk(x).relu())


def test_outputs_beside_the_logits_are_not_given_up_in_silence():
    with pytest.warns(mtl.MTLassoWarning, match="logits alone, and boxes moved"):
        slim, report = prune(Detector().eval(), torch.randn(600, 6), tolerance=0.01)
    assert slim.boxes[0].out_features == 12
    assert report.verdict.grade == "damaged" and "of its own variation" in str(report)
    assert "does not affect the logits" in report.skipped["boxes.0"]


def test_a_file_with_wrong_boxes_fails(tmp_path):
    model, x = Detector().eval(), torch.randn(20, 6)
    mtl.export_onnx(model, x[:2], tmp_path / "m.onnx")
    assert mtl.verify_onnx(tmp_path / "m.onnx", model, x, tolerance=1e-4, cost="same")
    with torch.no_grad():
        model.boxes[2].weight.neg_()
    result = mtl.verify_onnx(tmp_path / "m.onnx", model, x, tolerance=1e-4, cost="same")
    assert "beside the logits" in "".join(result.reasons)


def test_a_head_that_never_ran_is_named():
    x = torch.randn(400, 6)
    with pytest.warns(mtl.MTLassoWarning, match="second did not run"):
        mtl.rebalance(TwoHeads(), x)
    with pytest.warns(mtl.MTLassoWarning, match="second did not run"):
        prune(TwoHeads(), x, pruning_ratio=0.5)
    slim, _ = prune(TwoHeads(), x, pruning_ratio=0.5, forward_fn=lambda m, x: (m(x), m(x, True)))
    assert slim.second.in_features == 6


@pytest.mark.parametrize("samples", [8, 32])
def test_little_data_is_pointed_out_at_the_default_tolerance(samples):
    with pytest.warns(mtl.MTLassoWarning, match="More calibration data"):
        prune(trained_mlp(), digits()[0][:samples])


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"round_to": 64}, "no narrower width for 0"),
        ({"prune_num_heads": True, "head_pruning_ratio": 0.5}, "none can be pruned"),
    ],
)
def test_a_request_that_comes_to_nothing_is_pointed_out(keywords, words):
    with pytest.warns(mtl.MTLassoWarning, match=words):
        prune(mlp(6, 24, 3), torch.randn(400, 6), pruning_ratio=0.5, **keywords)


@pytest.mark.parametrize(
    "keywords",
    [
        {"error_fn": lambda a, b: torch.cosine_similarity(a, b).mean(), "pruning_ratio": 0.5},
        {"error_fn": lambda a, b: torch.cosine_similarity(a, b).mean() - 1, "pruning_ratio": 0.9},
        {"iterative_pruning_ratio_scheduler": lambda ratio, steps: [0, 2]},
        {"exact": True, "selection": "greedy"},
        {"selection": "greedy", "solver": "cvxpy"},
        {"prune_num_heads": "no"},
        {"customized_pruners": {nn.Linear: 1}},
        {"unwrapped_parameters": [1]},
    ],
)
def test_a_keyword_that_would_mislead_raises(keywords):
    with pytest.raises(mtl.ArgumentError):
        prune(mlp(6, 24, 3), torch.randn(200, 6), **keywords)


def test_a_global_ratio_counts_channels_where_neurons_have_several():
    convolutions = [nn.Conv1d(3, 16, 1), nn.Conv1d(16, 16, 1, groups=4), nn.Conv1d(16, 32, 1)]
    dense = nn.Sequential(*(m for c in convolutions for m in (c, nn.ReLU())), nn.Conv1d(32, 2, 1))
    slim, _ = prune(dense, torch.randn(100, 3, 8), pruning_ratio=0.5, global_pruning=True)
    assert 29 <= sum(widths(slim)) <= 32


@pytest.fixture
def pruner():
    x = digits()[0][:400]
    return mtl.MultiTaskLassoPruner(trained_mlp(), x[:2], calibration=x, pruning_ratio=0.5)


def test_training_inside_an_interactive_step_is_not_thrown_away(pruner):
    with pytest.warns(mtl.MTLassoWarning, match="not refitted"):
        for group in pruner.step(interactive=True):
            group.prune()
            pruner.model[4].bias.data += 1
            tuned = copy.deepcopy(pruner.model)
    assert same_state(pruner.model, tuned)
    assert [name for name, _, _ in pruner.pruning_history()] == ["0", "2"]


def test_a_group_cannot_be_cut_once_its_step_is_over(pruner):
    groups = list(pruner.step(interactive=True))
    with pytest.raises(mtl.ArgumentError, match="inside the loop"):
        groups[0].prune()
    assert widths(pruner.model) == [96, 64]


def test_the_inherited_interface_works_or_says_what_to_use(pruner):
    for group in pruner.step(interactive=True):
        assert len(tp.importance.GroupMagnitudeImportance()(group)) == len(group[0].idxs)
    assert pruner.get_target_pruning_ratio(pruner.model[0]) == pruner.pruning_ratio == 0.5
    with pytest.raises(AttributeError):
        pruner.pruning_ratio = 0.1
    with pytest.raises(mtl.ArgumentError, match="pruning_ratio_dict"):
        pruner.manual_prune_width(pruner.model[0], tp.prune_linear_out_channels, [0])


def test_verify_reads_both_halves_of_a_split(tmp_path):
    model, x = mlp(6, 8, 3), torch.randn(20, 6)
    mtl.export_onnx(model, x[:2], tmp_path / "m.onnx")
    other = copy.deepcopy(model)
    other[0].weight.data[:, 0] *= -1
    x[:10, 0] = 0  # the first half cannot tell the two apart
    assert not mtl.verify_onnx(tmp_path / "m.onnx", other, x.split(10), tolerance=1e-4)
