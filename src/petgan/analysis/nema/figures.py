"""The NEMA report's pictures and charts, as coordinates that its template draws in SVG.

Vector drawings print sharply, and matplotlib would take longer to start than the whole analysis takes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from petgan.analysis.nema.circles import BACKGROUND_DIAMETER_MM, LUNG_DIAMETER_MM, Spot, on_plane
from petgan.analysis.nema.measure import NemaResult, across_phantom
from petgan.core.geometry import Array
from petgan.core.image import Image
from petgan.io.report import pixels_uri
from petgan.operators.resampling import to_index

Box = tuple[float, float, float, float]  # left, top, width and height
_BODY_WIDTH_MM = 330.0
_CLOSE_UP_MM = 56.0


class Mark(NamedTuple):
    """A region's outline, or seen from the side its bounding box. `kind` is hot, cold, background or lung."""

    kind: str
    box: Box
    label: str = ""


@dataclass(frozen=True)
class View:
    """Pixels that fill the box `extent`, of which `window` is shown. All lengths are millimetres."""

    uri: str
    extent: Box
    window: Box
    marks: tuple[Mark, ...]


@dataclass(frozen=True)
class Views:
    central: View
    close_ups: tuple[View, ...]  # each sphere on its own slice
    side: View  # along the lung insert
    black: float  # the value at the top of the grey scale, in backgrounds


def draw_views(image: Image, result: NemaResult) -> Views:
    """The regions on the voxels that they measure. The grey scale follows the ratio, so images can be compared."""
    image, regions = across_phantom(image, result.placement), result.regions
    _, row_mm, column_mm = image.voxel_mm
    black = min(result.ratio, 4.0)
    top = black * result.background_mean

    spheres = [
        Mark("hot" if sphere.hot else "cold", around(image, spot, sphere.diameter_mm), f"{sphere.diameter_mm:g}")
        for sphere, spot in zip(result.spheres, regions.spheres, strict=True)
    ]
    central = regions.central_plane
    axis = on_plane(image, result.placement, np.zeros((1, 2)), central)[0]
    marks = [
        Mark("background", around(image, s, BACKGROUND_DIAMETER_MM)) for s in regions.background if s.plane == central
    ]
    marks += [Mark("lung", around(image, axis, LUNG_DIAMETER_MM)), *spheres]
    close_ups = (
        view_of(
            image.values[spot.plane] / (result.background_mean * (1.2 * result.ratio if mark.kind == "hot" else 2)),
            (row_mm, column_mm),
            around(image, spot, _CLOSE_UP_MM),
            [mark._replace(label="")],
        )
        for spot, mark in zip(regions.spheres, spheres, strict=True)
    )
    whole = view_of(image.values[central] / top, (row_mm, column_mm), around(image, axis, _BODY_WIDTH_MM), marks)
    return Views(whole, tuple(close_ups), _side(image, result, axis, top), black)


def around(image: Image, spot: Spot, width_mm: float) -> Box:
    _, row_mm, column_mm = image.voxel_mm
    return spot.column * column_mm - width_mm / 2, spot.row * row_mm - width_mm / 2, width_mm, width_mm


def _side(image: Image, result: NemaResult, axis: Spot, top: float) -> View:
    """A cut along the phantom's axis, with the last slice on top."""
    slice_mm, _, column_mm = image.voxel_mm
    planes, regions, placement = len(image.values), result.regions, result.placement
    ends = to_index(image, placement.body.frame.to_lps(np.outer(placement.ends_mm, (0, 0, 1))))
    rows = np.polyval(np.polyfit(ends[:, 0], ends[:, 1], 1), np.arange(planes)).clip(0, image.values.shape[1] - 1)
    cut = image.values[np.arange(planes), rows.round().astype(int)][::-1]

    def slab(kind: str, plane: int, column: float, width_mm: float) -> Mark:
        return Mark(kind, (column * column_mm - width_mm / 2, (planes - 1.5 - plane) * slice_mm, width_mm, slice_mm))

    marks = [slab("lung", spot.plane, spot.column, LUNG_DIAMETER_MM) for spot in regions.lung]
    for plane in sorted({spot.plane for spot in regions.background}):
        columns = [spot.column for spot in regions.background if spot.plane == plane]
        marks += [slab("background", plane, column, BACKGROUND_DIAMETER_MM) for column in (min(columns), max(columns))]
    middle_mm = (planes - 1 - ends[:, 0].clip(0, planes - 1).mean()) * slice_mm
    window = axis.column * column_mm - _BODY_WIDTH_MM / 2, middle_mm - 115, _BODY_WIDTH_MM, 230.0
    return view_of(cut / top, (slice_mm, column_mm), window, marks)


def view_of(values: Array, pixel_mm: tuple[float, float], window: Box, marks: Sequence[Mark]) -> View:
    """Values from 0 to 1 run from white to black."""
    size, corner = np.array(pixel_mm), np.array(window[1::-1])
    first = np.floor(corner / size).clip(0, np.array(values.shape) - 1).astype(int)
    stop = np.ceil((corner + window[:1:-1]) / size).astype(int) + 1
    pixels = (255 * (1 - values[first[0] : stop[0], first[1] : stop[1]].clip(0, 1))).round().astype(np.uint8)
    (top, left), (height, width) = ((first - 0.5) * size).tolist(), (pixels.shape * size).tolist()
    return View(pixels_uri(pixels), (left, top, width, height), window, tuple(marks))


class Axis(NamedTuple):
    title: str
    low: float
    high: float
    ticks: list[float]

    def part(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        return (value - self.low) / (self.high - self.low)


def axis_for(title: str, values: ArrayLike, ticks: Sequence[float] | None = None) -> Axis:
    """An axis with round ends that holds 0 and every finite value, or one that spans the given ticks."""
    if ticks:
        return Axis(title, ticks[0] - 2, ticks[-1] + 2, list(ticks))
    known = np.append(np.ma.masked_invalid(values).compressed(), (0, 1e-2))
    rough = np.ptp(known) / 6
    decade = 10.0 ** math.floor(math.log10(rough))
    step = decade * next(factor for factor in (1, 2, 5, 10) if factor * decade >= rough)
    rounded = [n * step for n in range(math.floor(known.min() / step), math.ceil(known.max() / step) + 1)]
    return Axis(title, rounded[0], rounded[-1], rounded)
