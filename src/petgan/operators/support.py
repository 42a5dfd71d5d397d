"""The part of the field that can hold activity, found from the data so that the rest can be skipped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array, Coordinates, Grid, SinogramGeometry
from petgan.core.sinogram import Sinogram

if TYPE_CHECKING:
    from torch import Tensor

Values = TypeVar("Values", Array, "Tensor")
SIDES = 16
MARGIN_BINS = 4
DIRECTIONS_RAD = np.arange(SIDES) * (2 * np.pi / SIDES)
_NORMALS = np.stack([np.cos(DIRECTIONS_RAD), np.sin(DIRECTIONS_RAD)], 1)
_SIGNIFICANT = 5.0  # standard deviations
_SLAB_PLANES = 8
_MERGED_BINS = 4
_TRUNCATED = 0.1  # of the peak: more in the outermost bins is no halo of scatter
_EXTENDED_FIELD = 1.25


@dataclass(frozen=True)
class Support:
    """A convex polygon, given by how far the activity reaches in each of `SIDES` directions from +x toward +y."""

    reach_mm: tuple[float, ...]
    truncated: bool = False  # the activity goes on past the edge of the field

    @property
    def half_width_mm(self) -> float:
        """Half the side of the centred square that holds it."""
        return max(self.reach_mm[:: SIDES // 4])


@dataclass(frozen=True)
class Lattice:
    """The pixels of a grid, continued past its edges if need be, that cover a support."""

    grid: Grid
    support: Support
    geometry: SinogramGeometry

    @cached_property
    def _reach_mm(self) -> Coordinates:
        margin_mm = max(MARGIN_BINS * self.geometry.bin_mm, 1.5 * self.grid.pixel_mm)
        reach_mm = np.array(self.support.reach_mm)
        cut = self.support.truncated & (reach_mm + margin_mm >= self.geometry.field_radius_mm)
        return np.where(cut, self._radius_mm, np.minimum(reach_mm + margin_mm, self._radius_mm))

    @property
    def _radius_mm(self) -> float:
        """Truncated activity gets pixels outside the field, or it would pile up at the rim."""
        extension = _EXTENDED_FIELD if self.support.truncated else 1
        return max(extension * self.geometry.field_radius_mm, self.grid.pixel_mm)

    @cached_property
    def box(self) -> tuple[range, range]:
        """The grid's rows and columns that enclose it."""
        right, down, left, up = self._reach_mm[:: SIDES // 4] / self.grid.pixel_mm
        centre = (self.grid.matrix - 1) / 2
        rows, columns = (
            range(math.ceil(centre - a), math.floor(centre + b) + 1) for a, b in ((up, down), (left, right))
        )
        return rows, columns

    @cached_property
    def _box_mm(self) -> tuple[Coordinates, Coordinates]:
        y, x = ((np.array(indices) - (self.grid.matrix - 1) / 2) * self.grid.pixel_mm for indices in self.box)
        return y[:, None] + 0 * x, x + 0 * y[:, None]

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """Which pixels of the box belong."""
        y, x = self._box_mm
        return (np.stack([x, y], -1) @ _NORMALS.T <= self._reach_mm).all(-1) & (np.hypot(x, y) <= self._radius_mm)

    @cached_property
    def indices(self) -> NDArray[np.intp]:
        """Where its pixels lie in the flattened box."""
        return np.flatnonzero(self.mask)

    @property
    def voxel_mm(self) -> tuple[float, float, float]:
        return self.geometry.plane_mm, self.grid.pixel_mm, self.grid.pixel_mm

    @property
    def xy_mm(self) -> Coordinates:
        y, x = self._box_mm
        return np.stack([x[self.mask], y[self.mask]], 1)

    @property
    def in_field(self) -> NDArray[np.bool_]:
        """Which pixels of the box all views see."""
        return np.hypot(*self._box_mm) <= max(self.geometry.field_radius_mm, self.grid.pixel_mm)

    def on_grid(self, boxed: Array) -> Array:
        """Move a (planes, rows, columns) array from the box to the grid."""
        return _reframe(boxed, [range(-r.start, self.grid.matrix - r.start) for r in self.box])

    def in_box(self, volume: Array) -> Array:
        """Move a (planes, y, x) array from the grid to the box."""
        return _reframe(volume, self.box)


def _reframe(volume: Array, window: Sequence[range]) -> Array:
    """The rows and columns of `window`, with zeros where they lie outside the volume."""
    result = np.zeros((len(volume), *map(len, window)), np.float32)
    shared = [(max(r.start, 0), min(r.stop, n), r.start) for r, n in zip(window, volume.shape[1:], strict=True)]
    if all(first < stop for first, stop, _ in shared):
        source = [slice(first, stop) for first, stop, _ in shared]
        target = [slice(first - start, stop - start) for first, stop, start in shared]
        result[:, target[0], target[1]] = volume[:, source[0], source[1]]
    return result


def find_support(sinogram: Sinogram) -> Support | None:
    """The outline of all significant activity, or None if there is none.

    The edges of the summed sinogram give a first polygon. The lines that miss it are then added up through every
    point of a coarse grid, slab by slab, which finds sources too faint to show in any one view.
    """
    geometry = sinogram.geometry
    slabs = _slab_sums(sinogram)
    if not slabs.any():
        return None
    slabs /= np.abs(slabs[-1]).max() or np.abs(slabs).max()
    reach_mm = _edges_mm(slabs[-1], geometry)
    for _ in range(6):
        missed_mm = _missed_sources_mm(slabs, reach_mm, geometry)
        if not len(missed_mm):
            break
        # What is this faint may go on where it can no longer be told from noise, so it gets more room.
        reach_mm = np.maximum(reach_mm, (missed_mm @ _NORMALS.T).max(0) + 4 * _MERGED_BINS * geometry.bin_mm)
    else:
        reach_mm[:] = geometry.field_radius_mm
    if not np.isfinite(reach_mm).all():
        return None
    step_mm = 2 * geometry.bin_mm  # coarse steps let similar scans share a projector
    reach_mm = np.minimum(np.ceil(reach_mm / step_mm) * step_mm, geometry.field_radius_mm)
    return Support(tuple(reach_mm.tolist()), _is_truncated(slabs[-1]))


def whole_field(geometry: SinogramGeometry) -> Support:
    return Support((geometry.field_radius_mm,) * SIDES)


def _slab_sums(sinogram: Sinogram) -> Array:
    """Corrected data summed over a few planes at a time, and last over all."""
    planes = sinogram.geometry.planes
    slabs = [sinogram.slab(first, first + _SLAB_PLANES).corrected.sum(0) for first in range(0, planes, _SLAB_PLANES)]
    return np.stack([*slabs, np.sum(slabs, 0)])


def view_ripple(data: Values, axis: int = -2) -> Values:
    """Noise with no signal: second differences along the views, scaled to the data's variance, in the data's shape.

    It takes an array or a tensor. The first and last views repeat their neighbours'.
    """
    views = data.swapaxes(0, axis)
    if len(views) < 3:
        return data * 0
    ripple: Any = (views[:-2] + views[2:] - 2 * views[1:-1]) / math.sqrt(6)
    return cast(Values, ripple[[0, *range(len(ripple)), -1]].swapaxes(0, axis))


def _variance(data: Array) -> Array:
    """The floor keeps rounding errors in noise-free data insignificant."""
    return view_ripple(data) ** 2 + 1e-8


def _is_truncated(total: Array) -> bool:
    """Whether the outermost bins hold much activity in some run of views."""
    both = np.stack([total, _variance(total)])[..., [0, 1, -2, -1]].reshape(2, -1, 2, 2).sum(-1)
    for views in np.array_split(both, min(SIDES, len(total)), axis=1):
        signal, variance = views.sum(1)
        least = np.maximum(_TRUNCATED * total.mean(0).max() * 2 * views.shape[1], _SIGNIFICANT * np.sqrt(variance))
        if (signal > least).any():
            return True
    return False


def _edges_mm(total: Array, geometry: SinogramGeometry) -> Coordinates:
    """The reach in each direction, from the views nearest to it; minus infinity if any of them shows nothing."""
    offset_rad = (geometry.angles_rad - DIRECTIONS_RAD[:, None] + np.pi / 2) % (2 * np.pi) - np.pi / 2
    mirrored = offset_rad > np.pi / 2
    near = np.abs(offset_rad - np.pi * mirrored) <= max(np.pi / 40, np.pi / geometry.views)
    variance, window, reach_mm = _variance(total), np.ones(min(3, geometry.bins)), np.full(SIDES, -np.inf)
    for side in range(SIDES):
        for views, sign in ((near[side] & ~mirrored[side], 1), (near[side] & mirrored[side], -1)):
            signal, noise = (np.convolve(a[views].sum(0), window, "same") for a in (total, variance))
            found = signal > _SIGNIFICANT * np.sqrt(np.maximum(noise, np.median(noise[noise <= np.median(noise)])))
            reach_mm[side] = (sign * geometry.s_mm[found]).max(initial=reach_mm[side])
    solid = (reach_mm + np.roll(reach_mm, SIDES // 2) >= 0).all()
    return reach_mm if solid else np.full(SIDES, -np.inf)


def _missed_sources_mm(slabs: Array, reach_mm: Coordinates, geometry: SinogramGeometry) -> Coordinates:
    """The (x, y) of the coarse points with the most significant signal on the lines that miss the polygon."""
    step_mm, radius_mm = _MERGED_BINS * geometry.bin_mm, geometry.field_radius_mm
    axis_mm = np.arange(-(radius_mm // step_mm), radius_mm // step_mm + 1) * step_mm
    points_mm = np.stack(np.meshgrid(axis_mm, axis_mm), -1).reshape(-1, 2)
    points_mm = points_mm[np.hypot(*points_mm.T) <= radius_mm]
    normals = np.stack([np.cos(geometry.angles_rad), np.sin(geometry.angles_rad)])
    outside = np.ones(slabs.shape[1:], bool)
    if np.isfinite(reach_mm).all():
        padded_mm = reach_mm + MARGIN_BINS * geometry.bin_mm / 2
        inside = (points_mm @ _NORMALS.T <= padded_mm).all(1)
        shadow_mm = _corners_mm(padded_mm) @ normals
        outside = (geometry.s_mm < shadow_mm.min(0)[:, None]) | (geometry.s_mm > shadow_mm.max(0)[:, None])
        points_mm = points_mm[~inside]
    if not len(points_mm):
        return points_mm
    merging = np.equal.outer(np.arange(geometry.bins) // _MERGED_BINS, np.arange(-(-geometry.bins // _MERGED_BINS)))
    merged = np.concatenate([a * outside for a in (slabs, _variance(slabs))]) @ merging.astype(np.float32)
    lines = np.ascontiguousarray(merged.transpose(1, 2, 0))
    hits = np.searchsorted(geometry.edges_mm[_MERGED_BINS:-1:_MERGED_BINS], normals.T @ points_mm.T)
    signal, noise = np.split(sum(view.take(hit, 0) for view, hit in zip(lines, hits, strict=True)), 2, axis=1)
    scores = (signal / np.sqrt(noise + 1e-8)).max(1)
    return points_mm[scores > max(_SIGNIFICANT + 0.5, 0.6 * scores.max())]


def _corners_mm(reach_mm: Coordinates) -> Coordinates:
    """The polygon's corners: the crossings of pairs of sides that lie within all the others."""
    first, second = np.triu_indices(SIDES, 1)
    pairs = np.stack([first, second], 1)[second - first != SIDES // 2]
    crossings_mm = np.linalg.solve(_NORMALS[pairs], reach_mm[pairs][..., None])[..., 0]
    inside = (crossings_mm @ _NORMALS.T <= reach_mm + 1e-6).all(1)
    return crossings_mm[inside] if inside.any() else np.zeros((1, 2))
