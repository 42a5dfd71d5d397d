"""EARL's three-dimensional measures of a hot sphere, and its bands for their recovery."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from petgan.core.geometry import Coordinates, centres_mm
from petgan.core.image import Image
from petgan.core.nema_phantom import SPHERE_DIAMETERS_MM
from petgan.operators.resampling import cropped, to_index

PEAK_RADIUS_MM = (3000 / (4 * np.pi)) ** (1 / 3)  # 1 mL
BANDS_RATIO = (8.5, 11.5)  # the bands are for six hot spheres at about 10:1
# From the 10 mm sphere to the 37 mm sphere. EARL 1 is EARL's table of January 2017; EARL 2 is as pynemaiqpet lists it.
BANDS = {
    "EARL 1": {
        "max": ((0.34, 0.57), (0.59, 0.85), (0.73, 1.01), (0.83, 1.09), (0.91, 1.13), (0.95, 1.16)),
        "mean_a50": ((0.27, 0.43), (0.44, 0.60), (0.57, 0.73), (0.63, 0.78), (0.72, 0.85), (0.76, 0.89)),
    },
    "EARL 2": {
        "max": ((0.52, 0.88), (0.85, 1.22), (1.00, 1.38), (1.01, 1.32), (1.01, 1.26), (1.05, 1.29)),
        "mean_a50": ((0.39, 0.61), (0.63, 0.86), (0.76, 0.97), (0.80, 0.99), (0.82, 0.97), (0.85, 1.00)),
    },
}


class Uptake(NamedTuple):
    """NaN where a measure does not exist."""

    max: float = np.nan
    mean_a50: float = np.nan
    peak: float = np.nan


def outside_bands(recoveries: Sequence[Uptake]) -> dict[str, dict[str, list[float]]]:
    """By standard and measure, the diameters of the spheres that miss the band at its two decimals."""
    return {
        standard: {
            measure: [
                diameter
                for diameter, recovery, (low, high) in zip(SPHERE_DIAMETERS_MM, recoveries, band, strict=True)
                if not low <= round(getattr(recovery, measure), 2) <= high
            ]
            for measure, band in bands.items()
        }
        for standard, bands in BANDS.items()
    }


def uptake(image: Image, centre_lps: Coordinates, diameter_mm: float, background: float) -> Uptake:
    radius = diameter_mm / 2
    patch = cropped(image, centre_lps[None], radius + PEAK_RADIUS_MM)
    at, voxel_mm = to_index(patch, centre_lps), np.array(patch.voxel_mm)
    distance = _distance([(np.arange(n) - c) * mm for n, c, mm in zip(patch.values.shape, at, voxel_mm, strict=True)])
    inside = distance <= max(radius, distance.min())
    highest = float(patch.values[inside].max())
    above = patch.values >= min((background + highest) / 2, highest)
    parts, _ = ndimage.label(above & (distance <= max(radius + 5, distance.min())), np.ones((3, 3, 3)))
    region = np.isin(parts, parts[inside & above])
    return Uptake(highest, float(patch.values[region].mean(dtype=np.float64)), _peak(patch, at, radius))


def _distance(axes_mm: list[Coordinates]) -> Coordinates:
    z, y, x = np.ix_(*axes_mm)
    return np.sqrt(z**2 + y**2 + x**2)


def _peak(patch: Image, centre: Coordinates, radius_mm: float) -> float:
    """The highest mean of a 1 mL ball centred in the sphere, in steps of about 1 mm and with partial voxels."""
    splits = np.ceil(np.array(patch.voxel_mm) / 1.2).astype(int)
    values, step_mm = patch.values, patch.voxel_mm / splits
    for axis, count in enumerate(splits):
        values = values.repeat(count, axis)
    size = 2 * np.ceil(PEAK_RADIUS_MM / step_mm - 0.5).astype(int) + 1
    if (size > values.shape).any():
        return np.nan
    fine = _distance([centres_mm(3 * n, mm / 3) for n, mm in zip(size, step_mm, strict=True)]) <= PEAK_RADIUS_MM
    ball = fine.reshape(size[0], 3, size[1], 3, size[2], 3).mean(axis=(1, 3, 5), dtype=np.float32)
    shape = [fft.next_fast_len(n, real=True) for n in values.shape]
    means = fft.irfftn(fft.rfftn(values, shape) * fft.rfftn(ball / ball.sum(), shape), shape)
    means = means[tuple(map(slice, size - 1, values.shape))]  # where the whole ball is in view
    first = size // 2 - ((centre + 0.5) * splits - 0.5)
    allowed = (
        _distance([(np.arange(n) + k) * mm for n, k, mm in zip(means.shape, first, step_mm, strict=True)]) <= radius_mm
    )
    return float(means[allowed].max()) if allowed.any() else np.nan
