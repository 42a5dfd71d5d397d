"""The grid that an image is given on, and the pixels that are solved for."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from petgan.core.errors import PetganError
from petgan.core.geometry import Grid
from petgan.core.sinogram import Sinogram
from petgan.operators.support import Lattice, Support, find_support, whole_field

DEFAULT_MATRIX = 256
MOST_ENTRIES = 200_000_000  # of the projector's matrix, at 16 bytes each


def grid_holding(supports: Iterable[Support | None], bin_mm: float, matrix: int | None = None) -> Grid:
    """Pixels of the bin size, unless one of the supports needs larger ones."""
    matrix = matrix or DEFAULT_MATRIX
    half_width_mm = max((support.half_width_mm for support in supports if support), default=0)
    return Grid(matrix, max(bin_mm, math.ceil(200 * half_width_mm / matrix) / 100))


def choose_grid(sinograms: Iterable[Sinogram], matrix: int | None = None, pixel_mm: float | None = None) -> Grid:
    """One grid that holds the activity of all frames, which are not read if `pixel_mm` is given."""
    if pixel_mm is None:
        pixel_mm = max(grid_holding([find_support(s)], s.geometry.bin_mm, matrix).pixel_mm for s in sinograms)
    return Grid(matrix or DEFAULT_MATRIX, pixel_mm)


def lattice_for(sinogram: Sinogram, grid: Grid, support: Support | None = None) -> Lattice:
    """The pixels to solve for. They cover all activity, even past the grid's edge, where it would else pile up."""
    geometry = sinogram.geometry
    lattice = Lattice(grid, support or find_support(sinogram) or whole_field(geometry), replace(geometry, planes=1))
    rows, columns = lattice.box
    entries = 0.8 * len(rows) * len(columns) * geometry.views * (1 + grid.pixel_mm / geometry.bin_mm)
    if entries * len(sinogram.poses) > MOST_ENTRIES:
        raise PetganError(
            f"Pixels of {grid.pixel_mm:g} mm are too small for this scan: the object spans "
            f"{len(columns)} x {len(rows)} of them, and the projector would pass its limit of {MOST_ENTRIES:,} "
            "entries. Give a larger `pixel_mm`."
        )
    return lattice
