"""Wherever the data disagree with a learned image, the data win. docs/methods.md has the equations."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from petgan.core.device import release_memory
from petgan.operators.base import AcquisitionModel, boxed, unboxed
from petgan.operators.blur import smooth
from petgan.recon.em import LARGE_VOXELS

_NOISE_WINDOW = 8  # the gradient's variance is averaged over this many widths
_FEWEST_PIXELS = 2.25  # in the width that smooths a change, lest coarse pixels let EM's noise through
_LEVEL_FWHM_MM, _MOST_LEVEL_CHANGE = 100.0, 0.025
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
    cold_handicap: float = 0.0  # in standard deviations: a small deficit is bounded, so fewer marginal ones are real


_GROSS = _Scale(6.0, 0.0, (7.0, 14.0), 0.12, 0.0, 8.0)
_REGIONS = _Scale(14.0, 32.0, (2.3, 3.3), 0.02, 10.0, 6.0)
_SPOTS = _Scale(6.0, 14.0, (1.2, 2.0), 0.035, 4.5, 8.0, cold_handicap=0.9)


def defer_to_data(image: Tensor, model: AcquisitionModel, early: Tensor, late: Tensor) -> Tensor:
    """Move `image` toward the EM images wherever the likelihood's gradient points there, and stands out of its noise.

    `early` and `late` are on the lattice's box, after about 3 and 11 iterations. It costs one pass over the data.
    """
    lattice, voxel_mm = model.lattice, model.lattice.voxel_mm
    gradient, noise = _gradient_and_noise(image, model)
    inside, volume = torch.from_numpy(lattice.mask).to(image)[None], boxed(image, lattice)
    volume *= _level_factor(volume, gradient, model)
    # EM has not converged after three iterations, so its early image counts only as far as its late one agrees.
    agreed = early.clamp(torch.minimum(volume, late), torch.maximum(volume, late))
    for scale, target in ((_GROSS, late), (_REGIONS, late), (_SPOTS, agreed)):
        if image.numel() > LARGE_VOXELS:
            release_memory()
        volume = _moved(volume, target, _z_scores(gradient, noise, inside, scale, voxel_mm), scale, voxel_mm)
    return unboxed(volume, lattice)


def _gradient_and_noise(image: Tensor, model: AcquisitionModel) -> tuple[Tensor, Tensor]:
    """The subsets' gradients are independent, so their difference is a sample of their sum's noise."""
    halves = [torch.zeros_like(image), torch.zeros_like(image)]
    for number, subset in enumerate(model.subsets):
        halves[number % 2] += subset.back_projected_ratio(image).sub_(subset.sensitivity)
    return boxed(halves[0] + halves[1], model.lattice), boxed(halves[0].sub_(halves[1]), model.lattice)


def _level_factor(volume: Tensor, gradient: Tensor, model: AcquisitionModel) -> Tensor:
    """One EM step for whole regions. A network that expects lesions reads a little high where counts are few."""
    sensitivity = boxed(reduce(torch.add, (subset.sensitivity for subset in model.subsets)), model.lattice)
    step, scale = (smooth(volume * part, _LEVEL_FWHM_MM, model.lattice.voxel_mm) for part in (gradient, sensitivity))
    return step.div_(scale.add_(_TINY)).clamp_(-_MOST_LEVEL_CHANGE, _MOST_LEVEL_CHANGE).add_(1)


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
    """Overwrites `volume` and `z`."""
    if z.abs().max() <= scale.significance[0]:
        return volume
    width_mm = max(scale.smoothing_mm, _FEWEST_PIXELS * voxel_mm[1]) if scale.smoothing_mm else scale.fwhm_mm
    change, level = smooth(target - volume, width_mm, voxel_mm), smooth(volume, width_mm, voxel_mm).add_(_TINY)
    cold = change <= 0
    _ramp_(torch.where(cold, -scale.cold_handicap - z, z, out=z), *scale.significance)
    z *= _ramp_((change / level).abs_(), scale.contrast, 2 * scale.contrast)
    weight = smooth(z, scale.fwhm_mm, voxel_mm).mul_(scale.reach).clamp_max_(1)
    if not scale.smoothing_mm:
        return volume.lerp_(target, weight)
    # Smoothing must not spill a hot organ's change into its faint surroundings, nor make a voxel negative.
    share = torch.add(volume, target, out=z).div_(level.add(change, alpha=0.5)).clamp_max_(1)
    torch.where(cold, torch.div(volume, level, out=level), share, out=share)
    step = share.mul_(change).mul_(weight)
    volume.add_(step).clamp_min_(0)
    if not scale.cold_handicap:
        return volume
    # More hot spots pass than cold ones, and the network had spread their activity, so each region keeps its total.
    surplus, total = (smooth(part, _NOISE_WINDOW * scale.fwhm_mm, voxel_mm) for part in (step, volume))
    return volume.mul_(surplus.div_(total.add_(_TINY)).neg_().add_(1).clamp_(0, 2))


def _ramp_(values: Tensor, low: float, high: float) -> Tensor:
    return values.sub_(low).div_(high - low).clamp_(0, 1)
