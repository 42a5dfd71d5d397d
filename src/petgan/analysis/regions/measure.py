"""Mean, spread, volume, contrast and hot spot of labelled regions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from petgan.analysis.peak import PEAK_RADIUS_MM, ball_means, peak
from petgan.analysis.points import crop, index_of, transform
from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.io.images.labels import Labels

if TYPE_CHECKING:
    from petgan.analysis.regions.registration import Registration

BACKGROUND = "background"
MIN_IN_VIEW = 0.25  # a smaller part does not stand for its region
OWN_METRICS = ("mean", "sd", "volume_ml", "in_view")  # those that need no other region
LESION_METRICS = ("max", "peak", "mtv_ml", "tlg")
LESION_THRESHOLD = 0.41  # of the maximum, as in the EANM's guideline
_PEAK_PLACES, _PEAK_REACH_MM = 3, 6.0  # the peak is sought round so many rough places, and so far from each
_MAX_POINTS = 4_000_000

Results = dict[str, dict[str, float]]  # by region, then metric


@dataclass(frozen=True, eq=False)
class Region:
    """Points that fill a region, each standing for a small volume."""

    points_lps_mm: Coordinates
    volumes_ml: Coordinates


@dataclass(frozen=True, eq=False)
class Voxels:
    """The voxels of an image that are in view in a region, each with the volume that it shares with the region."""

    index: NDArray[np.intp]  # (3, n), as (z, y, x)
    volumes_ml: Coordinates
    in_view: float  # as a share of the region
    points: int  # of the region, in them


def place(labels: Labels, image: Image, registration: Registration | None = None) -> dict[str, Region]:
    """The regions in the space of `image`. With no registration, the labels are in that space already."""
    grid, members = labels.layers[0], {name: [np.empty(0, int)] for name in labels.names.values()}
    for layer in labels.layers:
        filled = np.flatnonzero(layer.values != 0)
        for number, at in ndimage.value_indices(layer.values.ravel()[filled].astype(np.int64)).items():
            members[labels.names[number]].append(filled[at])
    voxels = {name: np.concatenate(flat) for name, flat in members.items()}
    parts = _parts_per_edge(grid, image, sum(map(len, voxels.values())), registration is None)
    within = (np.indices((parts,) * 3).reshape(3, -1) + 0.5) / parts - 0.5

    def region(flat: NDArray[np.intp]) -> Region:
        index = np.array(np.unravel_index(flat, grid.values.shape)[::-1])
        points = transform(grid.affine_lps, (index[:, :, None] + within[:, None]).reshape(3, -1))
        volumes = np.full(points.shape[1], abs(np.linalg.det(grid.affine_lps)) / parts**3 / 1000)
        if registration is None:
            return Region(points, volumes)
        return Region(registration.to_image(points), volumes * registration.volume_scale(points))

    return {name: region(flat) for name, flat in voxels.items()}


def _parts_per_edge(labels: Image, image: Image, count: int, same_space: bool) -> int:
    """How finely to split a label's voxel, so that each of the image's voxels counts by its overlap."""
    mapping = np.linalg.inv(image.affine_lps) @ labels.affine_lps
    if same_space and np.allclose(mapping, np.rint(mapping), atol=1e-3) and round(abs(np.linalg.det(mapping))) == 1:
        return 1
    wanted = math.ceil(2 * max(labels.voxel_mm) / min(image.voxel_mm) - 0.05)
    return max(1, min(wanted, int((_MAX_POINTS / max(count, 1)) ** (1 / 3))))


def measure(image: Image, regions: Mapping[str, Region], reference: str | None, background: str | None) -> Results:
    """Each region's metrics, NaN where it is empty or out of view.

    `ratio` is its mean over the mean of `reference`, and `cnr` is (mean - background mean) / background SD.
    """
    voxels = {name: in_voxels(image, region) for name, region in regions.items()}
    results = {name: _describe(image, own) for name, own in voxels.items()}

    def whole(name: str) -> dict[str, float]:
        return results[name] if name in results else _describe(image, in_voxels(image, _both_sides(regions, name)))

    level, noise = (whole(name) if name is not None else None for name in (reference, background))
    for name, metrics in results.items():
        if level:
            metrics["ratio"] = _divide(metrics["mean"], level["mean"])
        if noise:
            metrics["cnr"] = _divide(metrics["mean"] - noise["mean"], noise["sd"])
        metrics |= _lesion(image, voxels[name])
    return results


def in_voxels(image: Image, region: Region) -> Voxels:
    index, volumes = np.floor(index_of(image, region.points_lps_mm) + 0.5).astype(np.intp), region.volumes_ml
    if not (inside := ((index >= 0) & (index < np.array(image.values.shape)[:, None])).all(axis=0)).all():
        index, volumes = index.compress(inside, axis=1), volumes[inside]
    if not volumes.sum() > 0:
        return Voxels(index[:, :0], volumes[:0], 0.0, 0)
    corner = index.min(axis=1, keepdims=True)
    shape = tuple(index.max(axis=1) + 1 - corner[:, 0])
    volumes = np.bincount(np.ravel_multi_index(tuple(index - corner), shape), volumes).astype(float)
    (filled,) = np.nonzero(volumes)
    index = np.unravel_index(filled, shape) + corner
    seen = np.isfinite(image.values[tuple(index)])
    in_view = round(float(volumes[filled[seen]].sum() / region.volumes_ml.sum()), 9)
    return Voxels(index.compress(seen, axis=1), volumes[filled[seen]], in_view, round(in_view * len(region.volumes_ml)))


def mean_in(image: Image, voxels: Voxels) -> float:
    """In any frame of the image in which the voxels were found."""
    values, volumes = _values(image, voxels), voxels.volumes_ml * (voxels.in_view >= MIN_IN_VIEW)
    return _divide(float(np.nansum(values * volumes)), float(volumes[np.isfinite(values)].sum()))


def _values(image: Image, voxels: Voxels) -> Coordinates:
    return image.values[tuple(voxels.index)].astype(np.float64)


def _lesion(image: Image, voxels: Voxels) -> dict[str, float]:
    """Only a voxel that lies mostly in the region can be its maximum, or a hot neighbour's edge would be."""
    if voxels.in_view < MIN_IN_VIEW:
        return dict.fromkeys(LESION_METRICS, math.nan)
    values, volumes = _values(image, voxels), voxels.volumes_ml
    own = volumes >= 0.499 * volumes.max()
    highest = float(values[own].max())
    hot = values >= LESION_THRESHOLD * highest
    sizes = (float(volumes[hot].sum()), float(volumes[hot] @ values[hot])) if highest > 0 else (math.nan, math.nan)
    return dict(zip(LESION_METRICS, (highest, _peak(image, voxels.index.compress(own, axis=1)), *sizes), strict=True))


