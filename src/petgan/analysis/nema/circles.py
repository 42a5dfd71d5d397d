"""The circles of NEMA NU 2. They lie on the image's own slices, which are never interpolated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from petgan.analysis.nema.spheres import Placement
from petgan.core import nema_phantom as phantom
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates
from petgan.core.image import Image
from petgan.operators.resampling import to_index

BACKGROUND_DIAMETER_MM = 37.0
BACKGROUND_COUNT = 12
BACKGROUND_OFFSETS_MM = (-20, -10, 0, 10, 20)
LUNG_DIAMETER_MM = 30.0
MARGIN_MM = 15.0  # from the phantom's outer surface, and from the wall of every sphere


class Spot(NamedTuple):
    """The centre of a circle: a slice, and a fractional row and column."""

    plane: int
    row: float
    column: float


@dataclass(frozen=True)
class Regions:
    central_plane: int
    spheres: tuple[Spot, ...]
    background: tuple[Spot, ...]  # twelve on each slice
    lung: tuple[Spot, ...]
    overlap_mm: float  # of neighbouring background circles, where twelve do not fit side by side


def lay_out(image: Image, placement: Placement, lung_margin_mm: float, common_slice: bool) -> Regions:
    """Each sphere lies on the slice nearest its centre, or with `common_slice` all lie on the central one."""
    index, planes, slice_mm = to_index(image, placement.centres_lps_mm), len(image.values), image.voxel_mm[0]
    if not (np.abs(index[:, 0] + 0.5 - planes / 2) < planes / 2 + 3 / slice_mm).all():
        raise PetganError("the centres of the spheres are not all in view. Include the slices on both sides of them.")
    nearest = np.round(index[:, 0]).clip(0, planes - 1).astype(int)
    central = int(np.clip(round(index[:, 0].mean()), 0, planes - 1))
    spheres = (
        Spot(central if common_slice else int(n), *at[1:]) for n, at in zip(nearest, index.tolist(), strict=True)
    )
    steps = sorted({round(offset / slice_mm) for offset in BACKGROUND_OFFSETS_MM})
    centres, spacing_mm = _background_centres(placement)
    background = [
        spot
        for plane in (central + step for step in steps if 0 <= central + step < planes)
        for spot in on_plane(image, placement, centres, plane)
    ]
    low, high = placement.ends_mm
    ends = to_index(image, placement.body.frame.to_lps([(0, 0, low + lung_margin_mm), (0, 0, high - lung_margin_mm)]))
    inside = [n for n in range(planes) if ends[:, 0].min() <= n <= ends[:, 0].max() and high - low > 2 * lung_margin_mm]
    lung = [on_plane(image, placement, np.zeros((1, 2)), plane)[0] for plane in inside or [central]]
    return Regions(central, tuple(spheres), tuple(background), tuple(lung), max(BACKGROUND_DIAMETER_MM - spacing_mm, 0))


def on_plane(image: Image, placement: Placement, uv_mm: Coordinates, plane: int) -> list[Spot]:
    """Where lines through these points, parallel to the phantom's axis, cross a slice."""
    start, end = (
        to_index(image, placement.body.frame.to_lps(np.column_stack([uv_mm, np.full(len(uv_mm), w)]))) for w in (0, 1)
    )
    crossing = start + (end - start) * ((plane - start[:, 0]) / (end - start)[:, 0])[:, None]
    return [Spot(plane, row, column) for _, row, column in crossing.tolist()]


def circle(image: Image, spot: Spot, diameter_mm: float) -> tuple[Array, Coordinates]:
    """The pixels around a circle, and the exact area in mm2 that each has inside it."""
    radius, spans, edges = diameter_mm / 2, [], []
    for at, size_mm, count in zip(spot[1:], image.voxel_mm[1:], image.values.shape[1:], strict=True):
        first, stop = np.clip([round(at - radius / size_mm), round(at + radius / size_mm) + 1], 0, count)
        spans.append(slice(first, stop))
        edges.append(np.clip((np.arange(first, stop + 1) - 0.5 - at) * size_mm / radius, -1, 1))
    areas = radius**2 * np.diff(np.diff(_quadrant_area(edges[0][:, None], edges[1]), axis=0), axis=1)
    if areas.sum() < 0.9 * np.pi * radius**2:
        raise PetganError("the regions reach outside the image. Give an image of the whole cross-section.")
    return image.values[spot.plane, spans[0], spans[1]], areas.clip(0)


