"""The paper's six losses (its equations 1 to 6), and our own.

Those with a target take volumes (n, 1, z, y, x), and the rest take planes (n, 1, y, x) from -1 to 1.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import max_pool3d, softplus

from petgan.networks.compact import ASPECT_CONDITION, LEVEL_CHANNEL
from petgan.training.data import Batch

_POINT_LEVEL = 9
_LESION_WORTH = 450  # voxels of the pixel loss: about those of a lesion at 3:1, times its contrast squared
_LESION_REACH, _LESION_MARGIN = 7, 2  # in pixels: how far from its centre, and from its edge, a lesion is followed
_OVERSTATED = 3  # the further weight of a maximum that is too high
_LOOK_ALIKES, _SPOT_CELL = 2, (4, 8, 8)  # false spots counted in each patch, no two in one cell
_FALSE_WORTH = 1 / 2  # of a lesion: a missed lesion is the graver error
_WINDOW, _SIGMA = 11, 1.5  # SSIM's Gaussian window, in pixels


def pixel_loss(output: Tensor, target: Tensor, weight: Tensor, norm: int = 2) -> Tensor:
    error = output - target
    return (weight * (error.square() if norm == 2 else error.abs())).mean()


def overshoot_loss(output: Tensor, target: Tensor, weight: Tensor, noise: Tensor | float = 0.0) -> Tensor:
    """The pixel loss on what rises 4 % or more above every true value within a voxel: ringing and false spots.

    A one-sided loss biases the image low wherever the truth is uncertain. So it fades where `noise` outweighs the
    truth, and spares point sources, whose peaks are many times the typical level.
    """
    ceiling = _highest(target, 1)
    weight = weight * (ceiling < _POINT_LEVEL) / (1 + noise**2 / (ceiling.square() + 0.01))
    return (weight * (output - 1.04 * ceiling).relu().square()).mean()


def lesion_loss(output: Tensor, batch: Batch) -> Tensor:
    """Relative errors of each lesion's mean, total and maximum, and the worst false spots, as so many voxels' loss.

    Lesions fill so few voxels that the pixel loss gains little by keeping them. A maximum that is too high costs most.
    """
    level = batch.inputs[:, LEVEL_CHANNEL, None]
    weight = batch.weight * level.square()
    found, true, distance, radius = _around_lesions(output, batch)
    core, near = distance <= radius.clamp_min(0.9), distance <= radius + _LESION_MARGIN
    error, peak = found - true, (true * near).amax(1).maximum(level[batch.lesions > 0])
    mean, total = ((error * region).sum(1) / core.sum(1) / peak for region in (core, near))
    maximum = ((found * near).amax(1) - (true * near).amax(1)) / peak
    # The fourth power makes erasing a lesion cost far more than understating it.
    costs = 4 * mean**4 + mean**2 / 4 + total**2 / 8 + maximum**2 / 8 + _OVERSTATED * maximum.relu() ** 2

    ceiling = _highest(batch.target, 2)
    false = weight * ((output - ceiling).relu() / (ceiling + 2 * level).clamp_min(1e-6)).square()
    worst = max_pool3d(false, _SPOT_CELL, ceil_mode=True).flatten(1)
    look_alikes = worst.topk(min(_LOOK_ALIKES, worst.shape[1])).values.sum()
    return _LESION_WORTH * ((weight[batch.lesions > 0] * costs).sum() + _FALSE_WORTH * look_alikes) / output.numel()


def _around_lesions(output: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each lesion, a cube of the output, of the truth and of distances in pixels, flattened; and its radius."""
    sample, _, *centre = (index[:, None] for index in batch.lesions.nonzero(as_tuple=True))
    steps = torch.cartesian_prod(*3 * [torch.arange(-_LESION_REACH, _LESION_REACH + 1, device=output.device)]).T
    wanted = [at + step for at, step in zip(centre, steps, strict=True)]
    z, y, x = (index.clamp(0, size - 1) for index, size in zip(wanted, output.shape[2:], strict=True))
    aspect = 2 ** batch.conditions[sample, ASPECT_CONDITION]
    distance = ((steps[0] * aspect) ** 2 + steps[1] ** 2 + steps[2] ** 2).sqrt()
    distance = distance.masked_fill((z != wanted[0]) | (y != wanted[1]) | (x != wanted[2]), torch.inf)
    return (
        output[sample, 0, z, y, x],
        batch.target[sample, 0, z, y, x],
        distance,
        batch.lesions[batch.lesions > 0][:, None],
    )


