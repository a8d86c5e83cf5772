"""What holds for any architecture."""

import copy
from functools import partial

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import tp_mtlasso as mtl
from tests.trust.architectures import Architecture, Block, architectures
from tests.trust.kinds import Stack, stacks
from tests.trust.witness import are_equal, cost_of, error_between, macs_of, prune, weight_of

TARGETS = st.sampled_from(
    [
        {"pruning_ratio": 0.5},
        {"tolerance": 0.2},
        {"target_params": 0.7},
        {"exact": True, "homogeneous_only": True},
        {"lam_ratio": 0.05, "homogeneous_only": True},
        {"pruning_ratio": 0.3, "global_pruning": True},
        {"target_macs": 0.6},
        {"pruning_ratio": 0.9},
        {"pruning_ratio": 0.25, "round_to": 2},
        {"target_macs": 0.5, "factorize": True},
        {"tolerance": 0.3, "factorize": True, "recover": 8},
        {"target_params": 0.6, "factorize": True, "recover": 8},
        {"pruning_ratio": 0.5, "recover": 8},
        {"target_macs": 0.4, "prune_blocks": True},
        {"target_params": 0.3, "prune_blocks": True, "factorize": True, "recover": 8},
        {"tolerance": 0.6, "prune_blocks": True},
    ]
)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # shrinking a failure would take many minutes
    )


def check_report(report, model, dense, aside, target):
    error = error_between(model, dense, aside)
    assert report.output_error == pytest.approx(error, rel=1e-3, abs=1e-5)
    assert error <= target.get("tolerance", np.inf)
    assert report.cost_before == pytest.approx(cost_of(dense))
    assert report.cost_after == pytest.approx(cost_of(model))
    assert max(report.cost_after, report.cost_balanced) <= report.cost_before * (1 + 1e-6)
    sizes = [sum(p.numel() for p in network.parameters()) for network in (dense, model)]
    assert [report.params_before, report.params_after] == sizes
    assert sizes[1] <= target.get("target_params", 1) * sizes[0] + 1e-6


def check_pruning(architecture, target):
    dense, model = architecture.build(), architecture.build()
    x, aside = architecture.data(48), architecture.data(16, seed=1)
    try:
        report = prune(model, x, validation=aside, **target)
    except mtl.InfeasibleError:
        assert target.keys() & {"target_macs", "target_params", "global_pruning"}
        assert are_equal(model, dense)
        return
    check_report(report, model, dense, aside, target)
    assert (report.macs_before, report.macs_after) == (macs_of(dense, x[:1]), macs_of(model, x[:1]))
    assert report.macs_after <= target.get("target_macs", 1) * report.macs_before + 1e-6
    for layer in report.layers:
        if any(layer.name.startswith(f"{block}.") for block in report.blocks):
            assert layer.name not in dict(model.named_modules())
            continue
        made = layer.name + ".second_factor" * (layer.name in report.ranks)
        widths = [
            len(weight_of(dense.get_submodule(layer.name))),
            len(weight_of(model.get_submodule(made))),
        ]
        assert [layer.width_before, layer.width_after] == widths
    for name, rank in report.ranks.items():
        assert len(model.get_submodule(name).first_factor.weight) == rank
    if "recover" in target:
        assert report.output_error <= report.recovery.output_error_before
    if target.get("exact"):
        assert error_between(model, dense, x) <= 1e-3
    sum(y.sum() for y in model.train()(x)).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def check_stack(stack, target, folder):
    dense, model, x, aside = stack.build(), stack.build(), stack.data(48), stack.data(16, seed=1)
    cuts = {"prune_num_heads": True, "prune_hidden_size": stack.seed % 2 == 0}
    pruner = mtl.MultiTaskLassoPruner(
        model, x[:2], calibration=x, validation=aside, **cuts, **target
    )
    try:
        report = pruner.step()
    except mtl.InfeasibleError:
        assert target.keys() & {"target_macs", "target_params", "global_pruning"}
        assert are_equal(model, dense)
        return
    check_report(report, model, dense, aside, target)
    assert report.params_after < report.params_before or target.get("pruning_ratio", 0) < 0.5
    assert are_equal(mtl.load(dense, mtl.save(pruner, folder / "slim"), x), model)
    model.train()(x).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def check_rebalancing(architecture):
    dense, x = architecture.build(), architecture.data(64)
    model = mtl.rebalance(architecture.build(), x[:1])
    assert error_between(model, dense, 5 * x) <= 1e-4
    assert cost_of(model) <= cost_of(dense) * (1 + 1e-6)
    again = mtl.rebalance(copy.deepcopy(model), x[:1])
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-6)


