import copy
import itertools

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import by_magnitude, cost, digits, error, mlp, prune, same_state, trained_mlp
from tests.stock import noise, residual
from tests.trust.witness import everything_about, random_states
from tp_mtlasso.compression.recovery.augmentation import default_augmentation
from tp_mtlasso.model.calling import Runner

X, UNSEEN = digits()


def cut():
    return by_magnitude(trained_mlp(), X[:1], pruning_ratio=0.7)


def test_any_pruners_model_recovers_and_more_steps_give_more():
    dense, errors = trained_mlp(), []
    for steps in (30, 300):
        report = mtl.recover(slim := cut(), dense, X, steps=steps)
        errors.append(error(slim, dense, UNSEEN))
    assert errors[1] < 0.7 * errors[0] < 0.5 * error(cut(), dense, UNSEEN)
    assert report.output_error == pytest.approx(errors[1], rel=0.2)
    assert report.recovery.steps == 300 and report.recovery.output_error_before > errors[0]
    assert report.cost_after == pytest.approx(cost(slim)) and cost(slim) <= cost(dense)
    assert same_state(dense, trained_mlp())


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(60, 12), mlp(12, 48, 48, 40, activation=nn.GELU)

    def forward(self, ids, attention_mask):
        return nn.functional.normalize(
            (self.mix(self.words(ids)) * attention_mask[..., None]).sum(1)
        )


def sentences(count):
    return torch.randint(60, (count, 8)), torch.arange(8) < torch.randint(3, 9, (count, 1))


TASKS = {
    "images": (residual, lambda count: (torch.randn(count, 2, 6, 6),)),
    "tokens": (
        lambda: nn.Sequential(nn.Embedding(60, 12), mlp(12, 48, 48, 60, activation=nn.GELU)),
        lambda count: sentences(count)[:1],
    ),
    "embeddings": (Pooled, sentences),
    "regression": (
        lambda: mlp(6, 48, 48, 1, activation=nn.Tanh),
        lambda n: (3 * torch.randn(n, 6),),
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_it_improves_on_the_refit_for_each_task(task):
    build, draw = TASKS[task]
    dense, x, unseen, errors = build(), draw(384), draw(256), []
    for steps in (False, 240):
        slim = copy.deepcopy(dense)
        mtl.MultiTaskLassoPruner(
            slim, tuple(t[:2] for t in x), calibration=[x], pruning_ratio=0.7, recover=steps
        ).step()
        errors.append((slim(*unseen) - dense(*unseen)).norm().item())
    assert errors[1] < 0.95 * errors[0]


def test_the_samples_set_aside_never_train_and_the_seed_decides_all():
    def note(batch):
        seen.update(map(tuple, batch.tolist()))
        return batch + torch.randn_like(batch) / 50

    seen, models = set(), [cut(), cut(), cut()]
    states = random_states()
    for model, seed in zip(models, (0, 0, 1), strict=True):
        mtl.recover(
            model, trained_mlp(), X[:200], validation=UNSEEN, steps=20, augment=note, seed=seed
        )
    assert seen == set(map(tuple, X[:200].tolist()))
    assert same_state(models[0], models[1]) and not same_state(models[0], models[2])
    assert random_states() == states


@pytest.mark.parametrize("spoil", [lambda x: x * torch.nan, lambda x: 1e3 * torch.randn_like(x)])
def test_training_that_does_harm_leaves_the_model_no_worse(spoil):
    expected, plain = prune(trained_mlp(), X, pruning_ratio=0.5)
    slim, report = prune(trained_mlp(), X, pruning_ratio=0.5, recover=30, augment=spoil)
    assert report.output_error <= plain.output_error
    assert error(slim, trained_mlp(), UNSEEN) < 1.02 * error(expected, trained_mlp(), UNSEEN)


def test_an_interrupt_loses_nothing():
    def interrupt(batch):
        if next(calls) == 15:
            raise KeyboardInterrupt
        return batch

    calls, before = itertools.count(), everything_about(slim := cut())
    with pytest.raises(KeyboardInterrupt):
        mtl.recover(slim, trained_mlp(), X, steps=30, augment=interrupt)
    assert everything_about(slim) == before


def test_modes_gradients_dtypes_and_frozen_layers_stay():
    slim, dense = cut().bfloat16().train(), trained_mlp().bfloat16()
    slim[0].requires_grad_(False)
    slim[2].weight.grad = gradient = torch.ones_like(slim[2].weight)
    before = copy.deepcopy(slim)
    report = mtl.recover(slim, dense, X, steps=40)
    assert report.output_error < 0.8 * report.recovery.output_error_before
    assert same_state(slim[0], before[0]) and not slim[0].weight.requires_grad
    assert slim[2].weight.grad is gradient and slim[4].weight.grad is None
    assert slim[2].weight.requires_grad and all(module.training for module in slim.modules())
    assert {p.dtype for p in slim.parameters()} == {torch.bfloat16}


def test_images_are_augmented_unless_that_is_turned_off():
    def distinct_inputs(**keywords):
        seen, slim = set(), copy.deepcopy(cut)
        slim.register_forward_pre_hook(
            lambda _, x: (
                seen.update(x[0].sum((1, 2, 3)).tolist()) if torch.is_grad_enabled() else None
            )
        )
        mtl.recover(slim, dense, noise(40, 3, 16, 16), steps=10, **keywords)
        return len(seen)

    dense = nn.Sequential(nn.Conv2d(3, 8, 3, 4), nn.ReLU(), nn.Conv2d(8, 2, 1))
    cut = by_magnitude(dense, noise(1, 3, 16, 16), pruning_ratio=0.5)
    assert distinct_inputs() > 2 * distinct_inputs(augment=False)


def test_a_recovery_that_would_not_fit_is_refused_before_the_search():
    with pytest.raises(mtl.MemoryLimitError, match="Recovery needs"):
        prune(mlp(512, 512, 512, 2), noise(16, 512), recover=True, memory_limit="20MB")


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"recover": -1}, "`recover` must be"),
        ({"recover": 0.5}, "`recover` must be"),
        ({"recover": True, "validation": 0}, "set aside"),
        ({"recover": True, "augment": "flips"}, "`augment` must be"),
        ({"augment": torch.clone}, "only `recover` uses it"),
    ],
)
def test_bad_arguments_are_named(keywords, cause):
    with pytest.raises(mtl.ArgumentError, match=cause):
        prune(mlp(64, 8, 2), X, **keywords)


