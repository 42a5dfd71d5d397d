"""The Modular GAN's generators, layer for layer as in sections 2.1.1 and 2.1.2 of Vashistha et al. (2024)."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from petgan.networks.blocks import AdaIN, FCBlock, down, instance_norm, level, up

_CHANNELS = 3  # the paper repeats its grey images three times


@dataclass(frozen=True)
class PaperConfig:
    width: int = 64  # filters in the first layer; all others are multiples of it
    unets: int = 3
    modules: int = 2
    style: bool = True
    adain_blocks: int = 3
    latent: int = 1024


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


def _rectified(layer: nn.Module, channels: int) -> nn.Module:
    return nn.Sequential(layer, instance_norm(channels), nn.ReLU())


def _repeated(planes: Tensor) -> Tensor:
    return planes.expand(-1, _CHANNELS, -1, -1).contiguous(memory_format=torch.channels_last)
