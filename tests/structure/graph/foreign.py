"""Layer classes of the kinds that libraries define for themselves."""

import torch
import torch.nn.functional as F
from torch import nn


class OwnLinear(nn.Module):
    """It is no `nn.Linear`, and stores its weight as inputs × outputs."""

    def __init__(self, inputs, outputs, bias=True):
        super().__init__()
        self.in_channels, self.out_channels = inputs, outputs
        self.kernel = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.offset = nn.Parameter(torch.randn(outputs) / 4) if bias else None

    def forward(self, x):
        y = torch.einsum("...i,io->...o", x, self.kernel)
        return y if self.offset is None else y + self.offset


class ScaledLinear(nn.Module):
    """It scales its weight and its bias, for an equalised learning rate."""

    def __init__(self, inputs, outputs, bias=True):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(outputs, inputs)), inputs**-0.5
        self.bias = nn.Parameter(torch.randn(outputs)) if bias else None

    def forward(self, x):
        return F.linear(x, self.scale * self.weight, None if self.bias is None else self.bias / 4)


class PaddingConv(nn.Conv2d):
    """It pads its own input, at the top and the left only."""

    def forward(self, x):
        before = self.kernel_size[0] - 1
        return super().forward(F.pad(x, (before, 0, before, 0), "replicate"))


class ScaledConv(nn.Module):
    """It is no `nn.Conv2d`, and scales what it computes."""

    def __init__(self, inputs, outputs, kernel, bias=True):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.randn(outputs)) if bias else None
        self.scale = (inputs * kernel**2) ** -0.5

    def forward(self, x):
        return self.scale * F.conv2d(x, self.weight, self.bias, padding="same")
