"""The axial layout of 3D sinograms: which ring pairs each stored plane sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array, SinogramGeometry

MM_PER_PS = 0.299792458 / 2  # along the line, for each picosecond between the two photons
_CACHED_BINS = 100_000_000


@dataclass(frozen=True)
class Segment:
    """Planes with ring differences from `low` to `high`, centred on the scanner."""

    low: int
    high: int
    planes: int

    @property
    def ring_difference(self) -> float:
        return (self.low + self.high) / 2

    @property
    def opposite(self) -> Segment:
        return Segment(-self.high, -self.low, self.planes)

    def holds(self, other: Segment) -> bool:
        return self.low <= other.low and other.high <= self.high


Reader = Callable[[Segment], Array]  # gives an array that broadcasts to (planes, views, bins); never write to it


def siemens_segments(rings: int, span: int, max_difference: int) -> tuple[Segment, ...]:
    """The segments of an odd span, in the order 0, -1, +1, -2, +2, ..."""
    half = min(span // 2, max_difference)
    segments = [Segment(-half, half, rings if span == 1 else 2 * rings - 1)]
    for low in range(half + 1, max_difference + 1, span):
        planes = rings - low if span == 1 else 2 * (rings - low) - 1
        segment = Segment(low, min(low + span - 1, max_difference), planes)
        segments += [segment.opposite, segment]
    return tuple(segments)


@dataclass(frozen=True)
class TimeOfFlight:
    """Lengths along a line, from its mid-point toward `(sin phi, -cos phi)` on scanner axes."""

    centres_mm: tuple[float, ...]  # of each bin, in stored order, with the time offset
    bin_mm: float
    fwhm_mm: float

    @classmethod
    def of(cls, order: Sequence[int], bin_ps: float, fwhm_ps: float, offset_ps: float = 0.0) -> TimeOfFlight | None:
        """From the signed number of each stored bin. None for a single bin, or if a figure is unknown."""
        if len(order) < 2 or not (bin_ps > 0 and fwhm_ps > 0):
            return None
        centres_mm = tuple((number * bin_ps + offset_ps) * MM_PER_PS for number in order)
        return cls(centres_mm, bin_ps * MM_PER_PS, fwhm_ps * MM_PER_PS)


@dataclass(frozen=True)
class Layout:
    """Segments in file order, over the stack of direct planes that they rebin to."""

    geometry: SinogramGeometry
    segments: tuple[Segment, ...]
    rings: int
    radius_mm: float | None = None  # depth of interaction included; 3D data always have one
    tof: TimeOfFlight | None = None

    @classmethod
    def of_stack(cls, geometry: SinogramGeometry) -> Layout:
        return cls(geometry, (Segment(0, 0, geometry.planes),), geometry.planes, geometry.arc_radius_mm)

    @property
    def is_3d(self) -> bool:
        return len(self.segments) > 1

    @property
    def planes(self) -> int:
        return sum(segment.planes for segment in self.segments)

    @property
    def max_difference(self) -> int:
        return max(max(-segment.low, segment.high) for segment in self.segments)

    @property
    def is_consistent(self) -> bool:
        """Whether every segment fits the rings, with its planes on direct planes."""
        direct = range(self.geometry.planes)
        sizes_fit = all(0 < segment.planes == len(direct[self.positions(segment)]) for segment in self.segments)
        return sizes_fit and (not self.is_3d or self.max_difference < self.rings)

    @property
    def direct(self) -> Layout:
        """All segments summed into one."""
        whole = Segment(-self.max_difference, self.max_difference, self.geometry.planes)
        return replace(self, segments=(whole,)) if self.is_3d else self

    def spanned(self, span: int) -> Layout:
        return replace(self, segments=siemens_segments(self.rings, span, self.max_difference))

    def shape(self, segment: Segment) -> tuple[int, int, int]:
        return segment.planes, self.geometry.views, self.geometry.bins

    def stored(self, segment: Segment) -> slice:
        """The segment's planes among all stored planes."""
        start = sum(earlier.planes for earlier in self.segments[: self.segments.index(segment)])
        return slice(start, start + segment.planes)

    def positions(self, segment: Segment) -> slice:
        """The direct planes at the mid-points of the segment's planes."""
        ring_apart = self.is_3d and segment.low == segment.high and segment.planes <= self.rings - abs(segment.low)
        step = 2 if ring_apart else 1
        first = (self.geometry.planes - 1 - (segment.planes - 1) * step) // 2
        return slice(first, self.geometry.planes - first, step)

    def slope(self, segment: Segment) -> float:
        """The tangent of the segment's tilt, for lines through the axis."""
        if not self.is_3d or self.radius_mm is None:
            return 0.0
        return segment.ring_difference * self.geometry.plane_mm / self.radius_mm

    def ring_pairs(self, segment: Segment, virtual_rings: Sequence[int] = ()) -> Array:
        """How many pairs of real rings each plane of the segment sums."""
        real = np.setdiff1d(np.arange(self.rings), virtual_rings)
        first, second = np.meshgrid(real, real)
        chosen = (segment.low <= second - first) & (second - first <= segment.high)
        pairs = np.bincount((first + second)[chosen], minlength=2 * self.rings - 1).astype(np.float32)
        return pairs[::2] if self.geometry.planes == self.rings else pairs[self.positions(segment)]

    def plane_map(self, target: Layout) -> NDArray[np.intp]:
        """For each stored plane, the plane of `target` that sums it. `target.holds(self)` must be true."""
        mapped = []
        for segment in self.segments:
            home = next(candidate for candidate in target.segments if candidate.holds(segment))
            index = np.full(self.geometry.planes, -1)
            index[target.positions(home)] = np.arange(target.planes)[target.stored(home)]
            mapped.append(index[self.positions(segment)])
        return np.concatenate(mapped)

    def holds(self, finer: Layout) -> bool:
        """Whether summing planes of `finer` gives planes of this layout."""
        if self.geometry.shape != finer.geometry.shape:
            return False
        nested = all(any(home.holds(segment) for home in self.segments) for segment in finer.segments)
        return nested and bool((finer.plane_map(self) >= 0).all())

    def cached(self, read: Reader) -> Reader:
        """`read`, remembering its segments if they are small enough."""
        return cache(read) if self.planes * self.geometry.views * self.geometry.bins <= _CACHED_BINS else read

    def summed(self, read: Reader, target: Layout) -> Reader:
        """`read`, with its planes summed into those of `target`. Into `direct`, this is single-slice rebinning."""
        if target.segments == self.segments:
            return read
        planes = self.plane_map(target)

        def read_sum(home: Segment) -> Array:
            total = np.zeros((home.planes, 1, 1), np.float32)
            for segment in filter(home.holds, self.segments):
                values = read(segment)
                if (shape := np.broadcast_shapes(total.shape[1:], values.shape[1:])) != total.shape[1:]:
                    total = total + np.zeros(shape, np.float32)
                into = planes[self.stored(segment)] - target.stored(home).start
                total[into[0] : into[-1] + 1 : into[1] - into[0] if len(into) > 1 else 1] += values
            return total

        return read_sum


def ones(segment: Segment) -> Array:
    return np.ones((segment.planes, 1, 1), np.float32)
