"""The paper's reorganisation (section 2.5.2.1): a whole turn, cropped, resampled to a square and scaled to [-1, 1]."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from petgan.core.geometry import Array, Coordinates, SinogramGeometry, mirrored

SIZE = 256
_SPARE_BINS = 2


@dataclass(frozen=True, eq=False)
class Reorganised:
    """Rows are angles over 360 degrees from `source.first_view_rad`. Columns are evenly spaced, the axis mid-way."""

    values: Array  # (planes, size, size)
    source: SinogramGeometry
    half_width_mm: float  # from the axis at column `size // 2` to the far edge of the last column
    low: float  # the line integral that -1 stands for
    high: float  # and +1

    @property
    def geometry(self) -> SinogramGeometry:
        """That of the first half turn."""
        return _square(self.source, self.half_width_mm, self.values.shape[-1])


def _square(source: SinogramGeometry, half_width_mm: float, size: int) -> SinogramGeometry:
    return replace(source, views=size // 2, bins=size, bin_mm=half_width_mm / (size // 2 - 0.5), arc_radius_mm=None)


def occupied_mm(values: Array, geometry: SinogramGeometry) -> float:
    """How far from the axis the data reach. Beyond lie only zeros, or the noise of subtracted randoms."""
    values = np.where(np.abs(values) > 1e-6 * np.abs(values).max(), values, 0)
    if not values.any():
        return geometry.field_radius_mm
    scale = np.abs(values).max()
    sums, squares = values.sum(1, dtype=np.float64) / scale, np.square(values / scale).sum(1, dtype=np.float64)
    reach_mm = np.maximum(np.abs(geometry.edges_mm[:-1]), np.abs(geometry.edges_mm[1:]))
    inward = np.argsort(-reach_mm)
    sums, squares = sums[:, inward], squares[:, inward]
    # Sums are tested in each bin and over everything further out, in each plane and over all planes.
    occupied = np.cumsum(values.min((0, 1))[inward] < 0) == 0
    occupied &= squares.any(0)
    for total, power, limit in ((sums, squares, 5.5), (sums.sum(0)[None], squares.sum(0)[None], 4)):
        occupied |= (total > limit * np.sqrt(power)).any(0)
        occupied |= (total.cumsum(1) > limit * np.sqrt(power.cumsum(1))).any(0)
    if not occupied.any():
        return float(reach_mm.max())
    return float(min(reach_mm[inward][occupied.argmax()] + _SPARE_BINS * geometry.bin_mm, reach_mm.max()))


def _averaging(old_edges: Coordinates, new_edges: Coordinates) -> Array:
    """The (old, new) matrix of means over the new cells. A spline of the running integral keeps every count."""
    from scipy.interpolate import CubicSpline

    widths = np.diff(old_edges)
    running = np.tri(len(old_edges), len(widths), -1) * widths
    kept = np.concatenate([[True], widths > 1e-9])
    integral = CubicSpline(old_edges[kept], running[kept], bc_type="natural")(np.clip(new_edges, *old_edges[[0, -1]]))
    return (np.diff(integral, axis=0).T / np.diff(new_edges)).astype(np.float32)


def _angular(old: int, new: int) -> Array:
    """The (new, old) matrix between two whole turns that share their first angle."""
    spare = min(old, 8 + old // new)
    matrix = _averaging((np.arange(-spare, old + spare + 1) - 0.5) / old, (np.arange(new + 1) - 0.5) / new)
    wrapped = np.zeros((old, new), np.float32)
    np.add.at(wrapped, np.arange(-spare, old + spare) % old, matrix)
    return wrapped.T


def whole_turn(values: Array, geometry: SinogramGeometry) -> tuple[Array, Coordinates]:
    """The stack followed by its mirror image, and the radial edges. An even count of bins gains an empty one."""
    odd = np.pad(values, ((0, 0), (0, 0), (0, 1 - geometry.bins % 2)))
    return np.concatenate([odd, mirrored(odd)], 1), replace(geometry, bins=odd.shape[2]).edges_mm


def reorganise(
    values: Array, geometry: SinogramGeometry, half_width_mm: float | None = None, size: int = SIZE
) -> Reorganised:
    """`values` are corrected and have no gaps. Without `half_width_mm`, the empty margins are cropped."""
    half_width_mm = half_width_mm or occupied_mm(values, geometry)
    turn, edges_mm = whole_turn(values, geometry)
    square = _angular(turn.shape[1], size) @ (
        turn @ _averaging(edges_mm, _square(geometry, half_width_mm, size).edges_mm)
    )
    low, high = float(square.min()), float(square.max())
    square -= low
    square *= 2 / (high - low) if high > low else 0
    return Reorganised(np.clip(square - 1, -1, 1), geometry, half_width_mm, low, high)


def folded_geometry(source: SinogramGeometry, half_width_mm: float, size: int) -> SinogramGeometry:
    """The source's sampling, or the square's where that is coarser: finer bins would only repeat the noise."""
    square = _square(source, half_width_mm, size)
    bin_mm = max(source.bin_mm, square.bin_mm)
    bins = max(2 * math.ceil(half_width_mm / bin_mm) + 1, math.floor(2 * source.field_radius_mm / bin_mm))
    return replace(square, views=min(source.views, square.views), bins=bins, bin_mm=bin_mm)


def fold(reorganised: Reorganised) -> tuple[Array, SinogramGeometry]:
    """An ordinary arc-corrected half turn in the original units."""
    size, span = reorganised.values.shape[-1], reorganised.high - reorganised.low
    geometry = folded_geometry(reorganised.source, reorganised.half_width_mm, size)
    square = (reorganised.values + 1) * np.float32(span / 2) + np.float32(reorganised.low)
    square[np.abs(square) < 1e-6 * span] = 0  # rounding must not fill the empty field
    turn = _angular(size, 2 * geometry.views) @ square
    half = (turn[:, : geometry.views] + mirrored(turn[:, geometry.views :])) / 2
    half[..., 0] = 0  # beyond the half width, and without a mirror image
    return half @ _averaging(reorganised.geometry.edges_mm, geometry.edges_mm), geometry