@examples(25)
@given(architectures(), TARGETS)
def test_the_slim_model_runs_costs_no_more_and_is_as_reported(architecture, target):
    check_pruning(architecture, target)


@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
@examples(10)
@given(stack=stacks(), target=TARGETS)
def test_the_same_holds_with_norms_heads_experts_and_recurrent_layers(tmp_path, stack, target):
    check_stack(stack, target, tmp_path)


@examples(25)
@given(architectures())
def test_rebalancing_keeps_outputs_and_is_idempotent(architecture):
    check_rebalancing(architecture)


def test_collinear_blocks_are_chosen_among_in_double_precision():
    block = Block("chain", 0, 0, 9, "identity", bias=True, norm=False)
    check_pruning(Architecture((block,), 1, True, 3, double=True, seed=0), {"pruning_ratio": 0.5})


def test_a_gate_that_is_shut_on_the_example_is_not_rescaled_on_both_sides():
    blocks = (
        Block("chain", 2, 1, 3, "identity", bias=True, norm=False),
        Block("chain", 2, 1, 4, "identity", bias=False, norm=False),
        Block("chain", 1, 2, 1, "relu", bias=True, norm=False),
        Block("gate", 0, 1, 3, "relu", bias=False, norm=False),
    )
    check_rebalancing(Architecture(blocks, 0, False, 1, double=True, seed=25304))


WITH_BLOCKS = {"tolerance": 0.6, "prune_blocks": True}
WITH_EVERYTHING = {"target_params": 0.3, "prune_blocks": True, "factorize": True, "recover": 8}


def test_an_activation_in_place_after_a_removed_block_leaves_the_input_alone():
    block = Block("residual", 0, 1, 9, "relu_", bias=True, norm=False)
    check_pruning(Architecture((block, block), 0, True, 1, double=False, seed=7195), WITH_BLOCKS)


def test_a_removed_branch_leaves_no_layer_behind_that_only_it_read():
    blocks = (
        Block("shared", 1, 1, 12, "relu", bias=False, norm=False),
        Block("add", 0, 2, 6, "relu6", bias=True, norm=False),
        Block("residual", 2, 1, 6, "identity", bias=True, norm=True),
        Block("chain", 0, 1, 1, "relu_", bias=False, norm=True),
    )
    check_pruning(Architecture(blocks, 0, False, 3, double=True, seed=393), WITH_EVERYTHING)


def test_one_output_that_is_near_zero_does_not_stop_rebalancing():
    chain = Block("chain", 0, 2, 4, "leaky", bias=False, norm=True)
    first = Block("cat", 1, 2, 1, "relu", bias=False, norm=False)
    last = Block("shared", 0, 0, 6, "relu6", bias=True, norm=False)
    check_rebalancing(Architecture((first, chain, chain, last), 3, True, 1, False, seed=3502))


HARD_STACKS = {
    "an expert that the dense model never uses": (
        Stack((("group norm", 2, True), ("lstm", 1, False), ("experts", 1, True)), 12, 2739),
        {"pruning_ratio": 0.9},
    ),
    "an expert that the slim model never uses": (
        Stack((("ghost", 2, True), ("biased attention", 2, True), ("experts", 2, True)), 8, 8197),
        {"tolerance": 0.3, "factorize": True, "recover": 8},
    ),
    "outputs that are viewed as wide as the inputs": (
        Stack((("shuffle", 2, False), ("experts", 1, False)), 8, 1809),
        WITH_EVERYTHING,
    ),
    "a sum inside a module that has no skip connection": (
        Stack((("ghost", 2, False), ("rms norm", 1, True), ("ghost", 2, False)), 12, 12780),
        WITH_BLOCKS,
    ),
}


@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
@pytest.mark.parametrize("name", HARD_STACKS)
def test_it_holds_with(name, tmp_path):
    check_stack(*HARD_STACKS[name], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(20))
