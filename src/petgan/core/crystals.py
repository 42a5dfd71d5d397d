"""Which crystals each bin of a ring scanner's sinogram joins, and sums of their products over those pairs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array, SinogramGeometry
from petgan.core.segments import Layout, Reader, Segment

Indices = NDArray[np.intp]


def fits_ring(geometry: SinogramGeometry, crystals: int) -> bool:
    """Whether the bins are those that such a ring records. Only the last view may sum fewer views than the others."""
    spare = geometry.views * geometry.mashing - crystals // 2
    return bool(geometry.arc_radius_mm) and crystals % 2 == 0 and 0 <= spare < geometry.mashing


@dataclass(frozen=True, eq=False)
class Lines:
    """The lines that the bins sum, as (mashed views, views, bins). Crystal numbers are not yet wrapped round."""

    first: Indices
    second: Indices
    view: Indices  # of the ring; the same in every bin
    exists: Array  # 0 for a view past the half turn


@lru_cache(maxsize=2)
def lines_of(geometry: SinogramGeometry, crystals: int) -> Lines:
    view = np.arange(geometry.views * geometry.mashing).reshape(-1, geometry.mashing).T[:, :, None].copy()
    t, half = np.arange(geometry.bins) - geometry.bins // 2, crystals // 2
    return Lines(view + t // 2, view - (t + 1) // 2 + half, view, (view < half).astype(np.float32))


def ring_planes(layout: Layout) -> Indices:
    """The stored plane of each (ring of the first crystal, ring of the second); -1 for none."""
    first, second = np.indices((layout.rings, layout.rings))
    planes = np.full(first.shape, -1)
    for segment in layout.segments:
        stored = np.full(2 * layout.rings - 1, -1)
        stored[layout.positions(segment)] = np.arange(layout.planes)[layout.stored(segment)]
        chosen = (segment.low <= second - first) & (second - first <= segment.high)
        planes[chosen] = stored[(first + second)[chosen]]
    return planes


def plane_sums(planes: Indices, of_pairs: np.ndarray) -> np.ndarray:
    """A value for each pair of rings, summed into the stored planes of `ring_planes`."""
    return np.bincount(planes.ravel() + 1, of_pairs.ravel())[1:]


@dataclass(frozen=True, eq=False)
class PairSums:
    """A reader: in each bin, the weighted sum of the products of its pairs of crystals."""

    layout: Layout
    crystals: Array  # (rings, crystals)
    of_rings: Array  # (first ring, second ring)
    of_lines: Array  # broadcasts to `Lines`
    of_bins: Array  # (direct planes, bins)
    remembers: bool = True  # the memory costs as much time as one expansion

    def __call__(self, segment: Segment) -> Array:
        return self._remembering(segment) if self.remembers else self.expand(segment)

    @cached_property
    def _remembering(self) -> Reader:
        return self.layout.cached(self.expand)

    def expand(self, segment: Segment) -> Array:
        """A plane is one matrix product over its ring pairs, of which the sinogram is a slanted part."""
        rings, count = self.crystals.shape
        lines = lines_of(self.layout.geometry, count)
        left, right = (self.crystals[:, np.arange(c.min(), c.max() + 1) % count] for c in (lines.first, lines.second))
        places = (lines.first - lines.first.min()) * right.shape[1] + lines.second - lines.second.min()
        weights = np.broadcast_to(self.of_lines * lines.exists, places.shape).copy()
        products, picked = np.empty((left.shape[1], right.shape[1]), np.float32), np.empty_like(weights)
        sums, first = np.empty(self.layout.shape(segment), np.float32), np.arange(rings)
        for plane, middle in zip(sums, range(2 * rings - 1)[self.layout.positions(segment)], strict=True):
            second = middle - first
            paired = (second >= 0) & (second < rings) & (segment.low <= second - first)
            paired &= second - first <= segment.high
            one, other = first[paired], second[paired]
            np.matmul((left[one] * self.of_rings[one, other, None]).T, right[other], products)
            np.einsum("mvb,mvb->vb", products.take(places, None, picked, "wrap"), weights, out=plane)
            plane *= self.of_bins[middle]
        return sums


@dataclass(frozen=True, eq=False)
class PerPlane:
    """A reader with one value for each stored plane."""

    layout: Layout
    values: Array

    def __call__(self, segment: Segment) -> Array:
        return self.values[self.layout.stored(segment), None, None]


def _fan_offsets(geometry: SinogramGeometry) -> Indices:
    """(2, views): where each view starts among half crystals, so that bins with a crystal in common line up."""
    steps = 2 * geometry.mashing * np.arange(geometry.views)
    return np.stack([steps + geometry.bins // 2 % 2, steps[::-1] + (geometry.bins // 2 + 1) % 2])


def fan_count(geometry: SinogramGeometry) -> int:
    return geometry.mashing * geometry.views + geometry.bins // 2 + 1


def fan_places(geometry: SinogramGeometry) -> Indices:
    """(2, views, bins): each bin's fan, which is the bins that share its first crystal, or its second."""
    return (_fan_offsets(geometry)[:, :, None] + np.arange(geometry.bins)) // 2


def fan_sums(geometry: SinogramGeometry, values: Array) -> Array:
    """Planes summed over their fans: (2, planes, fans)."""
    halves = np.zeros((2, len(values), 2 * fan_count(geometry)), np.float32)
    for side, offsets in zip(halves, _fan_offsets(geometry), strict=True):
        for view, offset in enumerate(offsets):
            side[:, offset : offset + geometry.bins] += values[:, view]
    return halves[..., ::2] + halves[..., 1::2]
