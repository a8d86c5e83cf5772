import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import tp_mtlasso as mtl
from tests import stock
from tests.stock import has_state, noise, state, stock_pruner

pytestmark = pytest.mark.filterwarnings("ignore:The output error is")

FIXTURE = Path(__file__).parent / "fixtures" / "version-1.safetensors"
ROWS, IMAGES, TOKENS = noise(64, 6), noise(32, 2, 6, 6), stock.tokens(64)


def pruned(model, x, **options):
    pruner = mtl.MultiTaskLassoPruner(model, x[:1], calibration=x, pruning_ratio=0.5, **options)
    pruner.step()
    return pruner


def assert_same(loaded, slim, x):
    assert has_state(loaded, state(slim)) and str(loaded) == str(slim)
    assert torch.equal(loaded(x), slim(x))


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return mtl.save(pruned(stock.mlp(), ROWS), tmp_path_factory.mktemp("saved") / "mlp.safetensors")


@pytest.mark.parametrize(
    ("build", "x"), [(stock.residual, IMAGES), (stock.joined, IMAGES), (stock.gated, ROWS)]
)
def test_a_fresh_dense_model_becomes_the_slim_one_bit_for_bit(build, x, tmp_path):
    pruner, fresh = pruned(build(), x), build(seed=1)
    assert pruner.report.params_after < pruner.report.params_before
    assert mtl.load(fresh, mtl.save(pruner, tmp_path / "slim"), x[:1]) is fresh
    assert_same(fresh, pruner.model, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_heads_ties_and_precision_come_back(dtype, tmp_path):
    pruner = pruned(stock.transformer(tied=True).to(dtype), TOKENS, prune_num_heads=True)
    path = mtl.save(pruner, tmp_path / "slim")
    loaded = mtl.load(stock.transformer(tied=True, seed=1), path, TOKENS[:1])
    assert loaded.attention.num_heads == 2 and loaded.head.weight is loaded.embed.weight
    assert "head.weight" not in load_file(path)
    assert_same(loaded, pruner.model, TOKENS)


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda **kw: stock.joined(**kw).to(memory_format=torch.channels_last), IMAGES),
        (lambda **kw: stock.mlp(activation=lambda: nn.LayerNorm(32), **kw), ROWS),
    ],
)
def test_a_stock_pruners_model_comes_back_after_fine_tuning(build, x, tmp_path):
    model = build()
    pruner = stock_pruner(model, x, iterative_steps=2)
    pruner.step(), pruner.step()
    model.train()(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    path = mtl.save(pruner, tmp_path / "slim")
    assert_same(mtl.load(build(seed=1), path, x[:1]), model.eval(), x)
    assert json.loads(metadata_of(path)["cuts"]) == pruner.pruning_history()


def test_a_stock_cut_of_multihead_attention_comes_back(tmp_path):
    def build():
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        return nn.Sequential(nn.Linear(6, 16), layer, nn.Linear(16, 3)).eval()

    x, slim = noise(8, 4, 6), build()
    pruner = stock_pruner(slim, x)
    pruner.step()
    loaded = mtl.load(build(), mtl.save(pruner, tmp_path / "slim"), x)
    assert loaded[1].self_attn.head_dim == 4
    assert_same(loaded, slim, x)


def test_memory_format_and_dtype_are_the_files_and_the_rest_is_the_models(tmp_path):
    slim = stock.residual().to(torch.float64, memory_format=torch.channels_last)
    path = mtl.save(pruned(slim, IMAGES.double()), tmp_path / "slim")
    fresh = stock.residual().train()
    fresh.stem.requires_grad_(False)
    mtl.load(fresh, path, IMAGES[:1])
    assert (
        fresh.training
        and not fresh.stem[0].weight.requires_grad
        and fresh.head.weight.requires_grad
    )
    assert fresh.inner[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_same(fresh.eval(), slim, IMAGES.double())


def test_the_dense_model_may_be_on_the_meta_device(saved):
    with torch.device("meta"):
        empty = stock.mlp()
    assert_same(mtl.load(empty, saved, ROWS), mtl.load(stock.mlp(), saved, ROWS), ROWS)


def test_after_two_pruners_the_original_loads_unless_strict(tmp_path):
    second = pruned(pruned(stock.mlp(), ROWS).model, ROWS)
    path = mtl.save(second, tmp_path / "slim")
    with pytest.raises(mtl.FileError, match="strict=False"):
        mtl.load(stock.mlp(), path, ROWS)
    assert_same(mtl.load(stock.mlp(), path, ROWS, strict=False), second.model, ROWS)
    with pytest.raises(mtl.FileError, match="no cut turns into"):
        mtl.load(stock.mlp(width=4), path, ROWS, strict=False)


@pytest.mark.slow
def test_another_process_loads_it_without_pickle(saved, tmp_path):
    script = (
        "import pickle, sys, torch, tp_mtlasso as mtl; from tests import stock\n"
        "torch.load = pickle.load = pickle.loads = None; x = stock.noise(64, 6)\n"
        "print(mtl.load(stock.mlp(seed=5), sys.argv[1], x)(x).tolist())"
    )
    root = Path(__file__).parents[3]
    printed = subprocess.check_output([sys.executable, "-c", script, saved], cwd=root)
    assert json.loads(printed) == mtl.load(stock.mlp(), saved, ROWS)(ROWS).tolist()


def test_a_file_of_the_first_release_opens_bit_for_bit():
    """53d057f wrote it, and noted its tensors' checksum and its outputs beside it."""
    path = FIXTURE.with_name("version-1-residual.safetensors")
    noted = json.loads(path.with_suffix(".json").read_text())
    slim = mtl.load(stock.residual(seed=1), path, IMAGES[:1])
    values = b"".join(tensor.numpy().tobytes() for tensor in slim.state_dict().values())
    assert hashlib.sha256(values).hexdigest() == noted["sha256"]
    assert slim(IMAGES[:2]).allclose(torch.tensor(noted["outputs"]), atol=1e-5)


def test_a_version_three_file_still_loads():
    """Of two residual blocks, the first has gone, and the second adds relu(x)."""
    dense, x = nn.Sequential(Residual(), Residual()), noise(9, 1)
    slim = mtl.load(dense, FIXTURE.with_name("version-3.safetensors"), x)
    assert type(slim[0]) is nn.Identity and slim(x).allclose(x + x.relu(), atol=1e-3)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, x):
        return x + self.layer(x).relu()


def test_a_version_two_file_still_loads():
    """It holds a 3×3 kernel of ones, as two factors of rank one."""
    dense, x = nn.Sequential(nn.Conv2d(2, 2, 3)), noise(4, 2, 3, 3)
    slim = mtl.load(dense, FIXTURE.with_name("version-2.safetensors"), x)
    assert [tuple(factor.weight.shape) for factor in slim[0]] == [(1, 2, 3, 1), (2, 1, 1, 3)]
    assert slim(x).flatten(1).allclose(x.sum((1, 2, 3))[:, None], atol=1e-3)


def test_a_version_one_file_still_loads():
    """It holds |x| as relu(x) + relu(−x), cut from four neurons to two."""
    dense, x = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1)), noise(9, 1)
    slim = mtl.load(dense, FIXTURE, x)
    assert slim[0].out_features == 2 and torch.equal(slim(x), x.abs())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: stock.mlp(width=64), r"'0' has .* \[6, 64\], but had \[6, 32\]"),
        (lambda: stock.mlp(outputs=5), r"'4' has .* \[24, 5\], but had \[24, 3\]"),
        (lambda: stock.mlp(activation=nn.GELU), "'1' is a GELU, but a ReLU in the file"),
        (lambda: stock.mlp()[:3], "file has a ReLU '3', which the model lacks"),
        (lambda: stock.mlp().append(nn.Softmax(1)), "Softmax '5', which the file lacks"),
        (lambda: stock.mlp()[:4].append(nn.Linear(24, 3, bias=False)), "tensor '4.bias'"),
        (stock.gated, "the model is a Gated, but a Sequential"),
    ],
)
def test_another_architecture_is_named_and_left_as_it_was(build, cause, saved):
    model = build()
    before = state(model)
    with pytest.raises(mtl.FileError, match=cause):
        mtl.load(model, saved, ROWS)
    assert has_state(model, before)


