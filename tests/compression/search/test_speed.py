import copy
import itertools
import math

import pytest
import torch
from torch import nn

import tp_mtlasso as mtl
from tests.networks import digits, error, prune, same_state, trained_mlp, trained_resnet, widths
from tp_mtlasso.compression.timing import clocks
from tp_mtlasso.io.onnx.latency import measure_shortest_times

X, UNSEEN = digits()


def clock(multiple=1, each=0.0, rates=None):
    """Kernels that work in blocks of channels, with a fixed cost for each layer."""

    def seconds(model):
        total = 0.0
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                blocks = math.prod(math.ceil(n / multiple) for n in layer.weight.shape[:2])
                work = blocks * multiple**2 * layer.weight[0, 0].numel()
                total += each + (rates or {}).get(name, 1) * work
        return 1e-9 * total

    return seconds


@pytest.mark.parametrize("speedup", [1.3, 2, 4])
@pytest.mark.parametrize("seconds", [clock(), clock(8, 300), clock(rates={"4": 30})])
def test_the_model_is_as_fast_as_asked_and_not_much_faster(seconds, speedup):
    slim, report = prune(trained_mlp(), X, speedup=speedup, latency_fn=seconds)
    assert report.speedup == pytest.approx(seconds(trained_mlp()) / seconds(slim))
    assert speedup <= report.speedup <= 1.15 * speedup
    assert f"{report.speedup:.2f} times as fast" in str(report)


@pytest.mark.slow
def test_the_kernels_blocks_are_found_and_no_guess_at_macs_does_better():
    dense, seconds = trained_mlp(), clock(16, 500)
    slim, _ = prune(dense, X, speedup=2, latency_fn=seconds)
    assert [width % 16 for width in widths(slim)] == [0, 0]
    guesses = itertools.product((0.45, 0.35, 0.25), (None, 16))
    rivals = [prune(dense, X, target_macs=macs, round_to=step)[0] for macs, step in guesses]
    errors = [error(m, dense, UNSEEN) for m in rivals if seconds(m) <= seconds(dense) / 2]
    assert error(slim, dense, UNSEEN) <= 1.02 * min(errors)


def test_a_slow_layer_is_cut_the_most():
    fair, _ = prune(trained_mlp(), X, speedup=2, latency_fn=clock())
    skewed, _ = prune(trained_mlp(), X, speedup=2, latency_fn=clock(rates={"4": 100}))
    assert widths(skewed)[0] > widths(fair)[0] and widths(skewed)[1] < 0.8 * widths(fair)[1]


def test_where_each_layer_costs_the_same_blocks_go_and_nothing_is_split():
    keywords = {"speedup": 1.4, "latency_fn": clock(each=1e5), "factorize": True}
    _, report = prune(
        trained_resnet(), digits(spatial=True)[0][:300], prune_blocks=True, **keywords
    )
    assert len(report.blocks) == 1 and not report.ranks and report.speedup >= 1.4


def test_a_speed_out_of_reach_names_the_best_on_offer_and_changes_nothing():
    model, seconds = trained_mlp(), clock(32, 4000)
    best = seconds(model) / (1e-9 * (3 * 4000 + 64 * 32 + 2 * 32 * 32))
    pruner = mtl.MultiTaskLassoPruner(model, X[:1], calibration=X, speedup=3, latency_fn=seconds)
    with pytest.raises(
        mtl.InfeasibleError, match=f"best on offer is {math.floor(100 * best) / 100}"
    ):
        pruner.step()
    assert same_state(model, trained_mlp())


@pytest.mark.slow
def test_without_a_latency_fn_the_exported_models_are_timed(monkeypatch):
    def by_hidden_widths(runtimes, inputs, *_):
        assert all(
            len(runtime.execute(runtime.order_inputs(inputs))["output"]) == 2
            for runtime in runtimes
        )
        return [clock()(dense), clock()(slim)]

    monkeypatch.setattr(clocks, "measure_shortest_times", by_hidden_widths)
    slim = copy.deepcopy(dense := trained_mlp())
    report = mtl.MultiTaskLassoPruner(slim, X[:2], calibration=X, speedup=2).step()
    assert report.speedup == pytest.approx(clock()(dense) / clock()(slim)) and report.speedup >= 2
    assert [width % 8 for width in widths(slim)] == [0, 0]


def test_the_function_gets_the_model_in_its_own_precision():
    def seconds(model):
        dtypes.update(parameter.dtype for parameter in model.parameters())
        return clock()(model)

    dtypes = set()
    prune(trained_mlp().bfloat16(), X, speedup=2, latency_fn=seconds)
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"speedup": 0.5}, "`speedup` must be"),
        ({"speedup": 2, "latency_fn": lambda _: 0}, "above zero"),
        ({"speedup": 2, "latency_fn": lambda _: None}, "one number"),
        ({"speedup": 2, "max_drop": 1}, "one target"),
        ({"max_drop": 1}, "needs `evaluate`"),
        ({"max_drop": 1, "evaluate": lambda _: math.nan}, "for the dense model"),
        ({"pruning_ratio": 0.5, "prune_blocks": True}, "cuts channels and nothing else"),
    ],
)
def test_bad_arguments_are_named(keywords, cause):
    with pytest.raises(mtl.ArgumentError, match=cause):
        prune(trained_mlp(), X, **keywords)


def test_a_glitch_of_the_clock_is_not_taken_for_the_shortest_time():
    class Idle:
        order_inputs = execute = staticmethod(lambda _: None)

    ticks = iter([0, 1.1, 0, 0, 0, 1.0, 0, 1.2, 0, 1.3])
    assert measure_shortest_times([Idle()], {}, 5, 0.0, ticks.__next__) == [1.0]
