"""Ordered-subsets expectation maximisation, for any acquisition model."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from petgan.core.device import release_memory
from petgan.operators.base import AcquisitionModel, Subset

_SMALLEST_STEP = 0.02  # a voxel that reached zero could never come back
LARGE_VOXELS = 4_000_000
_SMALLEST_VALUE = 1e-12  # denormal numbers are slow


def iterate(image: Tensor, subsets: Sequence[Subset], relaxation: float = 1.0, total: Tensor | None = None) -> None:
    """Update `image` by one pass over the subsets, with steps `relaxation` times their usual length.

    Every subset's result is added to `total`. Their mean is free of the extra noise that the last subsets leave.
    """
    for subset in subsets:
        step = subset.back_projected_ratio(image).div_(subset.sensitivity).sub_(1).nan_to_num_(0, 0, 0)
        image.addcmul_(image, step.clamp_min_((_SMALLEST_STEP - 1) / relaxation), value=relaxation)
        if total is not None:
            total += image
    if image.numel() > LARGE_VOXELS:
        release_memory()
    torch.threshold_(image, 0, 0).add_(image.sign(), alpha=_SMALLEST_VALUE)


def equivalent_counts(image: Tensor, model: AcquisitionModel) -> float:
    """The noise-equivalent counts in a plane, given an image that explains the data."""
    trues = sum(float(image.flatten() @ subset.sensitivity.flatten()) for subset in model.subsets)
    return (
        trues**2 / (sum(float(subset.counts.sum(dtype=torch.float32)) for subset in model.subsets) or 1) / model.planes
    )
