"""Bad input gets one of the package's errors, early, and the model stays as it was."""

import warnings

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.stock import mlp, noise, tokens
from tests.trust.networks import tagger
from tests.trust.witness import everything_about

X = noise(64, 6)
FEW_CALLS = 12  # a whole step takes several times as many


def spoilt(value, row=40):
    return X.index_put((torch.tensor(row), torch.tensor(2)), torch.tensor(value))


def refused(model, error, message, example=X[:1], **options):
    """How often the model was called before it was refused."""
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(None))
    before = everything_about(model)
    with pytest.raises(error, match=message):
        mtl.MultiTaskLassoPruner(model, example, **{"calibration": X} | options).step()
    assert everything_about(model) == before
    return len(calls)


BAD_DATA = {
    "an empty list": ([], "is empty"),
    "an empty tensor": (X[:0], "is empty"),
    "a path": ("data.npy", "not a str"),
    "paths": (["a.png", "b.png"], "batch_fn"),
    "NaN": (spoilt(torch.nan).split(16), "Batch 2 .* NaN"),
    "infinity": (spoilt(-torch.inf), "infinity"),
    "beyond float32": (X.double() * 1e300, "infinity as torch.float32"),
    "an axis too many": (X[:, None], r"shape \(64, 1, 6\)"),
    "another width": (noise(64, 7), r"fails on inputs of \(\d+, 7\)"),
    "another width in the last batch": ([*X.split(16), noise(3, 7)], r"inputs of \(\d+, 7\)"),
    "integers": (X.long(), "dtype torch.int64"),
    "complex numbers": (X.cfloat(), "dtype torch.complex64"),
    "the meta device": (X.to("meta"), "meta device"),
    "a dict with other keys": ([{"pixels": X}], "without 'input'"),
}


@pytest.mark.parametrize("keyword", ["calibration", "validation"])
@pytest.mark.parametrize("case", BAD_DATA)
def test_bad_data_is_refused_before_any_long_work(case, keyword):
    data, message = BAD_DATA[case]
    assert refused(mlp().train(), mtl.DataError, message, **{keyword: data}) <= FEW_CALLS


def test_calibration_data_is_required():
    refused(mlp(), mtl.DataError, "`calibration` is missing", calibration=None)


def test_copies_of_one_sample_cannot_be_split():
    refused(mlp(), mtl.DataError, "too few samples", calibration=X[:1].repeat(9, 1))


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "holds no tensor"),
        (noise(1, 7), r"\(1, 7\)"),
        (X[:1].double(), "float64"),
        (X[:1].to("meta"), "meta device"),
        (spoilt(torch.nan, 0)[:1], "finite `example_inputs`"),
    ],
)
def test_a_bad_example_is_refused(example, message):
    assert refused(mlp(), mtl.DataError, message, example) <= FEW_CALLS
    with pytest.raises(mtl.DataError, match=message):
        mtl.rebalance(mlp(), example)


@pytest.mark.parametrize("target", [{"pruning_ratio": 0.5}, {"exact": True}])
@pytest.mark.parametrize("row", [0, 17, 39])
def test_one_token_outside_the_vocabulary_is_refused(row, target):
    ids = tokens(40)
    example, ids[row, 2] = ids[:1].clone(), 11
    refused(tagger(), mtl.DataError, "IndexError", example, calibration=ids, **target)


@pytest.mark.parametrize("target", [{"pruning_ratio": 0.5}, {"exact": True}, {"lam_ratio": 0.1}])
@pytest.mark.parametrize("row", [3, 40])
def test_activations_that_overflow_on_one_sample_are_refused(row, target):
    model = mlp()
    model[0].weight.data *= 100
    refused(model, mtl.ModelError, "NaN or infinity", calibration=spoilt(3e38, row), **target)


