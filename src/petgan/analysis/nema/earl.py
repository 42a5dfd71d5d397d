"""EARL's three-dimensional measures of a hot sphere, and its bands for their recovery."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from petgan.analysis.peak import PEAK_RADIUS_MM, distances_mm, peak
from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.core.nema_phantom import SPHERE_DIAMETERS_MM
from petgan.operators.resampling import cropped, to_index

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
    at = to_index(patch, centre_lps)

    def from_centre(axes: Iterable[Coordinates]) -> Coordinates:
        return distances_mm([(index - c) * mm for index, c, mm in zip(axes, at, patch.voxel_mm, strict=True)])

    distance = from_centre(np.arange(float(n)) for n in patch.values.shape)
    inside = distance <= max(radius, distance.min())
    highest = float(patch.values[inside].max())
    above = patch.values >= min((background + highest) / 2, highest)
    parts, _ = ndimage.label(above & (distance <= max(radius + 5, distance.min())), np.ones((3, 3, 3)))
    region = np.isin(parts, parts[inside & above])
    mean_a50 = float(patch.values[region].mean(dtype=np.float64))
    return Uptake(highest, mean_a50, peak(patch, lambda axes: from_centre(axes) <= radius))
