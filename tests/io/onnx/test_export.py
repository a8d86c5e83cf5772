import copy
import logging
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.io.onnx.models import Tagger, convnet, images, initializers, tokens
from tp_mtlasso.errors import ArgumentError, DataError, FileError, ModelError, MTLassoWarning
from tp_mtlasso.io.onnx import export
from tp_mtlasso.io.onnx.export import export_onnx
from tp_mtlasso.io.onnx.verify import verify_onnx


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.function = function

    def forward(self, x):
        return self.function(self.layer(x))


def session(path):
    return onnxruntime.InferenceSession(path)


def ports(found):
    return [(port.name, port.shape) for port in found]


def assert_runs_as(path, feed, *expected):
    found = session(path).run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 7])
def test_an_example_batch_of_one_gives_a_dynamic_batch(convnet_file, count):
    assert ports(session(convnet_file).get_inputs()) == [("input", ["batch", 3, 4, 4])]
    assert_runs_as(convnet_file, {"input": images(count)}, convnet()(images(count)))


def test_initializers_are_the_models_tensors_under_their_own_names(convnet_file):
    state = convnet().state_dict()
    del state["1.num_batches_tracked"]
    np.testing.assert_equal(initializers(convnet_file), {k: v.numpy() for k, v in state.items()})


def test_the_export_is_one_valid_file_without_source_paths(convnet_file, tagger_file):
    assert list(convnet_file.parent.iterdir()) == [convnet_file]
    onnx.checker.check_model(tagger_file, full_check=True)
    assert b"onnx_models.py" not in tagger_file.read_bytes()


def test_the_runtime_can_fuse_batch_norm_into_a_convolution_without_bias(convnet_file, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(convnet_file, options)
    operators = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert "Conv" in operators and "BatchNormalization" not in operators


def test_tied_weights_appear_once_equal_ones_twice_and_unused_ones_not(tagger_file):
    names = set(initializers(tagger_file))
    assert len(names & {"embed.weight", "head.weight"}) == 1
    assert {"norms.0.weight", "norms.1.weight", "linear"} <= names
    assert not names & {"spare.weight", "discarded.weight"}


@pytest.mark.parametrize(("count", "length"), [(1, 1), (3, 9)])
def test_dicts_go_in_and_out_by_key_at_any_length(tagger_file, count, length):
    assert ports(session(tagger_file).get_outputs()) == [
        ("logits", ["batch", "length", 11]),
        ("extra.pooled", ["batch", 8]),
    ]
    expected = Tagger()(**tokens(count, length))
    assert_runs_as(
        tagger_file, tokens(count, length), expected["logits"], expected["extra"]["pooled"]
    )


def test_several_inputs_may_be_nested_repeated_shared_or_constant(tmp_path):
    class Mixer(nn.Linear):
        def forward(self, left, more, flip):
            mixed = super().forward(left - 2 * more["right"] + more["table"].sum(0))
            return (-mixed if flip else mixed), left

    model, x, table = Mixer(4, 2), torch.randn(2, 4), torch.randn(6, 4)
    path = export_onnx(model, (x, {"right": x, "table": table}, True), tmp_path / "m.onnx")
    left, more = torch.randn(5, 4), {"right": torch.randn(5, 4), "table": table}
    feed = {"left": left, "more.right": more["right"], "more.table": table}
    assert_runs_as(path, feed, *model(left, more, True))
    labelled = (left, more, True, torch.zeros(5))
    assert verify_onnx(path, model, labelled, tolerance=1e-5, cost="same")


def test_a_sequence_first_model_gets_its_batch_on_the_second_axis(tmp_path):
    model = nn.TransformerEncoderLayer(8, 2, 16).eval()
    example = {"src": torch.randn(5, 1, 8), "src_key_padding_mask": torch.zeros(1, 5).bool()}
    path = export_onnx(model, example, tmp_path / "m.onnx")
    batch = {"src": torch.randn(5, 4, 8), "src_key_padding_mask": torch.eye(4, 5).bool()}
    assert_runs_as(path, batch, model(**batch))


def test_forward_fn_decides_what_the_file_computes(tmp_path):
    def probabilities(model, batch):
        return model(batch / 255).softmax(-1)

    model, x = nn.Linear(4, 3), 255 * torch.rand(6, 4)
    path = export_onnx(model, x.numpy(), tmp_path / "m.onnx", forward_fn=probabilities)
    assert_runs_as(path, {"input": x}, probabilities(model, x))
    assert verify_onnx(path, model, [(x, torch.zeros(6))], tolerance=1e-5, forward_fn=probabilities)
    assert not verify_onnx(path, model, x, tolerance=1e-5)


def test_export_is_quiet_and_leaves_all_as_it_was_in_any_mode(tmp_path, capfd, caplog):
    model, x = convnet().train(), images(4)
    model[2].eval()
    model[5].requires_grad_(False)
    before, random = copy.deepcopy(model), torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with torch.inference_mode(), torch.autocast("cpu"):
            path = export_onnx(model, x.clone(), tmp_path / "m.onnx")
    logged = [record for record in caplog.records if record.levelno > logging.DEBUG]
    assert (caught, logged, *capfd.readouterr()) == ([], [], "", "")
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [True] * 3 + [False] * 2 + [True] * 2
    assert_runs_as(path, {"input": x}, before.eval()(x))


def test_a_hard_coded_batch_is_refused_with_a_remedy_that_works(tmp_path):
    model, x, path = Wrapped(lambda y: y.view(1, 2)), torch.randn(1, 4), tmp_path / "m.onnx"
    with pytest.raises(ModelError, match=r"dynamic_shapes=\{'x': \{0: None\}\}"):
        export_onnx(model, x, path)
    export_onnx(model, x, path, dynamic_shapes={"x": {0: None}})
    assert_runs_as(path, {"x": x}, model(x))


def test_a_batch_that_tracing_freezes_is_refused(tmp_path):
    with pytest.raises(ModelError, match="fixed the size of axis 0 of x"):
        export_onnx(Wrapped(lambda y: y.view(2, 2)), torch.randn(2, 4), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_branch_on_the_batch_size_is_warned_of(tmp_path):
    model = Wrapped(lambda y: y if y.shape[0] > 1 else -y)
    with pytest.warns(MTLassoWarning, match="differs from the model by 2 at sizes {'batch': 1}"):
        export_onnx(model, torch.randn(4, 4), tmp_path / "m.onnx")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.float64, 1e-12)])
