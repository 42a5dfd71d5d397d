"""Ordered-subsets expectation maximisation, on the weighted shifted-Poisson model."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from petgan.operators.planar import Resolution, System
from petgan.recon.noise import Measurement

_SMALLEST_STEP = 0.02  # a pixel that reached zero could never come back
_SMALLEST_VALUE = 1e-12  # denormal numbers are slow


def balance(measurement: Measurement, projection: Tensor) -> Tensor:
    """The factor for each plane that makes its projection hold as many counts as the data.

    An image cannot go below zero to follow the noise, so with very few counts EM's total comes out high.
    """
    weight = (measurement.mean + measurement.variance.sqrt()).div_(measurement.variance).mul_(measurement.live)
    measured, modelled = ((lines * weight).sum((0, 1)) for lines in (measurement.data, projection))
    return (measured / modelled.clamp_min(1e-30)).clamp(0, 1.1)


class OrderedSubsets:
    """Holds the image, of shape (pixels, planes), between iterations.

    Negative data are never clipped, which would bias the image high. Where counts are few the shift is raised
    instead, until no subset's update can be driven to zero by noise. Otherwise raw counts get ordinary Poisson OSEM.
    """

    def __init__(self, measurement: Measurement, system: System, resolution: Resolution) -> None:
        self._system, self._resolution = system, resolution
        mean, variance = measurement.mean, measurement.variance
        views_per_subset = len(mean) / system.count
        shift = torch.maximum(measurement.shift, variance.sqrt() * (3 / math.sqrt(views_per_subset)) - mean) + 1e-6
        weight = (mean + shift).div_(variance).mul_(measurement.live)
        self._terms = []
        for subset in system.subsets:
            data, shifts, weights = (a[subset.views].contiguous() for a in (measurement.data, shift, weight))
            sensitivity = subset.back(resolution.back(weights))
            self._terms.append((data, shifts, weights, sensitivity.reciprocal_().nan_to_num_(0, 0)))
        ones = mean.new_ones(len(system.lattice.xy_mm), 1)
        level = (measurement.data * weight).sum((0, 1)) / (system.forward(ones) * weight).sum((0, 1)).clamp_min(1e-30)
        # Noise can make a faint plane's sum negative, so no plane starts far below the others.
        self.image = ones * torch.maximum(level, 0.02 * level.abs().mean() * weight.any(0).any(0))

    def iterate(self, relaxation: float = 1.0, total: Tensor | None = None) -> None:
        """One pass over the subsets, with steps `relaxation` times their usual length.

        Every subset's result is added to `total`. Their mean is free of the extra noise that the last subsets leave.
        """
        for subset, (data, shift, weight, inverse_sensitivity) in zip(self._system.subsets, self._terms, strict=True):
            expected = self._resolution.forward(subset.forward(self.image))
            excess = (data - expected).mul_(weight).div_(expected.add_(shift))
            step = subset.back(self._resolution.back(excess)).mul_(inverse_sensitivity)
            self.image.addcmul_(self.image, step.clamp_min_((_SMALLEST_STEP - 1) / relaxation), value=relaxation)
            if total is not None:
                total += self.image
        torch.threshold_(self.image, 0, 0).add_(self.image.sign(), alpha=_SMALLEST_VALUE)
