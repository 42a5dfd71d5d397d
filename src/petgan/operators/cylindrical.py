"""The matched projector for fully 3D data, with or without time of flight.

Timing blur is broad and oblique lines are gentle, so each transaxial line is traced once, for all planes, with its
sum kept apart for nodes along it. Every segment and TOF bin of that line is a short sum over those nodes:

1. trace: a sparse product takes the (pixels, planes) image to (nodes, lines, planes);
2. shear: a sparse product moves each node along the axis, to where each stored plane crosses it;
3. timing: a small dense product takes the nodes to TOF bins.

Steps 2 and 3 work on a band of neighbouring bins at a time, which stays in the cache. The cost does not depend on the
counts. Values are line integrals in mm along the oblique line.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from petgan.core.geometry import FWHM_PER_SIGMA, Array, Coordinates, centres_mm
from petgan.core.segments import Layout, TimeOfFlight
from petgan.operators.blur import gaussian_matrix
from petgan.operators.planar import SparseRows, bin_position
from petgan.operators.support import Lattice

_BAND_LINES = 48  # which keeps a band's buffers in a core's own cache
_WIDEST_BAND_MM = 40.0
_LONGEST_NODE_MM = 40.0
_NODE_RISE = 1.3  # planes that the steepest line climbs along one node
_ROUGH = 3
_NODE_SIGMAS = 0.5  # a node's length, in deviations of the timing blur
_SEEN = 1e-3  # a TOF bin with less weight than this at every node is left out
_SAME_STRETCH = 0.025  # segments whose lengths differ by less share their timing weights
_MOST_ANGLES = 4  # traced for a mashed view


def timing_weights(tof: TimeOfFlight, along_mm: Coordinates) -> Tensor:
    """The chance that a decay at each position along a line is counted in each TOF bin: (bins, positions)."""
    distance_mm = torch.from_numpy(np.subtract.outer(tof.centres_mm, along_mm))
    sigma_mm = tof.fwhm_mm / FWHM_PER_SIGMA
    high, low = (torch.special.ndtr((distance_mm + side * tof.bin_mm) / sigma_mm) for side in (0.5, -0.5))
    return torch.threshold((high - low).float(), 1e-9, 0)  # denormal numbers are slow


def _matched(
    rows: NDArray[np.int32], weights: Array, count: int, device: str, *, transposed: bool = False
) -> tuple[SparseRows, SparseRows]:
    """The matrix of `count` rows whose column `j` holds `weights[j]` at `rows[j]`, and its transpose."""
    hit = weights > 0
    entries, lengths = np.flatnonzero(hit), np.count_nonzero(hit, axis=1)
    rows, weights = rows.take(entries), weights.take(entries)
    order = np.sort(rows.astype(np.int64) << 32 | np.arange(len(rows))).astype(np.int32)  # a quick stable sort
    columns = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    matrix = SparseRows.of(np.bincount(rows, minlength=count), columns.take(order), weights.take(order), device)
    transpose = SparseRows.of(lengths, rows, weights, device)
    return (transpose, matrix) if transposed else (matrix, transpose)


@dataclass(frozen=True, eq=False)
class Planes:
    """Where each stored plane lies: the direct plane at its middle, and the ring differences that it sums."""

    middle: NDArray[np.intp]
    difference: Coordinates  # their mean
    spread: Coordinates  # their variance

    @classmethod
    def of(cls, layout: Layout) -> Planes:
        if not layout.is_3d:
            return cls(np.arange(layout.planes), np.zeros(layout.planes), np.zeros(layout.planes))
        middles, means, variances = [], [], []
        for segment in layout.segments:
            middle = np.arange(layout.geometry.planes)[layout.positions(segment), None]
            difference = np.arange(segment.low, segment.high + 1)
            exists = ((middle + difference) % 2 == 0) & (abs(difference) <= np.minimum(middle, middle[::-1]))
            exists |= ~exists.any(1, keepdims=True)
            share = exists / exists.sum(1, keepdims=True)
            middles.append(middle[:, 0])
            means.append(share @ difference)
            variances.append(share @ difference**2 - means[-1] ** 2)
        return cls(*map(np.concatenate, (middles, means, variances)))


@dataclass(frozen=True, eq=False)
class Band:
    """Neighbouring bins, whose lines are equally long and so share their shear and timing."""

    bins: slice
    nodes: int
    shear: SparseRows  # from (nodes, direct planes) to (nodes, stored planes)
    unshear: SparseRows
    timing: tuple[tuple[slice, Tensor], ...]  # (TOF bins, nodes), for each run of stored planes

    @property
    def width(self) -> int:
        return self.bins.stop - self.bins.start


class CylindricalSystem:
    """Projects square pixels at `xy_mm` onto a run of `bins`, in `count` subsets of interleaved views.

    A `rough` one has longer nodes, which is faster and blurs the steepest lines by a few mm.
    """

    def __init__(
        self,
        layout: Layout,
        xy_mm: Coordinates,
        pixel_mm: float,
        bins: slice,
        count: int,
        device: str = "cpu",
        rough: bool = False,
    ) -> None:
        geometry = layout.geometry
        self.layout, self.xy_mm, self.pixel_mm, self.bins, self.device = layout, xy_mm, pixel_mm, bins, device
        self.count, self.planes = min(count, geometry.views), Planes.of(layout)
        self._reach_mm = float(np.hypot(*xy_mm.T).max(initial=0))
        self._radius_mm = max(layout.radius_mm or math.inf, 1.05 * self._reach_mm)
        steepest = np.abs(self.planes.difference).max() / self._radius_mm  # planes for each mm along the line
        self.node_mm = min(_NODE_RISE * (_ROUGH if rough else 1) / max(steepest, 1e-9), _LONGEST_NODE_MM)
        self.tof_bins = np.zeros(1, np.intp)  # the stored TOF bins that can see the pixels
        if tof := layout.tof:
            sigma_mm = math.hypot(tof.fwhm_mm / FWHM_PER_SIGMA, tof.bin_mm / math.sqrt(12))
            self.node_mm = min(self.node_mm, _NODE_SIGMAS * sigma_mm * (2 if rough else 1))
            weights = timing_weights(tof, np.linspace(-self._reach_mm, self._reach_mm, 129))
            self.tof_bins = np.flatnonzero(weights.amax(1).numpy() >= _SEEN * float(weights.max()))
        width = min(_BAND_LINES * self.count / geometry.views, _WIDEST_BAND_MM / geometry.bin_mm)
        cuts = np.linspace(bins.start, bins.stop, math.ceil((bins.stop - bins.start) / max(width, 1)) + 1).round()
        self.bands = [self._band(slice(int(a), int(b))) for a, b in pairwise(cuts) if b > a]

    def _band(self, bins: slice) -> Band:
        geometry, planes = self.layout.geometry, self.planes
        s_mm = np.abs(geometry.s_mm[bins])
        chord_mm = math.sqrt(max(self._reach_mm**2 - max(s_mm.min() - self.pixel_mm, 0) ** 2, 0))
        along_mm = centres_mm(2 * round(chord_mm / self.node_mm) + 1, self.node_mm)
        half_mm = math.sqrt(max(self._radius_mm**2 - s_mm.mean() ** 2, 0.1 * self._radius_mm**2))
        stretch = np.hypot(1, planes.difference * geometry.plane_mm / half_mm)

        # Three taps, with the mean and the variance of the heights at which the plane's ring pairs cross the node.
        height = planes.middle - np.outer(along_mm / half_mm, planes.difference)
        nearest = np.rint(height)
        off = height - nearest
        square = np.clip(np.outer((along_mm / half_mm) ** 2, planes.spread) + off**2, np.abs(off), 2 / 3)
        taps = np.stack([(square - off) / 2, 1 - square, (square + off) / 2], -1)
        weights = (taps * stretch[:, None]).astype(np.float32)
        rows = np.clip(nearest[..., None] + (-1, 0, 1), 0, geometry.planes - 1).astype(np.int32)
        rows += geometry.planes * np.arange(len(along_mm), dtype=np.int32)[:, None, None]
        count = len(along_mm) * geometry.planes
        shears = _matched(rows.reshape(-1, 3), weights.reshape(-1, 3), count, self.device, transposed=True)
        return Band(bins, len(along_mm), *shears, tuple(self._timing(along_mm, stretch)))

    def _timing(self, along_mm: Coordinates, stretch: Coordinates) -> Iterator[tuple[slice, Tensor]]:
        layout = self.layout
        if layout.tof is None:
            yield slice(0, layout.planes), torch.ones(1, len(along_mm), device=self.device)
            return
        ends = np.cumsum([segment.planes for segment in layout.segments]).tolist()
        start = 0
        for end, following in zip(ends, [*ends[1:], None], strict=True):
            if following is None or np.ptp(stretch[start:following]) > _SAME_STRETCH:
                weights = timing_weights(layout.tof, along_mm * stretch[start:end].mean())
                yield slice(start, end), weights[self.tof_bins].to(self.device)
                start = end

    @cached_property
    def subsets(self) -> list[CylindricalProjector]:
        """In golden-ratio order, so that each subset looks far from the last ones."""
        order = np.argsort(np.argsort(np.arange(self.count) * 0.618034 % 1)).tolist()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(lambda first: CylindricalProjector(self, slice(first, None, self.count)), order))


class CylindricalProjector:
    """Some views of a system. Projections come band by band, each (TOF bins, stored planes, views, bins)."""

    def __init__(self, system: CylindricalSystem, views: slice) -> None:
        self.system, self.views = system, views
        angles_rad = system.layout.geometry.angles_rad[views]
        self.view_count = len(angles_rad)
        self.shapes = [(len(system.tof_bins), system.layout.planes, len(angles_rad), b.width) for b in system.bands]
        self._starts = np.cumsum([0, *(self.view_count * band.width * band.nodes for band in system.bands)]).tolist()
        self._trace, self._untrace = _matched(*self._footprints(angles_rad), self._starts[-1], system.device)

    def _footprints(self, angles_rad: Coordinates) -> tuple[NDArray[np.int32], Array]:
        """Distance-driven weights, as in the planar projector, and their rows: (band, node, view, bin)."""
        system, geometry = self.system, self.system.layout.geometry
        cos, sin = np.cos(angles_rad).astype(np.float32), np.sin(angles_rad).astype(np.float32)
        x_mm, y_mm = system.xy_mm.astype(np.float32).T[..., None]
        s_mm, along_mm = x_mm * cos + y_mm * sin, x_mm * sin - y_mm * cos
        half_mm = np.maximum(np.abs(cos), np.abs(sin)) * np.float32(system.pixel_mm / 2)
        low, high = (bin_position(s_mm + side * half_mm, geometry) for side in (-1, 1))
        # Turning a line by one unmashed view moves it, at the pixel, by this many bins.
        per_view = along_mm * np.float32(np.pi / geometry.views / geometry.mashing / geometry.bin_mm)
        angles = min(geometry.mashing, _MOST_ANGLES)
        turns = centres_mm(angles, geometry.mashing / angles).astype(np.float32)
        odd_turn = np.float32(geometry.interleaved / 2)
        sway = np.abs(per_view) * turns[-1]
        first = np.floor(low - sway + np.minimum(per_view * odd_turn, 0))
        low -= first
        high -= first
        steps = max(int(np.ceil((high + sway + np.maximum(per_view * odd_turn, 0)).max(initial=0) - 1e-4)), 1)

        middles = np.zeros((len(angles_rad), geometry.bins + 2), np.int32)  # with a bin that no band has at either end
        nodes, strides = np.zeros((2, geometry.bins + 2), np.int32)
        for band, start in zip(system.bands, self._starts, strict=False):
            lines = np.arange(len(angles_rad) * band.width).reshape(-1, band.width)
            middles[:, 1:][:, band.bins] = start + lines + band.nodes // 2 * lines.size
            nodes[1:][band.bins], strides[1:][band.bins] = band.nodes, lines.size
        node = np.rint(along_mm / np.float32(system.node_mm)).astype(np.int32)
        first_bin, view_start = first.astype(np.int32), np.arange(len(angles_rad), dtype=np.int32) * len(nodes)
        path_mm = np.float32(system.pixel_mm**2 / 2 / angles) / half_mm
        rows, weights = np.empty((len(s_mm), steps, len(cos)), np.int32), np.empty((len(s_mm), steps, len(cos)), "f4")
        for step in range(steps):
            index = np.clip(first_bin + (step + 1), 0, len(nodes) - 1)
            lag = ((index - (geometry.bins // 2 + 1)) & 1).astype(np.float32) * odd_turn
            overlap = np.zeros_like(low)
            for turn in turns:
                moved = per_view * (lag + turn) - np.float32(step)
                overlap += np.maximum(np.minimum(high + moved, 1) - np.maximum(low + moved, 0), 0)
            count = nodes.take(index)
            weights[:, step] = overlap * path_mm * ((count > 0) & (overlap > 1e-5))
            count >>= 1
            rows[:, step] = np.maximum(np.minimum(node, count), -count) * strides.take(index)
            rows[:, step] += middles.take(index + view_start)
        return rows.reshape(len(rows), -1), weights.reshape(len(rows), -1)

    def project(self, image: Tensor) -> Iterator[Tensor]:
        sheets, stored = self._trace @ image, self.system.layout.planes
        for band, start, stop in zip(self.system.bands, self._starts, self._starts[1:], strict=False):
            lines = self.view_count * band.width
            sheet = sheets[start:stop].view(band.nodes, lines, -1).transpose(1, 2).contiguous().view(-1, lines)
            sheared = (band.shear @ sheet).view(band.nodes, -1)
            timed = sheared.new_empty(len(self.system.tof_bins), stored * lines)
            for planes, weights in band.timing:
                run = slice(planes.start * lines, planes.stop * lines)
                torch.mm(weights, sheared[:, run], out=timed[:, run])
            yield timed.view(-1, stored, self.view_count, band.width)

    def back_project(self, bands: Iterable[Tensor]) -> Tensor:
        """The exact adjoint of `project`. A band with one TOF bin stands for the same value in all of them."""
        system = self.system
        sheets = torch.empty(self._starts[-1], system.layout.geometry.planes, device=system.device)
        for band, start, stop, values in zip(system.bands, self._starts, self._starts[1:], bands, strict=False):
            lines, timed = self.view_count * band.width, values.reshape(len(values), -1)
            sheared = timed.new_empty(band.nodes, timed.shape[1])
            for planes, weights in band.timing:
                run = slice(planes.start * lines, planes.stop * lines)
                if len(timed) == 1:
                    torch.mul(weights.sum(0)[:, None], timed[:, run], out=sheared[:, run])
                else:
                    torch.mm(weights.T, timed[:, run], out=sheared[:, run])
            sheet = (band.unshear @ sheared.view(-1, lines)).view(band.nodes, -1, lines)
            sheets[start:stop].view(band.nodes, lines, -1).copy_(sheet.transpose(1, 2))
        return self._untrace @ sheets

    def forward(self, image: Tensor) -> Tensor:
        """(TOF bins, stored planes, views, bins), on the system's run of bins."""
        return torch.cat(list(self.project(image)), -1)

    def adjoint(self, lines: Tensor) -> Tensor:
        return self.back_project(lines.split([band.width for band in self.system.bands], -1))