def likelihood_loss(error: Tensor, deviation: Tensor, level: Tensor) -> Tensor:
    """The Gaussian negative log-likelihood, which is least where `deviation` is the error's RMS.

    Voxels count by the root of their deviation (Seitzer et al., 2022), lest the air, where errors vanish, outweigh all.
    """
    seen = level > 0
    error, deviation = error[seen] / level[seen], deviation[seen] / level[seen]
    weight = deviation.detach().sqrt()
    return (weight * ((error / deviation).square() / 2 + deviation.log())).sum() / weight.sum().clamp_min(1e-9)


def adversarial_loss(fake_logits: Tensor) -> Tensor:
    """-log D(fake), the form whose gradient does not vanish when the discriminator is ahead."""
    return softplus(-fake_logits).mean()


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return (softplus(-real_logits).mean() + softplus(fake_logits).mean()) / 2


def feature_loss(fake: list[Tensor], real: list[Tensor]) -> Tensor:
    return torch.stack([(a - b.detach()).abs().float().mean() for a, b in zip(fake, real, strict=True)]).mean()


def style_loss(fake: list[Tensor], real: list[Tensor]) -> Tensor:
    return torch.stack([(_gram(a) - _gram(b)).square().mean() / 4 for a, b in zip(fake, real, strict=True)]).mean()


def content_loss(fake: list[Tensor], real: list[Tensor]) -> Tensor:
    return torch.stack([(a - b).float().square().mean() for a, b in zip(fake, real, strict=True)]).sum()


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """The mean structural similarity. Call it outside autocast: variances need float32."""
    x, y = (first + 1) / 2, (second + 1) / 2
    rows, columns = (_windows(size, x.device) for size in x.shape[-2:])
    mean_x, mean_y, squares, both = rows @ torch.stack([x, y, x * x + y * y, x * y]) @ columns.T
    means, cross = mean_x.square() + mean_y.square(), mean_x * mean_y
    luminance = (2 * cross + 0.01**2) / (means + 0.01**2)
    return (luminance * (2 * (both - cross) + 0.03**2) / (squares - means + 0.03**2)).mean()


def squash(image: Tensor) -> Tensor:
    """Activity with typical tissue near 1, and hot spots of any height, on the scale from -1 to 1."""
    return 2 * image / (1 + image.abs()) - 1


def _highest(volume: Tensor, reach: int) -> Tensor:
    """Within a cube around each voxel. One axis at a time is many times faster than max_pool3d."""
    for axis, _ in product((2, 3, 4), range(reach)):
        if size := volume.shape[axis] - 1:
            pairs = torch.maximum(volume.narrow(axis, 0, size), volume.narrow(axis, 1, size))
            first, last = pairs.narrow(axis, 0, 1), pairs.narrow(axis, -1, 1)
            volume = torch.maximum(torch.cat([first, pairs], axis), torch.cat([pairs, last], axis))
    return volume


def _gram(features: Tensor) -> Tensor:
    flat = features.float().flatten(2)
    return flat @ flat.mT / flat.shape[2]


@lru_cache(maxsize=64)
def _windows(size: int, device: torch.device) -> Tensor:
    """One row for each place where the whole window fits."""
    reach = min(_WINDOW // 2, (size - 1) // 2)
    distance = torch.arange(size, device=device) - torch.arange(reach, size - reach, device=device)[:, None]
    windows = torch.exp(-0.5 * (distance / _SIGMA) ** 2) * (distance.abs() <= reach)
    return windows / windows.sum(1, keepdim=True)