def circle_means(image: Image, spots: Sequence[Spot], diameter_mm: float) -> Coordinates:
    circles = (circle(image, spot, diameter_mm) for spot in spots)
    return np.array([(values * areas).sum() / areas.sum() for values, areas in circles])


def pooled(image: Image, spots: Sequence[Spot], diameter_mm: float) -> tuple[float, float]:
    """Mean and standard deviation of all the voxels in the circles."""
    circles = [circle(image, spot, diameter_mm) for spot in spots]
    values, areas = (np.concatenate([part.ravel() for part in parts]) for parts in zip(*circles, strict=True))
    mean = np.average(values, weights=areas)
    return float(mean), math.sqrt(np.average((values - mean) ** 2, weights=areas))


def _quadrant_area(y: Coordinates, x: Coordinates) -> Coordinates:
    """Signed area of the unit disc within the rectangle from the origin to (x, y)."""

    def under_arc(t: Coordinates) -> Coordinates:
        return (t * np.sqrt(1 - t**2) + np.arcsin(t)) / 2

    flat = np.minimum(np.abs(x), np.sqrt(1 - y**2))
    return np.sign(x) * np.sign(y) * (flat * np.abs(y) + under_arc(np.abs(x)) - under_arc(flat))


def _background_centres(placement: Placement) -> tuple[Coordinates, float]:
    """Twelve places along the wall that keep both margins, as far apart as they can be, and that distance."""
    outline, radius = placement.body.outline_mm, BACKGROUND_DIAMETER_MM / 2
    inward = -outline / np.linalg.norm(outline, axis=1, keepdims=True)
    depth_mm = radius + MARGIN_MM - phantom.BODY_WALL_MM
    track = outline + depth_mm * inward
    for _ in range(4):
        track += (depth_mm - _distances(track, outline).min(axis=1))[:, None] * inward
    objects = np.vstack([placement.body.frame.to_own(placement.centres_lps_mm)[:, :2], (0, 0)])
    sizes = [*(d / 2 + phantom.SPHERE_WALL_MM for d in phantom.SPHERE_DIAMETERS_MM), phantom.LUNG_DIAMETER_MM / 2]
    track = track[(_distances(track, objects) - sizes >= radius + MARGIN_MM).all(axis=1)]
    distances = _distances(track, track)
    for spacing_mm in np.arange(BACKGROUND_DIAMETER_MM + 8, 9, -0.5):
        if len(track) and (chosen := _spread(distances, spacing_mm)) is not None:
            return track[chosen], float(spacing_mm)
    raise PetganError("there is no room for the background regions. Give an image of the whole cross-section.")


def _distances(a: Coordinates, b: Coordinates) -> Coordinates:
    return np.hypot(a[:, None, 0] - b[:, 0], a[:, None, 1] - b[:, 1])


def _spread(distances: Coordinates, spacing_mm: float) -> np.ndarray | None:
    """Twelve points of a closed track that are at least this far apart, if one lap from any start holds them."""
    count = len(distances)
    starts = np.arange(count)
    far = np.take_along_axis(distances, (starts[:, None] + starts) % count, axis=1) >= spacing_mm
    stride = np.where(far.any(axis=1), far.argmax(axis=1), count)
    walks = [starts]
    for _ in range(BACKGROUND_COUNT):
        walks.append(walks[-1] + stride[walks[-1] % count])
    fits = np.flatnonzero(walks[-1] <= starts + count)
    return np.array(walks[:-1])[:, fits[0]] % count if fits.size else None