def test_other_precisions_are_kept(tmp_path, dtype, tolerance):
    model, x = convnet()[5:].to(dtype), torch.randn(9, 16, dtype=dtype)
    path = export_onnx(model, x, tmp_path / "m.onnx")
    assert initializers(path)["5.weight"].dtype == x.numpy().dtype
    assert verify_onnx(path, model, x, tolerance=tolerance, cost="same", cost_rtol=1e-12)
    assert verify_onnx(path, model.float(), x.float(), tolerance=5e-3, cost="same")


def test_a_float64_convolution_is_refused_and_the_previous_file_stays(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(b"previous")
    with pytest.raises(ModelError, match=r"Conv.*model\.float\(\)"):
        export_onnx(nn.Conv2d(3, 2, 3).double(), images(2).double(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"previous"


def test_a_model_that_cannot_be_traced_fails_quietly_and_leaves_no_file(tmp_path, capfd):
    model = Wrapped(lambda y: y if y.sum() > 0 else -y)
    with pytest.raises(ModelError, match="cannot export this Wrapped"):
        export_onnx(model, torch.randn(2, 4), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    assert model.training
    assert capfd.readouterr() == ("", "")


def with_nan(model):
    model[5].bias.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("model", "example", "shapes", "error", "cause"),
    [
        (convnet().bfloat16(), images(2).bfloat16(), None, ModelError, r"bfloat16.*float\(\)"),
        (with_nan(convnet()), images(2), None, ModelError, "5.bias holds NaN"),
        (convnet().to("meta"), images(2), None, ModelError, "no values"),
        (convnet().state_dict(), images(2), None, ArgumentError, "torch.nn.Module"),
        (convnet(), images(0), None, DataError, "not empty"),
        (convnet(), images(2).double(), None, DataError, "fails on `example_inputs`"),
        (convnet(), images(2), {"image": {2: "h"}}, ArgumentError, r"among the inputs \['input'\]"),
        (convnet(), images(2), {"input": {4: "h"}}, ArgumentError, "which has 4"),
        (convnet(), images(2), [{2: 1.5}], ArgumentError, "takes a name"),
    ],
)
def test_bad_input_is_named(tmp_path, model, example, shapes, error, cause):
    with pytest.raises(error, match=cause):
        export_onnx(model, example, tmp_path / "m.onnx", dynamic_shapes=shapes)
    assert not list(tmp_path.iterdir())


def test_a_side_file_is_replaced_only_by_an_export_that_succeeds(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(export, "SINGLE_FILE_BYTES", 1000)
    first, second, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(2, 64)
    path = export_onnx(first, x, tmp_path / "m.onnx")
    (old_side,) = set(tmp_path.iterdir()) - {path}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(export, "Runtime", interrupt)
        export_onnx(second, x, path)
    assert set(tmp_path.iterdir()) == {path, old_side}
    assert verify_onnx(path, first, x, tolerance=1e-5, cost="same")

    export_onnx(second, x, path)
    (side,) = set(tmp_path.iterdir()) - {path}
    assert verify_onnx(path, second, x, tolerance=1e-5, cost="same")
    side.write_bytes(side.read_bytes()[:100])
    with pytest.raises(FileError, match="side file"):
        verify_onnx(path, second, x, tolerance=1e-5)
    side.unlink()
    with pytest.raises(FileError, match="side file"):
        verify_onnx(path, second, x, tolerance=1e-5)


@pytest.mark.slow
def test_a_model_over_two_gigabytes_exports_and_verifies(tmp_path):
    model, x = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(9))), torch.randn(4, 8192)
    path = export_onnx(model, x, tmp_path / "m.onnx")
    (side,) = set(tmp_path.iterdir()) - {path}
    assert side.stat().st_size > 2**31
    assert verify_onnx(path, model, x, tolerance=1e-4, cost="same")
    side.unlink()


def test_a_three_dimensional_convolution_needs_no_bias(tmp_path):
    model, x = nn.Conv3d(2, 3, 2, bias=False), torch.randn(2, 2, 3, 3, 3)
    assert mtl.verify_onnx(mtl.export_onnx(model, x, tmp_path / "m.onnx"), model, x, tolerance=1e-5)