@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
def test_pruning_and_rebalancing_hold_on_two_thousand_architectures(part, tmp_path):
    @seed(part)
    @settings(examples(100), derandomize=False)
    @given(stacks() if part % 2 else architectures(), TARGETS)
    def check(architecture, target):
        if part % 2:
            check_stack(architecture, target, tmp_path)
        else:
            check_pruning(architecture, target)
            check_rebalancing(architecture)

    check()


@torch.no_grad()
def disguise(model, generator):
    """Permute and rescale each layer's neurons. Returns their old numbers, by the layer's name."""
    orders = {}
    for i, layer in enumerate(model.layers):
        width = len(layer[0].weight)
        orders[f"layers.{i}.0"] = order = torch.randperm(width, generator=generator)
        scales = 10 ** (4 * torch.rand(width, generator=generator) - 2)
        for tensor in (t for t in layer.state_dict().values() if t.dim()):
            tensor.copy_(tensor[order])
        for parameter in layer[-1].parameters():
            parameter.movedim(0, -1).mul_(scales)
        wired = zip(model.layers, model.wiring, strict=True)
        readers = [later[0] for later, (_, source, _) in wired if source == i + 1]
        for reader in readers or [model.heads[str(i + 1)]]:
            blocks = reader.weight.view(len(reader.weight), width, -1)
            blocks.copy_(blocks[:, order] / scales[:, None])
    return orders


def dropped_neurons(model, x):
    pruner = mtl.MultiTaskLassoPruner(model, x[:1], calibration=x, pruning_ratio=0.5)
    pruner.step()
    return {name: set(channels) for name, _, channels in pruner.pruning_history()}


@torch.no_grad()
def layers_with_ties(model, x):
    """Those with two neurons that are constant or copies, so that either would do."""
    tied = set()

    def inspect(name, _, __, y):
        neurons = y.movedim(1, 0).flatten(1).double()
        units = torch.nn.functional.normalize(neurons - neurons.mean(1, True), eps=1e-5)
        if (units.norm(dim=1) < 0.5).sum() > 1 or (units @ units.T).triu(1).abs().max() > 1 - 1e-9:
            tied.add(name)

    for i, activation in enumerate(model.activations):
        activation.register_forward_hook(partial(inspect, f"layers.{i}.0"))
    model(x)
    return tied


def check_disguise(architecture):
    x, model, disguised = architecture.data(96), architecture.build(), architecture.build()
    orders = disguise(disguised, torch.Generator().manual_seed(architecture.seed))
    assert error_between(disguised, model, x) < 1e-4
    dropped, others = dropped_neurons(model, x), dropped_neurons(disguised, x)
    renumbered = {name: {int(orders[name][k]) for k in gone} for name, gone in others.items()}
    assert renumbered.keys() == dropped.keys()
    for name in dropped.keys() - layers_with_ties(architecture.build(), x):
        assert renumbered[name] == dropped[name]
    assert error_between(disguised, model, x) < 1e-2


@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
@examples(15)
@given(architectures(homogeneous_chains=True))
def test_rescaling_and_permuting_neurons_does_not_change_which_are_kept(architecture):
    check_disguise(architecture)


@examples(15)
@given(architectures(), st.sampled_from([0.3, 0.03, 0.001]))
def test_the_certificate_holds_against_cvxpy_on_a_networks_features(architecture, ratio):
    model, seen = architecture.build(), []
    head = next(iter(model.heads.values()))
    head.register_forward_hook(lambda _, args, y: seen.extend([args[0][:, :16], y]))
    with torch.no_grad():
        model(architecture.data(24))
    features, targets = (tensor.double().numpy() for tensor in seen)
    lam = ratio * np.linalg.norm(features.T @ targets, axis=1).max() or 1.0

    def objective(weights):
        penalty = cp.sum(cp.norm(weights, axis=1))
        return cp.sum_squares(targets - features @ weights) / 2 + lam * penalty

    solution = mtl.solve(features, targets, lam)
    variable = cp.Variable(solution.weights.shape)
    cp.Problem(cp.Minimize(objective(variable))).solve(cp.CLARABEL)
    assert solution.converged
    assert solution.objective == pytest.approx(objective(solution.weights).value, rel=1e-8)
    # The gap certifies a lower bound, which no point that CVXPY finds can be under.
    assert solution.objective * (1 - solution.gap) <= objective(variable).value * (1 + 1e-9)
    assert solution.objective <= objective(variable).value * (1 + 1e-5)
