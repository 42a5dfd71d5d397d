"""From a mu-map or a CT to attenuation correction factors."""

from __future__ import annotations

import math

import numpy as np

from petgan.geometry import Array, SinogramGeometry
from petgan.image import Image, scanner_affine
from petgan.sinogram import ScanInfo

WATER_PER_CM = 0.096
_BONE_BREAK_HU, _BONE_PER_CM_PER_HU = 47.0, 5.1e-5
_BODY_MM = 0.02  # a line integral of mu above this, 2 mm of water, has met something


def ct_to_per_cm(hu: Array) -> Array:
    """The usual two straight lines from a 120 kV CT to 511 keV: air to soft tissue, then toward bone."""
    soft = WATER_PER_CM * (1 + np.clip(hu, -1000, _BONE_BREAK_HU) / 1000)
    return (soft + _BONE_PER_CM_PER_HU * np.maximum(hu - _BONE_BREAK_HU, 0)).astype(np.float32)


def to_per_cm(image: Image) -> tuple[Array, str] | None:
    """The map in 1/cm, with the unit that its values show. None if they fit no unit."""
    values = image.values
    if image.units == "HU" or np.mean(values < -500) > 0.01:
        return ct_to_per_cm(values), "HU"
    matter = values[values > 0.05 * np.percentile(values[values > 0], 99)] if values.max() > 0 else np.zeros(1)
    typical = float(np.percentile(matter, 75))
    for unit, per_cm in (("1/cm", 1), ("1/mm", 10)):
        if 0.04 < typical * per_cm < 0.3:
            return np.maximum(values, 0) * np.float32(per_cm), unit
    return None


def line_integrals(mu_per_cm: Image, geometry: SinogramGeometry, info: ScanInfo) -> tuple[Array, Array]:
    """The logarithms of the factors in the direct planes, and the share of each plane's thickness the map covers."""
    from petgan.physics.projector import project
    from petgan.physics.resampling import resample

    pixel_mm = geometry.bin_mm
    matrix = 2 * math.ceil(geometry.field_radius_mm / pixel_mm) + 1
    shape = (geometry.planes, matrix, matrix)
    placed = resample(mu_per_cm, shape, scanner_affine(shape, pixel_mm, geometry.plane_mm, info), fill=np.nan).values
    covered = np.isfinite(placed).any((1, 2))
    volume = np.nan_to_num(placed / 10, copy=False)
    volume[volume < 1e-4] = 0  # air, with a CT's noise
    if covered.any():  # the body goes on beyond the map's end
        inside = np.flatnonzero(covered)
        volume = volume[np.clip(np.arange(len(volume)), inside[0], inside[-1])]
    return project(volume, pixel_mm, geometry), covered.astype(np.float32)


def share_outside(emission: Array, integrals: Array) -> float:
    """How much of the emission's bright part lies on lines that miss the map. Near 0 when they belong together."""
    from scipy.ndimage import maximum_filter, uniform_filter

    planes = np.arange(0, len(emission), 4)
    slabs = uniform_filter(np.add.reduceat(emission, planes), (1, 5, 3))
    met = maximum_filter(np.maximum.reduceat(integrals, planes) > _BODY_MM, (1, 1, 5))
    floor = np.percentile(slabs, 25, axis=(1, 2), keepdims=True) if met.mean() < 0.7 else 0  # unsubtracted randoms
    bright = np.where(slabs - floor > 0.3 * np.percentile(slabs - floor, 99.5), slabs - floor, 0)
    return float(bright[~met].sum() / max(bright.sum(), 1e-30))
