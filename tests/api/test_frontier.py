import pytest

import tp_mtlasso as mtl
from tests.networks import digits, error, parameters, trained_mlp, trained_resnet
from tests.trust.witness import everything_about

X, UNSEEN = digits(spatial=True)


def score(model):
    return -error(model.eval(), trained_resnet(), UNSEEN)


@pytest.mark.parametrize(
    "target", [{}, pytest.param({"speedup": 2, "recover": 10}, marks=pytest.mark.slow)]
)
def test_it_leaves_the_model_alone_and_any_candidate_can_be_applied(target, tmp_path):
    before = everything_about(model := trained_resnet().train())
    keywords = {
        "evaluate": score,
        "latency_fn": parameters,
        "factorize": True,
        "prune_blocks": True,
    }
    pruner = mtl.MultiTaskLassoPruner(model, X[:1], calibration=X[:300], **keywords, **target)
    frontier = pruner.frontier()
    assert everything_about(model) == before
    speedups = [report.speedup for report in frontier]
    assert len(set(speedups)) == 5 and speedups == sorted(speedups)
    assert frontier[0].score_after > frontier[-1].score_after
    assert len(str(frontier).splitlines()) == 8 and "speed-up" in frontier._repr_html_()
    assert len(frontier.plot(tmp_path / "frontier.png").axes[0].lines[0].get_xdata()) == 6

    report = frontier.apply(3)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    assert report is pruner.report and report.score_after == score(model)
    assert report.speedup == pytest.approx(parameters(trained_resnet()) / parameters(model))
    loaded = mtl.load(trained_resnet(), mtl.save(pruner, tmp_path / "slim"), X[:1])
    assert score(loaded) == report.score_after


@pytest.mark.parametrize(
    "change", [lambda m: m.bias.data.add_(1), lambda m: m.register_forward_hook(print)]
)
def test_a_model_that_has_changed_since_is_not_overwritten(change):
    model, x = trained_mlp(), X.flatten(1)
    frontier = mtl.MultiTaskLassoPruner(
        model, x[:1], calibration=x, latency_fn=parameters
    ).frontier()
    change(model[0])
    with pytest.raises(mtl.ArgumentError, match="has changed"):
        frontier.apply(0)
