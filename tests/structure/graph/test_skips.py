"""A group that cannot be cut is left alone with its reason, and the rest is still pruned."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import torch.nn.utils.prune as masking
import torch_pruning as tp
from torch import nn, relu

from tests.structure.graph.toys import (
    Net,
    conv,
    distance,
    images,
    mlp,
    narrowed,
    plant_twins,
    prune,
    vectors,
)

MIXES, CRASHES = "mixes or reorders the channels", "after a trial cut the model fails"
IRREGULAR, SHARED = "does not just apply its own weight", "tied to another layer or used outside"


def trap(wiring=lambda n, h, x: n.b(h), **parts):
    """`wiring` reads the outputs `h` of the layer `a`. Beside it is a sound branch with twins."""
    parts = {"a": nn.Linear(6, 6), "b": nn.Linear(6, 3), "sound": mlp(nn.Tanh())} | parts
    model = Net(lambda n, x: wiring(n, n.a(x).tanh(), x) + n.sound(x), **parts)
    nn.init.orthogonal_(model.sound[0].weight, 3.0)  # so that only twins are at all alike
    return plant_twins(model, {"sound.0"})


def between(function, **parts):
    return trap(lambda n, h, x: n.b(function(h)), **parts)


def through(module):
    return trap(lambda n, h, x: n.b(n.middle(h)), middle=module)


def tied():
    model = trap(lambda n, h, x: n.b(h) + n.c(x), c=nn.Linear(6, 3))
    model.c.weight = model.b.weight
    return model


def masked():
    with torch.no_grad():  # or the masked weight could not be copied
        return trap(a=masking.l1_unstructured(nn.Linear(6, 6), "weight", 0.3))


def hooked():
    model = trap()
    model.b.register_forward_hook(lambda _, __, y: 2 * y)
    return model


class Standardised(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight - self.weight.mean(1, keepdim=True), self.bias)


def auxiliary(n, h, x):
    return n.b(h) + n.aux(h) if n.training else n.b(h)


def shuffle(h):
    return h.unflatten(1, (2, -1)).transpose(1, 2).flatten(1)


TRAPS = {
    "softmax": (lambda: between(lambda h: h.softmax(1)), MIXES),
    "flip": (lambda: between(lambda h: h.flip(1)), MIXES),
    "roll": (lambda: between(lambda h: h.roll(1, 1)), MIXES),
    "cumulative sum": (lambda: between(lambda h: h.cumsum(1)), MIXES),
    "functional layer norm": (lambda: between(lambda h: F.layer_norm(h, h.shape[1:])), MIXES),
    "detached mean": (lambda: between(lambda h: h - h.detach().mean(1, keepdim=True)), MIXES),
    "shuffle": (lambda: between(shuffle), f"{MIXES}|{CRASHES}"),
    "sum with the input": (lambda: trap(lambda n, h, x: n.b(h + x)), CRASHES),
    "hard-coded view": (lambda: between(lambda h: h.view(-1, 6)), CRASHES),
    "buffer for each channel": (lambda: between(lambda h: h * torch.arange(6)), CRASHES),
    "consumer that also reads the input": (lambda: trap(lambda n, h, x: n.b(h) * n.b(x)), CRASHES),
    "consumer called through F.linear": (
        lambda: trap(lambda n, h, x: n.c(F.linear(h, n.b.weight)), c=nn.Linear(3, 3)),
        "sliced, padded or reshaped",
    ),
    "consumer also called through F.linear": (
        lambda: trap(lambda n, h, x: n.b(h) + F.linear(x, n.b.weight)),
        SHARED,
    ),
    "tied": (tied, SHARED),
    "weight norm": (
        lambda: trap(a=nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))),
        IRREGULAR,
    ),
    "parametrized consumer": (
        lambda: trap(b=nn.utils.parametrizations.orthogonal(nn.Linear(6, 3))),
        IRREGULAR,
    ),
    "prune mask": (masked, IRREGULAR),
    "hook": (hooked, IRREGULAR),
    "forward of its own": (lambda: trap(b=Standardised(6, 3)), IRREGULAR),
    "slice": (lambda: between(lambda h: h[:, :4], b=nn.Linear(4, 3)), "sliced, padded or reshaped"),
    "unequal split": (
        lambda: between(lambda h: torch.cat(h.split([1, 1, 1, 3], 1), 1)),
        "unequal parts",
    ),
    "one channel": (lambda: trap(a=nn.Linear(6, 1), b=nn.Linear(1, 3)), "none to spare"),
    "plain RNN": (
        lambda: trap(lambda n, h, x: n.b(n.lstm(h[None])[0][0]), lstm=nn.RNN(6, 6)),
        f"has no adapter|{CRASHES}",
    ),
    "noise in training": (
        lambda: trap(lambda n, h, x: n.b(h + torch.randn(6) if n.training else h)),
        r"runs only in train\(\)",
    ),
    "auxiliary head": (lambda: trap(auxiliary, aux=nn.Linear(6, 3)), r"runs only in train\(\)"),
}


@pytest.mark.parametrize(("build", "reason"), TRAPS.values(), ids=TRAPS)
def test_a_trap_is_skipped_with_its_reason(build, reason):
    model = build()
    dense, report = prune(model, vectors)
    assert re.search(reason, report.skipped["a"])
    assert narrowed(dense, model) == {"sound.0"}
    assert distance(model, dense, vectors(64)) < 1e-3
    model.train()(vectors(4)).sum().backward()


def test_torch_pruning_accepts_a_cut_that_the_trial_refuses():
    model, x = between(lambda h: h.flip(1)), vectors(8)
    silenced = copy.deepcopy(model)
    silenced.b.weight.data[:, 0] = 0
    assert MIXES in prune(copy.deepcopy(model), vectors)[1].skipped["a"]
    graph = tp.DependencyGraph().build_dependency(model, (x,))
    group = graph.get_pruning_group(model.a, tp.prune_linear_out_channels, [0])
    assert graph.check_pruning_group(group)
    group.prune()
    assert distance(model, silenced, x) > 0.01


def test_a_fault_behind_tiny_weights_is_found():
    model = trap(lambda n, h, x: 1e-8 * n.b(h.flip(1)))
    assert MIXES in prune(model, vectors)[1].skipped["a"]


def test_a_grouped_convolution_over_a_concatenation_is_skipped():
    model = Net(
        lambda n, x: n.head(relu(torch.cat([n.a(x), n.b(x)], 1))),
        a=conv(4, 8),
        b=conv(4, 8),
        head=conv(16, 4, groups=2),
    )
    dense, report = prune(model, images)
    assert all("same offsets" in report.skipped[name] for name in "ab")
    assert distance(model, dense, images(4)) == 0


def test_layers_that_the_model_does_not_call_are_reported():
    model = trap(lambda n, h, x: n.b(h) + x @ n.matrix, unused=nn.Linear(2, 2))
    model.matrix = nn.Parameter(torch.randn(6, 3))
    skipped = prune(model, vectors)[1].skipped
    assert "did not run on `example_inputs`" in skipped["unused"]
    assert "bare parameter in a matrix product" in skipped["matrix"]


def test_a_layer_that_runs_without_gradients_is_reported():
    model = between(torch.Tensor.detach)
    dense, report = prune(model, vectors)
    assert "autograd does not lead" in report.skipped["a"]
    assert narrowed(dense, model) == {"sound.0"}


def test_a_layer_whose_indices_are_an_output_is_skipped():
    parts = {"a": nn.Linear(6, 8), "b": nn.Linear(8, 3)}
    model = Net(lambda n, x: (n.b(h := n.a(x).tanh()), h.argmax(1)), **parts)
    assert MIXES in prune(model, vectors)[1].skipped["a"]


def test_the_trial_in_train_mode_leaves_moving_averages_alone():
    def wiring(n, h, x):
        if n.training:
            n.average.lerp_(x.mean(0), 0.1)
        return n.b(h)

    model = trap(wiring)
    model.register_buffer("average", torch.zeros(6))
    dense, _ = prune(model, vectors)
    assert "a" in narrowed(dense, model)
    assert not model.average.any()


def test_a_model_that_needs_labels_in_train_mode_is_pruned():
    def wiring(n, h, x):
        assert not n.training
        return n.b(h)

    dense, _ = prune(model := trap(wiring), vectors)
    assert "a" in narrowed(dense, model)


def test_a_container_in_ignored_layers_stands_for_its_contents():
    model = trap()
    dense, report = prune(model, vectors, ignored_layers=[model.sound])
    assert narrowed(dense, model) == {"a"}
    assert "ignored_layers" in report.skipped["sound.0"]


def test_root_module_types_choose_the_groups():
    model = nn.Sequential(conv(4, 8), nn.ReLU(), nn.Flatten(), mlp(inputs=288))
    dense, report = prune(model, images, root_module_types=[nn.Linear])
    assert narrowed(dense, model) == {"3.0"}
    assert "root_module_types" in report.skipped["0"]
