"""The compact generator: both modules, in 3D, small enough for a laptop.

It has no additive biases and only rectified linear units, so scaling its inputs scales its output, exactly and
locally: a hot spot does not change how the rest of the image is treated. The acquisition and the style therefore
act as gains on the features.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv3d, conv_transpose3d, softplus

from petgan.networks.configuration import Depth, Width

CHANNELS, NOISE_CHANNEL, LEVEL_CHANNEL = 5, 3, 4
CONDITIONS = 9  # one more may follow them: the sharpness of the time of flight, which is 0 without it
ASPECT_CONDITION = 3  # the plane spacing over the pixel's size, as a power of 2
CELL = (2, 8, 8)  # sizes must be multiples of this
_EMBEDDING = 32
_TIMING_GAIN = 3  # lets a new part catch up with trained ones
_USUAL_DEVIATION, _LEAST_DEVIATION = 0.1, 0.002  # as shares of the activity nearby
Size = tuple[int, int, int]


@dataclass(frozen=True)
class CompactConfig:
    widths: tuple[Width, Width, Width] = (64, 96, 96)  # of each U-Net's three levels
    unets: Depth = 2
    style_width: Width = 32
    style_blocks: Depth = 3
    style: bool = True
    modules: Literal[1, 2] = 2
    latent: Width = 1024
    timing: bool = False  # whether it heeds the time-of-flight resolution
    uncertainty_width: Annotated[int, Meta(ge=0, le=4096)] = 0  # 0 for no uncertainty head


# Features are stored with channels innermost, the layout that CPUs and tensor cores want.


class Convolution(nn.Module):
    """Its weight is a plain matrix, which the Muon optimiser needs."""

    def __init__(self, inputs: int, outputs: int, kernel: Size, stride: Size = (1, 1, 1), gain: float = 1.0) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        bound = gain * math.sqrt(3 / (inputs * math.prod(kernel)))
        self.weight = nn.Parameter(torch.empty(outputs, math.prod(kernel) * inputs).uniform_(-bound, bound))

    def forward(self, features: Tensor, input_gains: Tensor | None = None) -> Tensor:
        weight = self.weight.view(len(self.weight), *self.kernel, -1)
        weight = (weight if input_gains is None else weight * input_gains).movedim(-1, 1)
        padding = [(size - step) // 2 for size, step in zip(self.kernel, self.stride, strict=True)]
        if self.kernel[1:] == (1, 1):  # as 2D: on one thread, torch would take a slow path for this 3D kernel
            return conv2d(features.flatten(3), weight[..., 0], None, 1, padding[:2]).unflatten(3, features.shape[3:])
        return conv3d(features, weight, None, self.stride, padding)


class Expansion(nn.Module):
    """A transposed convolution whose kernel equals its stride."""

    def __init__(self, inputs: int, outputs: int, stride: Size, gain: float) -> None:
        super().__init__()
        self.stride, bound = stride, gain * math.sqrt(3 / inputs)
        self.weight = nn.Parameter(torch.empty(math.prod(stride) * outputs, inputs).uniform_(-bound, bound))

    def forward(self, features: Tensor) -> Tensor:
        weight = self.weight.T.contiguous().view(features.shape[1], *self.stride, -1).movedim(-1, 1)
        return conv_transpose3d(features, weight, None, self.stride)


class StyledBlock(nn.Module):
    """A residual pair of convolutions, within planes and then across them, with the style's gains in between."""

    def __init__(self, width: int, depth: int = 3) -> None:
        super().__init__()
        self.within = Convolution(width, width, (1, 3, 3), gain=math.sqrt(2))
        self.across = Convolution(width, width, (depth, 1, 1), gain=0.25)
        self.gains = nn.Linear(_EMBEDDING, width)

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        hidden, gains = self.within(features).relu_(), 1 + self.gains(style)
        if len(gains) == 1:  # cheaper on the weights
            return self.across(hidden, gains[0]).add_(features)
        return self.across(hidden * gains[..., None, None, None]).add_(features)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        width, *deeper = widths
        self.first, self.last = (StyledBlock(width, 3 if deeper else 1) for _ in range(2))
        self.inner = UNet(tuple(deeper)) if deeper else None
        if deeper:
            self.down = Convolution(width, deeper[0], (1, 2, 2), (1, 2, 2))
            self.up = Expansion(deeper[0], width, (1, 2, 2), gain=0.25)

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        features = self.first(features, style)
        if self.inner is not None:
            features = self.up(self.inner(self.down(features), style)).add_(features)
        return self.last(features, style)


