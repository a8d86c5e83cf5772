import json

import pandas as pd
import pytest
import torch

import tp_mtlasso as mtl
from tests import stock
from tests.stock import error, has_state, noise, state, stock_pruner

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")

METHODS = ["magnitude", "magnitude + refit", "lasso"]


def compared(model, x, ratios, **keywords):
    """The comparison, and the models that it made, by method."""
    seen = []

    def evaluate(slim):
        seen.append(slim)
        return torch.tensor(len(seen) - 1)

    comparison = mtl.compare(model, x[:1], iter(x.split(64)), evaluate, ratios, **keywords)
    return comparison, [seen[int(result.metric)] for result in comparison.results]


def test_all_methods_have_the_same_widths_and_true_figures_and_the_model_stays():
    model, x = stock.mlp().train(), noise(1024, 6)
    before, fresh = state(model), noise(256, 6, seed=1)
    comparison, models = compared(model, x, [0.25, 0.5], validation=fresh)
    assert has_state(model, before) and model.training
    assert [r.method for r in comparison.results] == ["dense", *METHODS, *METHODS]
    assert [r.macs for r in comparison.results] == [1032, *[630] * 3, *[324] * 3]
    for result, slim in zip(comparison.results, models, strict=True):
        assert result.params == sum(p.numel() for p in slim.parameters())
        assert result.cost == pytest.approx(mtl.weight_decay_cost(slim))
        assert result.output_error == pytest.approx(error(slim, model, fresh), rel=1e-3)


def test_the_refit_beats_magnitude_alone_and_the_lasso_beats_both_on_average():
    errors = []
    for seed in range(4):
        comparison, _ = compared(stock.mlp(), noise(1024, 6, seed=seed), [0.5], validation=0.25)
        errors.append([result.output_error for result in comparison.results[-3:]])
    alone, refitted, lasso = torch.tensor(errors).mean(0)
    assert alone > refitted > lasso


@pytest.mark.parametrize("build", [stock.residual, stock.joined])
def test_the_baselines_are_a_stock_pruner_alone_and_with_refit(build):
    dense, model, x = build(), build(), noise(256, 2, 6, 6)
    _, (_, alone, refitted, _) = compared(dense, x, [0.25])
    pruner = stock_pruner(model, x, pruning_ratio=0.25)
    pruner.step()
    assert has_state(alone, state(model))
    mtl.refit(pruner, dense, x)
    assert error(refitted, dense, x) == pytest.approx(error(model, dense, x), rel=0.1)


def test_keywords_name_the_layers_of_the_original():
    model, x = stock.mlp(), noise(128, 6)
    _, models = compared(model, x, [0.5], ignored_layers=iter([model[0]]), round_to=5)
    assert [(m[0].out_features, m[2].out_features) for m in models[1:]] == [(32, 10)] * 3


def test_magnitude_sees_layers_that_the_stock_criterion_does_not_know():
    from transformers.pytorch_utils import Conv1D

    plain, x = stock.mlp(), noise(128, 6)
    model = stock.mlp()
    for i in (0, 2, 4):
        model[i] = Conv1D(plain[i].out_features, plain[i].in_features)
        model[i].weight.data, model[i].bias.data = (
            plain[i].weight.data.T.clone(),
            plain[i].bias.data.clone(),
        )
    stock_pruner(plain, x).step()
    assert error(compared(model, x, [0.5])[1][1], plain, x) < 1e-6


def test_it_prints_exports_and_plots(tmp_path):
    comparison, _ = compared(stock.mlp(), noise(128, 6), [0.25, 0.5])
    rows = json.loads(json.dumps(comparison.to_rows()))
    frame = pd.DataFrame(rows)
    assert frame.shape == (7, 12) and len(str(comparison).splitlines()) == 2 + 7
    figure = comparison.plot(tmp_path / "plot.png", size="params", metric="accuracy")
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    lasso = frame[frame.method == "lasso"].sort_values("params")
    assert list(lines) == ["dense", *METHODS]
    assert list(lines["lasso"].get_ydata()) == list(lasso.metric)
    assert list(lines["lasso"].get_xdata()) == list(100 * lasso.params / rows[0]["params"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("evaluate", "ratios", "keywords", "cause"),
    [
        (None, [0.5], {}, "must be a function"),
        (lambda model: {"accuracy": 1}, [0.5], {}, "one number"),
        (lambda model: 1, [], {}, "is empty"),
        (lambda model: 1, [50], {}, "must be a number in"),
        (lambda model: 1, [0.5], {"tolerance": 0.1}, "leave `tolerance` out"),
        (lambda model: 1, [0.5], {"roundto": 8}, "Did you mean `round_to`"),
    ],
)
def test_bad_arguments_are_named(evaluate, ratios, keywords, cause):
    with pytest.raises(mtl.ArgumentError, match=cause):
        mtl.compare(stock.mlp(), noise(1, 6), noise(64, 6), evaluate, ratios, **keywords)
