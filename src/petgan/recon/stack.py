"""The acquisition model of a stack of direct sinograms: the planar projector, and weighted shifted-Poisson data."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from petgan.core.dead_bins import fill_gaps
from petgan.core.geometry import STILL
from petgan.core.sinogram import Sinogram
from petgan.operators.base import Chain, Subset, boxed, unboxed
from petgan.operators.blur import smooth
from petgan.operators.planar import Resolution, system_for
from petgan.operators.support import Lattice
from petgan.recon.em import equivalent_counts
from petgan.recon.fbp import filtered_back_projection
from petgan.recon.methods import Filter
from petgan.recon.noise import measure

_MODEL_ERROR = 0.03  # of the signal: what sampling and an inexact resolution leave unexplained
_FEW_COUNTS = 10_000  # noise-equivalent, in a plane
_REGION_MM = 30.0


class StackModel:
    """An `AcquisitionModel`. Negative data are never clipped, which would bias the image high.

    Where counts are few the shift is raised instead, until no subset's update can be driven to zero by noise.
    Otherwise raw counts get the ordinary Poisson likelihood.
    """

    timing_fwhm_mm = math.inf  # a stack has no time of flight

    def __init__(
        self, sinogram: Sinogram, lattice: Lattice, subsets: int, psf_fwhm_mm: float = 0.0, device: str = "cpu"
    ) -> None:
        self.sinogram, self.lattice, self.psf_fwhm_mm, self.device = sinogram, lattice, psf_fwhm_mm, device
        self.planes = sinogram.geometry.planes
        self.system = system_for(lattice, subsets, sinogram.poses, device)
        self.measurement = measure(sinogram, self.system)
        self.unit, self.correlation = self.measurement.unit, self.measurement.correlation
        self._blur = Resolution(self.system, self.planes, psf_fwhm_mm)

    def _shift_and_weight(self) -> tuple[Tensor, Tensor]:
        """`weight * (data + shift)` has a variance equal to its mean, as counts have."""
        measured = self.measurement
        views_per_subset = len(measured.mean) / self.system.count
        safe = measured.variance.sqrt() * (3 / math.sqrt(views_per_subset)) - measured.mean
        shift = torch.maximum(measured.shift, safe) + 1e-6
        return shift, (measured.mean + shift).div_(measured.variance).mul_(measured.live)

    @cached_property
    def subsets(self) -> list[Subset]:
        (shift, weight), subsets = self._shift_and_weight(), []
        for projector in self.system.subsets:
            data, shifts, weights = (a[projector.views].contiguous() for a in (self.measurement.data, shift, weight))
            operator = Chain(projector, self._blur)
            subsets.append(Subset(operator, (data + shifts).mul_(weights), shifts, operator.adjoint(weights)))
        return subsets

    def start_image(self) -> Tensor:
        data, weight = self.measurement.data, self._shift_and_weight()[1]
        ones = data.new_ones(len(self.lattice.indices), 1)
        level = (data * weight).sum((0, 1)) / (self.system.forward(ones) * weight).sum((0, 1)).clamp_min(1e-30)
        # Noise can make a faint plane's sum negative, so no plane starts far below the others.
        return ones * torch.maximum(level, 0.02 * level.abs().mean() * weight.any(0).any(0))

    def noise_image(self) -> Tensor:
        geometry, pixel_mm = self.lattice.geometry, self.lattice.grid.pixel_mm
        projector = self.system.subsets[0]  # the variance is smooth, so a few views are enough
        live, variance = self.measurement.live[projector.views], self.measurement.variance[projector.views]
        mean_variance = projector.adjoint(variance * live) / projector.adjoint(live).clamp_min(1e-6)
        return (mean_variance * geometry.bin_mm / (geometry.views * pixel_mm**3)).sqrt() / 2

    def balanced(self, image: Tensor) -> Tensor:
        """With few counts, give each region the total that an unbiased, linear reconstruction finds there.

        An image cannot go below zero to follow the noise, so EM then gathers false activity wherever there is little.
        """
        if equivalent_counts(image, self) > _FEW_COUNTS:
            return image
        unbiased = image + filtered_back_projection(self._residual(image), self.system, Filter.RAMP, 1)
        wanted, held = (smooth(boxed(v, self.lattice), _REGION_MM, self.lattice.voxel_mm) for v in (unbiased, image))
        # The faintest regions, as far as they add up to nothing, hold only noise.
        ranked = wanted.flatten()[:: max(wanted.numel() // 100_000, 1)].sort().values
        wanted *= wanted > ranked[(ranked.cumsum(0) < 0).sum().clamp_max(len(ranked) - 1)].clamp_min(0)
        return image * unboxed(wanted.div_(held.clamp_min_(1e-30)).clamp_max_(2), self.lattice)

    def misfit(self, image: Tensor) -> float:
        """Data without noise count as good to `_MODEL_ERROR`."""
        measured = self.measurement
        residual = self._residual(image).square_().sum()
        noise, signal = ((power * measured.live).sum() for power in (measured.variance, measured.mean.square()))
        return math.sqrt(residual / torch.maximum(noise, _MODEL_ERROR**2 * signal).clamp_min(1e-12))

    def back_projected(self, window: Filter, cutoff: float) -> Tensor:
        """FBP of the data, with detector gaps filled. Known motion is ignored."""
        sinogram, system = self.sinogram, system_for(self.lattice, self.system.count, STILL, self.device)
        whole = sinogram.multiplier is None and sinogram.poses == STILL
        lines = self.measurement.data if whole else system.lines(fill_gaps(sinogram)) / self.unit
        return filtered_back_projection(lines, system, window, cutoff)

    def _residual(self, image: Tensor) -> Tensor:
        return (self.measurement.data - self._blur.forward(self.system.forward(image))).mul_(self.measurement.live)
