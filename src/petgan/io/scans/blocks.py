"""Sinograms stored as blocks of numbers, read one segment at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.segments import Layout, Reader, Segment
from petgan.core.source import Counts, Delayeds
from petgan.io.interfile import Payload

MAX_SIDE = 4096  # views, bins, rings and TOF bins
MAX_STACK_BINS = 1 << 29
_LARGEST_VALUE = 1e30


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


def margins(layout: Layout, read: Reader) -> Delayeds:
    per_plane, pattern = [], np.zeros(layout.geometry.shape[1:])
    for segment in layout.segments:
        values = read(segment)
        per_plane.append(values.sum((1, 2)).astype(np.float64))
        pattern += values.sum(0)
    return Delayeds(np.concatenate(per_plane), pattern)


@dataclass(frozen=True)
class Blocks:
    """The sum of the whole sinograms that start at `offsets`: one for each TOF bin."""

    payload: Payload
    layout: Layout
    dtype: np.dtype
    offsets: tuple[int, ...] = (0,)
    by_view: bool = False  # each segment is (views, planes, bins)
    scale: float = 1.0

    def __call__(self, segment: Segment) -> Array:
        planes, views, bins = shape = self.layout.shape(segment)
        start = self.layout.stored(segment).start * views * bins * self.dtype.itemsize
        blocks = (self.payload.map(self.dtype, offset + start, math.prod(shape)) for offset in self.offsets)
        with np.errstate(over="ignore", invalid="ignore"):
            flat = _sum(blocks)
            total = flat.reshape(views, planes, bins).swapaxes(0, 1) if self.by_view else flat.reshape(shape)
            # Segments are only read on the way to a stack. A stack outlives the reading, and must not map the file.
            total = np.array(total, np.float32, order="C", copy=None if self.layout.is_3d else True)
            if self.scale != 1:
                total = total * np.float32(self.scale)
        if self.dtype.kind == "f" or self.scale != 1:
            check_values(self.payload.path, total)
        return total

    def counts(self, target: Layout, delayeds: Blocks | None = None) -> Counts:
        randoms = margins(self.layout, delayeds).summed(self.layout, target) if delayeds else None
        return Counts(target, self.layout.summed(self, target), randoms, len(self.offsets))
