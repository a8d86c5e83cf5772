import copy
import dataclasses
import math
from collections import UserDict

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.io.onnx.models import Tagger, convnet, edited, images, tokens
from tp_mtlasso.errors import ArgumentError, DataError, FileError
from tp_mtlasso.io.onnx.verify import verify_onnx

X, LABELS = images(10), torch.arange(10)


def squares(parameters):
    return sum(float(p.detach().double().square().sum()) for p in parameters)


def first_set_to(value):
    def change(array):
        array.flat[0] = value
        return array

    return change


@pytest.fixture
def dense():
    """The exported network with two more neurons, of little weight."""
    slim, wide = convnet(), convnet(width=8)
    with torch.no_grad():
        wide[:5].load_state_dict(slim[:5].state_dict())
        wide[5].weight[:6], wide[5].bias[:6] = slim[5].weight, slim[5].bias
        wide[7].weight[:, :6], wide[7].bias[:] = slim[7].weight, slim[7].bias
        wide[7].weight[:, 6:] = 0.005
    return wide


def test_a_file_is_the_same_as_its_model(convnet_file):
    result = verify_onnx(str(convnet_file), convnet(), X, tolerance=1e-5, cost="same")
    assert result and result.passed and result.reasons == ()
    assert result.cost_before == pytest.approx(squares(convnet().parameters()), rel=1e-12)
    assert result.cost_after == pytest.approx(result.cost_before, rel=1e-12)
    assert "convnet.onnx: passed" in str(result)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.reasons = ("edited",)


def test_a_slim_file_stands_in_for_the_dense_model_but_is_not_the_same(convnet_file, dense):
    result = verify_onnx(convnet_file, dense, X, tolerance=0.02)
    with torch.no_grad():
        error = float((convnet()(X) - dense(X)).norm() / dense(X).norm())
    assert result
    assert result.output_error == pytest.approx(error, rel=1e-3)
    assert result.cost_before == pytest.approx(squares(dense.parameters()))
    assert result.cost_after == pytest.approx(squares(convnet().parameters()))
    assert not verify_onnx(convnet_file, dense, X, tolerance=error / 2)
    (reason,) = verify_onnx(convnet_file, dense, X, tolerance=0.02, cost="same").reasons
    assert "below the reference's" in reason
    assert verify_onnx(convnet_file, dense, X, tolerance=0.02, cost="same", cost_rtol=0.5)


def test_one_changed_weight_fails(convnet_file, tmp_path):
    path = edited(convnet_file, tmp_path / "m.onnx", {"0.weight": first_set_to(0.0)})
    result = verify_onnx(path, convnet(), X, tolerance=1e-4, cost="same")
    assert not result and not result.passed
    assert result.cost_before - result.cost_after == pytest.approx(
        squares([convnet()[0].weight[0, 0, 0, 0]])
    )
    assert "FAILED" in str(result) and "above the tolerance" in str(result)


@pytest.mark.parametrize("cost", ["not_higher", "same"])
def test_a_rescaled_file_with_the_same_outputs_fails_on_its_cost(convnet_file, tmp_path, cost):
    up, down = (lambda a: a * 4), (lambda a: a / 4)
    changes = {"5.weight": up, "5.bias": up, "7.weight": down}
    path = edited(convnet_file, tmp_path / "m.onnx", changes)
    result = verify_onnx(path, convnet(), X, tolerance=1e-5, cost=cost)
    (reason,) = result.reasons
    assert "cost" in reason and "above" in reason
    assert verify_onnx(path, convnet(), X, tolerance=1e-5, cost=None)


@pytest.mark.parametrize(
    ("name", "value"), [("7.bias", np.nan), ("1.running_var", np.nan), ("5.bias", -np.inf)]
)
def test_a_weight_that_is_not_finite_fails_whatever_is_asked(convnet_file, tmp_path, name, value):
    path = edited(convnet_file, tmp_path / "m.onnx", {name: first_set_to(value)})
    result = verify_onnx(path, convnet(), X, tolerance=1e9, cost=None, decayed="weights")
    assert f"NaN or infinity in {name}" in result.reasons[0]


def test_nan_from_the_reference_fails(convnet_file):
    model = convnet()
    model[1].running_mean[0] = torch.nan
    (reason,) = verify_onnx(convnet_file, model, X, tolerance=1e9).reasons
    assert "output error is NaN" in reason


