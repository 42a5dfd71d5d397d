"""Ordered-subsets expectation maximisation, for any acquisition model."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from petgan.operators.base import AcquisitionModel, Subset, boxed, unboxed
from petgan.operators.blur import smooth

_SMALLEST_STEP = 0.02  # a voxel that reached zero could never come back
_SMALLEST_VALUE = 1e-12  # denormal numbers are slow
_FEW_COUNTS = 5000  # noise-equivalent, in a plane
_OUTLINE_FWHM_MM = 15.0


def iterate(image: Tensor, subsets: Sequence[Subset], relaxation: float = 1.0, total: Tensor | None = None) -> None:
    """Update `image` by one pass over the subsets, with steps `relaxation` times their usual length.

    Every subset's result is added to `total`. Their mean is free of the extra noise that the last subsets leave.
    """
    for subset in subsets:
        image.addcmul_(image, _step(image, subset).clamp_min_((_SMALLEST_STEP - 1) / relaxation), value=relaxation)
        if total is not None:
            total += image
    torch.threshold_(image, 0, 0).add_(image.sign(), alpha=_SMALLEST_VALUE)


def true_counts(image: Tensor, model: AcquisitionModel) -> tuple[float, float]:
    """The share of the counts that the image explains, and the noise-equivalent counts in a plane."""
    trues = sum(float(image.flatten() @ subset.sensitivity.flatten()) for subset in model.subsets)
    share = trues / (sum(float(subset.counts.sum()) for subset in model.subsets) or 1)
    return share, share * trues / model.planes


def outlined_start(model: AcquisitionModel) -> Tensor:
    """A flat image or, with few counts, one that already has the object's coarse shape.

    Few counts lie on a large additive term, which slows EM so much that activity stays spread outside the object.
    Smoothed steps carry little noise, so they can be long enough to make up for it.
    """
    image, lattice = model.start_image(), model.lattice
    share, counts = true_counts(image, model)
    if 0 < counts < _FEW_COUNTS:
        for subset in 2 * list(model.subsets):
            step = smooth(boxed(_step(image, subset), lattice), _OUTLINE_FWHM_MM, lattice.voxel_mm)
            image *= unboxed(step, lattice).div_(share).clamp_(-1, 1).exp_()
    return image


def _step(image: Tensor, subset: Subset) -> Tensor:
    """EM's relative change. It is 0 in voxels that the subset does not see."""
    return subset.back_projected_ratio(image).div_(subset.sensitivity).sub_(1).nan_to_num_(0, 0, 0)
