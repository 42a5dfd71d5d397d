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
    splits, values = np.ceil(np.array(patch.voxel_mm) / _STEP_MM).astype(int), patch.values
    for axis, count in enumerate(splits):
        values = values.repeat(count, axis)
    means = ball_means(values, patch.voxel_mm / splits)
    axes = [(np.arange(count) + 0.5) / split - 0.5 for count, split in zip(means.shape, splits, strict=True)]
    return float(np.fmax.reduce(means[allowed(axes)], initial=np.nan))


def ball_means(values: Array, voxel_mm: Coordinates) -> Array:
    """The mean of the ball that is centred on each voxel; NaN unless it is wholly in view."""
    reach, means = np.ceil(PEAK_RADIUS_MM / voxel_mm - 0.5).astype(int), np.full(values.shape, np.nan, np.float32)
    if (2 * reach >= values.shape).any():
        return means
    shape, unseen = [fft.next_fast_len(n, real=True) for n in values.shape], np.isnan(values)
    ball = fft.rfftn(_ball(tuple(2 * reach + 1), tuple(voxel_mm)), shape)

    def averaged(volume: Array) -> Array:
        return fft.irfftn(fft.rfftn(volume, shape) * ball, shape)[tuple(map(slice, 2 * reach, values.shape))]

    inner = means[tuple(map(slice, reach, values.shape - reach))]
    inner[:] = averaged(np.nan_to_num(values))
    if unseen.any():
        inner[averaged(unseen.astype(np.float32)) >= 1e-4] = np.nan
    return means


@lru_cache(4)
def _ball(size: tuple[int, ...], step_mm: tuple[float, ...]) -> Array:
    fine = distances_mm([centres_mm(3 * n, mm / 3) for n, mm in zip(size, step_mm, strict=True)]) <= PEAK_RADIUS_MM
    ball = fine.reshape(size[0], 3, size[1], 3, size[2], 3).mean(axis=(1, 3, 5), dtype=np.float32)
    return ball / ball.sum()