@pytest.mark.filterwarnings("ignore")
def test_a_default_export_that_folded_batch_norm_cannot_be_accounted_for(tmp_path):
    path = tmp_path / "m.onnx"
    torch.onnx.export(convnet(), (X,), path, verbose=False)
    result = verify_onnx(path, convnet(), X, tolerance=1e-4)
    assert "the file lacks 1.weight, 1.bias" in result.reasons[0]
    assert math.isnan(result.cost_after)
    assert verify_onnx(path, convnet(), X, tolerance=1e-4, cost=None)


@pytest.mark.filterwarnings("ignore")
def test_an_unoptimised_export_of_a_wrapper_is_accounted_for(tmp_path):
    path, wrapper = tmp_path / "m.onnx", nn.Sequential(convnet()).eval()
    torch.onnx.export(wrapper, (X,), path, optimize=False, input_names=["image"], verbose=False)
    assert verify_onnx(path, convnet(), X, tolerance=1e-5, cost="same")


def test_a_weight_that_the_reference_lacks_cannot_be_accounted_for(convnet_file):
    model = convnet()
    model[7].bias = None
    (reason,) = verify_onnx(convnet_file, model, X, tolerance=1e9).reasons
    assert "no parameter or buffer for the file's 7.bias" in reason


def test_an_initializer_that_no_node_reads_does_not_count(convnet_file, tmp_path):
    file = onnx.load(convnet_file)
    (weight,) = (t for t in file.graph.initializer if t.name == "7.weight")
    file.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["inlined"], value=weight))
    for node in file.graph.node:
        node.input[:] = ["inlined" if name == "7.weight" else name for name in node.input]
    onnx.save(file, tmp_path / "m.onnx")
    (reason,) = verify_onnx(tmp_path / "m.onnx", convnet(), X, tolerance=1e-5).reasons
    assert "lacks 7.weight" in reason


@pytest.mark.parametrize(
    ("decayed", "layers"), [("weights", [0, 5, 7]), (lambda name, _: name == "5.weight", [5])]
)
def test_decayed_selects_on_both_sides(convnet_file, dense, decayed, layers):
    result = verify_onnx(convnet_file, dense, X, tolerance=0.02, decayed=decayed)
    assert result.cost_before == pytest.approx(squares(dense[i].weight for i in layers))
    assert result.cost_after == pytest.approx(squares(convnet()[i].weight for i in layers))


def test_tied_weights_count_once_and_unused_ones_and_buffers_not_at_all(tagger_file):
    model = Tagger()
    result = verify_onnx(tagger_file, model, tokens(3, 5), tolerance=1e-5, cost="same")
    assert result
    used = [model.embed.weight, model.linear, *model.norms.parameters()]
    assert result.cost_after == pytest.approx(squares(used))
    assert {"spare.weight", "discarded.weight", "discarded.bias"} <= set(result.unused)


def test_a_file_that_merged_two_parameters_cannot_be_accounted_for(tagger_file):
    untied = Tagger().requires_grad_(False)
    untied.head.weight = nn.Parameter(untied.embed.weight.clone(), requires_grad=False)
    (reason,) = verify_onnx(tagger_file, untied, tokens(3, 5), tolerance=1e-5).reasons
    assert "cannot be accounted for" in reason


def test_padded_positions_stay_out_of_the_error(tagger_file):
    model, batch = Tagger(), tokens(3, 5)
    model.embed.register_forward_hook(lambda _, ids, out: out * (ids[0] != 0).unsqueeze(-1))
    assert verify_onnx(tagger_file, model, batch, tolerance=1e-5)
    batch["attention_mask"].fill_(1)
    assert not verify_onnx(tagger_file, model, batch, tolerance=1e-2)