class VolumeBlur:
    """An isotropic Gaussian point-spread function on a (pixels, planes) image, one axis at a time."""

    def __init__(self, lattice: Lattice, planes: int, fwhm_mm: float, device: str = "cpu") -> None:
        sigma = fwhm_mm / FWHM_PER_SIGMA / lattice.grid.pixel_mm
        steps = np.arange(-math.floor(3.5 * sigma), math.floor(3.5 * sigma) + 1)
        kernel = np.exp(-0.5 * (steps / max(sigma, 1e-9)) ** 2).astype(np.float32)
        number = np.full(np.add(lattice.mask.shape, len(steps) - 1), -1, np.int32)
        rows, columns = (index[:, None] + steps[-1] for index in np.nonzero(lattice.mask))
        number[rows, columns] = np.arange(len(rows))[:, None]
        self._across, self._down = (
            _matched(near, kernel / kernel.sum() * (near >= 0), len(rows), device)[0]
            for near in (number[rows, columns + steps], number[rows + steps, columns])
        )
        edges_mm = centres_mm(planes + 1, lattice.geometry.plane_mm)
        self._axial, self._sharp = gaussian_matrix(edges_mm, fwhm_mm / FWHM_PER_SIGMA).to(device), fwhm_mm <= 0

    def forward(self, image: Tensor) -> Tensor:
        return image if self._sharp else (self._down @ (self._across @ image)) @ self._axial.T

    def adjoint(self, image: Tensor) -> Tensor:
        return image if self._sharp else self._across @ (self._down @ (image @ self._axial))
