"""How far the learned image can be trusted, voxel by voxel. docs/model-card.md has the measurements."""

from __future__ import annotations

import torch
from torch import Tensor

from petgan.operators.base import AcquisitionModel, boxed, unboxed
from petgan.operators.blur import smooth
from petgan.recon.em import iterate

_FILTER_MM = 4.0  # as in the clinic
_START_MM, _WINDOW_MM = 16.0, 24.0
_PASSES, _RELAXATION = 3, 1.5
_NOISE_GROWTH = 1.25  # from the halves' 32 updates to the compared image's 46, measured on repeated scans
_LEAST_NOISE = 0.01  # of the mean activity, so that the air and data without noise give finite figures


def deviation(predicted: Tensor, learned: Tensor, shown: Tensor) -> Tensor:
    """The RMS error of `shown`, given that of the network's own image `learned`.

    The network aims at the mean of what the data allow, so any later change to its image adds in quadrature.
    """
    return torch.hypot(predicted, shown - learned)


def difference_from_osem(image: Tensor, osem: Tensor, model: AcquisitionModel) -> Tensor:
    """`image` minus OSEM-PSF's, both filtered, over the noise of the latter. `osem` is on the lattice's box."""
    lattice, voxel_mm = model.lattice, model.lattice.voxel_mm
    volume, osem = smooth(boxed(image, lattice), _FILTER_MM, voxel_mm), smooth(osem, _FILTER_MM, voxel_mm)
    # Each half of the subsets gives an image with noise of its own, so half their difference is a sample of it.
    start = unboxed(smooth(osem, _START_MM, voxel_mm), lattice)
    halves = start.clone(), start
    for number, half in enumerate(halves):
        for _ in range(_PASSES):
            iterate(half, model.subsets[number::2], _RELAXATION)
    sample = smooth(boxed(halves[0] - halves[1], lattice), _FILTER_MM, voxel_mm) * (_NOISE_GROWTH / 2)
    # EM's variance follows the activity, which the window would blur.
    per_activity = smooth(sample.square_(), _WINDOW_MM, voxel_mm) / smooth(volume, _WINDOW_MM, voxel_mm).add_(1e-20)
    least = _LEAST_NOISE * float(volume.square().sum() / volume.sum().clamp_min(1e-20))
    return unboxed((volume - osem) / (per_activity * volume).add_(least**2 + 1e-20).sqrt_(), lattice)
