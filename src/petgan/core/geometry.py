"""Where bins and pixels lie, in scanner axes.

Seen from the bed, x runs right, y runs down, and planes count toward the bed. The origin is the
scanner's centre. View `phi` and radial position `s` name the line `s = x cos(phi) + y sin(phi)`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
Coordinates = NDArray[np.float64]

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))


def centres_mm(count: int, step_mm: float) -> Coordinates:
    """Centres of `count` cells, symmetric about zero."""
    return (np.arange(count) - (count - 1) / 2) * step_mm


def mirrored(values: Array) -> Array:
    """The half turn that follows: bins reflected about the axis. Bin 0 of an even count stands in for its partner."""
    bins = values.shape[-1]
    return values[..., ::-1] if bins % 2 else np.concatenate([values[..., :1], values[..., :0:-1]], -1)


@dataclass(frozen=True)
class SinogramGeometry:
    """A stack of direct sinograms over half a turn, with the axis at bin `bins // 2`."""

    planes: int
    views: int
    bins: int
    plane_mm: float
    bin_mm: float  # at the centre, depth of interaction included
    first_view_rad: float = 0.0  # the view offset plus the mashing term
    arc_radius_mm: float | None = None  # the effective ring radius; None when arc-corrected
    mashing: int = 1  # how many views of the ring each view sums
    interleaved: bool = False  # as a ring records them: odd bins lie half an unmashed view behind their view's angle

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.planes, self.views, self.bins

    @property
    def angles_rad(self) -> Coordinates:
        return self.first_view_rad + np.arange(self.views) * (np.pi / self.views)

    @property
    def s_mm(self) -> Coordinates:
        """Radial position of each bin's centre."""
        return self._radial_mm(np.arange(self.bins, dtype=np.float64))

    @property
    def edges_mm(self) -> Coordinates:
        """The `bins + 1` radial boundaries."""
        return self._radial_mm(np.arange(-0.5, self.bins))

    @property
    def field_radius_mm(self) -> float:
        """Radius of the circle that every view covers."""
        return float(np.abs(self.edges_mm[[0, -1]]).min())

    def _radial_mm(self, index: Coordinates) -> Coordinates:
        arc_mm = (index - self.bins // 2) * self.bin_mm
        if self.arc_radius_mm is None:
            return arc_mm
        return self.arc_radius_mm * np.sin(np.clip(arc_mm / self.arc_radius_mm, -np.pi / 2, np.pi / 2))


@dataclass(frozen=True)
class Grid:
    """A square in-plane grid centred on the axis. Its planes are the sinogram's."""

    matrix: int
    pixel_mm: float

    @property
    def axis_mm(self) -> Coordinates:
        return centres_mm(self.matrix, self.pixel_mm)


@dataclass(frozen=True)
class Pose:
    """An in-plane position held for `share` of a scan: turned about the axis from +x toward +y, then shifted."""

    share: float = 1.0
    turn_rad: float = 0.0
    shift_xy_mm: tuple[float, float] = (0.0, 0.0)


STILL = (Pose(),)
