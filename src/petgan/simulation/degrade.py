"""Artefacts put straight into a sinogram. Whole counts are dealt out one by one, so that they stay Poisson."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from petgan.core.geometry import Array, Pose, SinogramGeometry


def count_size(values: Array) -> float | None:
    """What one count is worth, if the values are whole counts, scaled or not."""
    if values.min() < 0 or not values.any():
        return None
    sample = values[values > 0].astype(np.float64)
    for size in (1.0, float(sample.min())):
        counts = sample / size
        # Past 2^23 every float32 is whole, and a noise-free sinogram's least value divides the rest that finely.
        if counts.max() < (2**23 if size == 1 else 2**14) and np.abs(counts - counts.round()).max() < 0.01:
            return size if counts.min() > 0.5 else None
    return None


def kept(values: Array, share: ArrayLike, rng: np.random.Generator | None) -> Array:
    """A share of the values: by binomial thinning with `rng`, else by scaling."""
    if rng is None:
        return values * np.asarray(share, np.float32)
    return rng.binomial(values.astype(np.int64), np.clip(share, 0, 1)).astype(np.float32)


def poisson(values: Array, scale: float, rng: np.random.Generator) -> Array:
    """Counts whose mean is `scale * values`. Negative values, which only noise makes, are kept as they are."""
    negative = np.minimum(values, 0) * np.float32(scale)
    counts = rng.poisson(np.maximum(values, 0) * np.float64(scale)).astype(np.float32)
    return counts + negative if -negative.sum() > 1e-3 * counts.sum() else counts


def in_poses(
    values: Array, geometry: SinogramGeometry, poses: Sequence[Pose], rng: np.random.Generator | None
) -> list[Array]:
    """The part of the scan that each pose gives. Shifts need evenly spaced bins."""
    parts, left = [], 1.0
    for pose in poses:
        part = kept(values, min(pose.share / left, 1), rng)
        values, left = values - part, left - pose.share
        if pose.turn_rad:
            steps = pose.turn_rad / np.pi * geometry.views
            further = kept(part, steps % 1, rng)
            part = _turned(part - further, math.floor(steps)) + _turned(further, math.floor(steps) + 1)
        if any(pose.shift_xy_mm):
            x, y = pose.shift_xy_mm
            bins = (x * np.cos(geometry.angles_rad) + y * np.sin(geometry.angles_rad)) / geometry.bin_mm
            further, whole = kept(part, bins[:, None] % 1, rng), np.floor(bins).astype(int)
            part = _shifted(part - further, whole) + _shifted(further, whole + 1)
        parts.append(part)
    return parts


def _turned(values: Array, steps: int) -> Array:
    """Views that pass half a turn come back mirrored about the axis."""
    _, views, bins = values.shape
    mirrored = values[:, :, (2 * (bins // 2) - np.arange(bins)) % bins]
    return np.concatenate([values, mirrored], 1)[:, (np.arange(views) - steps) % (2 * views)]


def _shifted(values: Array, steps: np.ndarray) -> Array:
    source = np.arange(values.shape[2]) - steps[:, None]
    inside = (source >= 0) & (source < values.shape[2])
    return np.take_along_axis(values, (source * inside)[None], 2) * inside
