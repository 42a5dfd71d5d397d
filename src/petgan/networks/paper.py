"""The Modular GAN's networks, layer for layer as in section 2.1 of Vashistha et al. (2024)."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import group_norm

from petgan.networks.configuration import Depth, Width

_CHANNELS = 3  # the paper repeats its grey images three times
ReceptiveField = Literal[10, 16, 70]
# The strides of the hidden 4 x 4 layers, and the last layer's kernel. 16 and 70 are pix2pix's.
_LAYOUTS = {10: ((2, 2), 1), 16: ((2, 1), 4), 70: ((2, 2, 2, 1), 4)}


@dataclass(frozen=True)
class PaperConfig:
    width: Width = 64  # filters in the first layer; all others are multiples of it
    unets: Depth = 3
    modules: Literal[1, 2] = 2
    style: bool = True
    adain_blocks: Depth = 3
    latent: Width = 1024


class UNet(nn.Module):
    """Eight levels, from 256 x 256 down to 1 x 1 and back."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 2, 4, 8, 8, 8, 8)]
        self.encoder = nn.ModuleList(
            nn.Sequential(down(a, b), instance_norm(b), nn.LeakyReLU(0.2)) for a, b in pairwise([_CHANNELS, *widths])
        )
        self.bottleneck = nn.Sequential(down(widths[-1], widths[-1], bias=True), nn.ReLU())
        inputs = [widths[-1], *(2 * skip for skip in widths[:0:-1])]
        self.decoder = nn.ModuleList(
            nn.Sequential(up(a, b), instance_norm(b), nn.ReLU()) for a, b in zip(inputs, widths[::-1], strict=True)
        )
        self.output = nn.Sequential(up(2 * width, _CHANNELS, bias=True), nn.Tanh())

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for layer in self.encoder:
            features = layer(features)
            skips.append(features)
        features = self.bottleneck(features)
        for layer in self.decoder:
            features = torch.cat([layer(features), skips.pop()], 1)
        return self.output(features)


class CEncoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        deep, widths = 8 * width, [width * factor for factor in (1, 2, 4, 8, 8)]
        self.layers = nn.Sequential(
            _rectified(level(_CHANNELS, width), width), *(_rectified(down(a, b), b) for a, b in pairwise(widths))
        )
        self.residual = nn.ModuleList(
            nn.Sequential(_rectified(level(inputs, deep), deep), _rectified(level(deep, deep), deep))
            for inputs in (deep, 2 * deep, 2 * deep)
        )

    def forward(self, image: Tensor) -> Tensor:
        features = encoded = self.layers(image)
        for block in self.residual:
            features = torch.cat([encoded, block(features)], 1)
        return features


class FCBlock(nn.Sequential):
    """The mapping network, from the latent to the style."""

    def __init__(self, latent: int, width: int) -> None:
        layers = ((nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()) for inputs in (latent, width, width))
        super().__init__(*(part for layer in layers for part in layer))


class AdaIN(nn.Module):
    """Instance normalisation whose scale and shift come from the style."""

    def __init__(self, channels: int, style_width: int) -> None:
        super().__init__()
        self.affine = nn.Linear(style_width, 2 * channels)

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.affine(style)[..., None, None].chunk(2, 1)
        return group_norm(features, features.shape[1]) * (1 + scale) + shift


class AdaINBlock(nn.Module):
    """Without style embedding, plain instance normalisation takes the place of the adaptive one."""

    def __init__(self, inputs: int, width: int, style: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(level(channels, width) for channels in (inputs, width))
        self.norms = nn.ModuleList(AdaIN(width, width) if style else instance_norm(width) for _ in self.layers)
        self.skip = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1, bias=False)

    def forward(self, features: Tensor, style: Tensor | None) -> Tensor:
        change = features
        for layer, norm in zip(self.layers, self.norms, strict=True):
            change = (norm(layer(change)) if style is None else norm(layer(change), style)).relu()
        return self.skip(features) + change


class CDecoder(nn.Sequential):
    def __init__(self, width: int) -> None:
        widths = [width * factor for factor in (8, 8, 4, 2, 1)]
        super().__init__(
            *(
                nn.Sequential(up(a, b), instance_norm(b), nn.Dropout(0.5) if b > width else nn.Identity(), nn.ReLU())
                for a, b in pairwise(widths)
            ),
            nn.Sequential(level(width, _CHANNELS, bias=True), nn.Tanh()),
        )


class Module2(nn.Module):
    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        deep = 8 * config.width
        self.encoder = CEncoder(config.width)
        self.mapping = FCBlock(config.latent, deep) if config.style else None
        self.blocks = nn.ModuleList(
            AdaINBlock(deep if number else 2 * deep, deep, config.style) for number in range(config.adain_blocks)
        )
        self.decoder = CDecoder(config.width)

    def forward(self, image: Tensor, latent: Tensor) -> Tensor:
        features, style = self.encoder(image), None if self.mapping is None else self.mapping(latent)
        for block in self.blocks:
            features = block(features, style)
        return self.decoder(features)


class PaperGenerator(nn.Module):
    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        self.config = config
        self.module1 = nn.Sequential(*(UNet(config.width) for _ in range(config.unets)))
        self.module2 = Module2(config) if config.modules == 2 else None

    def forward(self, inputs: Tensor, conditions: Tensor, latent: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each module's image from the sinogram, all (batch, 1, 1, 256, 256) from -1 to 1. No latent, no Module 2."""
        coarse = self.module1(_repeated(inputs[:, :, 0])).float().mean(1, keepdim=True)
        if self.module2 is None or latent is None:
            return coarse[:, None], coarse[:, None]
        refined = self.module2(_repeated(coarse), latent).float().mean(1, keepdim=True)
        return coarse[:, None], refined[:, None]


class PatchDiscriminator(nn.Module):
    """The conditional PatchGAN, which every preset trains against."""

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


def instance_norm(channels: int) -> nn.Module:
    """With one group for each channel. Unlike InstanceNorm2d, it keeps the channels-last layout."""
    return nn.GroupNorm(channels, channels)


def level(inputs: int, outputs: int, bias: bool = False) -> nn.Module:
    """Stride 1, padded to keep the size."""
    return nn.Sequential(nn.ZeroPad2d((1, 2, 1, 2)), nn.Conv2d(inputs, outputs, 4, bias=bias))


def down(inputs: int, outputs: int, bias: bool = False) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 4, 2, 1, bias=bias)


def up(inputs: int, outputs: int, bias: bool = False) -> nn.Module:
    return nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=bias)


def _rectified(layer: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(layer, instance_norm(channels), nn.ReLU())


def _repeated(planes: Tensor) -> Tensor:
    return planes.expand(-1, _CHANNELS, -1, -1).contiguous(memory_format=torch.channels_last)
