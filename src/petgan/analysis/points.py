"""Images as functions of position. Points are the columns of a (3, n) array of LPS millimetres."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from petgan.core.geometry import FWHM_PER_SIGMA, Array, Coordinates
from petgan.core.image import Image

Mask = NDArray[np.bool_]


def transform(affine: NDArray, points: NDArray) -> Coordinates:
    moved = affine[:3, :3] @ points
    moved += affine[:3, 3:]
    return moved


def points_of(image: Image, mask: Mask | None = None) -> Coordinates:
    """The centres of the image's voxels, or of those in `mask`, in the array's order."""
    flat = np.arange(image.values.size) if mask is None else np.flatnonzero(mask)
    return transform(image.affine_lps, np.array(np.unravel_index(flat, image.values.shape)[::-1], np.float64))


def index_of(image: Image, points: Coordinates) -> Coordinates:
    """Fractional (z, y, x) indices."""
    return transform(np.linalg.inv(image.affine_lps)[2::-1], points)


def interpolate(image: Image, points: Coordinates, outside: float = np.nan) -> Array:
    return ndimage.map_coordinates(image.values, index_of(image, points), np.float32, order=1, cval=outside)


def voxel_values(image: Image, points: Coordinates) -> Array:
    """The value of the voxel that holds each point, or NaN. Unlike interpolation, this leaves the noise as it is."""
    index = np.floor(index_of(image, points) + 0.5)
    return ndimage.map_coordinates(image.values, index, np.float32, order=0, cval=np.nan)


def crop(image: Image, box: tuple[slice, ...]) -> Image:
    affine = image.affine_lps.copy()
    affine[:3, 3] += affine[:3, :3] @ [side.start or 0 for side in box[::-1]]
    return Image(image.values[box], affine, image.units)


def smooth(image: Image, fwhm_mm: float, edge: Literal["nearest", "reflect"] = "nearest", sigmas: float = 3) -> Image:
    """A Gaussian filter of finite values, cut off at `sigmas`. Matrix products are faster than sliding it."""
    if not fwhm_mm:
        return image
    values = image.values
    for count, voxel_mm in zip(values.shape, image.voxel_mm, strict=True):
        matrix = _gaussian(count, fwhm_mm / FWHM_PER_SIGMA / voxel_mm, edge, sigmas)
        values = np.tensordot(values, matrix, (0, 1))  # and the next axis comes first
    return replace(image, values=values)


@lru_cache(16)
def _gaussian(count: int, sigma: float, edge: Literal["nearest", "reflect"], sigmas: float) -> Array:
    return ndimage.gaussian_filter1d(np.eye(count, dtype=np.float32), sigma, axis=0, mode=edge, truncate=sigmas)
