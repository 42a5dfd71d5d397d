"""Mean, spread, volume, contrast and hot spot of labelled regions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from petgan.analysis.peak import PEAK_RADIUS_MM, peak
from petgan.analysis.points import Mask, crop, index_of, smooth, transform, voxel_values
from petgan.core.geometry import Coordinates
from petgan.core.image import Image
from petgan.io.images.labels import Labels
from petgan.operators.resampling import cropped

if TYPE_CHECKING:
    from petgan.analysis.regions.registration import Registration

BACKGROUND = "background"
MIN_IN_VIEW = 0.25  # a smaller part does not stand for its region
OWN_METRICS = ("mean", "sd", "volume_ml", "in_view")  # those that need no other region
LESION_METRICS = ("max", "peak", "mtv_ml", "tlg")
LESION_THRESHOLD = 0.41  # of the maximum, as in the EANM's guideline
_PEAK_REACH_MM = 15.0  # how far from its rough place the peak is sought
_MAX_POINTS = 4_000_000

Results = dict[str, dict[str, float]]  # by region, then metric


@dataclass(frozen=True, eq=False)
class Region:
    """Points that fill a region, each standing for a small volume."""

    points_lps_mm: Coordinates
    volumes_ml: Coordinates


def place(labels: Labels, image: Image, registration: Registration | None = None) -> dict[str, Region]:
    """The regions in the space of `image`. With no registration, the labels are in that space already."""
    grid, filled = labels.layers[0], [np.nonzero(layer.values) for layer in labels.layers]
    numbers = np.concatenate([layer.values[at] for layer, at in zip(labels.layers, filled, strict=True)])
    index = np.hstack(filled)[::-1].astype(np.float64)
    parts = _parts_per_edge(grid, image, len(numbers), registration is None)
    within = (np.indices((parts,) * 3).reshape(3, -1) + 0.5) / parts - 0.5
    points = transform(grid.affine_lps, (index[:, :, None] + within[:, None]).reshape(3, -1))
    volumes = np.full(points.shape[1], abs(np.linalg.det(grid.affine_lps)) / parts**3 / 1000)
    if registration is not None:
        points, volumes = registration.to_image(points), volumes * registration.volume_scale(points)
    members: dict[str, list[np.ndarray]] = {name: [np.empty(0, int)] for name in labels.names.values()}
    for number, (chosen,) in ndimage.value_indices(np.repeat(numbers.astype(np.int64), parts**3)).items():
        members[labels.names[number]].append(chosen)
    joined = {name: np.concatenate(chosen) for name, chosen in members.items()}
    return {name: Region(points[:, chosen], volumes[chosen]) for name, chosen in joined.items()}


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
    results = {name: _describe(image, region) for name, region in regions.items()}
    if reference is not None:
        level = _describe(image, _both_sides(regions, reference))["mean"]
        for metrics in results.values():
            metrics["ratio"] = _divide(metrics["mean"], level)
    if background is not None:
        noise = _describe(image, _both_sides(regions, background))
        for metrics in results.values():
            metrics["cnr"] = _divide(metrics["mean"] - noise["mean"], noise["sd"])
    for name, metrics in results.items():
        metrics |= _lesion(image, in_voxels(image, regions[name]))
    return results


def in_voxels(image: Image, region: Region) -> Region:
    """The centres of the image's voxels in the region, each with the volume that they share. Empty if out of view."""
    seen = np.isfinite(voxel_values(image, region.points_lps_mm))
    if region.volumes_ml[seen].sum() <= MIN_IN_VIEW * region.volumes_ml.sum() * (1 - 1e-9):
        return Region(np.empty((3, 0)), np.empty(0))
    index = np.floor(index_of(image, region.points_lps_mm[:, seen]) + 0.5).astype(int)
    corner = index.min(axis=1, keepdims=True)
    shape = tuple(np.ptp(index, axis=1) + 1)
    volumes = np.bincount(np.ravel_multi_index(tuple(index - corner), shape), region.volumes_ml[seen])
    (filled,) = np.nonzero(volumes)
    return Region(
        transform(image.affine_lps, (np.unravel_index(filled, shape) + corner)[::-1]), volumes[filled].astype(float)
    )


