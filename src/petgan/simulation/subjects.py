"""What lies in the scanner: activity and attenuation on a grid finer than any reconstruction's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from petgan.core import nema_phantom as iq
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates, Grid, SinogramGeometry, centres_mm
from petgan.core.image import Image, scanner_affine, to_patient
from petgan.core.sinogram import ScanInfo
from petgan.core.tissues import WATER_PER_MM
from petgan.operators.resampling import resample
from petgan.operators.rigid import Move
from petgan.simulation.acquisition import Acquisition, Protocol, acquire

MOST_VOXELS = 200_000_000
SLICES_PER_PLANE = 2
_BODY_SHARE = 0.03  # of the bright activity: what is fainter lies outside the body


@dataclass(frozen=True, eq=False)
class Subject:
    """Centred (slices, y, x) arrays on scanner axes, head first and supine, that fill the geometry's planes."""

    activity: Array
    mu_per_mm: Array
    pixel_mm: float
    geometry: SinogramGeometry

    def scan(self, protocol: Protocol, rng: np.random.Generator, attenuating: bool = True) -> Acquisition:
        return acquire(self.activity, self.pixel_mm, protocol, rng, self.mu_per_mm if attenuating else None)

    def images(self) -> tuple[Image, Image]:
        """The activity, and the attenuation per mm, in patient coordinates."""
        affine = fine_affine(self.activity.shape, self.pixel_mm, self.geometry)
        return Image(self.activity, affine), Image(self.mu_per_mm, affine, "1/mm")

    def on_grid(self, grid: Grid, volume: Array | None = None) -> Array:
        """The activity, or another volume of its shape, averaged over a reconstruction's voxels on scanner axes."""
        volume = self.activity if volume is None else volume
        planes = volume.reshape(self.geometry.planes, -1, *volume.shape[1:]).mean(1, dtype=np.float32)
        rows, columns = (_overlap(grid, count, self.pixel_mm) for count in volume.shape[1:])
        return rows @ (planes @ columns.T)

    def truth(self, grid: Grid) -> Image:
        """What a perfect reconstruction on `grid` would give."""
        return to_patient(self.on_grid(grid), grid.pixel_mm, self.geometry.plane_mm, ScanInfo())


def _overlap(grid: Grid, count: int, pixel_mm: float) -> Array:
    distance = np.abs(grid.axis_mm[:, None] - centres_mm(count, pixel_mm))
    shared = np.clip((grid.pixel_mm + pixel_mm) / 2 - distance, 0, min(pixel_mm, grid.pixel_mm))
    return (shared / grid.pixel_mm).astype(np.float32)


def fine_axes(
    geometry: SinogramGeometry, half_widths_yx_mm: Sequence[float], fine_mm: float | None = None
) -> tuple[list[Coordinates], float]:
    """Voxel centres along the planes, y and x, and the pixel size: by default, half a bin."""
    pixel_mm = fine_mm or geometry.bin_mm / 2
    counts = [2 * math.ceil(min(half, geometry.field_radius_mm) / pixel_mm) for half in half_widths_yx_mm]
    slices = SLICES_PER_PLANE * geometry.planes
    if slices * math.prod(counts) > MOST_VOXELS:
        raise PetganError(
            f"The simulation would need {slices} x {counts[0]} x {counts[1]} voxels, past its limit of "
            f"{MOST_VOXELS:,}. Give fewer `planes`."
        )
    z = centres_mm(slices, geometry.plane_mm / SLICES_PER_PLANE)
    return [z, *(centres_mm(count, pixel_mm) for count in counts)], pixel_mm


def fine_affine(shape: tuple[int, ...], pixel_mm: float, geometry: SinogramGeometry) -> Coordinates:
    return scanner_affine(shape, pixel_mm, geometry.plane_mm * geometry.planes / shape[0], ScanInfo())


def coverage(depth_mm: Coordinates, pixel_mm: float) -> Array:
    """The share of a voxel inside a surface, from the depth of its centre under it."""
    return np.clip(depth_mm / pixel_mm + 0.5, 0, 1).astype(np.float32)


