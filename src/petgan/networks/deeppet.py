"""DeepPET (Häggström et al., 2019), the encoder-decoder without skip connections that the paper compares with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from petgan.networks.configuration import Width

# Each level's multiple of the width, with its kernels or its number of 3 x 3 layers.
_ENCODER = ((1, (7, 7)), (2, (5, 5, 5)), (4, (5, 5, 3)), (8, (3, 3, 3)), (16, (3, 3, 3)))
_BOTTLENECK = (32, 32, 16, 16, 16)
_DECODER = ((8, 3), (4, 3), (2, 3), (1, 2))


@dataclass(frozen=True)
class DeepPetConfig:
    width: Width = 32
    modules: ClassVar[int] = 1
    latent: ClassVar[int] = 0


class DeepPet(nn.Module):
    def __init__(self, config: DeepPetConfig) -> None:
        super().__init__()
        self.config, self.module1, channels = config, nn.Sequential(), 1

        def add(factor: int, kernel: int = 3, stride: int = 1) -> None:
            nonlocal channels
            layer = nn.Conv2d(channels, factor * config.width, kernel, stride, kernel // 2, bias=False)
            channels = layer.out_channels
            self.module1.append(nn.Sequential(layer, nn.BatchNorm2d(channels, momentum=0.2), nn.ReLU(True)))

        for factor, kernels in _ENCODER:
            for number, kernel in enumerate(kernels):
                add(factor, kernel, 2 if number == 0 and factor > 1 else 1)
        for factor in _BOTTLENECK:
            add(factor)
        for factor, layers in _DECODER:
            self.module1.append(nn.Upsample(scale_factor=2, mode="bilinear"))
            for _ in range(layers):
                add(factor)
        self.module1.append(nn.Conv2d(channels, 1, 3, padding=1))

    def forward(self, inputs: Tensor, conditions: Tensor, latent: Tensor | None) -> tuple[Tensor, Tensor]:
        """As `PaperGenerator`. Its own images start at 0, as the original's do."""
        image = self.module1(inputs[:, :, 0].contiguous(memory_format=torch.channels_last)).float()[:, None] - 1
        return image, image
