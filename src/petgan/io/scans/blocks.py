"""Sinograms stored as blocks of numbers, read one segment at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np

from petgan.core.crystals import fan_sums
from petgan.core.data import Events, Summable, direct_sum
from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.segments import Layout, Segment
from petgan.core.source import Counts, Delayeds, Thinning
from petgan.io.interfile import Payload

MAX_SIDE = 4096  # views, bins, rings and TOF bins
MAX_STACK_BINS = 1 << 29
_LARGEST_VALUE = 1e30
NOT_COUNTS = "its values are not raw, whole counts, so they cannot be thinned. Leave out `keep`."
_EVENT_BINS = 1 << 22


def check_sizes(path: Path, planes: int, views: int, bins: int, tof_bins: int = 1) -> None:
    """Refuse sizes that no scanner has, before anything is allocated for them."""
    for name, size, least in (("planes", planes, 1), ("views", views, 2), ("bins", bins, 4), ("TOF bins", tof_bins, 1)):
        if not least <= size <= MAX_SIDE:
            raise PetganError(f"{path}: {size} {name} is outside the range {least} to {MAX_SIDE}. Check the sizes.")
    if planes * views * bins > MAX_STACK_BINS:
        raise PetganError(
            f"{path}: a stack of {planes} x {views} x {bins} is over the limit of {MAX_STACK_BINS:,} bins. "
            "Check the sizes, or mash the views."
        )


def check_values(path: Path, values: np.ndarray) -> None:
    if not -_LARGEST_VALUE < values.min() <= values.max() < _LARGEST_VALUE:
        raise PetganError(
            f"{path}: the data hold NaN, infinite or absurdly large values. "
            "Check the byte order and number format, or export the data again."
        )


def are_counts(values: np.ndarray) -> bool:
    whole = values.dtype.kind != "f" or bool((values == np.rint(values)).all())
    return whole and 0 <= values.min(initial=0) <= values.max(initial=0) < 2**31


def block_bytes(layout: Layout, dtype: np.dtype) -> int:
    return layout.planes * layout.geometry.views * layout.geometry.bins * dtype.itemsize


def check_length(payload: Payload, layout: Layout, dtype: np.dtype, end: int) -> None:
    """The data must end where the header says, give or take padding of less than one plane."""
    spare = payload.size - end
    if spare < 0 or spare >= block_bytes(layout, dtype) // layout.planes:
        remedy = "Copy or export it again" if spare < 0 else "Check the header's sizes and number format"
        state = "too short" if spare < 0 else "too long"
        raise PetganError(f"{payload.path}: {state}: {payload.size:,} bytes where the header needs {end:,}. {remedy}.")


def _sum(blocks: Iterator[np.ndarray]) -> np.ndarray:
    """Small counts are added as they are stored, which is several times faster, for as long as they cannot overflow."""
    total, peak = next(blocks), math.inf
    for index, block in enumerate(blocks):
        if block.dtype == np.int16 and total.dtype == np.int16:
            peak = (peak if index else int(total.view(np.uint16).max())) + int(block.view(np.uint16).max())
        dtype = np.int16 if peak <= np.iinfo(np.int16).max else np.float32
        total = np.add(total, block, out=total if index and total.dtype == dtype else None, dtype=dtype)
    return total


@dataclass(frozen=True, eq=False)
class Blocks:
    """Whole sinograms, one for each TOF bin. As a reader, it gives their sum."""

    path: Path
    layout: Layout
    parts: tuple[Callable[[Segment], np.ndarray], ...]  # the numbers as they are stored
    scale: float = 1.0

    @classmethod
    def in_file(
        cls, payload: Payload, layout: Layout, dtype: np.dtype, offsets: Iterable[int], by_view: bool = False
    ) -> Blocks:
        """With `by_view`, each segment is stored as (views, planes, bins)."""

        def part(offset: int, segment: Segment) -> np.ndarray:
            planes, views, bins = shape = layout.shape(segment)
            start = offset + layout.stored(segment).start * views * bins * dtype.itemsize
            flat = payload.map(dtype, start, math.prod(shape))
            return flat.reshape(views, planes, bins).swapaxes(0, 1) if by_view else flat.reshape(shape)

        return cls(payload.path, layout, tuple(partial(part, offset) for offset in offsets))

    @classmethod
    def in_memory(cls, path: Path, layout: Layout, values: np.ndarray) -> Blocks:
        return cls(path, layout, (lambda segment: values[layout.stored(segment)],))

    def __call__(self, segment: Segment) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            stored = _sum(part(segment) for part in self.parts)
            # Segments are only read on the way to a stack. A stack outlives the reading, and must not map the file.
            total = np.array(stored, np.float32, order="C", copy=None if self.layout.is_3d else True)
            if self.scale != 1:
                total = total * np.float32(self.scale)
        if stored.dtype.kind == "f" or self.scale != 1:
            check_values(self.path, total)
        return total

    def _margins(self) -> Delayeds:
        geometry = self.layout.geometry
        per_plane, pattern, fans = [], np.zeros(geometry.shape[1:]), []
        for values in map(self, self.layout.segments):
            per_plane.append(values.sum((1, 2)).astype(np.float64))
            pattern += values.sum(0)
            fans += [fan_sums(geometry, values)] if geometry.interleaved and self.layout.is_3d else []
        return Delayeds(np.concatenate(per_plane), pattern, np.concatenate(fans, 1) if fans else None)

    def _thinned(self, thinning: Thinning, randoms: bool = False) -> Blocks:
        """Randoms that are already smoothed are scaled."""

        def part(index: int, segment: Segment) -> np.ndarray:
            values = self.parts[index](segment)
            at = np.flatnonzero(values != 0)
            counts, kept = values.ravel()[at], np.zeros(values.shape, values.dtype)
            if self.scale == 1 and are_counts(counts):
                kept.ravel()[at] = thinning.of(counts, randoms, index, self.layout.segments.index(segment))
                return kept
            if randoms:
                return values * np.float32(thinning.share)
            raise PetganError(f"{self.path}: {NOT_COUNTS}")

        return replace(self, parts=tuple(partial(part, index) for index in range(len(self.parts))))

    def _events(self, target: Layout) -> Iterator[Events]:
        """The bins that hold counts, a few planes at a time."""
        planes, size = self.layout.plane_map(target), target.geometry.views * target.geometry.bins
        step = max(_EVENT_BINS // size, 1)
        for (index, part), segment in product(enumerate(self.parts), self.layout.segments):
            values, homes = part(segment), planes[self.layout.stored(segment)]
            starts = (homes + (index * target.planes if target.tof else 0)) * size
            for first in range(0, segment.planes, step):
                flat = values[first : first + step].ravel()
                if len(at := np.flatnonzero(flat > 0)):
                    counts = flat[at].astype(np.float32) * np.float32(self.scale)
                    check_values(self.path, counts)
                    edges = np.arange(len(flat) // size + 1) * size
                    yield Events(moved(at, edges, starts[first : first + step])[0], counts)

    def counts(self, target: Layout, delayeds: Blocks | None = None) -> Counts:
        if target.tof and len(target.tof.centres_mm) != len(self.parts):
            target = replace(target, tof=None)
        read = self.layout.summed(self, target)
        return Counts(
            target,
            read,
            partial(self._events, target),
            cache(lambda: delayeds._margins().summed(self.layout, target)) if delayeds else None,
            len(self.parts),
            tuple(self.layout.summed(replace(self, parts=(part,)), target) for part in self.parts),
            thinned=lambda how: self._thinned(how).counts(target, delayeds and delayeds._thinned(how, True)),
        )


def moved(events: np.ndarray, edges: np.ndarray, homes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted events, with those between each pair of `edges` moved to start at its home, and how many those are."""
    per_plane = np.diff(np.searchsorted(events, edges))
    addresses = np.repeat((homes - edges[:-1]).astype(events.dtype), per_plane)  # an unsigned sum wraps round
    addresses += events
    return addresses, per_plane


