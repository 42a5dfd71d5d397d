"""From projection data to a 2D stack: single-slice and Fourier rebinning, and its inverse for attenuation.

Single-slice rebinning sums prompts, efficiencies and background alike, so counts stay Poisson. FORE (Defrise et al.,
IEEE Trans Med Imaging 16:145, 1997) works on corrected data. Its result is put back on the scale of those sums, so
that the reconstruction still knows which bins are noisy.

Over a whole turn, the frequency (k, w) of a sinogram comes from the distance k / w along the line. A tilted line
is there `slope * k / w` away from its mid-point, so that frequency belongs to another direct plane. On bins that
are not arc-corrected, the wider spacing and the steeper tilt cancel, and the same shift holds with no resampling.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce

import numpy as np
from numpy.typing import NDArray

from petgan.core.data import SCALE, Product, ProjectionData, Uniform, direct_sum, parts_of
from petgan.core.dead_bins import fill, reciprocal
from petgan.core.geometry import Array, SinogramGeometry, mirrored
from petgan.core.segments import Layout, Reader, Segment
from petgan.core.sinogram import Correction, Sinogram, Statistics
from petgan.operators.support import DIRECTIONS_RAD, Support, find_support

Spectrum = NDArray[np.complex64]
_LOW_INDEX = 2  # up to this frequency index on both axes, the distance is not defined well enough
_WORKERS = min(os.cpu_count() or 1, 4)


def cos_tilt(layout: Layout, segment: Segment) -> float:
    """A tilted line runs further through the object than a direct one, by the inverse of this."""
    return 1 / math.hypot(1, layout.slope(segment))


def _in_batches(work: Callable[[slice], None], planes: int) -> None:
    """Few planes at a time stay in the cache, and threads share them out."""
    with ThreadPoolExecutor(_WORKERS) as pool:
        list(pool.map(work, (slice(first, first + 2) for first in range(0, planes, 2))))


@dataclass(frozen=True, eq=False)
class _Frequencies:
    """The frequencies of a whole turn, the low ones first and then by distance, so that equal shifts are slices."""

    geometry: SinogramGeometry
    order: NDArray[np.intp]
    low: int
    distance_mm: NDArray[np.float64]  # of those after the low ones

    @classmethod
    def of(cls, geometry: SinogramGeometry, low_index: int) -> _Frequencies:
        k = np.fft.fftfreq(2 * geometry.views, 0.5 / geometry.views)[:, None]
        index = np.arange(geometry.bins // 2 + 1)
        distance_mm = k / (2 * np.pi * np.maximum(index, 1e-9) / (geometry.bins * geometry.bin_mm))
        # What no object in the field produces is noise. It stays unshifted, which keeps the noise white.
        distance_mm[np.abs(distance_mm) > geometry.bins / 2 * geometry.bin_mm] = 0
        low = (np.abs(k) <= low_index) & (index <= low_index)
        order = np.argsort(np.where(low, -np.inf, distance_mm), axis=None, kind="stable")
        return cls(geometry, order, int(low.sum()), distance_mm.ravel()[order[low.sum() :]])

    def forward(self, half_turn: Array, opposite: Array, weight: Array, out: Spectrum) -> Spectrum:
        """The weighted spectra of the planes, in the first rows of `out`."""

        def transform(planes: slice) -> None:
            turn = np.concatenate([half_turn[planes], mirrored(opposite[planes])], 1)
            turn *= weight[planes, :, None]
            spectrum = np.fft.rfft2(turn, norm="ortho")  # with other norms NumPy works in double precision
            spectrum.reshape(len(turn), -1).take(self.order, 1, out[: len(half_turn)][planes], "clip")

        _in_batches(transform, len(half_turn))
        return out[: len(half_turn)]

    def inverse(self, spectrum: Spectrum) -> tuple[Array, Array]:
        """The first half turn, and the second mirrored onto it."""
        (_, views, bins), natural = self.geometry.shape, np.argsort(self.order)
        first, second = np.empty((2, len(spectrum), views, bins), np.float32)

        def transform(planes: slice) -> None:
            ordered = spectrum[planes].take(natural, 1, mode="clip").reshape(-1, 2 * views, bins // 2 + 1)
            turn = np.asarray(np.fft.irfft2(ordered, (2 * views, bins), norm="ortho"), np.float32)
            first[planes], second[planes] = turn[:, :views], mirrored(turn[:, views:])

        _in_batches(transform, len(spectrum))
        return first, second

    def shifts(self, slope: float) -> Iterator[tuple[slice, int]]:
        """Runs of frequencies, and the whole planes by which they move."""
        planes = np.rint(-slope * self.distance_mm / self.geometry.plane_mm).astype(int)
        starts = [0, *(np.flatnonzero(np.diff(planes)) + 1)]
        for start, stop in zip(starts, [*starts[1:], len(planes)], strict=True):
            if stop > start:
                yield slice(self.low + start, self.low + stop), int(planes[start])


def fourier_rebin(layout: Layout, read: Reader, weigh: Reader) -> Array:
    """Direct planes from fully corrected segments without gaps. `weigh` gives each plane's inverse variance.

    Each frequency goes to its nearest plane. Opposite segments round in opposite ways, so that moves nothing; it
    blurs less than sharing between two planes, and leaves the noise of neighbouring planes independent.
    """
    geometry = layout.geometry
    frequencies = _Frequencies.of(geometry, _LOW_INDEX)
    total = np.zeros((geometry.planes, len(frequencies.order)), np.complex64)
    weights, scratch = np.zeros(total.shape, np.float32), np.empty_like(total)
    for segment in (segment for segment in layout.segments if segment.ring_difference >= 0):
        values = read(segment)
        opposite = read(segment.opposite) if segment.ring_difference else values
        # A pair of segments gives each half turn its own data. Segment 0 gives both the same.
        weight = weigh(segment) + (weigh(segment.opposite) if segment.ring_difference else 0)
        weight = np.broadcast_to(weight.mean((1, 2))[:, None], (segment.planes, 1))
        spectrum = frequencies.forward(values, opposite, weight, scratch)
        slope, at = layout.slope(segment), layout.positions(segment)
        nearly_direct = segment.ring_difference <= 1 or slope * geometry.field_radius_mm <= 2 * geometry.plane_mm
        low, share = slice(frequencies.low), np.float32(1 if nearly_direct else 1e-4)
        total[at, low] += share * spectrum[:, low]
        weights[at, low] += share * weight
        for run, shift in frequencies.shifts(slope if segment.ring_difference > 1 else 0):
            into = np.arange(geometry.planes)[at] + shift
            kept = np.flatnonzero((into >= 0) & (into < geometry.planes))
            if len(kept):
                rows, planes = slice(kept[0], kept[-1] + 1), slice(into[kept[0]], into[kept[-1]] + 1, at.step)
                total[planes, run] += spectrum[rows, run]
                weights[planes, run] += weight[rows]
    total *= np.divide(1, weights, out=weights, where=weights > 0)
    first, second = frequencies.inverse(total)
    first += second
    first /= 2
    return first


def missing_lines(geometry: SinogramGeometry, support: Support) -> NDArray[np.bool_]:
    """The (views, bins) that pass the activity by. FORE's approximation would leak up to 1 % of it into them."""
    ahead_mm, behind_mm = (
        np.interp(geometry.angles_rad + turn, DIRECTIONS_RAD, support.reach_mm, period=2 * np.pi)[:, None]
        for turn in (0, np.pi)
    )
    spare_mm = 0.02 * max(support.reach_mm) + 2 * geometry.bin_mm  # the outline bulges between its known sides
    return (geometry.s_mm > ahead_mm + spare_mm) | (geometry.s_mm < -behind_mm - spare_mm)


