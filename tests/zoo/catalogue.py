"""Each small architecture with its inputs, and the layers that have to shrink."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from tests.structure.graph.toys import plant_twins
from tests.zoo import instances as zoo
from tp_mtlasso.model.calling import call

LENGTH = 10


def images(count, size=16):
    return torch.randn(count, 3, size, size)


def text(count):
    mask = torch.arange(LENGTH) < torch.randint(4, LENGTH + 1, (count, 1))
    tokens = torch.randint(3, zoo.VOCABULARY, (count, LENGTH))
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def text_pairs(count):
    return text(count) | {f"decoder_{key}": value for key, value in text(count).items()}


def speech(count):
    tokens = torch.randint(3, zoo.VOCABULARY, (count, LENGTH))
    return {"input_features": torch.randn(count, 8, 16), "decoder_input_ids": tokens}


def as_if_trained(model, inputs):
    """Weights that start at zero or tiny would hide faults, and so would unfitted BatchNorms."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Conv2d) or type(module).__name__ == "Conv1D":
                module.weight.normal_(0, module.weight[0].numel() ** -0.5)
        for norm in norms:
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(0.2, 0.2)
            norm.momentum = 1.0
        if norms:
            call(model.train(), inputs)
    return model.eval()


def silence_half(model, names):
    """Mask every other output of the layers with these names, and of all norms."""
    for name, layer in model.named_modules():
        if name in names or isinstance(layer, nn.BatchNorm2d):
            for parameter in layer.parameters():
                parameter.data[1::2] = 0
    return model


@dataclass(frozen=True)
class Entry:
    build: Callable
    inputs: Callable
    shrinking: str = ""  # a pattern for the layers that must lose outputs; by default all but:
    staying: str = ""
    plant: Callable = plant_twins  # makes half of the neurons needless

    def model(self, **options):
        torch.manual_seed(0)
        return as_if_trained(self.build(**options), self.inputs(32))


def deep(build, staying, size=32):
    """Its last maps have a pixel or so: too few rows to tell twins from neurons that are alike."""
    return Entry(build, partial(images, size=size), staying=staying, plant=silence_half)


ZOO = {
    "alexnet": Entry(zoo.alexnet, partial(images, size=63), staying="classifier.6"),
    "vgg_bn": deep(zoo.vgg_bn, "classifier.6"),
    "resnet18": deep(zoo.resnet18, "fc"),
    "resnet50": deep(zoo.resnet50, "fc"),
    "resnext": deep(zoo.resnext, "fc"),
    "densenet": Entry(zoo.densenet, images, staying="classifier"),
    "googlenet": deep(zoo.googlenet, r"fc|aux.*|inception4[ad]\.branch(1|.\.1).*"),
    "mobilenet_v2": Entry(zoo.mobilenet_v2, images, staying="classifier.1"),
    "mobilenet_v3": Entry(zoo.mobilenet_v3, images, staying="classifier.3"),
    "efficientnet": Entry(zoo.efficientnet_, images, staying="classifier.1"),
    "regnet": Entry(zoo.regnet_, images, staying="fc"),
    "convnext": Entry(zoo.convnext_, images, r".*block\.3"),
    "vit": Entry(zoo.vit, images, r".*mlp\.0"),
    "swin": Entry(zoo.swin, images, r".*mlp\.0"),
    "deeplab": deep(zoo.deeplab, r".*classifier\.4", size=16),
    "unet": Entry(zoo.UNet, partial(images, size=8), staying="head"),
    "timm_resnet": deep(zoo.timm_resnet, "fc"),
    "timm_vit": Entry(zoo.timm_vit, images, r".*mlp\.fc1"),
    "bert": Entry(zoo.bert, text, r".*(intermediate|pooler)\.dense"),
    "distilbert": Entry(zoo.distilbert, text, r".*ffn\.lin1"),
    "gpt2": Entry(zoo.gpt2, text, r".*mlp\.c_fc"),
    "t5": Entry(zoo.t5, text_pairs, r".*DenseReluDense\.wi"),
    "llama": Entry(zoo.llama, text, r".*mlp\.(gate|up)_proj"),
    "whisper": Entry(zoo.whisper, speech, r".*(fc1|conv1)"),
}
