"""From a norm's components to each bin's efficiency, the dead time of a frame, and the calibration to Bq/mL."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from petgan.core.crystals import PairSums, PerPlane, lines_of, plane_sums, ring_planes
from petgan.core.data import Product, Uniform
from petgan.core.dead_bins import reciprocal
from petgan.core.geometry import Array, Coordinates
from petgan.core.scanners import Scanner
from petgan.core.segments import Layout, Reader
from petgan.core.sinogram import Correction
from petgan.io.scans.norm import ComponentNorm

# Times the published sensitivity, which is less sure for some scanners. Crystals that stop every photon give 3.
_LEAST, _LEAST_UNVERIFIED, _MOST = 2 / 3, 0.5, 3.5
_LINE_SOURCE_MM = 700.0  # NEMA NU 2
_LEAST_LIVE = 0.5  # of a crystal; the polynomial means nothing beyond
_SEPARABLE = 0.002  # how far the crystals' live times may lie, as an RMS, from a ring's factor times a column's


class Normalisation:
    """All frames and beds of a scan share its expansion."""

    def __init__(self, norm: ComponentNorm, layout: Layout, scanner: Scanner | None) -> None:
        self._norm, self._layout, self._scanner = norm, layout, scanner
        self._period = norm.interference.shape[1]
        real = np.arange(norm.crystals.shape[1]) % self._period > 0
        self._crystals = np.roll(norm.crystals, 1, 1) * real  # a sinogram's blocks start with their gap

    @cached_property
    def _of_rings(self) -> Array:
        """Gap rings hold a filler, which the axial effects make up for. Finer planes must tell them apart."""
        norm, planes = self._norm, ring_planes(self._norm.layout)
        weights = reciprocal(norm.axial)[planes] * (planes >= 0)
        if self._scanner and not self._layout.holds(norm.layout):
            filled = self._crystals.mean(1)
            real = ~np.isin(np.arange(len(filled)), self._scanner.virtual_rings(len(filled)))
            whole, kept = (plane_sums(planes, np.outer(level, level)) for level in (filled, filled * real))
            weights *= (whole * reciprocal(kept))[planes] * np.outer(real, real)
        return weights

    @cached_property
    def efficiency(self) -> PairSums:
        """Trues for a line integral of 1, taken along the oblique line."""
        view = lines_of(self._layout.geometry, self._crystals.shape[1]).view[..., 0]
        interference = self._norm.interference.T[view % self._period]
        return PairSums(self._layout, self._crystals, self._of_rings, interference, self._norm.geometric)

    @property
    def _factor(self) -> float | None:
        """Siemens measures line integrals in radial bins, as wide as they are at the crystals' face."""
        narrowing = self._scanner.face_bin_mm / self._scanner.bin_mm if self._scanner else 1
        return self._norm.factor and self._norm.factor * (self._norm.bin_mm or self._layout.geometry.bin_mm * narrowing)

    @property
    def sensitivity_cps_per_kbq(self) -> float:
        """What the norm and its factor imply for NEMA's line source on the axis."""
        norm, geometry, rings = self._norm, self._layout.geometry, np.arange(self._layout.rings)
        central = slice(max(geometry.bins // 2 - self._period, 0), geometry.bins // 2 + self._period)
        radial = (norm.geometric[:, central] * norm.interference[central].mean(1)).mean(1)
        stretch = np.hypot(1, (rings - rings[:, None]) * geometry.plane_mm / (geometry.arc_radius_mm or math.inf))
        level = self._crystals.mean(1)
        per_view = (self._of_rings * np.outer(level, level) * stretch * radial[rings + rings[:, None]]).sum()
        integrals_per_kbq = 1e6 / (_LINE_SOURCE_MM * geometry.bin_mm)  # of Bq/mL in mm, summed over a view's bins
        return float(per_view * self._crystals.shape[1] / 2 * integrals_per_kbq / (self._factor or math.nan))

    @cached_property
    def calibration(self) -> tuple[float | None, str]:
        """The factor, unless it is absent or unbelievable, and a note."""
        remedy = "Give `calibration`, from a scan of a cylinder."
        if not self._factor:
            return None, f"The norm has no calibration factor, so the image is not in Bq/mL. {remedy}"
        found = self.sensitivity_cps_per_kbq
        implies = f"The norm's calibration factor implies a sensitivity of {found:.3g} cps/kBq"
        if not self._scanner:
            return self._factor, f"{implies}; the scanner is unknown, so check that."
        pairs = np.count_nonzero(ring_planes(self._norm.layout) >= 0)
        usual = self._scanner.sensitivity_cps_per_kbq * pairs / self._scanner.ring_pairs
        implies += f", where about {usual:.3g} is usual"
        if (_LEAST if self._scanner.verified else _LEAST_UNVERIFIED) <= found / usual <= _MOST:
            return self._factor, f"{implies}."
        return None, f"{implies}. That is too far off, so the image is not in Bq/mL. {remedy}"

    def _live(self, singles: Coordinates) -> Array:
        """Each crystal's live time. Buckets run round each ring of blocks; if they do not fit, their mean serves."""
        rings, count = self._crystals.shape
        row = np.arange(rings) // (self._scanner.block_rings if self._scanner else rings)
        rows, columns = int(row[-1]) + 1, count // self._period
        if len(singles) % rows or columns % (len(singles) // rows):
            singles = np.full(rows, singles.sum() / rows)
        buckets = singles.reshape(rows, -1) * (len(singles) / (rows * columns))
        rate = buckets[row][:, (np.arange(count) - 1) % count * buckets.shape[1] // count]
        return (1 + self._norm.linear_s[:, None] * rate + self._norm.quadratic_s2[:, None] * rate**2).astype(np.float32)

    def factors(self, singles: Coordinates | None) -> tuple[dict[str, Reader], tuple[str, ...]]:
        """Those of a frame with these singles rates in its buckets, and notes."""
        plain: dict[str, Reader] = {Correction.NORMALISATION: self.efficiency}
        if not (self._norm.linear_s.any() or self._norm.quadratic_s2.any()):
            return plain, ()
        if singles is None or not singles.any():
            return plain, ("The scan gives no singles rates, so dead time is not corrected.",)
        live = self._live(singles)
        if not _LEAST_LIVE <= live.min() <= live.max() <= 1:
            return plain, ("The singles rates lie beyond the norm's dead-time model, so dead time is not corrected.",)
        return plain | {Correction.DEAD_TIME: self._mean_over_pairs(live)}, ()

    def _mean_over_pairs(self, live: Array) -> Reader:
        """It mostly parts into a factor for each plane and one pattern, which needs no expansion."""
        layout, of_ring, of_column = self._layout, live.mean(1) / live.mean(), live.mean(0)
        planes, lines = ring_planes(layout), lines_of(layout.geometry, len(of_column))
        per_pair, per_line = reciprocal(plane_sums(planes, planes >= 0)), lines.exists / lines.exists.sum(0)
        if np.sqrt(np.mean(np.square(np.outer(of_ring, of_column) / live - 1))) > _SEPARABLE:
            return PairSums(layout, live, per_pair[planes], per_line, np.ones_like(self._norm.geometric))
        per_plane = (plane_sums(planes, np.outer(of_ring, of_ring)) * per_pair).astype(np.float32)
        pairs = of_column.take(lines.first, mode="wrap") * of_column.take(lines.second, mode="wrap")
        return Product((PerPlane(layout, per_plane), Uniform((pairs * per_line).sum(0, keepdims=True))))