def tilted(layout: Layout, direct: Array) -> Reader:
    """Line integrals along every segment from the direct ones. The object goes on beyond the end planes."""
    if not layout.is_3d:
        return lambda segment: direct
    frequencies, count = _Frequencies.of(layout.geometry, 0), layout.geometry.planes
    spectrum = np.empty((count, len(frequencies.order)), np.complex64)
    frequencies.forward(direct, direct, np.ones((count, 1), np.float32), spectrum)
    pair: dict[Segment, Array] = {}

    def read(segment: Segment) -> Array:
        at = layout.positions(segment)
        if not segment.ring_difference:
            return direct[at]
        if segment not in pair:
            moved = spectrum[at].copy()
            for run, shift in frequencies.shifts(layout.slope(segment)):
                moved[:, run] = spectrum[np.clip(np.arange(count)[at] + shift, 0, count - 1), run]
            pair.clear()
            pair[segment], pair[segment.opposite] = frequencies.inverse(moved)
        return pair[segment] / np.float32(cos_tilt(layout, segment))

    return read


class Efficiency:
    """The product of factors, as one value for each plane and one for each bin. Frames can share it."""

    def __init__(self, layout: Layout, parts: tuple[Reader, ...]) -> None:
        self.layout, self.parts = layout, parts

    def split(self, segment: Segment, parts: Iterable[Reader]) -> tuple[Array, Array]:
        per_plane, per_bin = np.full((segment.planes, 1, 1), 1 / cos_tilt(self.layout, segment), np.float32), None
        for values in (part(segment) for part in parts):
            if values[0].size == 1:
                per_plane = per_plane * values
            else:
                per_bin = values if per_bin is None else per_bin * values
        return per_plane, np.ones((1, 1, 1), np.float32) if per_bin is None else per_bin

    @cached_property
    def direct(self) -> Array:
        varying = [part for part in self.parts if not isinstance(part, Uniform)]
        summed = direct_sum(self.layout, lambda segment: np.multiply(*self.split(segment, varying)))
        return reduce(np.multiply, (part.values for part in self.parts if isinstance(part, Uniform)), summed)

    @cached_property
    def multiplier(self) -> Array | None:
        return None if self.direct[0].size == 1 and (self.direct == 1).all() else reciprocal(self.direct)