def nema(
    geometry: SinogramGeometry,
    spheres: Sequence[float] = (8, 8, 8, 8, 0, 0),
    background: float = 1.0,
    fine_mm: float | None = None,
) -> Subject:
    """The NEMA body phantom, centred, with its spheres halfway. `spheres` are activities, from small to large."""
    (z, y, x), pixel_mm = fine_axes(geometry, (120, 155), fine_mm)
    water, plastic, lung = (mu / 10 for mu in (iq.WATER_MU_PER_CM, iq.PLASTIC_MU_PER_CM, iq.LUNG_MU_PER_CM))
    depth, into_lung = iq.depth_mm(x, -y[:, None]), iq.LUNG_DIAMETER_MM / 2 - np.hypot(x, y[:, None])
    filled = coverage(depth, pixel_mm) - coverage(into_lung, pixel_mm)
    solid, core = coverage(depth + iq.BODY_WALL_MM, pixel_mm), coverage(into_lung - iq.LUNG_WALL_MM, pixel_mm)
    along = (iq.BODY_LENGTH_MM / 2 - np.abs(z))[:, None, None]
    inside, with_lids = coverage(along, z[1] - z[0]), coverage(along + 10, z[1] - z[0])
    activity = inside * (np.float32(background) * filled)
    mu = with_lids * (plastic * solid) + inside * ((water - plastic) * filled + (lung - plastic) * core)
    for (u, v), diameter, level in zip(iq.sphere_centres_mm(), iq.SPHERE_DIAMETERS_MM, spheres, strict=True):
        near = [np.flatnonzero(np.abs(axis - at) < diameter / 2 + 4) for axis, at in ((z, 0), (y, -v), (x, u))]
        k, j, i = box = np.ix_(*near)
        depth = diameter / 2 - np.sqrt(z[k] ** 2 + (y[j] + v) ** 2 + (x[i] - u) ** 2)
        within, walled = coverage(depth, pixel_mm), coverage(depth + iq.SPHERE_WALL_MM, pixel_mm)
        activity[box] = background * (1 - walled) + level * within
        mu[box] += (plastic - water) * (walled - within)
    return Subject(activity, mu, pixel_mm, geometry)


def water_map(activity: Image) -> Image:
    """Water, per mm, wherever a slice's outline encloses activity. Its slices must be transaxial."""
    from scipy import ndimage

    values, (_, dy, dx) = activity.values, activity.voxel_mm
    smooth = ndimage.uniform_filter(values, (1, 3, 3))
    level = _BODY_SHARE * np.percentile(smooth[smooth > 0.01 * smooth.mean()], 90)
    rows, columns = (2 * round(6 / step) + 1 for step in (dy, dx))
    active = np.pad((values > level) & (smooth > level), ((0, 0), (rows, rows), (columns, columns)))
    closed = np.stack([ndimage.binary_fill_holes(p) for p in ndimage.maximum_filter(active, (1, rows, columns))])
    body = ndimage.minimum_filter(closed, (1, rows, columns))[:, rows:-rows, columns:-columns]
    return Image(body * np.float32(WATER_PER_MM), activity.affine_lps, "1/mm")


def from_images(
    activity: Image, mu_per_mm: Image, geometry: SinogramGeometry, moves: Sequence[Move] = (Move(),)
) -> Iterator[Subject]:
    """The images after each move, all on one fine grid. The scanner's centre is the patient origin."""
    lps_moves = [move.lps_matrix for move in moves]
    reach = np.max([_reach_mm(image, matrix) for image in (activity, mu_per_mm) for matrix in lps_moves], axis=0)
    axes, pixel_mm = fine_axes(geometry, reach[1::-1] + geometry.bin_mm * 4)
    shape = tuple(len(axis) for axis in axes)
    affine = fine_affine(shape, pixel_mm, geometry)

    def placed(image: Image, matrix: Coordinates) -> Array:
        if not image.values.any():
            return np.zeros(shape, np.float32)
        return resample(replace(image, affine_lps=matrix @ image.affine_lps), shape, affine).values

    return (Subject(placed(activity, m), placed(mu_per_mm, m), pixel_mm, geometry) for m in lps_moves)


def _reach_mm(image: Image, matrix: Coordinates) -> Coordinates:
    """How far the box round the image's non-zero voxels reaches from the origin along L, P and S, once moved."""
    spans = [np.flatnonzero(image.values.any(others)) for others in ((0, 1), (0, 2), (1, 2))]
    if not len(spans[0]):
        return np.zeros(3)
    corners = np.stack(np.meshgrid(*((s[0] - 0.5, s[-1] + 0.5) for s in spans), 1.0)).reshape(4, -1)
    return np.abs(matrix @ image.affine_lps @ corners)[:3].max(1)
