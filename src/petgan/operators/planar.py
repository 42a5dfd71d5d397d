"""The matched projector: one sparse 2D matrix, applied to all planes at once.

Planes are the innermost axis here, so each matrix entry scales one contiguous vector: images are
(pixels, planes) and sinograms (views, bins, planes). Values are line integrals in mm, averaged over each bin.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from petgan.core.geometry import FWHM_PER_SIGMA, STILL, Array, Coordinates, Pose, SinogramGeometry, centres_mm
from petgan.operators.blur import gaussian_matrix
from petgan.operators.support import Lattice


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A CSR matrix. `embedding_bag` multiplies by it several times faster than torch's sparse product."""

    starts: Tensor
    columns: Tensor
    weights: Tensor

    @classmethod
    def of(cls, lengths: NDArray[np.integer], columns: NDArray[np.integer], weights: Array, device: str) -> SparseRows:
        starts = (np.cumsum(lengths) - lengths).astype(np.int32)
        return cls(*(torch.from_numpy(a).to(device) for a in (starts, columns.astype(np.int32, copy=False), weights)))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return embedding_bag(self.columns, dense, self.starts, mode="sum", per_sample_weights=self.weights)


class Projector:
    """Projects square pixels at `xy_mm` onto some `views` and a run of `bins`, and back."""

    def __init__(
        self,
        geometry: SinogramGeometry,
        xy_mm: Coordinates,
        pixel_mm: float,
        views: slice = slice(None),
        bins: slice = slice(None),
        poses: Sequence[Pose] = STILL,
        device: str = "cpu",
    ) -> None:
        self.views = views
        angles_rad, kept = geometry.angles_rad[views], range(geometry.bins)[bins]
        self.shape = len(angles_rad), len(kept)
        footprints = [part for pose in poses for part in _footprints(geometry, xy_mm, pixel_mm, angles_rad, kept, pose)]
        rows, weights = (np.stack(parts, 1).reshape(len(xy_mm), -1) for parts in zip(*footprints, strict=True))
        hit = weights > 1e-5 * pixel_mm**2 / geometry.bin_mm
        entries, lengths = np.flatnonzero(hit), np.count_nonzero(hit, axis=1)
        rows, weights = rows.take(entries), weights.take(entries)
        self._back = SparseRows.of(lengths, rows, weights, device)
        lines = len(angles_rad) * len(kept)
        order = np.argsort(rows.astype(np.min_scalar_type(lines)), kind="stable")  # a radix sort, on 16 bits
        pixels = np.repeat(np.arange(len(xy_mm), dtype=np.int32), lengths)
        self._forward = SparseRows.of(
            np.bincount(rows, minlength=lines), pixels.take(order), weights.take(order), device
        )

    def forward(self, image: Tensor) -> Tensor:
        return (self._forward @ image).view(*self.shape, -1)

    def adjoint(self, sinogram: Tensor) -> Tensor:
        return self._back @ sinogram.contiguous().flatten(0, 1)


def _footprints(
    geometry: SinogramGeometry, xy_mm: Coordinates, pixel_mm: float, angles_rad: Coordinates, bins: range, pose: Pose
) -> list[tuple[NDArray[np.int32], Array]]:
    """Distance-driven weights: for the first, second, ... bin under each pixel in each view, its row and weight."""
    normals = np.stack([np.cos(angles_rad - pose.turn_rad), np.sin(angles_rad - pose.turn_rad)]).astype(np.float32)
    shift_mm = pose.shift_xy_mm[0] * np.cos(angles_rad) + pose.shift_xy_mm[1] * np.sin(angles_rad)
    s_mm = xy_mm.astype(np.float32) @ normals + shift_mm.astype(np.float32)
    half_mm = np.abs(normals).max(0) * np.float32(pixel_mm / 2)
    low, high = (bin_position(s_mm + side * half_mm, geometry) - bins.start for side in (-1, 1))
    first = np.floor(low)
    low -= first
    high -= first
    # A pixel's area, spread evenly over its shadow: the height of that shadow is the path length through it.
    path_mm = np.float32(pose.share * pixel_mm**2 / 2) / half_mm
    first_bin, view_row = first.astype(np.int32), np.arange(len(angles_rad), dtype=np.int32) * len(bins)
    parts: list[tuple[NDArray[np.int32], Array]] = []
    for step in range(max(int(np.ceil(high.max() - 1e-4)), 1)):
        overlap = np.minimum(high - step, 1) - (low if step == 0 else 0)
        index = first_bin + step
        overlap *= path_mm * (index.view(np.uint32) < len(bins))
        parts.append((np.add(index, view_row), overlap.astype(np.float32, copy=False)))
    return parts


