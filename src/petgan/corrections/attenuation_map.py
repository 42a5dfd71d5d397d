"""From a mu-map or a CT to attenuation on scanner axes."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array, SinogramGeometry
from petgan.core.image import Image, scanner_affine
from petgan.core.sinogram import ScanInfo
from petgan.core.tissues import WATER_PER_MM

_AIR_PER_MM = 1e-4  # below this lie air and a CT's noise
_BONE_BREAK_HU, _BONE_PER_CM_PER_HU = 47.0, 5.1e-5
_BODY = 0.02  # a line integral of mu above this, 2 mm of water, has met something


def ct_to_per_cm(hu: Array) -> Array:
    """The usual two straight lines from a 120 kV CT to 511 keV: air to soft tissue, then toward bone."""
    soft = 10 * WATER_PER_MM * (1 + np.clip(hu, -1000, _BONE_BREAK_HU) / 1000)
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


def on_scanner_axes(mu_per_cm: Image, geometry: SinogramGeometry, info: ScanInfo) -> tuple[Array, NDArray[np.bool_]]:
    """The map in 1/mm, as centred (planes, y, x) with pixels of a bin's size, and the planes that it reaches."""
    from petgan.operators.resampling import resample

    matrix = 2 * math.ceil(geometry.field_radius_mm / geometry.bin_mm) + 1
    shape = (geometry.planes, matrix, matrix)
    affine = scanner_affine(shape, geometry.bin_mm, geometry.plane_mm, info)
    placed = resample(mu_per_cm, shape, affine, fill=np.nan).values
    reached = np.asarray(np.isfinite(placed).any((1, 2)))
    volume = np.nan_to_num(placed / np.float32(10), copy=False)
    volume[volume < _AIR_PER_MM] = 0
    if reached.any():  # the body goes on beyond the map's end
        volume = volume[np.clip(np.arange(len(volume)), *np.flatnonzero(reached)[[0, -1]])]
    return volume, reached


def share_outside(emission: Array, integrals: Array) -> float:
    """How much of the emission's bright part lies on lines that miss the map. Near 0 when they belong together."""
    from scipy.ndimage import maximum_filter, uniform_filter

    planes = np.arange(0, len(emission), 4)
    slabs = uniform_filter(np.add.reduceat(emission, planes), (1, 5, 3))
    met = maximum_filter(np.maximum.reduceat(integrals, planes) > _BODY, (1, 1, 5))
    floor = np.percentile(slabs, 25, axis=(1, 2), keepdims=True) if met.mean() < 0.7 else 0  # unsubtracted randoms
    bright = np.where(slabs - floor > 0.3 * np.percentile(slabs - floor, 99.5), slabs - floor, 0)
    return float(bright[~met].sum() / max(bright.sum(), 1e-30))
