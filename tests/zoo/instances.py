"""Small instances of real architectures: the libraries' own classes, with few and narrow blocks."""

import timm
import torch
import transformers as hf
from torch import nn
from torchvision import models as tv
from torchvision.models import convnext, efficientnet, mobilenetv3, regnet, resnet
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.segmentation import deeplabv3

CLASSES, VOCABULARY = 7, 50


def thinned(build, divisor):
    """For the constructors that take no width: every hidden width, divided."""
    with torch.device("meta"):
        model = build()
    for name, old in list(model.named_modules()):
        if isinstance(old, nn.Conv2d | nn.Linear):
            sizes = old.weight.shape[1] * getattr(old, "groups", 1), len(old.weight)
            sizes = [size if size in (3, CLASSES) else size // divisor for size in sizes]
        if isinstance(old, nn.Conv2d):
            geometry = old.kernel_size, old.stride, old.padding, old.dilation, old.groups
            model.set_submodule(name, nn.Conv2d(*sizes, *geometry, bias=old.bias is not None))
        elif isinstance(old, nn.Linear):
            model.set_submodule(name, nn.Linear(*sizes))
        elif isinstance(old, nn.BatchNorm2d):
            model.set_submodule(name, nn.BatchNorm2d(old.num_features // divisor))
    return model


def alexnet():
    return thinned(lambda: tv.alexnet(num_classes=CLASSES), 32)


def vgg_bn():
    return thinned(lambda: tv.vgg11_bn(num_classes=CLASSES), 32)


def _resnet(block, divisor, **options):
    return thinned(lambda: tv.ResNet(block, [1, 1, 1, 1], CLASSES, **options), divisor)


def resnet18():
    return _resnet(resnet.BasicBlock, 16)


def resnet50():
    return _resnet(resnet.Bottleneck, 16)


def resnext():
    return _resnet(resnet.Bottleneck, 32, groups=2, width_per_group=128)


def densenet():
    return tv.DenseNet(4, (2, 2), 8, bn_size=2, num_classes=CLASSES)


def googlenet():
    model = thinned(lambda: tv.GoogLeNet(CLASSES, init_weights=False), 8)
    # The blocks that are left out take and give equal widths.
    model.inception4b = model.inception4c = model.inception5a = nn.Identity()
    return model


def mobilenet_v2():
    model = tv.MobileNetV2(CLASSES, 0.25, [[1, 16, 1, 1], [3, 24, 2, 2]])
    model.features[-1] = type(model.features[-1])(8, 32, 1, activation_layer=nn.ReLU6)
    model.classifier[1] = nn.Linear(32, CLASSES)
    return model


def mobilenet_v3():
    blocks = [(8, 3, 16, 8, True, "RE", 2), (8, 5, 24, 8, True, "HS", 1)]
    blocks = [mobilenetv3.InvertedResidualConfig(*block, 1, 1.0) for block in blocks]
    return tv.MobileNetV3(blocks, 32, CLASSES)


def efficientnet_():
    blocks = [
        efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 1),
        efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2),
    ]
    return tv.EfficientNet(blocks, 0.2, num_classes=CLASSES, last_channel=32)


def regnet_():
    blocks = regnet.BlockParams([1, 2], [16, 24], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return tv.RegNet(blocks, CLASSES, stem_width=8)


def convnext_():
    blocks = [convnext.CNBlockConfig(8, 16, 1), convnext.CNBlockConfig(16, None, 1)]
    return tv.ConvNeXt(blocks, layer_scale=0.5, num_classes=CLASSES)


def vit():
    return tv.VisionTransformer(16, 4, 2, 2, 16, 32, num_classes=CLASSES)


def swin():
    return tv.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [2, 2], num_classes=CLASSES)


def deeplab():
    def build():
        dilated = [False, True, True]
        body = tv.ResNet(resnet.Bottleneck, [1, 1, 1, 1], replace_stride_with_dilation=dilated)
        body = IntermediateLayerGetter(body, {"layer3": "aux", "layer4": "out"})
        head = deeplabv3.DeepLabHead(2048, CLASSES, (2, 3))
        return deeplabv3.DeepLabV3(body, head, tv.segmentation.fcn.FCNHead(1024, CLASSES))

    return thinned(build, 32)


class UNet(nn.Module):
    def __init__(self, widths=(8, 12, 16)):
        super().__init__()
        steps = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in steps)
        self.merge = nn.ModuleList(self._block(2 * narrow, narrow) for _, narrow in steps)
        self.head = nn.Conv2d(widths[0], CLASSES, 1)

    @staticmethod
    def _block(before, after):
        first = nn.Conv2d(before, after, 3, padding=1, bias=False)
        second = nn.Conv2d(after, after, 3, padding=1)
        return nn.Sequential(first, nn.BatchNorm2d(after), nn.ReLU(True), second, nn.ReLU(True))

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        return self.head(x)


def timm_resnet():
    return thinned(lambda: timm.create_model("resnet10t", num_classes=CLASSES), 8)


def timm_vit():
    options = {"embed_dim": 16, "depth": 2, "num_heads": 4, "mlp_ratio": 2}
    return timm.models.VisionTransformer(16, 4, num_classes=CLASSES, **options)


_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def bert(**options):
    config = hf.BertConfig(intermediate_size=32, num_labels=CLASSES, **_BERT, **_TEXT, **options)
    return hf.BertForSequenceClassification(config)


def distilbert(**options):
    config = hf.DistilBertConfig(dim=16, n_layers=2, n_heads=4, hidden_dim=32, **_TEXT, **options)
    return hf.DistilBertForMaskedLM(config)


def gpt2(**options):
    config = hf.GPT2Config(n_embd=16, n_layer=2, n_head=4, n_inner=32, **_TEXT, **options)
    return hf.GPT2LMHeadModel(config)


def t5(**options):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes | options, **_TEXT))


def llama(**options):
    sizes = {**_BERT, "intermediate_size": 32, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes | options, **_TEXT))


def whisper(**options):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 8}
    config = hf.WhisperConfig(decoder_start_token_id=1, **sizes, **_TEXT, **options)
    return hf.WhisperForConditionalGeneration(config)
