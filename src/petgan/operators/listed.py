"""The non-empty bins of 3D data, in the order in which the cylindrical projector meets them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from petgan.core.data import Events
from petgan.core.geometry import Array
from petgan.operators.cylindrical import CylindricalProjector, CylindricalSystem

MOST_BINS = 2**32 - 1  # that can see the object
_BATCH = 1 << 25  # events sorted together; an eighth as many if they carry counts
_PART = 1 << 17  # events whose addresses are worked out together, in the cache
_MERGE_SHARE = 1 / 3

Tally = tuple[NDArray[np.int32], Array]  # places in a band's projection, and the counts there


@dataclass(frozen=True, eq=False)
class ListedProjector:
    """An `Operator` onto some bins of each band, as one vector."""

    projector: CylindricalProjector
    places: tuple[Tensor, ...]

    def forward(self, image: Tensor) -> Tensor:
        bands = zip(self.projector.project(image), self.places, strict=True)
        return torch.cat([values.view(-1).index_select(0, places) for values, places in bands])

    def adjoint(self, values: Tensor) -> Tensor:
        return self.projector.back_project(self.spread(values))

    def spread(self, values: Tensor) -> Iterator[Tensor]:
        """The vector as whole bands, with zeros in the bins that are not listed."""
        parts = values.split([len(places) for places in self.places])
        for shape, places, part in zip(self.projector.shapes, self.places, parts, strict=True):
            band = values.new_zeros(shape)
            band.view(-1).index_add_(0, places, part)
            yield band


def tally(system: CylindricalSystem, events: Iterable[Events]) -> list[list[Tally]]:
    """For each subset and band. Events that cannot come from the pixels are left out.

    A bin may be listed more than once, which costs less than merging would. Once a band's list has grown by a third
    of its bins it is merged, so memory is bounded however many events there are.
    """
    keys = _Keys(system)
    bands: list[list[Tally]] = [[] for _ in keys.starts[1:]]
    for batch in _batches(keys, events):
        found, counts = _counted(*batch)
        cuts = np.searchsorted(found, keys.starts)
        for band, (start, end), (first, stop) in zip(bands, pairwise(keys.starts), pairwise(cuts), strict=True):
            band.append(((found[first:stop] - start).view(np.int32), counts[first:stop].copy()))
            if sum(len(places) for places, _ in band[1:]) > _MERGE_SHARE * (end - start):
                band[:] = [_merged(*_joined(band))]
    bands.reverse()
    return [[_joined(bands.pop()) for _ in system.bands] for _ in system.subsets]


class _Keys:
    """Takes an address to its place in all subsets' bands, laid end to end."""

    def __init__(self, system: CylindricalSystem) -> None:
        layout = system.layout
        _, views, bins = layout.geometry.shape
        first, step = np.full((views, bins), MOST_BINS, np.uint32), np.zeros((views, bins), np.uint32)
        starts = [0]
        for subset in system.subsets:
            for band, (tof_bins, planes, *lines) in zip(system.bands, subset.shapes, strict=True):
                count = lines[0] * lines[1]
                first[subset.views, band.bins] = starts[-1] + np.arange(count).reshape(lines)
                step[subset.views, band.bins] = count
                starts.append(starts[-1] + tof_bins * planes * count)
        rows = np.full((len(layout.tof.centres_mm) if layout.tof else 1, layout.planes), MOST_BINS, np.uint32)
        rows[system.tof_bins] = np.arange(len(system.tof_bins) * layout.planes).reshape(-1, layout.planes)
        self.starts, self._rows = np.array(starts, np.uint32), rows.ravel()
        self._first, self._step = first.ravel(), step.ravel()

    def __call__(self, addresses: NDArray) -> NDArray[np.uint32]:
        """`MOST_BINS` for a bin that the system leaves out. Without TOF in its layout, the TOF bins fall together."""
        sinogram = addresses // addresses.dtype.type(len(self._first))
        line = (addresses - sinogram * addresses.dtype.type(len(self._first))).astype(np.intp)
        row = self._rows.take(sinogram, mode="wrap")
        return np.where(row == MOST_BINS, row, row * self._step.take(line) + self._first.take(line))


def _batches(keys: _Keys, events: Iterable[Events]) -> Iterator[tuple[NDArray[np.uint32], Array | None]]:
    found: list[NDArray[np.uint32]] = []
    counts: list[Array] = []
    for part in events:
        for first in range(0, len(part.addresses), _PART):
            found.append(keys(part.addresses[first : first + _PART]))
            counts += [] if part.counts is None else [part.counts[first : first + _PART]]
            if sum(map(len, found)) >= (_BATCH // 8 if counts else _BATCH):
                yield np.concatenate(found), np.concatenate(counts, dtype=np.float32) if counts else None
                found, counts = [], []
    if found:
        yield np.concatenate(found), np.concatenate(counts, dtype=np.float32) if counts else None


def _counted(keys: NDArray[np.uint32], counts: Array | None) -> tuple[NDArray[np.uint32], Array]:
    """The distinct keys in order, and the sum of the counts of each."""
    if counts is None:
        keys.sort()
    else:  # the counts ride along in the low bits, which is much faster than sorting indices
        packed = keys.astype(np.uint64) << np.uint64(32) | counts.view(np.uint32)
        packed.sort()
        keys, counts = (packed >> np.uint64(32)).astype(np.uint32), packed.astype(np.uint32).view(np.float32)
    new = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=new[1:-1])
    firsts = np.flatnonzero(new)
    if counts is None:
        return keys.take(firsts[:-1]), np.subtract(firsts[1:], firsts[:-1]).astype(np.float32)
    return (keys, counts) if new.all() else (keys.take(firsts[:-1]), np.add.reduceat(counts, firsts[:-1]))


def _joined(parts: list[Tally]) -> Tally:
    if len(parts) == 1:
        return parts[0]
    places, counts = zip((np.zeros(0, np.int32), np.zeros(0, np.float32)), *parts, strict=True)
    return np.concatenate(places), np.concatenate(counts)


def _merged(places: NDArray[np.int32], counts: Array) -> Tally:
    totals = np.zeros(places.max(initial=0) + 1, np.float32)
    np.add.at(totals, places, counts)
    filled = np.flatnonzero(totals != 0)
    return filled.astype(np.int32), totals.take(filled)