BAD_ARGUMENTS = [
    ({"tolerance": 0.1, "pruning_ratio": 0.5}, "one target at most"),
    ({"exact": True, "lam_ratio": 0.5}, "one target at most"),
    ({"tolerance": 0}, "`tolerance` must"),
    ({"tolerance": float("nan")}, "`tolerance` must"),
    ({"tolerance": "1%"}, "`tolerance` must"),
    ({"pruning_ratio": 1.0}, "`pruning_ratio` must"),
    ({"pruning_ratio": -0.1}, "`pruning_ratio` must"),
    ({"target_macs": 50}, "`target_macs` must"),
    ({"target_params": 0}, "`target_params` must"),
    ({"lam_ratio": 1.5}, "`lam_ratio` must"),
    ({"exact": "yes"}, "`exact` must"),
    ({"tolerence": 0.1}, "Did you mean `tolerance`"),
    ({"memory_limt": "1GB"}, "Did you mean `memory_limit`"),
    ({"memory_limit": "1.2.3GB"}, "`memory_limit` must"),
    ({"memory_limit": 0.5}, "`memory_limit` must"),
    ({"memory_limit": 4}, "`memory_limit` must"),
    ({"memory_limit": "1e400"}, "`memory_limit` must"),
    ({"validation": 1.0}, "`validation` must"),
    ({"seed": 0.5}, "`seed` must"),
    ({"seed": 2**64}, "`seed` must"),
    ({"round_to": 0}, "`round_to` must"),
    ({"decayed": "biases"}, "`decayed` must"),
    ({"solver": "adam"}, "`solver` must"),
    ({"max_cost_ratio": 0}, "`max_cost_ratio` must"),
    ({"batch_fn": 0}, "`batch_fn` must"),
    ({"homogeneous_only": "no"}, "`homogeneous_only` must"),
    ({"ignored_layers": [nn.Linear(6, 32)]}, "not a layer of this model"),
    ({"ignored_layers": ["head"]}, "names no layer"),
    ({"ignored_layers": 0}, "not a layer of this model"),
    ({"pruning_ratio_dict": {nn.Linear(6, 32): 0.5}}, "not a layer of this model"),
    ({"pruning_ratio_dict": {nn.Conv2d: 0.5}}, "this model has none"),
    ({"pruning_ratio_dict": [0.5, 0.2]}, "must be a dict"),
    ({"num_heads": 4}, "must be a dict"),
    ({"root_module_types": ["Linear"]}, "list of classes"),
    ({"isomorphic": True}, "cannot be honoured"),
]


@pytest.mark.parametrize(("options", "message"), BAD_ARGUMENTS, ids=str)
def test_a_bad_argument_is_refused_before_the_model_is_run(options, message):
    assert refused(mlp(), mtl.ArgumentError, message, **options) == 0


@pytest.mark.parametrize("error_fn", [torch.sub, lambda *_: None])
def test_an_error_fn_must_return_one_number(error_fn):
    assert refused(mlp(), mtl.ArgumentError, "`error_fn` must", error_fn=error_fn) <= FEW_CALLS


@pytest.mark.parametrize("target", [{"tolerance": 0.1}, {"pruning_ratio": 0.5}])
def test_an_error_that_is_nan_changes_nothing(target):
    refused(mlp(), mtl.ModelError, "not finite", error_fn=lambda *_: torch.nan, **target)


def test_an_error_fn_that_is_never_zero_is_not_reported_as_zero():
    refused(mlp(), mtl.InfeasibleError, "against itself", error_fn=lambda *_: 0.7)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_named(value):
    model = mlp()
    model[2].weight.data[3, 4] = value
    assert refused(model, mtl.ModelError, "'2.weight' holds NaN") == 0
    with pytest.raises(mtl.ModelError, match=r"'2\.weight' holds NaN"):
        mtl.rebalance(model, X)


def compiled_in_place(model):
    model.compile(backend="eager")
    return model


def with_compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


UNUSABLE = {
    "exported": (lambda m: torch.export.export(m, (X,)).module(), "is exported"),
    "compiled forward": (with_compiled_forward, "compiled `forward`"),
    "scripted": (torch.jit.script, "TorchScript"),
    "traced in part": (lambda m: nn.Sequential(torch.jit.trace(m, X)), "'0' is TorchScript"),
    "compiled": (lambda m: torch.compile(m, backend="eager"), "is compiled"),
    "compiled in place": (compiled_in_place, "is compiled"),
    "quantized": (lambda m: torch.ao.quantization.quantize_dynamic(m), "is quantized"),
    "parallel": (nn.DataParallel, "DataParallel"),
    "meta": (lambda m: m.to("meta"), "meta device"),
    "lazy": (lambda m: m.append(nn.LazyLinear(2)), "is lazy"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_a_model_that_cannot_be_edited_is_refused(case):
    convert, message = UNUSABLE[case]
    with warnings.catch_warnings(action="ignore"):
        model = convert(mlp())
    with pytest.raises(mtl.ModelError, match=message):
        mtl.MultiTaskLassoPruner(model, X, calibration=X)
    with pytest.raises(mtl.ModelError, match=message):
        mtl.rebalance(model, X)


@pytest.mark.parametrize(
    "target",
    [{}, {"pruning_ratio": 0.5}, {"exact": True}, {"pruning_ratio": 0.5, "global_pruning": True}],
)
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.Linear(6, 3), "no hidden layer"),
        (lambda: nn.Sequential(nn.Linear(6, 8), nn.Softmax(1), nn.Linear(8, 3)), "mixes"),
    ],
)
def test_a_model_with_nothing_to_prune_says_why(build, reason, target):
    model = build()
    before = everything_about(model)
    with pytest.warns(mtl.MTLassoWarning, match=f"Nothing in this model can be pruned.*{reason}"):
        report = mtl.MultiTaskLassoPruner(model, X[:1], calibration=X, **target).step()
    assert (report.layers, report.output_error) == ((), 0)
    assert everything_about(model) == before


def test_a_target_out_of_reach_is_refused():
    refused(mlp(), mtl.InfeasibleError, "narrowest model has", target_params=0.001)
