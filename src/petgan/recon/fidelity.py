"""Wherever the data disagree with a learned image, the data win. docs/methods.md has the equations."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from petgan.operators.base import AcquisitionModel, boxed, unboxed
from petgan.operators.blur import smooth

_NOISE_WINDOW = 8  # the gradient's variance is averaged over this many widths
_DECISIVE = 7.0  # standard deviations
_COLD_HANDICAP = 0.4  # standard deviations: a small deficit is bounded, so fewer of the marginal ones are real
_FAINT_GAIN = 0.6  # the share of the gain that spots of low contrast get
_FAINT = (0.17, 0.4)  # the contrasts between which that share rises to 1
_TINY = 1e-20


@dataclass(frozen=True)
class _Scale:
    """A test for disagreements of about one size."""

    fwhm_mm: float
    surround_mm: float  # a wider Gaussian to subtract within planes, which undoes the 1/r blur; 0 keeps broad errors
    significance: tuple[float, float]  # in standard deviations: the data's say rises from none to all
    contrast: float  # changes below this share of the local activity are left to the network
    smoothing_mm: float  # of the change, which keeps EM's noise out
    reach: float  # how generously the change covers the significant voxels
    # Smoothing flattens a small spot, and the weight trims it. This gain, measured on simulated lesions, gives a
    # marginal spot about its true activity. It falls to 1 for a decisive one.
    gain: float = 1.0


_GROSS = _Scale(6.0, 0.0, (_DECISIVE, 2 * _DECISIVE), 0.12, 0.0, 8.0)
_REGIONS = _Scale(14.0, 32.0, (2.3, 3.3), 0.02, 10.0, 6.0)
_SPOTS = _Scale(6.0, 14.0, (1.7, 2.5), 0.025, 6.5, 8.0, gain=3.3)


def defer_to_data(image: Tensor, model: AcquisitionModel, early: Tensor, late: Tensor) -> Tensor:
    """Move `image` toward the EM images wherever the likelihood's gradient points there, and stands out of its noise.

    `early` and `late` are on the lattice's box, after about 3 and 11 iterations. It costs one pass over the data.
    """
    lattice, voxel_mm = model.lattice, model.lattice.voxel_mm
    # The subsets' gradients are independent, so their difference is a sample of their sum's noise.
    halves = [torch.zeros_like(image), torch.zeros_like(image)]
    for number, subset in enumerate(model.subsets):
        halves[number % 2] += subset.back_projected_ratio(image).sub_(subset.sensitivity)
    gradient, noise = boxed(halves[0] + halves[1], lattice), boxed(halves[0] - halves[1], lattice)
    inside = torch.from_numpy(lattice.mask).to(image)[None]
    volume = boxed(image, lattice)
    # EM has not converged after three iterations, so its early image counts only as far as its late one agrees.
    agreed = early.clamp(torch.minimum(volume, late), torch.maximum(volume, late))
    for scale, target in ((_GROSS, late), (_REGIONS, late), (_SPOTS, agreed)):
        volume = _moved(volume, target, _z_scores(gradient, noise, inside, scale, voxel_mm), scale, voxel_mm)
    return unboxed(volume, lattice)


def _z_scores(gradient: Tensor, noise: Tensor, inside: Tensor, scale: _Scale, voxel_mm: tuple[float, ...]) -> Tensor:
    """The gradient, through a filter matched to spots of this width, over its local standard deviation."""

    def matched(volume: Tensor) -> Tensor:
        centre = smooth(volume, scale.fwhm_mm, voxel_mm)
        return centre.sub_(smooth(centre, scale.surround_mm, voxel_mm[1:])) if scale.surround_mm else centre

    window_mm = _NOISE_WINDOW * scale.fwhm_mm
    variance = smooth(matched(noise).square_(), window_mm, voxel_mm)
    variance /= smooth(inside, window_mm, voxel_mm[1:]).clamp_min(1e-3)
    return matched(gradient).div_(variance.add_(_TINY).sqrt_())


def _moved(volume: Tensor, target: Tensor, z: Tensor, scale: _Scale, voxel_mm: tuple[float, ...]) -> Tensor:
    if z.abs().max() <= scale.significance[0]:
        return volume
    width_mm = scale.smoothing_mm or scale.fwhm_mm
    change, level = smooth(target - volume, width_mm, voxel_mm), smooth(volume, width_mm, voxel_mm).add_(_TINY)
    contrast = change / level
    support = torch.where(change > 0, z, -z - _COLD_HANDICAP * (scale.gain > 1))
    found = _ramp(support, *scale.significance).mul_(_ramp(contrast.abs(), scale.contrast, 2 * scale.contrast))
    weight = smooth(found, scale.fwhm_mm, voxel_mm).mul_(scale.reach).clamp_max_(1)
    if not scale.smoothing_mm:
        return volume.lerp(target, weight)
    # Smoothing must not spill a hot organ's change into its faint surroundings, nor make a voxel negative.
    share = (volume + target).div_(level.add_(change, alpha=0.5)).clamp_max_(1)
    step = torch.where(change > 0, share.mul_(change), contrast * volume).mul_(weight)
    if scale.gain == 1:
        return (volume + step).clamp_min_(0)
    strength = _ramp(contrast.abs_(), *_FAINT).mul_(1 - _FAINT_GAIN).add_(_FAINT_GAIN)
    extra = _ramp(z.abs(), _DECISIVE, 0).mul_(strength).mul_(step).mul_(scale.gain - 1)
    moved = (volume + step + extra).clamp_min_(0)
    # The network had spread that activity around the spot, so each region keeps its total.
    surplus, total = (smooth(part, _NOISE_WINDOW * scale.fwhm_mm, voxel_mm) for part in (moved - volume - step, moved))
    return moved.mul_(surplus.div_(total.add_(_TINY)).neg_().add_(1).clamp_(0, 2))


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    return (values - low).div_(high - low).clamp_(0, 1)