def listed_counts(path: Path, target: Layout, events: Callable[[Layout], Iterator[Events]]) -> Counts:
    """From events, in any layout that holds their own. Segments are histogrammed only if they are read."""
    size = target.geometry.views * target.geometry.bins

    @cache
    def histogram(layout: Layout, first: int, stop: int) -> Array:
        if layout.planes * size > MAX_STACK_BINS:
            raise PetganError(f"{path}: its sinogram is over {MAX_STACK_BINS:,} bins. Check the header's sizes.")
        counts = np.zeros((stop - first) * size, np.float32)
        for part in events(replace(layout, tof=None)):
            addresses, weights = part.addresses, part.counts
            if stop - first < layout.planes:
                at = np.flatnonzero(addresses >= first * size if first else addresses < stop * size)
                addresses, weights = addresses.take(at) - first * size, None if weights is None else weights.take(at)
            np.add.at(counts, addresses, np.float32(1) if weights is None else weights)
        return counts.reshape(-1, *layout.geometry.shape[1:])

    def read(segment: Segment) -> Array:
        """The checks read the three central segments, and only FORE reads the others."""
        planes, central = target.stored(segment), sum(one.planes for one in target.segments[:3])
        first, stop = (0, central) if planes.start < central else (central, target.planes)
        return histogram(target, first, stop)[planes.start - first : planes.stop - first]

    def direct() -> Array:
        if len(target.segments) <= 3 or histogram.cache_info().currsize == 2:
            return direct_sum(target, read)
        return histogram.__wrapped__(target.direct, 0, target.geometry.planes)

    return Counts(target, Summable(read, cache(direct)), partial(events, target))
