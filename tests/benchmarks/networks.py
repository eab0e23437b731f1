"""Three networks in plain PyTorch, with their batch norms, for the whole-model benchmark."""

import torch
from torch import nn


def unit(c_in, c_out, kernel, stride=1, groups=1, activation=nn.ReLU):
    conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(c_out), activation(inplace=True))


def classifier(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


class Residual(nn.Module):
    def __init__(self, body, shortcut=None, activation=nn.Identity):
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()
        self.activation = activation(inplace=True)

    def forward(self, x):
        return self.activation(self.body(x).add_(self.shortcut(x)))


def resnet50():
    """Version 1.5, which strides in the 3x3 layers."""
    layers, channels = [unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, first_stride in (64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2):
        for block in range(blocks):
            stride, wide = 1 if block else first_stride, 4 * width
            body = nn.Sequential(
                unit(channels, width, 1),
                unit(width, width, 3, stride),
                unit(width, wide, 1, activation=nn.Identity),
            )
            shortcut = None if block else unit(channels, wide, 1, stride, activation=nn.Identity)
            layers.append(Residual(body, shortcut, nn.ReLU))
            channels = wide
    return nn.Sequential(*layers, classifier(channels))


def mobilenet_v2():
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    layers, channels = [unit(3, 32, 3, 2, activation=nn.ReLU6)], 32
    for expansion, width, blocks, stride in [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]:
        for block in range(blocks):
            wide = channels * expansion
            body = nn.Sequential(
                *([unit(channels, wide, 1, activation=nn.ReLU6)] if expansion > 1 else []),
                unit(wide, wide, 3, 1 if block else stride, wide, nn.ReLU6),
                unit(wide, width, 1, activation=nn.Identity),
            )
            layers.append(Residual(body) if block else body)
            channels = width
    return nn.Sequential(*layers, unit(channels, 1280, 1, activation=nn.ReLU6), classifier(1280))


class UNetLevel(nn.Module):
    def __init__(self, c_in, width, levels_below):
        super().__init__()
        self.down, self.below = nn.Sequential(unit(c_in, width, 3), unit(width, width, 3)), None
        if levels_below:
            inner = UNetLevel(width, 2 * width, levels_below - 1)
            upsample = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, upsample)
            self.up = nn.Sequential(unit(2 * width, width, 3), unit(width, width, 3))

    def forward(self, x):
        x = self.down(x)
        return x if self.below is None else self.up(torch.cat([x, self.below(x)], 1))


def unet():
    return nn.Sequential(UNetLevel(3, 32, 4), nn.Conv2d(32, 2, 1))


# Each with the side of its images.
NETWORKS = {"resnet50": (resnet50, 224), "mobilenet_v2": (mobilenet_v2, 224), "unet": (unet, 128)}
