"""A ring of crystals: which photon pairs it records, and under which list-mode address.

It follows the crystals and not the reconstruction's geometry, so that each can check the other. Crystal 0 is at the
top, and the numbers rise clockwise as seen from the bed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import FWHM_PER_SIGMA, Array
from petgan.core.scanners import Scanner

Numbers = NDArray[np.int32]
ADDRESSES = 1 << 30
PAIR_EFFICIENCY = 0.33  # of two perfect crystals; it gives the published sensitivities of the mCT, mMR and Vision
_MM_PER_PS = 0.299792458 / 2
_WORST_CRYSTAL, _BLOCK_EDGE = 0.92, 0.9  # efficiencies, over the best one's
_WORST_INTERFERENCE, _LOSS_AT_EDGE = 0.95, 0.15


@dataclass(frozen=True, eq=False)
class Detector:
    scanner: Scanner
    tof_bins: int
    efficiency: Array  # (rings, crystals), up to 1; 0 in the gaps
    interference: Array  # (bins, crystals in a block), up to 1
    geometric: Array  # (bins), up to 1

    @classmethod
    def of(cls, scanner: Scanner, rng: np.random.Generator) -> Detector:
        """With uneven crystals, and with the scanner's TOF bins, or as many as 32-bit words can address."""
        period = scanner.gap_period or 1
        efficiency = rng.uniform(_WORST_CRYSTAL, 1, (scanner.rings, scanner.crystals)).astype(np.float32)
        if scanner.gap_period:
            efficiency *= np.resize([0, _BLOCK_EDGE, *[1] * (period - 3), _BLOCK_EDGE], scanner.crystals)
        efficiency[list(scanner.virtual_rings(scanner.rings))] = 0
        interference = rng.uniform(_WORST_INTERFERENCE, 1, (scanner.bins, period)).astype(np.float32)
        sines = np.sin(np.pi * (np.arange(scanner.bins) - scanner.bins // 2) / scanner.crystals)
        room = ADDRESSES // ((_planes(scanner).max() + 1) * scanner.views * scanner.bins) - 1  # delayeds take one bin
        tof_bins = max(min(scanner.tof_bins, int(room - 1 + room % 2)), 1)
        return cls(scanner, tof_bins, efficiency, interference, (1 - _LOSS_AT_EDGE * sines**2).astype(np.float32))

    @cached_property
    def planes(self) -> Numbers:
        """The stored plane of the rings of crystals 1 and 2; -1 past the greatest ring difference."""
        return _planes(self.scanner)

    @cached_property
    def sinogram_size(self) -> int:
        return (int(self.planes.max()) + 1) * self.scanner.views * self.scanner.bins

    @property
    def half_length_mm(self) -> float:
        return self.scanner.rings * self.scanner.ring_mm / 2

    @property
    def pitch_mm(self) -> float:
        return 2 * math.pi * self.scanner.radius_mm / self.scanner.crystals

    def crystals_at(self, points: Array) -> Numbers:
        """The (ring, crystal) rows for (x, y, z) rows of points on the detector."""
        scanner, (x, y, z) = self.scanner, points
        rings = ((z + self.half_length_mm) / scanner.ring_mm).astype(np.int32).clip(0, scanner.rings - 1)
        crystals = np.rint(np.arctan2(x, -y) * (scanner.crystals / (2 * math.pi))).astype(np.int32)
        return np.stack([rings, crystals % scanner.crystals])

    def _lines(self, a: Numbers, b: Numbers) -> tuple[Numbers, Numbers, Numbers, NDArray[np.bool_]]:
        """Each pair's address in one TOF bin (-1 for none), its unmashed view and bin, and whether `a` is crystal 1."""
        scanner, half = self.scanner, self.scanner.crystals // 2
        radial = (a[1] - b[1]) % scanner.crystals - half
        view = (a[1] - radial // 2) % scanner.crystals
        in_order = view < half
        view, bin_ = view % half, np.where(in_order, radial, -radial) + scanner.bins // 2
        plane = np.where(in_order, self.planes[a[0], b[0]], self.planes[b[0], a[0]])
        address = (plane * scanner.views + view // -(-half // scanner.views)) * scanner.bins + bin_
        return np.where((plane >= 0) & (bin_ >= 0) & (bin_ < scanner.bins), address, -1), view, bin_, in_order

    def _timed(self, addresses: Numbers, steps: Numbers) -> Numbers:
        """TOF bins are stored as 0, +1, -1, ..."""
        return addresses + (2 * np.abs(steps) - (steps > 0)) * self.sinogram_size

    def record(
        self, first: Array, second: Array, nearer_first_mm: Array, rng: np.random.Generator
    ) -> tuple[Numbers, NDArray[np.bool_]]:
        """The addresses of photon pairs that arrive at these points, and which of the pairs are recorded."""
        scanner, a, b = self.scanner, self.crystals_at(first), self.crystals_at(second)
        addresses, view, bin_, in_order = self._lines(a, b)
        bin_ = bin_.clip(0, scanner.bins - 1)
        chance = self.efficiency[*a] * self.efficiency[*b] * self.geometric[bin_]
        chance *= self.interference[bin_, view % self.interference.shape[1]]
        seen = (addresses >= 0) & (rng.random(len(chance), np.float32) < chance)
        if self.tof_bins == 1:
            return addresses, seen
        late_ps = np.where(in_order, nearer_first_mm, -nearer_first_mm) / _MM_PER_PS - scanner.tof_offset_ps
        late_ps += rng.standard_normal(len(seen), np.float32) * (scanner.tof_fwhm_ps / FWHM_PER_SIGMA)
        steps = np.rint(late_ps * (self.tof_bins / scanner.tof_window_ps)).astype(np.int32)
        return self._timed(addresses, steps), seen & (np.abs(steps) <= self.tof_bins // 2)

    def randoms(self, count: int, rng: np.random.Generator, delayed: bool) -> Numbers:
        """The addresses of chance pairs. Each crystal's rate of singles follows its efficiency."""
        found = np.empty(0, np.int32)
        while len(found) < count:
            shape = (2, 3 * (count - len(found)) + 100)
            rings, crystals = (rng.integers(size, size=shape, dtype=np.int32) for size in self.efficiency.shape)
            addresses = self._lines(*np.stack([rings, crystals], 1))[0]
            seen = rng.random(shape[1], np.float32) < self.efficiency[rings, crystals].prod(0)
            found = np.append(found, addresses[seen & (addresses >= 0)])
        if delayed:  # they follow the last TOF bin
            return found[:count] + self.tof_bins * (self.tof_bins > 1) * self.sinogram_size
        return found[:count] + rng.integers(self.tof_bins, size=count, dtype=np.int32) * self.sinogram_size

    def axial_efficiency(self) -> Array:
        """Of each stored plane's ring pairs. A tilted pair is further apart, and sees less of each other's face."""
        scanner, stored = self.scanner, self.planes >= 0
        rings = np.arange(scanner.rings)
        cos_squared = 1 / (1 + ((rings - rings[:, None]) * scanner.ring_mm / (2 * scanner.radius_mm)) ** 2)
        totals = np.bincount(self.planes[stored], cos_squared[stored] ** 2)
        return (totals / np.bincount(self.planes[stored])).astype(np.float32)

    @property
    def calibration(self) -> float:
        """Bq s/mL for one count between two perfect crystals, from a line integral of one radial bin."""
        scanner = self.scanner
        solid_mm2 = (self.pitch_mm * scanner.ring_mm) ** 2 / (8 * math.pi * scanner.radius_mm**2)
        return 1000 / (PAIR_EFFICIENCY * solid_mm2 * scanner.face_bin_mm)


def _planes(scanner: Scanner) -> Numbers:
    """Segments are stored as 0, -1, +1, ..., and their planes by the sum of the two rings."""
    first, second = np.indices((scanner.rings, scanner.rings))
    difference = second - first
    segment = 2 * ((np.abs(difference) + scanner.span // 2) // scanner.span)
    key = (segment - ((difference < 0) & (segment > 0))) * 2 * scanner.rings + first + second
    stored = np.abs(difference) <= scanner.max_difference
    return np.where(stored, np.searchsorted(np.unique(key[stored]), key), -1).astype(np.int32)