class Module1(nn.Module):
    """A cascade of U-Nets on cells of 2 x 2 x 2 voxels."""

    def __init__(self, config: CompactConfig) -> None:
        super().__init__()
        self.encoder = Convolution(CHANNELS, config.widths[0], (2, 4, 4), (2, 2, 2))
        self.unets = nn.ModuleList(UNet(config.widths) for _ in range(config.unets))
        self.decoder = Expansion(config.widths[0], 1, (2, 2, 2), gain=0.02)

    def forward(self, inputs: Tensor, acquisition: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(inputs)
        for unet in self.unets:
            features = unet(features, acquisition)
        return self.decoder(features), features


class Module2(nn.Module):
    """C-Encoder, FC-Block, styled blocks and C-Decoder, on cells of 2 x 2 pixels."""

    def __init__(self, config: CompactConfig) -> None:
        super().__init__()
        width = config.style_width
        self.encoder = Convolution(CHANNELS + 1, width, (1, 4, 4), (1, 2, 2))
        self.context = Expansion(config.widths[0], width, (2, 1, 1), gain=0.5)
        self.mapping = _mapping(config.latent, 3) if config.style else None
        self.blocks = nn.ModuleList(StyledBlock(width) for _ in range(config.style_blocks))
        self.decoder = Expansion(width, 1, (1, 2, 2), gain=0.02)

    def forward(self, inputs: Tensor, context: Tensor, acquisition: Tensor, latent: Tensor) -> tuple[Tensor, Tensor]:
        style = acquisition if self.mapping is None else acquisition + self.mapping(latent)
        features = self.encoder(inputs).add_(self.context(context))
        for block in self.blocks:
            features = block(features, style)
        return self.decoder(features), features


class Timing(nn.Module):
    """What time of flight adds to the acquisition's style: nothing without it, and nothing until it is trained."""

    def __init__(self) -> None:
        super().__init__()
        self.mapping = _mapping(CONDITIONS, 2)
        for parameter in self.mapping[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, conditions: Tensor) -> Tensor:
        return _TIMING_GAIN * conditions[:, CONDITIONS:].sum(1, keepdim=True) * self.mapping(conditions[:, :CONDITIONS])


class UncertaintyHead(nn.Module):
    """The root of each voxel's expected squared error, from the images and from both modules' last features."""

    def __init__(self, config: CompactConfig) -> None:
        super().__init__()
        width = config.uncertainty_width
        self.acquisition, self.timing = _mapping(CONDITIONS, 2), Timing()
        self.encoder = Convolution(CHANNELS + 2, width, (1, 4, 4), (1, 2, 2))
        self.context = Expansion(config.widths[0], width, (2, 1, 1), gain=0.5)
        self.detail = Convolution(config.style_width, width, (1, 1, 1), gain=0.5)
        self.blocks = nn.ModuleList(StyledBlock(width) for _ in range(3))
        self.decoder = Expansion(width, 1, (1, 2, 2), gain=0.02)

    def forward(self, channels: Tensor, context: Tensor, detail: Tensor, conditions: Tensor, level: Tensor) -> Tensor:
        style = self.acquisition(conditions[:, :CONDITIONS]) + self.timing(conditions)
        features = self.encoder(channels).add_(self.context(context)).add_(self.detail(detail))
        for block in self.blocks:
            features = block(features, style)
        usual = (_USUAL_DEVIATION * level).clamp_min(1e-12)  # softplus in this unit keeps the scale equivariance
        return usual * softplus(self.decoder(features).float() / usual) + _LEAST_DEVIATION * level


class CompactGenerator(nn.Module):
    def __init__(self, config: CompactConfig) -> None:
        super().__init__()
        self.config = config
        self.acquisition = _mapping(CONDITIONS, 2)
        self.module1 = Module1(config)
        self.module2 = Module2(config) if config.modules == 2 else None
        self.timing = Timing() if config.timing else None
        self.uncertainty = UncertaintyHead(config) if config.uncertainty_width and config.modules == 2 else None

    def forward(
        self, inputs: Tensor, conditions: Tensor, latent: Tensor, deviation: bool = False
    ) -> tuple[Tensor, ...]:
        """Each module's image, (batch, 1, z, y, x), from the channels and conditions of `recon.gan.Evidence`.

        With `deviation`, which needs the uncertainty head, the second image's standard deviation follows them.
        """
        early, middle, late, noise, level = inputs.unbind(1)
        channels = torch.stack([2 * early - level, 2 * (middle - early), 2 * (late - middle), noise, level / 2], -1)
        acquisition = self.acquisition(conditions[:, :CONDITIONS])
        if self.timing is not None:
            acquisition = acquisition + self.timing(conditions)
        change, context = self.module1(channels.movedim(-1, 1), acquisition)
        coarse = early[:, None] + change
        if self.module2 is None:
            return coarse, coarse
        channels = _with_change(channels, change)
        change, detail = self.module2(channels.movedim(-1, 1), context, acquisition, latent)
        if not deviation:
            return coarse, coarse + change
        assert self.uncertainty is not None
        channels = _with_change(channels, change).movedim(-1, 1)
        return coarse, coarse + change, self.uncertainty(channels, context, detail, conditions, level[:, None])

    def matrix_parameters(self) -> list[nn.Parameter]:
        """The hidden convolutions' weights, for Muon."""
        layers = (layer for name, layer in self.named_modules() if not name.endswith("decoder"))
        return [layer.weight for layer in layers if isinstance(layer, Convolution | Expansion)]


def fixed_latent(size: int, seed: int) -> Tensor:
    """The latent that reconstruction uses. NumPy draws it, so it is the same on every device."""
    return torch.from_numpy(np.random.default_rng(seed).standard_normal((1, size), np.float32))


def _with_change(channels: Tensor, change: Tensor) -> Tensor:
    return torch.cat([channels.to(change.dtype), 2 * change.movedim(1, -1)], -1)


def _mapping(inputs: int, depth: int) -> nn.Sequential:
    """Fully connected layers that lead to a style."""
    hidden = (layer for _ in range(depth - 1) for layer in (nn.SiLU(), nn.Linear(_EMBEDDING, _EMBEDDING)))
    return nn.Sequential(nn.Linear(inputs, _EMBEDDING), *hidden)