def test_another_stride_is_named(tmp_path):
    path = mtl.save(stock_pruner(stock.residual(), IMAGES), tmp_path / "slim")
    with pytest.raises(mtl.FileError, match=r"stride=\[2, 2\], but \[1, 1\]"):
        mtl.load(stock.residual(stride=2), path, IMAGES)


def test_a_model_that_fails_on_the_example_is_put_back(tmp_path):
    x, slim, fresh = noise(8, 4, 6), stock.recurrent(), stock.recurrent(seed=1)
    pruner = stock_pruner(slim, x, ignored=[slim.lstm])
    pruner.step()
    path, expected, shown = mtl.save(pruner, tmp_path / "slim"), fresh(x), str(fresh)
    with pytest.raises(mtl.DataError, match="fails on inputs"):
        mtl.load(fresh, path, noise(8, 4, 5))
    assert torch.equal(fresh(x), expected) and str(fresh) == shown
    assert_same(mtl.load(fresh, path, x), slim, x)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-9], "truncated"),
        (lambda data: data[:200], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b"Linear", b"Lineal"), "checksum"),
        (lambda data: data.replace(b'_format":"1"', b'_format":"9"'), "version 9.*upgrade"),
    ],
)
def test_a_damaged_or_newer_file_is_named(damage, cause, saved, tmp_path):
    (path := tmp_path / "damaged").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(mtl.FileError, match=cause):
        mtl.load(stock.mlp(), path, ROWS)


def test_other_files_and_arguments_are_named(tmp_path):
    save_file(stock.mlp().state_dict(), tmp_path / "plain")
    torch.save(stock.mlp(), tmp_path / "pickled")
    for name, cause in (("plain", "no cuts"), ("pickled", "not a safetensors"), ("", "no file")):
        with pytest.raises(mtl.FileError, match=cause):
            mtl.load(stock.mlp(), tmp_path / name, ROWS)
    with pytest.raises(mtl.ArgumentError, match="takes the pruner"):
        mtl.save(stock.mlp(), tmp_path / "slim")


def test_a_failed_save_keeps_the_previous_file(tmp_path, monkeypatch):
    def full_disk(values, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    (path := tmp_path / "slim").write_bytes(b"previous")
    monkeypatch.setattr("tp_mtlasso.io.checkpoint.file.save_file", full_disk)
    with pytest.raises(mtl.FileError, match="No space"):
        mtl.save(stock_pruner(stock.mlp(), ROWS), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"previous"
