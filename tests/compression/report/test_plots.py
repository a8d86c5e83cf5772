from dataclasses import replace

import pytest

import tp_mtlasso as mtl
from tests import stock


@pytest.fixture(scope="module")
def report():
    x = stock.noise(512, 6)
    return mtl.MultiTaskLassoPruner(stock.mlp(), x[:1], calibration=x, target_macs=0.5).step()


def test_a_report_plots_its_widths_and_errors(report, tmp_path):
    widths, errors = report.plot(tmp_path / "report.svg").axes
    after = [layer.width_after for layer in report.layers]
    assert [bar.get_width() for bar in widths.patches] == [32, 24, *after]
    curves, dots = errors.lines[::2], errors.lines[1::2]
    assert [dot.get_ydata()[0] for dot in dots] == [layer.error for layer in report.layers]
    assert all(curve.get_ydata()[0] > curve.get_ydata()[-1] for curve in curves)
    assert "<svg" in (tmp_path / "report.svg").read_text()


def test_nothing_to_plot_and_nowhere_to_put_it_are_named(report, tmp_path):
    with pytest.raises(mtl.ArgumentError, match="no hidden layers"):
        replace(report, layers=()).plot()
    with pytest.raises(mtl.FileError, match="no folder"):
        report.plot(tmp_path / "missing" / "report.png")
