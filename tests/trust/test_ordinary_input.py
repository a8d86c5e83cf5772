"""However the data comes and whatever mode the caller is in, the result is the same."""

import copy
import itertools
from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tp_mtlasso as mtl
from tests.stock import mlp, noise, tokens
from tests.trust.networks import convnet, tagger
from tests.trust.witness import are_equal, error_between, everything_about, prune, random_states

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")

X, LABELS = noise(50, 2, 4, 4), torch.arange(50) % 3


def pruned(model, calibration=X, example=X[:1], **options):
    options = {"calibration": calibration, "pruning_ratio": 0.5} | options
    mtl.MultiTaskLassoPruner(model, example, **options).step()
    return model


@pytest.fixture(scope="module")
def expected():
    return pruned(convnet())


FORMS = {
    "array": lambda: X.numpy(),
    "float64 array, reversed": lambda: X.double().numpy()[::-1],
    "ragged batches": lambda: list(X.split(16)),
    "batches of one": lambda: X.split(1),
    "samples": lambda: list(X),
    "generator": lambda: (batch for batch in X.split(7)),
    "pair": lambda: (X, LABELS),
    "dataset": lambda: TensorDataset(X, LABELS),
    "shuffling loader": lambda: DataLoader(TensorDataset(X, LABELS), 16, shuffle=True),
    "dicts": lambda: [{"labels": LABELS[:25], "images": half} for half in X.split(25)],
    "channels-last": lambda: X.contiguous(memory_format=torch.channels_last),
    "with gradients": lambda: X.clone().requires_grad_() * 1,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_model(form, expected):
    model, states = convnet(), random_states()
    assert are_equal(pruned(model, FORMS[form]()), expected)
    assert random_states() == states


@pytest.mark.parametrize("example", [X[:1].numpy(), [X[:3]], {"images": torch.zeros_like(X[:2])}])
def test_every_form_of_example_gives_the_same_model(example, expected):
    assert are_equal(pruned(convnet(), example=example), expected)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_matter(mode, expected):
    model, balanced = convnet(), convnet()
    with mode():
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        pruned(model, X.clone(), X[:1].clone())
        mtl.rebalance(balanced, X[:1].clone())
        assert modes == (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
    assert are_equal(model, expected)
    assert are_equal(balanced, mtl.rebalance(convnet(), X[:1]))
    model.train()(X).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_model_made_in_inference_mode_is_pruned(expected):
    with torch.inference_mode():
        model = convnet()
    assert are_equal(pruned(model), expected)


def test_a_model_in_train_mode_stays_so(expected):
    model = convnet().train()
    model.branch.eval()
    modes = [module.training for module in model.modules()]
    assert are_equal(pruned(model), expected)
    assert [module.training for module in model.modules()] == modes


def test_a_frozen_model_is_pruned_and_stays_frozen(expected):
    model = pruned(convnet().requires_grad_(False))
    assert are_equal(model, expected)
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("target", [{"pruning_ratio": 0.5}, {"exact": True}, {"tolerance": 0.1}])
def test_frozen_parameters_are_left_alone_where_their_shape_stays(target):
    dense, model = mlp(), mlp()
    model[4].requires_grad_(False)
    model[2].bias.requires_grad_(False)
    prune(model, noise(64, 6), ignored_layers=[model[2]], **target)
    for name in ("2.bias", "4.weight", "4.bias"):
        assert model.get_parameter(name).equal(dense.get_parameter(name))
        assert not model.get_parameter(name).requires_grad
    assert not model[2].weight.equal(dense[2].weight)


def test_a_channels_last_model_stays_so(expected):
    model = pruned(convnet().to(memory_format=torch.channels_last))
    assert model.branch[0].weight.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_keeps_its_dtype(dtype, expected):
    model = pruned(convnet().to(dtype), example=X[:1].to(dtype))
    assert {t.dtype for t in model.state_dict().values() if t.is_floating_point()} == {dtype}
    assert model.calls == 0
    assert error_between(model.float(), copy.deepcopy(expected), X) < 0.03


def test_a_buffer_that_forward_writes_to_is_as_it_was():
    assert pruned(convnet()).calls == mtl.rebalance(convnet(), X).calls == 0


def test_measuring_the_variation_norm_changes_nothing():
    before = everything_about(model := convnet().train())
    mtl.variation_norm(model, X)
    assert everything_about(model) == before


def test_the_seed_alone_decides_even_with_a_loader_that_drops_samples():
    loader = DataLoader(TensorDataset(X), 16, shuffle=True, drop_last=True)
    models = [convnet() for _ in range(3)]
    for global_seed, (model, seed) in enumerate(zip(models, [7, np.int64(7), 8], strict=True)):
        torch.manual_seed(global_seed)
        pruned(model, loader, seed=seed)
    assert are_equal(models[0], models[1])
    assert not are_equal(models[0], models[2])


def test_the_largest_seed_works():
    assert pruned(convnet(), seed=2**63 - 1).head.in_features == 3


def test_images_of_varying_sizes_give_one_model_in_any_order():
    batches = [noise(count, 2, 3 + count % 3, 5) for count in (1, 8, 9, 12)]
    samples = [*itertools.chain(*batches)][::-1]
    assert are_equal(pruned(convnet(), batches), pruned(convnet(), samples))


def test_the_error_covers_every_size_of_image():
    aside = [noise(4, 2, side, side, seed=side) for side in (2, 5)]
    dense, model = convnet(), convnet()
    report = prune(model, X, validation=aside, pruning_ratio=0.5)
    with torch.no_grad():
        ours, theirs = (torch.cat([net(batch) for batch in aside]) for net in (model, dense))
    error = float((ours - theirs).norm() / theirs.norm())
    assert report.output_error == pytest.approx(error, rel=1e-4)


def tokenized(padding):
    """Batches of sentences of varying lengths, as a tokenizer pads them."""
    batches = []
    for length in (5, 3, 4):
        ids = tokens(16, seed=length)[:, :length]
        mask = torch.arange(length) < 1 + torch.arange(16)[:, None] % length
        batches.append({"input_ids": ids.where(mask, padding), "attention_mask": mask.long()})
    return batches


TOKENIZED = {
    "other padding": lambda: tokenized(9),
    "tokenizer outputs": lambda: [UserDict(b, labels=LABELS) for b in tokenized(0)],
    "lists": lambda: [{key: t.tolist() for key, t in b.items()} for b in tokenized(0)],
    "tuples": lambda: [tuple(batch.values()) for batch in tokenized(0)],
}


@pytest.mark.parametrize("form", TOKENIZED)
def test_every_form_of_text_gives_the_same_model(form):
    example = tokenized(0)[0]
    model = pruned(tagger(), TOKENIZED[form](), example)
    assert are_equal(model, pruned(tagger(), tokenized(0), example))
    assert model.embedding.weight.equal(tagger().embedding.weight)


def test_the_mask_is_heeded_even_if_the_example_has_none():
    assert are_equal(*(pruned(tagger(), tokenized(pad), tokens(1)) for pad in (0, 9)))


def test_noise_that_a_model_draws_in_eval_mode_is_not_taken_for_error():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    model = mlp().insert(0, Noisy())
    model[1].bias.data[::2] = -100
    report = prune(model, noise(64, 6), calibration=noise(256, 6).split(32), tolerance=1e-3)
    assert report.layers[0].width_after == 16


def test_a_model_that_keeps_activations_in_an_attribute_is_pruned_as_any_other():
    class Keeping(nn.Sequential):
        def forward(self, x):
            self.hidden = self[1](self[0](x))
            output = self[4](self[3](self[2](self.hidden)))
            del self.hidden
            return output

    batches = [noise(32, length, 6) for length in (2, 3)]
    assert are_equal(*(pruned(m, batches, batches[0]) for m in (Keeping(*mlp()), mlp())))
