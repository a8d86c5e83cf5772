import copy

import peft
import pytest
import timm
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import tp_mtlasso as mtl
from tests.structure.graph.toys import (
    Net,
    conv,
    distance,
    images,
    mlp,
    plant_twins,
    prune,
    vectors,
    widths,
)
from tests.zoo import instances as zoo
from tests.zoo.catalogue import text


def photos(count):
    return torch.rand(count, 3, 32, 32)


def detector(kind):
    backbone = nn.Sequential(conv(3, 8, 3, stride=4), nn.ReLU(), conv(8, 8, 3), nn.ReLU())
    backbone.out_channels, anchors = 8, AnchorGenerator(((8,),), ((1.0,),))
    if kind == "one stage":
        return detection.RetinaNet(backbone, 3, 32, 32, anchor_generator=anchors, score_thresh=0)
    head = detection.faster_rcnn.TwoMLPHead(8 * 4, 16)
    parts = {"box_head": head, "box_predictor": detection.faster_rcnn.FastRCNNPredictor(16, 3)}
    parts |= {"rpn_anchor_generator": anchors, "box_roi_pool": MultiScaleRoIAlign(["0"], 2, 2)}
    return detection.FasterRCNN(backbone, None, 32, 32, **parts)


@pytest.mark.parametrize("kind", ["one stage", "two stages"])
def test_a_detector_is_measured_before_its_post_processing_and_the_report_says_so(kind):
    model = detector(kind).eval()
    plant_twins(
        model, set(list(widths(model))[:2]) | {n for n in widths(model) if "conv" in n or "fc" in n}
    )
    dense, report = prune(
        model, lambda n: list(photos(n)), calibration=[list(photos(2)) for _ in range(24)]
    )
    assert report.macs_after < 0.5 * report.macs_before and "post-processing" in str(report)
    x = list(photos(1))
    torch.testing.assert_close(*(m(x)[0]["scores"][:5] for m in (model, dense)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "mobilenetv3_small_050"])
@pytest.mark.slow
def test_timms_stated_widths_follow_a_cut_and_a_load(name, tmp_path):
    model, x = timm.create_model(name, num_classes=4).eval(), photos(24)
    pruner = mtl.MultiTaskLassoPruner(model, x[:2], calibration=x, pruning_ratio=0.25, validation=0)
    pruner.step()
    loaded = mtl.load(
        timm.create_model(name, num_classes=4).eval(), mtl.save(pruner, tmp_path / "m"), x
    )
    for slim in (model, loaded):
        maps = slim.forward_intermediates(x, intermediates_only=True)
        assert [entry["num_chs"] for entry in slim.feature_info] == [y.shape[1] for y in maps]
        assert slim.forward_features(x).shape[1] == slim.num_features
        slim.reset_classifier(5)
        assert slim(x).shape == (24, 5)


def test_adapters_follow_their_base_layers_and_peft_reloads_them(tmp_path):
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "up_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(zoo.llama(), config).eval()
    dense, report = prune(model, text, pruning_ratio=0.25)
    assert report.params_after < report.params_before and "LoRA" in str(report)
    assert {w for name, w in widths(model).items() if "lora_A" in name} == {4}
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(copy.deepcopy(model).unload(), tmp_path)
    assert distance(again, model, text(4)) < 1e-6
    with pytest.raises(mtl.ArgumentError, match="merge_and_unload"):
        mtl.update_config(dense)


class Halved(nn.Module):
    def __init__(self):
        super().__init__()
        self.c, self.both, self.last = 6, conv(4, 12), conv(6, 2)

    def forward(self, x):
        return self.last(torch.mul(*self.both(x).chunk(2, 1)))

    def for_export(self, x):
        return self.last(torch.mul(*self.both(x).split((self.c, self.c), 1)))


def test_a_part_size_that_only_an_export_reads_follows_the_cut():
    prune(model := Halved(), images)
    assert model.c == 3 and model.for_export(x := images(2)).equal(model(x))


def test_the_convolution_before_a_pixel_shuffle_loses_whole_shuffled_channels():
    model = nn.Sequential(conv(4, 24), nn.PixelShuffle(2), nn.ReLU(), conv(6, 2, 3))
    model[3].weight.data[:, ::2] = 0
    dense, _ = prune(model, images)
    assert widths(model)["0"] == 12 and distance(model, dense, images(4)) < 1e-3


def test_a_sum_with_a_ghost_module_loses_channels_in_pairs():
    def ghost(net, x):
        stream = net.stem(x)
        primary = net.primary(stream)
        return net.head(stream + torch.cat([primary, net.cheap(primary)], 1))

    parts = {"primary": conv(8, 4), "cheap": conv(4, 4, 3, groups=4), "head": conv(8, 2)}
    model = Net(ghost, stem=conv(4, 8), **parts)
    for reader in (model.primary, model.head):
        reader.weight.data[:, ::2] = 0
    dense, _ = prune(model, images)
    assert widths(model) == {"stem": 4, "primary": 2, "cheap": 2, "head": 2}
    assert distance(model, dense, images(4)) < 1e-3


def test_every_module_with_weights_is_pruned_or_has_its_reason():
    def wiring(net, x):
        return net.mixer(net.norm(net.body(x)), net.fixed(x))

    model = Net(
        wiring, body=mlp(), norm=nn.LayerNorm(3), fixed=nn.Linear(6, 5), mixer=nn.Bilinear(3, 5, 2)
    )
    _, report = prune(model, vectors)
    assert report.skipped.keys() >= {"norm", "fixed", "mixer"}
    assert sum(report.out_of_reach.values()) == pytest.approx(30 / (48 + 24 + 30))
    assert "29% of the MACs were out of reach" in str(report)


def test_ignored_layers_takes_names_and_globs():
    def ignoring(*names):
        prune(
            model := nn.Sequential(mlp(), nn.ReLU(), mlp(inputs=3)), vectors, ignored_layers=names
        )
        return list(widths(model).values())

    assert ignoring("0.0", "0.2") == [8, 3, 4, 3] and ignoring("*.0") == [8, 1, 8, 3]
    with pytest.raises(mtl.ArgumentError, match=r"Did you mean '0\.0\.weight'"):
        ignoring("0.0.wieght")
