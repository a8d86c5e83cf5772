"""A large half-precision model is pruned without a float32 copy of its matrices."""

import copy
import pickle

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5EncoderModel

import tp_mtlasso as mtl
from tests.networks import digits, error, same_state, trained_mlp
from tp_mtlasso.model.transaction import transaction
from tp_mtlasso.utils.tuning import UtilityTuning

IDS = torch.randint(64, (48, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    tuning = UtilityTuning(min_half_precision_bytes=0, half_scratch_elements=500)
    monkeypatch.setattr("tp_mtlasso.utils.half.TUNING", tuning)


def llama(dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=3, tie_word_embeddings=True, **sizes)
    return LlamaForCausalLM(config).to(dtype).eval()


def pruned(dense, **keywords):
    """The slim model, its report, and the dtypes that its matrices had whenever it ran."""
    model, seen = copy.deepcopy(dense), set()
    hook = model.register_forward_pre_hook(
        lambda m, _: seen.update(p.dtype for p in m.parameters() if p.dim() == 2)
    )
    data = {"calibration": {"input_ids": IDS[:40]}, "validation": {"input_ids": IDS[40:]}}
    report = mtl.MultiTaskLassoPruner(model, {"input_ids": IDS[:2]}, **data, **keywords).step()
    hook.remove()
    return model, report, seen


def test_outputs_and_gradients_are_those_of_the_widened_model():
    model, x = trained_mlp().bfloat16(), digits()[0][:9].clone().requires_grad_()
    expected = copy.deepcopy(model).float()(x)
    with transaction(model, lambda: model(x)), torch.enable_grad():
        assert model[0].weight.dtype == torch.bfloat16
        torch.testing.assert_close(found := model(x), expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.norm(), x) for y in (found, expected)))


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "target",
    [
        {"pruning_ratio": 0.25},
        {"target_params": 0.7, "prune_num_heads": True, "prune_blocks": True},
        {"pruning_ratio": 0.25, "prune_hidden_size": True},
    ],
)
def test_the_matrices_are_never_widened_and_the_report_is_true(dtype, target):
    model, report, seen = pruned(dense := llama(dtype), **target)
    assert seen == {dtype} == {p.dtype for p in model.parameters()}
    assert report.params_after < 0.9 * report.params_before
    assert report.cost_after == pytest.approx(mtl.weight_decay_cost(model))
    assert not any("forward" in vars(module) for module in model.modules())
    slim, full = (m.float()(IDS[40:]).logits for m in (model, dense))
    slim, full = (y - y.mean(-1, keepdim=True) for y in (slim, full))
    assert report.output_error == pytest.approx(((slim - full).norm() / full.norm()).item(), 1e-2)


def test_the_result_is_about_as_good_as_that_of_the_widened_model():
    dense, (x, unseen) = trained_mlp().bfloat16(), digits()
    slims = [copy.deepcopy(dense), copy.deepcopy(dense).float()]
    for slim in slims:
        mtl.MultiTaskLassoPruner(slim, x[:2], calibration=x, pruning_ratio=0.75).step()
    half, widened = (error(slim.float(), dense.float(), unseen) for slim in slims)
    assert half < 1.15 * widened


def test_a_model_that_goes_by_its_weights_dtype_is_widened():
    config = T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=2, num_heads=4)
    model, _, seen = pruned(T5EncoderModel(config).bfloat16().eval(), pruning_ratio=0.5)
    assert torch.float32 in seen
    assert model.encoder.block[0].layer[1].DenseReluDense.wi.weight.shape == (16, 16)


def test_evaluate_gets_the_plain_model_and_a_failure_leaves_it_as_it_was():
    model, x = trained_mlp().bfloat16(), digits()[0]
    dense = copy.deepcopy(model)

    def evaluate(candidate):
        assert pickle.loads(pickle.dumps(candidate))(x.bfloat16()).dtype == torch.bfloat16
        return 1 / (len(candidate[0].weight) == len(dense[0].weight))

    pruner = mtl.MultiTaskLassoPruner(
        model, x[:2], calibration=x, pruning_ratio=0.5, evaluate=evaluate
    )
    with pytest.raises(ZeroDivisionError):
        pruner.step()
    assert same_state(model, dense)
    assert not any("forward" in vars(m) for m in model.modules() if isinstance(m, nn.Linear))


@pytest.mark.parametrize(("dtype", "only"), [(torch.bfloat16, False), (torch.float16, True)])
def test_relu_layers_are_found_to_be_homogeneous(dtype, only):
    model, x = trained_mlp().to(dtype), digits()[0].to(dtype)
    keywords = {"calibration": x, "pruning_ratio": 0.25, "homogeneous_only": only}
    report = mtl.MultiTaskLassoPruner(model, x[:2], **keywords).step()
    assert [layer.homogeneous for layer in report.layers] == [True, True]
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
