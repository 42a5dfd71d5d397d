"""The conditional PatchGAN discriminator."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor, nn

from petgan.networks.blocks import instance_norm

ReceptiveField = Literal[10, 16, 70]

# The strides of the hidden 4 x 4 layers, and the last layer's kernel. 16 and 70 are pix2pix's.
_LAYOUTS = {10: ((2, 2), 1), 16: ((2, 1), 4), 70: ((2, 2, 2, 1), 4)}


class PatchDiscriminator(nn.Module):
    def __init__(self, receptive_field: ReceptiveField = 10, width: int = 64) -> None:
        super().__init__()
        strides, kernel = _LAYOUTS[receptive_field]
        widths = [2, *(width * 2**level for level in range(len(strides)))]
        self.hidden = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 4, stride, 1, bias=False), instance_norm(b), nn.LeakyReLU(0.2, True))
            for a, b, stride in zip(widths, widths[1:], strides, strict=False)
        )
        self.verdict = nn.Conv2d(widths[-1], 1, kernel, 1, (kernel - 1) // 2)

    def forward(self, source: Tensor, image: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each patch's logit of being real, given the module's input `source`; and the hidden layers' features."""
        features = [torch.cat([source, image], 1).contiguous(memory_format=torch.channels_last)]
        for layer in self.hidden:
            features.append(layer(features[-1]))
        return self.verdict(features[-1]).float(), features[1:]
