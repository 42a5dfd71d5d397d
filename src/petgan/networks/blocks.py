"""The layers that the paper's networks are made of. All its kernels are 4 x 4."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn.functional import group_norm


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