def bin_position(s_mm: Array, geometry: SinogramGeometry) -> Array:
    """Radial position on the scale where bin `b` spans `b` to `b + 1`."""
    radius_mm = geometry.arc_radius_mm
    arc_mm = (
        s_mm if radius_mm is None else np.float32(radius_mm) * np.arcsin(np.clip(s_mm / np.float32(radius_mm), -1, 1))
    )
    return np.clip(arc_mm / np.float32(geometry.bin_mm) + (geometry.bins // 2 + 0.5), -2, geometry.bins + 2)


def project(
    volume: Array, pixel_mm: float, geometry: SinogramGeometry, poses: Sequence[Pose] = STILL, device: str = "cpu"
) -> Array:
    """Line integrals, of shape (planes, views, bins), of a centred (planes, y, x) volume on scanner axes."""
    result = np.zeros((len(volume), geometry.views, geometry.bins), np.float32)
    rows, columns = np.nonzero(volume.any(0))
    if not len(rows):
        return result
    xy_mm = np.stack([centres_mm(volume.shape[2], pixel_mm)[columns], centres_mm(volume.shape[1], pixel_mm)[rows]], 1)
    image = torch.from_numpy(np.ascontiguousarray(volume[:, rows, columns].T, np.float32)).to(device)
    step = max(200_000 // len(rows), 1)  # few enough views for the matrix to be built in cache

    def fill(first: int) -> None:
        part = Projector(geometry, xy_mm, pixel_mm, slice(first, first + step), poses=poses, device=device)
        result[:, part.views] = part.forward(image).permute(2, 0, 1).cpu().numpy()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, range(0, geometry.views, step)))
    return result


@dataclass(frozen=True)
class System:
    """A lattice's projectors, one for each subset of views, on the run of bins that its pixels can reach."""

    lattice: Lattice
    count: int
    poses: tuple[Pose, ...]
    device: str

    @cached_property
    def bins(self) -> slice:
        geometry, xy_mm = self.lattice.geometry, self.lattice.xy_mm
        shift_mm = max(np.hypot(*pose.shift_xy_mm) for pose in self.poses)
        radius_mm = np.hypot(*xy_mm.T).max(initial=0) + shift_mm + self.lattice.grid.pixel_mm + 2 * geometry.bin_mm
        reached = np.flatnonzero(np.abs(geometry.s_mm) <= radius_mm)
        return slice(int(reached[0]), int(reached[-1]) + 1)

    @cached_property
    def subsets(self) -> list[Projector]:
        """Interleaved views, in golden-ratio order so that each subset looks far from the last ones."""
        lattice, xy_mm, bins = self.lattice, self.lattice.xy_mm, self.bins

        def build(first: int) -> Projector:
            views = slice(first, None, self.count)
            return Projector(lattice.geometry, xy_mm, lattice.grid.pixel_mm, views, bins, self.poses, self.device)

        order = np.argsort(np.argsort(np.arange(self.count) * 0.618034 % 1))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(build, order.tolist()))

    def forward(self, image: Tensor) -> Tensor:
        result = image.new_empty(self.lattice.geometry.views, self.bins.stop - self.bins.start, image.shape[1])
        for subset in self.subsets:
            result[subset.views] = subset.forward(image)
        return result

    def adjoint(self, sinogram: Tensor) -> Tensor:
        result = sinogram.new_zeros(len(self.lattice.indices), sinogram.shape[2])
        for subset in self.subsets:
            result += subset.adjoint(sinogram[subset.views])
        return result

    def lines(self, stack: Array) -> Tensor:
        """A (planes, views, bins) array in the projectors' layout."""
        return (
            torch.from_numpy(np.array(stack[:, :, self.bins], np.float32)).permute(1, 2, 0).contiguous().to(self.device)
        )


@lru_cache(maxsize=2)
def system_for(lattice: Lattice, subsets: int, poses: tuple[Pose, ...] = STILL, device: str = "cpu") -> System:
    """A `System` whose matrices are built once for repeated calls."""
    return System(lattice, min(subsets, lattice.geometry.views), poses, device)


class Resolution:
    """A Gaussian point-spread function, applied to projections, where it is the same blur on fewer numbers."""

    def __init__(self, system: System, planes: int, fwhm_mm: float) -> None:
        geometry, sigma_mm = system.lattice.geometry, fwhm_mm / FWHM_PER_SIGMA
        self._sharp, self._device = fwhm_mm <= 0, system.device
        self._radial = gaussian_matrix(geometry.edges_mm[system.bins.start : system.bins.stop + 1], sigma_mm).numpy()
        self._axial = gaussian_matrix(centres_mm(planes + 1, geometry.plane_mm), sigma_mm).to(system.device)
        self._bands: dict[tuple[int, bool], SparseRows] = {}

    def forward(self, lines: Tensor) -> Tensor:
        return lines if self._sharp else self._along_bins(lines @ self._axial.T, adjoint=False)

    def adjoint(self, lines: Tensor) -> Tensor:
        return lines if self._sharp else self._along_bins(lines @ self._axial, adjoint=True)

    def _along_bins(self, lines: Tensor, adjoint: bool) -> Tensor:
        """The radial kernel is a narrow band, so it goes into a sparse matrix, once for each view."""
        views, bins, _ = lines.shape
        if (views, adjoint) not in self._bands:
            matrix = self._radial.T if adjoint else self._radial
            band = np.nonzero(matrix)
            lengths, weights = np.tile(np.bincount(band[0], minlength=bins), views), np.tile(matrix[band], views)
            columns = (band[1] + bins * np.arange(views)[:, None]).ravel()
            self._bands[views, adjoint] = SparseRows.of(lengths, columns, weights, self._device)
        return (self._bands[views, adjoint] @ lines.flatten(0, 1)).view(lines.shape)