def _fore(data: ProjectionData, efficiency: Efficiency) -> Array:
    split = lru_cache(2)(lambda segment: efficiency.split(segment, efficiency.parts))

    def corrected(segment: Segment) -> Array:
        per_plane, multiplier = split(segment)[0], reciprocal(split(segment)[1])
        if not data.additive and multiplier.size == 1:
            return data.prompts(segment) * reciprocal(per_plane)
        trues = reduce(np.subtract, (term.read(segment) for term in data.additive.values()), data.prompts(segment))
        trues = np.multiply(trues, multiplier, out=trues if data.additive else None)
        trues *= reciprocal(per_plane)
        return fill(trues, multiplier > 0)

    def weights(segment: Segment) -> Array:
        return split(segment)[0] * split(segment)[1].mean((1, 2), keepdims=True)

    return fourier_rebin(data.layout, corrected, weights)


def rebin(
    data: ProjectionData, fore: bool, efficiency_of: Callable[[Layout, tuple[Reader, ...]], Efficiency] = Efficiency
) -> Sinogram:
    """The data in direct planes, with their TOF bins summed. A caching `efficiency_of` serves many frames."""
    layout, geometry, parts = data.layout, data.layout.geometry, list(parts_of(data.factors.values()))
    scales = [part for part in parts if isinstance(part, Uniform) and part.values.size == 1]
    efficiency = efficiency_of(layout, tuple(part for part in parts if part not in scales))
    norm = data.factors.get(Correction.NORMALISATION) if layout.is_3d else None
    mixed = [
        p for p in parts_of([norm] if norm else []) if not isinstance(p, Uniform) and p(layout.segments[0])[0].size > 1
    ]

    def summed(read: Reader) -> Array:
        """A norm can declare a bin dead in one segment alone. Its counts must then stay out of the sum."""
        return direct_sum(
            layout, (lambda segment: read(segment) * (Product(tuple(mixed))(segment) > 0)) if mixed else read
        )

    if fore:
        for segment in (layout.segments[0], layout.segments[-1]):  # list mode then needs no further pass for its sum
            data.prompts(segment)
    values = summed(data.prompts)
    background = reduce(np.add, (summed(term.read) for term in data.additive.values())) if data.additive else None
    counted = not fore and bool(layout.is_3d or data.factors or data.additive)  # bare data could be anything
    statistics = data.statistics if counted else Statistics.PRECORRECTED
    totals = data.totals() if data.totals else None
    stack = Sinogram(
        values, geometry, data.info, efficiency.multiplier, background, statistics=statistics, totals=totals
    )
    if fore:
        values = _fore(data, efficiency)
        values *= efficiency.direct
        values += 0 if background is None else background
        if support := find_support(stack):
            np.copyto(values, stack.values, where=missing_lines(geometry, support))
        stack = replace(stack, values=values)
    return stack.scaled(1 / math.prod(part.values.item() for part in scales), SCALE) if scales else stack