@pytest.mark.parametrize(
    "inputs",
    [
        X.numpy(),
        X.double().numpy(),
        X.to(memory_format=torch.channels_last).requires_grad_(),
        (X,),
        (X, LABELS),
        [X, LABELS],
        {"input": X, "labels": LABELS, "paths": ["a.png"] * 10},
        list(X.split(5)),
        X.split(3),
        [X[:0], X],
        (part for part in X.split(1)),
        TensorDataset(X, LABELS),
        DataLoader(TensorDataset(X, LABELS), batch_size=4, shuffle=True),
    ],
    ids=lambda inputs: type(inputs).__name__,
)
def test_every_form_of_the_same_data_gives_the_same_error(convnet_file, dense, inputs):
    expected = verify_onnx(convnet_file, dense, X, tolerance=0.02).output_error
    found = verify_onnx(convnet_file, dense, inputs, tolerance=0.02).output_error
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "inputs",
    [
        UserDict(tokens(3, 5) | {"labels": LABELS, "text": "a b"}),
        [tokens(3, 5), dict(reversed(tokens(1, 8).items()))],
        [(tokens(3, 5), LABELS)],
        tuple(tokens(3, 5).values()),
        {name: tensor.int() for name, tensor in tokens(3, 5).items()},
    ],
)
def test_token_batches_are_trimmed_to_the_files_inputs(tagger_file, inputs):
    assert verify_onnx(tagger_file, Tagger(), inputs, tolerance=1e-5, cost="same")


def test_options_in_a_batch_reach_the_reference(tagger_file):
    result = verify_onnx(tagger_file, Tagger(), tokens(3, 5) | {"doubled": True}, tolerance=1e-5)
    assert result.output_error == pytest.approx(0.5)


def test_batch_fn_and_error_fn_replace_the_defaults(convnet_file, dense):
    result = verify_onnx(
        convnet_file,
        dense,
        [{"label": LABELS, "image": X}],
        tolerance=1,
        batch_fn=lambda batch: batch["image"],
        error_fn=lambda ours, theirs: (theirs - ours).max(),
    )
    with torch.no_grad():
        assert result.output_error == pytest.approx(
            float((dense(X) - convnet()(X)).max()), rel=1e-3
        )


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_verifying_leaves_a_training_model_as_it_was_in_any_mode(convnet_file, mode):
    def count_batches(norm, _):
        norm.num_batches_tracked += 1

    model = convnet().train()
    model[1].register_forward_pre_hook(count_batches)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    loader = DataLoader(TensorDataset(X), batch_size=4, shuffle=True)
    with mode():
        assert verify_onnx(convnet_file, model, loader, tolerance=1e-5, cost="same")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random)


def test_a_bfloat16_reference_can_be_checked_against_a_float32_file(convnet_file):
    result = verify_onnx(convnet_file, convnet().bfloat16(), X, tolerance=0.03, cost_rtol=0.01)
    assert result and result.output_error > 1e-4


@pytest.mark.parametrize("share", [None, 0, 0.1, 0.5, 0.999])
def test_a_missing_or_truncated_file_is_an_error(convnet_file, tmp_path, share):
    path, whole = tmp_path / "m.onnx", convnet_file.read_bytes()
    if share is not None:
        path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(FileError, match=r"m\.onnx"):
        verify_onnx(path, convnet(), X, tolerance=1e-4)


@pytest.mark.parametrize(
    ("reference", "inputs", "cause"),
    [
        (convnet(classes=5), X, r"returns \(output: float32\[10, 3\]\)"),
        (nn.Linear(4, 3), torch.randn(5, 4), r"takes \(input: float32\[batch, 3, 4, 4\]\)"),
        (nn.Sequential(nn.Flatten(), nn.Identity(), nn.Linear(48, 3)), X, "of another model"),
    ],
)
def test_the_file_of_another_model_is_an_error(convnet_file, reference, inputs, cause):
    with pytest.raises(FileError, match=cause):
        verify_onnx(convnet_file, reference, inputs, tolerance=1e-4)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "cause"),
    [
        ([], {}, DataError, "no samples"),
        (X[:0], {}, DataError, "no samples"),
        (X * torch.nan, {}, DataError, "NaN"),
        (X[:, :2], {}, DataError, "fails on batch 0"),
        ({"image": X}, {}, DataError, r"takes \['input'\]"),
        (None, {}, DataError, r"takes \['input'\]"),
        (X, {"tolerance": -1}, ArgumentError, "`tolerance`"),
        (X, {"cost_rtol": math.nan}, ArgumentError, "`cost_rtol`"),
        (X, {"cost": "lower"}, ArgumentError, "`cost`"),
        (X, {"decayed": "bias"}, ArgumentError, "`decayed`"),
    ],
)
def test_bad_input_is_named(convnet_file, inputs, options, error, cause):
    with pytest.raises(error, match=cause):
        verify_onnx(convnet_file, convnet(), inputs, **{"tolerance": 1e-4} | options)
