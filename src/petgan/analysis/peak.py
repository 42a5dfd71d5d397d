"""The 1 mL peak of a hot spot, for NEMA's spheres and for any region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from scipy import fft

from petgan.analysis.points import Mask
from petgan.core.geometry import Array, Coordinates, centres_mm
from petgan.core.image import Image

PEAK_RADIUS_MM = (3000 / (4 * np.pi)) ** (1 / 3)  # 1 mL
_STEP_MM = 1.2  # at most, between the ball's positions
_LARGEST_VOXEL_MM = 20.0  # a larger one holds many balls


def distances_mm(axes_mm: Sequence[Coordinates]) -> Coordinates:
    """From the origin, on the grid of these three axes."""
    z, y, x = np.ix_(*axes_mm)
    return np.sqrt(z**2 + y**2 + x**2)


def peak(patch: Image, allowed: Callable[[list[Coordinates]], Mask]) -> float:
    """The highest mean of a 1 mL ball that is wholly in view, with partial voxels; NaN if there is none.

    `allowed` takes fractional indices along z, y and x, and says where on their grid the ball may be centred.
    """
    if max(patch.voxel_mm) > _LARGEST_VOXEL_MM:
        return np.nan
    splits = np.ceil(np.array(patch.voxel_mm) / _STEP_MM).astype(int)
    values, step_mm = patch.values, patch.voxel_mm / splits
    for axis, count in enumerate(splits):
        values = values.repeat(count, axis)
    size = 2 * np.ceil(PEAK_RADIUS_MM / step_mm - 0.5).astype(int) + 1
    if (size > values.shape).any():
        return np.nan
    ball, shape = _ball(tuple(size), tuple(step_mm)), [fft.next_fast_len(n, real=True) for n in values.shape]

    def averaged(volume: Array) -> Array:
        means = fft.irfftn(fft.rfftn(volume, shape) * fft.rfftn(ball, shape), shape)
        return means[tuple(map(slice, size - 1, values.shape))]

    means, unseen = averaged(np.nan_to_num(values)), np.isnan(values)
    axes = zip(means.shape, size, splits, strict=True)
    chosen = allowed([(np.arange(count) + width // 2 + 0.5) / split - 0.5 for count, width, split in axes])
    if unseen.any():
        chosen = chosen & (averaged(unseen.astype(np.float32)) < 1e-4)
    return float(means[chosen].max()) if chosen.any() else np.nan


@lru_cache(4)
def _ball(size: tuple[int, ...], step_mm: tuple[float, ...]) -> Array:
    fine = distances_mm([centres_mm(3 * n, mm / 3) for n, mm in zip(size, step_mm, strict=True)]) <= PEAK_RADIUS_MM
    ball = fine.reshape(size[0], 3, size[1], 3, size[2], 3).mean(axis=(1, 3, 5), dtype=np.float32)
    return ball / ball.sum()
