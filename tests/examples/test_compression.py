import pytest


@pytest.fixture(scope="module")
def results(quick, fashion):
    return quick("compression")


@pytest.mark.slow
def test_the_head_narrows_at_the_same_loss_and_accuracy(results):
    for result in results:
        assert [layer.name for layer in result.report.layers] == ["fc1", "fc2"]
        for layer in result.report.layers:
            assert layer.width_after < 0.9 * layer.width_before
            assert layer.width_after <= layer.bound
        assert result.losses[1] == pytest.approx(result.losses[0], rel=0.01)
        assert result.accuracies[1] == pytest.approx(result.accuracies[0], abs=0.5)
    assert results[-1].accuracies[1] > 70


@pytest.mark.slow
def test_the_gap_in_cost_closes_with_training(results):
    early, late = results
    assert 0 < late.gap < early.gap / 3