def mean_in(image: Image, region: Region) -> float:
    values = voxel_values(image, region.points_lps_mm).astype(np.float64)
    return _divide(float(np.nansum(values * region.volumes_ml)), float(region.volumes_ml[np.isfinite(values)].sum()))


def _lesion(image: Image, voxels: Region) -> dict[str, float]:
    """Only a voxel that lies mostly in the region can be its maximum, or a hot neighbour's edge would be."""
    if not voxels.volumes_ml.size:
        return dict.fromkeys(LESION_METRICS, math.nan)
    values, volumes = voxel_values(image, voxels.points_lps_mm).astype(np.float64), voxels.volumes_ml
    own = volumes >= 0.499 * volumes.max()
    highest = float(values[own].max())
    hot = values >= LESION_THRESHOLD * highest
    sizes = (float(volumes[hot].sum()), float(volumes[hot] @ values[hot])) if highest > 0 else (math.nan, math.nan)
    return dict(zip(LESION_METRICS, (highest, _peak(image, voxels.points_lps_mm[:, own]), *sizes), strict=True))


def _peak(image: Image, centres: Coordinates) -> float:
    """With the ball's centre in one of these voxels. In a large region, a Gaussian of its size shows where to look."""
    if np.ptp(centres, axis=1).max() > 2 * _PEAK_REACH_MM:
        around = cropped(image, centres.T, PEAK_RADIUS_MM)
        rough = smooth(replace(around, values=np.nan_to_num(around.values)), 1.3 * PEAK_RADIUS_MM)
        place = centres[:, voxel_values(rough, centres).argmax(), None]
        centres = centres[:, np.abs(centres - place).max(axis=0) <= _PEAK_REACH_MM]
    patch = cropped(image, centres.T, PEAK_RADIUS_MM + max(image.voxel_mm) / 2)
    inside = np.zeros(patch.values.shape, bool)
    inside[tuple(np.rint(index_of(patch, centres)).astype(int))] = True

    def allowed(axes: list[Coordinates]) -> Mask:
        return inside[np.ix_(*(np.rint(axis).astype(int) for axis in axes))]

    return peak(patch, allowed)


def graininess(results: Results) -> float:
    """The regions' median SD over mean, by which the least noisy of a subject's images is known."""
    spreads = [metrics["sd"] / metrics["mean"] for metrics in results.values() if metrics["mean"] > 0]
    return float(np.median(spreads)) if spreads else math.inf


def _both_sides(regions: Mapping[str, Region], name: str) -> Region:
    """The region of that name, or else its left and right together."""
    if name in regions:
        return regions[name]
    sides = [regions[side] for side in (f"{name}_left", f"{name}_right") if side in regions]
    return Region(np.hstack([side.points_lps_mm for side in sides]), np.hstack([side.volumes_ml for side in sides]))


def _divide(above: float, below: float) -> float:
    return above / below if below > 0 else math.nan


def _describe(image: Image, region: Region) -> dict[str, float]:
    values = voxel_values(image, region.points_lps_mm).astype(np.float64)
    seen = np.isfinite(values)
    values, volumes = values[seen], region.volumes_ml[seen]
    in_view = float(volumes.sum() / region.volumes_ml.sum()) if seen.any() else 0.0
    mean = sd = math.nan
    if in_view >= MIN_IN_VIEW:
        excess = float(np.average(values - values[0], weights=volumes))  # exactly 0 in a uniform region
        mean, squares = values[0] + excess, np.average((values - values[0] - excess) ** 2, weights=volumes)
        sd = math.sqrt(_divide(squares * len(values), len(values) - 1))
    return dict(zip(OWN_METRICS, (float(mean), sd, float(volumes.sum()), in_view), strict=True))


def without_padding(image: Image) -> Image:
    """Drop the blank planes beyond a cut through the head: they are out of view, not cold."""
    totals = np.nansum(np.abs(image.values), axis=(1, 2), dtype=float)
    if not totals.any():
        return image
    first, last = np.flatnonzero(totals)[[0, -1]]
    cut = totals > 0.2 * totals.max()
    return crop(image, (slice(first if cut[first] else 0, last + 1 if cut[last] else None), slice(None), slice(None)))