def _peak(image: Image, index: NDArray[np.intp]) -> float:
    """With the ball's centre in one of these voxels. The balls on their centres show where to look more closely."""
    patch, within = _around(image, index)
    rough = np.nan_to_num(ball_means(patch.values, np.array(image.voxel_mm))[tuple(within)], nan=-np.inf)
    reach, peaks = np.ceil(_PEAK_REACH_MM / np.array(image.voxel_mm))[:, None], list[float]()
    while rough.size and len(peaks) < _PEAK_PLACES:
        near = (np.abs(index - index[:, rough.argmax(), None]) <= reach).all(axis=0)
        peaks.append(_peak_near(*_around(image, index[:, near])))
        index, rough = index.compress(~near, axis=1), rough[~near]
    return float(np.fmax.reduce(peaks))


def _peak_near(patch: Image, index: NDArray[np.intp]) -> float:
    inside = np.zeros(patch.values.shape, bool)
    inside[tuple(index)] = True
    return peak(patch, lambda axes: inside[np.ix_(*(np.rint(axis).astype(int) for axis in axes))])


def _around(image: Image, index: NDArray[np.intp]) -> tuple[Image, NDArray[np.intp]]:
    """The part of the image that holds a ball anywhere in these voxels, and their indices in it."""
    margin = np.ceil(PEAK_RADIUS_MM / np.array(image.voxel_mm)).astype(int)
    first = np.maximum(index.min(axis=1) - margin, 0)
    return crop(image, tuple(map(slice, first, index.max(axis=1) + margin + 1))), index - first[:, None]


def graininess(results: Results) -> float:
    """The regions' median SD over mean, by which the least noisy of a subject's images is known."""
    spreads = [metrics["sd"] / metrics["mean"] for metrics in results.values() if metrics["mean"] > 0]
    return float(np.median(spreads)) if spreads else math.inf


def _both_sides(regions: Mapping[str, Region], name: str) -> Region:
    sides = [regions[side] for side in (f"{name}_left", f"{name}_right") if side in regions]
    return Region(np.hstack([side.points_lps_mm for side in sides]), np.hstack([side.volumes_ml for side in sides]))


def _divide(above: float, below: float) -> float:
    return above / below if below > 0 else math.nan


def _describe(image: Image, voxels: Voxels) -> dict[str, float]:
    values, volumes = _values(image, voxels), voxels.volumes_ml
    mean = sd = math.nan
    if voxels.in_view >= MIN_IN_VIEW:
        excess = float(np.average(values - values[0], weights=volumes))  # exactly 0 in a uniform region
        mean, squares = values[0] + excess, np.average((values - values[0] - excess) ** 2, weights=volumes)
        sd = math.sqrt(_divide(squares * voxels.points, voxels.points - 1))
    return dict(zip(OWN_METRICS, (float(mean), sd, float(volumes.sum()), voxels.in_view), strict=True))


def without_padding(image: Image) -> Image:
    """Drop the blank planes beyond a cut through the head: they are out of view, not cold."""
    totals = np.nansum(np.abs(image.values), axis=(1, 2), dtype=float)
    if not totals.any():
        return image
    first, last = np.flatnonzero(totals)[[0, -1]]
    cut = totals > 0.2 * totals.max()
    return crop(image, (slice(first if cut[first] else 0, last + 1 if cut[last] else None), slice(None), slice(None)))
