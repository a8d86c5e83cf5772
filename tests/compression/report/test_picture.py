import pytest

import tp_mtlasso as mtl
from tests.networks import digits, parameters, trained_mlp
from tests.stock import noise, residual


@pytest.fixture(scope="module")
def report():
    x = digits()[0]
    return mtl.MultiTaskLassoPruner(
        trained_mlp(), x[:1], calibration=x, quality="close", latency_fn=parameters
    ).step()


def test_it_shows_the_loss_of_each_trial_and_the_chosen_model(report, tmp_path):
    figure = report.plot(tmp_path / "report.svg")
    trade_off, kept = figure.axes
    points = {c.get_label(): c.lines[0].get_xydata().tolist() for c in trade_off.containers}
    assert points["cut"] == [[trial.speedup, trial.measure.value] for trial in report.trials]
    chosen = [[report.speedup, report.verdict.measures[0].value]]
    assert points["chosen, on unseen samples"] == chosen
    assert figure.get_suptitle().startswith("The slim model is close")
    shares = [100 * layer.width_after / layer.width_before for layer in report.layers]
    assert [bar.get_width() for bar in kept.containers[1]] == pytest.approx(shares)
    assert "<svg" in (tmp_path / "report.svg").read_text()


@pytest.mark.filterwarnings("ignore:The slim model is badly damaged")
def test_a_factorised_layer_does_not_look_untouched():
    x, model = noise(128, 2, 6, 6), residual()
    report = mtl.MultiTaskLassoPruner(
        model,
        x[:1],
        calibration=x,
        target_macs=0.5,
        factorize=True,
        pruning_ratio_dict={model.stem[0]: 0, model.inner[0]: 0},
    ).step()
    ranks = {part.name: part.kept for part in report.parts if part.kind == "rank"}
    assert ranks and ranks.keys() == report.ranks.keys()
    for name, kept in ranks.items():
        dense = residual().get_submodule(name)
        assert kept == pytest.approx(parameters(model.get_submodule(name)) / parameters(dense))
    assert "MACs of a factorised layer" in report.plot().axes[1].get_legend_handles_labels()[1]


def test_nowhere_to_put_it_is_named(report, tmp_path):
    with pytest.raises(mtl.FileError, match="no folder"):
        report.plot(tmp_path / "missing" / "report.png")
