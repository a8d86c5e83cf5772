"""Two real processes over gloo, each with its share of the data, against one with all of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tp_mtlasso as mtl
from tests.networks import digits, error, mlp, prune, same_state, trained_resnet, widths

TARGETS = [{"lam_ratio": 0.1}, {"target_macs": 0.5}, {"pruning_ratio": 0.5}]
RECOVERED = {"target_macs": 0.1, "factorize": True, "recover": 60}
REGRESSED = {"pruning_ratio": 0.75, "validation": 0}
# These fit in one batch and all their positions are used, so nothing is left to chance. They are
# also more than the influence is measured on, while each rank's share is fewer.
SAMPLES = 100


def regressor():
    """Return a network whose outputs differ in scale, and samples for it."""
    torch.manual_seed(0)
    dense = mlp(4, 32, 3)
    dense[-1].weight.data *= torch.tensor([[1.0], [10.0], [100.0]])
    return dense, torch.randn(SAMPLES, 4)


def rank(folder, number):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=number, world_size=2)
    dense = torch.load(folder / "dense.pt", weights_only=False)
    x = digits(spatial=True)[0][:SAMPLES].tensor_split([35])[number]  # unequal shares
    with pytest.raises(mtl.ModelError, match=r"Prune its `\.module`"):
        prune_wrapped = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        mtl.MultiTaskLassoPruner(prune_wrapped, x, calibration=x)
    torch.save([prune(dense, x, **target) for target in TARGETS], folder / f"{number}.pt")
    # On a hundred samples, whether training beats the refit is a matter of chance.
    more = digits(spatial=True)[0][:600].tensor_split([250])[number]
    torch.save(prune(dense, more, **RECOVERED), folder / f"recovered {number}.pt")
    lopsided(number, folder)
    dense, x = regressor()
    share = x.tensor_split([2])[number]  # two samples do not show that the outputs have units
    torch.save(prune(dense, share, **REGRESSED)[0], folder / f"regressor {number}.pt")
    dist.destroy_process_group()


def lopsided(number, folder):
    """Ranks that differ in what they were given still decide alike."""
    torch.manual_seed(number)
    x = torch.randn(300 if number else 1, 4)
    with pytest.raises(mtl.ModelError, match="ranks differ"):
        prune(mlp(4, 16, 2), x)
    torch.manual_seed(0)
    dense = mlp(4, 16, 2)
    with pytest.raises(mtl.MemoryLimitError):
        prune(dense, x, memory_limit="1 KB" if number else None)
    with pytest.warns(mtl.MTLassoWarning, match="came out different"):
        prune(dense, x, pruning_ratio=0.5 if number else 0.75)
    validation_of_one_rank = prune(dense, x, pruning_ratio=0.5, validation=0.02)[0]
    torch.save(validation_of_one_rank, folder / f"lopsided {number}.pt")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
def test_all_ranks_end_with_one_model_as_good_as_a_single_process_gives(tmp_path):
    dense, (x, unseen) = trained_resnet(), digits(spatial=True)
    torch.save(dense, tmp_path / "dense.pt")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.data.test_processes", str(tmp_path)]
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, number], cwd=root, env=environment) for number in "01"]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()

    first, second = (torch.load(tmp_path / f"{number}.pt", weights_only=False) for number in "01")
    for target, (slim, report), (other, other_report) in zip(TARGETS, first, second, strict=True):
        assert same_state(slim, other)
        assert report == other_report
        alone, _ = prune(dense, x[:SAMPLES], **target)
        assert widths(slim) == widths(alone)
        assert error(slim, alone, unseen) < 1e-3
    (slim, report), (other, _) = (
        torch.load(tmp_path / f"recovered {n}.pt", weights_only=False) for n in "01"
    )
    assert same_state(slim, other) and report.ranks
    assert report.output_error < report.recovery.output_error_before
    assert same_state(
        *(torch.load(tmp_path / f"lopsided {n}.pt", weights_only=False) for n in "01")
    )
    dense, x = regressor()
    slim = torch.load(tmp_path / "regressor 0.pt", weights_only=False)
    assert error(slim, prune(dense, x, **REGRESSED)[0], torch.randn(SAMPLES, 4)) < 1e-3


if __name__ == "__main__":
    rank(Path(sys.argv[1]), int(sys.argv[2]))
