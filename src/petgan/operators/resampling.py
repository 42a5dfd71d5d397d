"""Moving an image onto another grid, matched in patient coordinates."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from petgan.core.geometry import Array, Coordinates
from petgan.core.image import Image

_SLACK = 1e-3  # voxels: what rounding in a file's affine can amount to


def resample(
    image: Image, shape: tuple[int, ...], affine_lps: Coordinates, *, labels: bool = False, fill: float = 0.0
) -> Image:
    """`image` on the grid of this (z, y, x) shape and affine.

    Smaller voxels are interpolated linearly. Larger ones take the mean of what they cover, so that fine detail does not
    alias. With `labels`, each takes the nearest value instead. Voxels centred outside `image` get `fill`.
    """
    to_source = (np.linalg.inv(image.affine_lps) @ affine_lps)[np.ix_([2, 1, 0], [2, 1, 0, 3])]
    steps, origin = to_source[:, :3], to_source[:, 3]
    drives = np.abs(steps).argmax(axis=0)  # the source axis along which each new axis runs
    drift = np.abs(steps) * shape
    drift[drives, range(3)] = 0
    if len(set(drives)) == 3 and drift.max() < _SLACK:
        positions = [origin[source] + steps[source, new] * np.arange(shape[new]) for new, source in enumerate(drives)]
        values = _aligned(image.values.transpose(drives), positions, np.abs(steps[drives, range(3)]), labels, fill)
    else:
        values = _oblique(image.values, steps, origin, shape, labels, fill)
    return Image(np.ascontiguousarray(values, np.float32), affine_lps, image.units)


def resample_like(image: Image, target: Image, *, labels: bool = False, fill: float = 0.0) -> Image:
    """`image` on the grid of `target`; see `resample`."""
    return resample(image, target.values.shape, target.affine_lps, labels=labels, fill=fill)


def coarsened(image: Image, voxel_mm: float) -> Image:
    """The same field of view in voxels of about this size. Axes that are already coarser stay as they are."""
    counts = np.array(image.values.shape)
    shape = np.clip(np.round(counts * image.voxel_mm / voxel_mm), 1, counts).astype(int)
    if (shape == counts).all():
        return image
    scale = np.diag([*(counts / shape)[::-1], 1])
    scale[:3, 3] = (scale.diagonal()[:3] - 1) / 2
    return resample(image, tuple(shape), image.affine_lps @ scale)


def cropped(image: Image, points_lps: Coordinates, margin_mm: float) -> Image:
    """A view of the box of voxels that holds these (n, 3) points with a margin, as far as the image reaches."""
    index, margin = to_index(image, points_lps), margin_mm / np.array(image.voxel_mm)
    first = np.clip(np.floor(index.min(axis=0) - margin), 0, np.array(image.values.shape) - 1).astype(int)
    stop = np.maximum(np.ceil(index.max(axis=0) + margin).astype(int), first) + 1
    affine = image.affine_lps.copy()
    affine[:3, 3] = to_lps(image, first)
    return Image(image.values[tuple(map(slice, first, stop))], affine, image.units)


def to_lps(image: Image, index: ArrayLike) -> Coordinates:
    """Positions of (..., 3) indices, given in the array's order (z, y, x)."""
    return np.asarray(index) @ image.affine_lps[:3, 2::-1].T + image.affine_lps[:3, 3]


def to_index(image: Image, points_lps: ArrayLike) -> Coordinates:
    """Fractional (z, y, x) indices of (..., 3) positions."""
    return (np.asarray(points_lps) - image.affine_lps[:3, 3]) @ np.linalg.inv(image.affine_lps[:3, 2::-1]).T


def _aligned(values: Array, positions: list[Coordinates], widths: Coordinates, labels: bool, fill: float) -> Array:
    outside = [_outside(at, count) for at, count in zip(positions, values.shape, strict=True)]
    for axis in np.argsort([len(at) / count for at, count in zip(positions, values.shape, strict=True)]):
        at, count = positions[axis], values.shape[axis]
        nearest = np.floor(at + 0.5 + _SLACK)
        if labels or (np.abs(at - nearest).max() < _SLACK and widths[axis] < 1 + _SLACK):
            values = values.take(nearest.astype(int).clip(0, count - 1), axis)
        else:
            values = _box_means(values, axis, at, widths[axis])
    values = values.astype(np.float32, copy=False)
    for axis, beyond in enumerate(outside):
        np.moveaxis(values, axis, 0)[beyond] = fill
    return values


def _oblique(
    values: Array, steps: Coordinates, origin: Coordinates, shape: tuple[int, ...], labels: bool, fill: float
) -> Array:
    from scipy import ndimage  # slow to import, and seldom needed

    for axis, width in enumerate(np.linalg.norm(steps, axis=1)):
        if width > 1 + _SLACK and not labels:
            box = _overlap(np.arange(-int(width), int(width) + 1.0), width)
            values = ndimage.correlate1d(values, box / box.sum(), axis, np.float32, "nearest")
    moved: Array = ndimage.affine_transform(values, steps, origin, shape, np.float32, int(not labels), "nearest")
    z, y, x = (index.astype(np.float32) for index in np.indices(shape, sparse=True))
    for start, step, count in zip(origin.tolist(), steps.tolist(), values.shape, strict=True):
        moved[_outside(start + step[0] * z + step[1] * y + step[2] * x, count)] = fill
    return moved


def _outside(at: NDArray[np.floating], count: int) -> NDArray[np.bool_]:
    return np.abs(at - (count - 1) / 2) > count / 2 + _SLACK


def _box_means(values: Array, axis: int, at: Coordinates, width: float) -> Array:
    """Means over boxes centred `at` along an axis."""
    overlap = _overlap(at[:, None] - np.arange(values.shape[axis]), width)
    weights = (overlap / np.maximum(overlap.sum(axis=1, keepdims=True), 1e-9)).astype(np.float32)
    if axis == 1:
        return weights @ values
    return np.tensordot(weights, values, 1) if axis == 0 else np.tensordot(values, weights.T, 1)


def _overlap(distance: Coordinates, width: float) -> Coordinates:
    """The part of a voxel that a box covers. A box one voxel wide, the narrowest, gives linear interpolation."""
    return np.clip((max(width, 1) + 1) / 2 - np.abs(distance), 0, 1)
