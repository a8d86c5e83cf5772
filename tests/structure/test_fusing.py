"""A model's own `fuse` or `reparameterize` still works on what the pruner returns."""

import copy

import pytest
import timm
import torch
from timm.utils import reparameterize_model
from torch import nn

import tp_mtlasso as mtl
from tests.structure.graph.toys import conv, distance, images, prune, unusual
from tp_mtlasso.model.libraries.timm import timm_width_updates

pytestmark = pytest.mark.filterwarnings("ignore::tp_mtlasso.MTLassoWarning")
FACTORS = {"pruning_ratio": None, "target_macs": 0.6, "factorize": True}


class Unit(nn.Module):
    """A convolution of low rank and its norm, which `fuse` folds into that same convolution."""

    def __init__(self, inputs):
        super().__init__()
        self.conv, self.norm = conv(inputs, 16, 3, bias=False), unusual(nn.BatchNorm2d(16))
        halves = torch.randn(16, 3, 2), torch.randn(2, inputs, 3)
        self.conv.weight.data = torch.einsum("owr,rih->oihw", *halves) / (18 * inputs) ** 0.5

    def forward(self, x):
        return self.norm(self.conv(x)).tanh()

    def fuse(self):
        self.conv, self.norm = nn.utils.fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class Rebuilding(Unit):
    """Its `fuse` builds a new convolution, which would lose a first factor."""

    def fuse(self):
        super().fuse()
        weight, bias = self.conv.weight, self.conv.bias
        self.conv = conv(weight.shape[1], len(weight), 3)
        self.conv.weight, self.conv.bias = weight, bias


class Rigid(Unit):
    def fuse(self):
        assert len(self.conv.weight) == 16
        super().fuse()


def build(*kinds):
    return nn.Sequential(kinds[0](4), *(kind(16) for kind in kinds[1:]), conv(16, 3)).eval()


def test_a_norm_folds_into_factors_also_after_they_are_saved_and_loaded(tmp_path):
    model, x = build(Unit, Unit, Rebuilding), images(96)
    pruner = mtl.MultiTaskLassoPruner(
        model,
        x[:2],
        calibration=x,
        ignored_layers=[nn.BatchNorm2d],
        **FACTORS,
    )
    report = pruner.step()
    assert "1.conv" in report.ranks and "`fuse`" in report.skipped["2.conv"]
    loaded = mtl.load(build(Unit, Unit, Rebuilding), mtl.save(pruner, tmp_path / "slim"), x)
    assert distance(_fused(loaded), model, x) < 1e-5


def test_a_width_that_fusing_relies_on_stays():
    model = build(Rigid, Unit)
    _, report = prune(model, images)
    assert "`fuse`" in report.skipped["0.conv"] and model[1].conv.out_channels == 8
    assert distance(_fused(model), model, images(4)) < 1e-5


def test_factors_are_of_pytorchs_own_class_in_a_model_that_never_fuses():
    model = nn.Sequential(Unit(4).conv, nn.Tanh(), Unit(16).conv).eval()
    assert prune(model, images, **FACTORS)[1].ranks
    assert all(type(m).__module__.startswith("torch.") for m in model.modules())


def _fused(model):
    for unit in (fused := copy.deepcopy(model))[:-1]:
        unit.fuse()
    return fused


def test_a_depthwise_block_with_a_gate_keeps_the_groups_of_its_branches():
    model = timm.create_model("fastvit_t8")
    for update in list(timm_width_updates(model)):
        update()
    assert model.final_conv.groups == model.final_conv.conv_scale.conv.groups == 384


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["repvgg_a0", "mobileone_s0", "repvit_m0_9", "fastvit_t8", "repghostnet_050"]
)
def test_timm_reparameterizes_a_model_after_every_kind_of_cut(name):
    model, x = timm.create_model(name, num_classes=10), torch.randn(32, 3, 32, 32)
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)):
        norm.momentum = 1.0
        norm.weight.data.fill_(0.5)
    model.train()(x)  # Without statistics, the signal fades away in an untrained model.
    _, report = prune(model.eval(), lambda count: x[:count], prune_blocks=True, **FACTORS)
    assert report.macs_after <= 0.6 * report.macs_before
    assert distance(reparameterize_model(model).eval(), model, x) < 1e-3
