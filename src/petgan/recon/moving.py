"""The acquisition model of a head that moved: one image at the reference pose explains the counts of every pose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from torch import Tensor

from petgan.core.data import ProjectionData
from petgan.core.geometry import FWHM_PER_SIGMA, Coordinates, centres_mm
from petgan.operators.base import Chain, Subset
from petgan.operators.planar import SparseRows
from petgan.operators.rigid import Moves, inverse
from petgan.operators.support import Lattice
from petgan.recon.volume import VolumeModel, together


@dataclass(frozen=True, eq=False)
class Warp:
    """The mean of an image over some moves, by linear interpolation. The end planes go on past the stack."""

    ahead: SparseRows
    back: SparseRows

    @classmethod
    def of(cls, moves: Moves, lattice: Lattice, planes: int, device: str) -> Warp:
        first, *others = (_interpolation(move, lattice, planes) * np.float32(share) for share, move in moves)
        matrix = sum(others, first)
        return cls(*(SparseRows.of(np.diff(m.indptr), m.indices, m.data, device) for m in (matrix, matrix.T.tocsr())))

    def forward(self, image: Tensor) -> Tensor:
        return (self.ahead @ image.reshape(-1, 1)).view(image.shape)

    def adjoint(self, image: Tensor) -> Tensor:
        return (self.back @ image.reshape(-1, 1)).view(image.shape)


def _interpolation(move: Coordinates, lattice: Lattice, planes: int) -> sparse.csr_array:
    (plane_mm, pixel_mm, _), xy_mm = lattice.voxel_mm, lattice.xy_mm
    z, y, x = centres_mm(planes, plane_mm), xy_mm[:, 1:], xy_mm[:, :1]
    numbers = np.full(np.add(lattice.mask.shape, 2), -1, np.int32)  # of the pixels, within a rim of none
    numbers[1:-1, 1:-1][lattice.mask] = np.arange(len(xy_mm))
    firsts_mm = z[0], *((axis.start - 1 - (lattice.grid.matrix - 1) / 2) * pixel_mm for axis in lattice.box)
    sides = []
    for row, first_mm, step_mm, count in zip(
        inverse(move), firsts_mm, lattice.voxel_mm, (planes, *numbers.shape), strict=False
    ):
        at = ((row[0] * z + row[1] * y + row[2] * x + row[3] - first_mm) / step_mm).clip(0, count - 1).ravel()
        low, above = at.astype(np.int32), (at % 1).astype(np.float32)
        sides.append(((low, 1 - above), (np.minimum(low + 1, count - 1), above)))
    corners = [(numbers[j, i] * planes + k, a * b * c) for (k, a), (j, b), (i, c) in itertools.product(*sides)]
    columns, weights = (np.stack(part, 1).ravel() for part in zip(*corners, strict=True))
    size = len(xy_mm) * planes
    matrix = sparse.csr_array((weights * (columns >= 0), columns.clip(0), 8 * np.arange(size + 1)), (size, size))
    matrix.eliminate_zeros()
    return matrix


class MovingModel(VolumeModel):
    """Each subset holds the same views of every pose."""

    def __init__(
        self,
        parts: Iterable[tuple[ProjectionData, Moves]],
        lattice: Lattice,
        subsets: int,
        psf_fwhm_mm: float,
        device: str,
    ) -> None:
        self.lattice, self.psf_fwhm_mm, self.device = lattice, psf_fwhm_mm, device
        self._poses: list[tuple[VolumeModel, Warp | None]] = []
        # Interpolation blurs the moved image, so it stands for a part of the scanner's blur.
        left_mm = math.sqrt(max(psf_fwhm_mm**2 - (FWHM_PER_SIGMA * lattice.grid.pixel_mm) ** 2 / 6, 0))
        for data, moves in parts:
            model = VolumeModel(data, lattice, subsets, left_mm if len(moves) == 1 else psf_fwhm_mm, device)
            self._poses.append((model, Warp.of(moves, lattice, model.planes, device) if moves else None))
        first = self._poses[0][0]
        self.planes, self.unit, self.timing_fwhm_mm = first.planes, first.unit, first.timing_fwhm_mm
        self._system, self.trues = first._system, sum(model.trues for model, _ in self._poses)
        self._parts = [
            together([_moved(model._parts[n], warp, self.unit / model.unit) for model, warp in self._poses])
            for n in range(len(first._parts))
        ]
        self.subsets = self._enough_counts(self.trues)

    def misfit(self, image: Tensor) -> float:
        fits = [m.misfit((warp.forward(image) if warp else image) * (self.unit / m.unit)) for m, warp in self._poses]
        return math.sqrt(np.average(np.square(fits), weights=[model.trues + 1 for model, _ in self._poses]))


def _moved(subset: Subset, warp: Warp | None, gain: float) -> Subset:
    """For an image at the reference pose, whose unit is `gain` times the subset's own."""
    operator, sensitivity = (
        (Chain(warp, subset.operator), warp.adjoint(subset.sensitivity))
        if warp
        else (subset.operator, subset.sensitivity)
    )
    return Subset(operator, subset.counts, subset.offset / gain, sensitivity * gain)