def test_a_sparse_weight_keeps_its_zeros():
    slim = cut()
    slim[2].weight.data[zeros := torch.rand_like(slim[2].weight) < 0.3] = 0
    report = mtl.recover(slim, trained_mlp(), X, steps=20)
    assert report.output_error < report.recovery.output_error_before
    assert (slim[2].weight == 0).equal(zeros)


@pytest.mark.parametrize(
    "augment", [lambda x: None, lambda x: (x, 1), torch.Tensor.double, lambda x: x[:0]]
)
def test_an_augment_that_returns_something_else_is_named(augment):
    with pytest.raises(mtl.ArgumentError, match="`augment` must return"):
        mtl.recover(cut(), trained_mlp(), X, augment=augment)


def test_nan_and_a_model_with_nothing_to_train_are_warned_of():
    with pytest.warns(mtl.MTLassoWarning, match="gradients that are NaN"):
        mtl.recover(cut(), trained_mlp(), X, steps=20, augment=lambda x: x * torch.nan)
    with pytest.warns(mtl.MTLassoWarning, match="no plain, unfrozen matrix layer"):
        mtl.recover(
            nn.GRU(4, 3, batch_first=True),
            nn.GRU(4, 3, batch_first=True),
            noise(32, 5, 4),
            forward_fn=lambda m, x: m(x)[0],
        )


def test_text_gets_new_words_and_keeps_its_markers():
    ids = torch.randint(3, 50, (64, 12)).masked_fill(
        torch.arange(12) >= torch.randint(4, 12, (64, 1)), 0
    )
    ids[:, 0] = 1
    changed = default_augmentation(Runner(nn.Embedding(2000, 4)), [ids])(ids)
    assert (
        changed[ids < 2].equal(ids[ids < 2])
        and (changed < 2).equal(ids < 2)
        and changed.max() < 2000
    )
    assert 0.05 < (changed[ids >= 3] >= 50).float().mean() < 0.2
    assert default_augmentation(Runner(nn.Embedding(50, 4)), [ids]) is None


class Recurrent(nn.Module):
    """Like cuDNN, it refuses to prepare a backward pass of its LSTM in eval mode."""

    def __init__(self):
        super().__init__()
        self.before, self.head = mlp(4, 32, 8), nn.Linear(8, 3)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5)

    def forward(self, x):
        states = self.lstm(self.before(x))[0]
        if states.requires_grad and not self.lstm.training:
            states.register_hook(self.refuse)
        return self.head(states[:, -1])

    def refuse(self, _):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")


def test_recovery_trains_through_a_recurrent_layer_that_needs_training_mode():
    dense, x = Recurrent().eval(), torch.randn(512, 5, 4)
    slim = copy.deepcopy(dense)
    slim.before[0].weight.data *= 0.7
    report = mtl.recover(slim, dense, x, steps=60)
    assert report.output_error < 0.7 * report.recovery.output_error_before
    assert not slim.lstm.training and slim.lstm.dropout == 0.5
