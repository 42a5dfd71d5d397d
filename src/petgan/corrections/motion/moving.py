"""One frame of a head that moved, parted by pose. A 3D model moves the image; for a 2D stack, the data are moved."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from petgan.core.data import AttenuationMap, ProjectionData
from petgan.core.dead_bins import fill_gaps
from petgan.core.geometry import Coordinates, Grid, Pose, SinogramGeometry, centres_mm
from petgan.core.sinogram import ScanInfo, Sinogram
from petgan.core.tissues import WATER_PER_MM
from petgan.corrections.motion.frames import StackSum
from petgan.corrections.motion.tracking import scanned
from petgan.corrections.motion.turn import undo_poses, with_change
from petgan.corrections.settings import SCALP_AND_SKULL_MM
from petgan.operators.rigid import Moves, inverse, moved, pose_matrix
from petgan.operators.support import DIRECTIONS_RAD, Lattice, Support
from petgan.recon.linear import LinearImager
from petgan.recon.moving import MovingModel

_ROOM_MM = 40.0
_TISSUE_PER_MM, _HOLDER_MM = 0.5 * WATER_PER_MM, 10.0  # what is lighter or thinner is a bed or a head holder
_UNSEEN = 1e-6  # the weight of an end plane that stands in for what had left the scanner
# FBP and projection each average over a bin and over a pixel. These taps undo that blur.
_SHARPEN = (-0.2, 1.4, -0.2)


@dataclass(frozen=True, eq=False)
class Moving:
    """The data of each pose are read when they are asked for, and have the attenuation and scatter of that pose."""

    read: Callable[[int], ProjectionData]
    poses: Sequence[tuple[float, Coordinates | None]]  # each one's share of the time, and its move if it has one
    support: Support  # of all poses
    psf_fwhm_mm: float
    device: str
    mixed: tuple[Pose, ...] = ()  # the poses within lone data, whose counts cannot be told apart

    @cached_property
    def first(self) -> ProjectionData:
        return self.read(0)

    @property
    def info(self) -> ScanInfo:
        return self.first.info

    @property
    def geometry(self) -> SinogramGeometry:
        return self.first.geometry

    def parts(self) -> Iterator[tuple[ProjectionData, Moves]]:
        mixed = tuple((pose.share, pose_matrix(pose)) for pose in self.mixed)
        for number, (_, move) in enumerate(self.poses):
            yield self.read(number) if number else self.first, mixed if move is None else ((1.0, move),)

    def model(self, lattice: Lattice, subsets: int, psf_fwhm_mm: float, device: str) -> MovingModel:
        return MovingModel(self.parts(), lattice, subsets, psf_fwhm_mm, device)

    def stack(self, rebin: Callable[[ProjectionData], Sinogram]) -> Sinogram:
        """All counts at the reference pose, for any 2D method.

        A move out of the plane has no counterpart in a 2D sinogram, so each pose is imaged, moved and projected. Only
        the change is added to the measured sum: what FBP cannot represent stays as it was, and so does the noise.
        """
        if self.mixed:
            return undo_poses(rebin(self.first), self.mixed, self.psf_fwhm_mm, self.device)
        geometry, total = self.geometry, StackSum()
        imager = LinearImager(geometry, self.support, geometry.bin_mm, self.device)
        voxel_mm = (geometry.plane_mm, geometry.bin_mm, geometry.bin_mm)
        shape = (geometry.planes, imager.grid.matrix, imager.grid.matrix)
        after, cover, before = (np.zeros(shape, np.float32) for _ in range(3))
        for (data, _), (share, move) in zip(self.parts(), self.poses, strict=True):
            total.add(stack := rebin(data), share)
            image = imager.image(fill_gaps(stack))
            seen = share * (1 if move is None else scanned(shape, voxel_mm, move) + _UNSEEN)
            after += seen * (image if move is None else moved(image, voxel_mm, inverse(move), order=3))
            cover += seen
            before += share * image
        return with_change(total.mean, ndimage.convolve1d(imager.project(after / cover - before), _SHARPEN, axis=2))


def head_outline(mu_map: AttenuationMap, moves: Sequence[Coordinates], plane_mm: float, active: Support) -> Support:
    """Where the map's head lies, still and after each move. In the `active` outline, scatter passes for activity."""
    mu, thick = mu_map.mu_per_mm, round(_HOLDER_MM / mu_map.pixel_mm) | 1
    solid = ndimage.minimum_filter((mu > _TISSUE_PER_MM).any(0), thick)
    if not solid.any():
        return active
    y, x = (centres_mm(len(solid), mu_map.pixel_mm)[index] for index in np.nonzero(solid))
    points = np.hstack([[np.full_like(x, end * len(mu) * plane_mm / 2), y, x, np.ones_like(x)] for end in (-1, 1)])
    normals = np.stack([np.sin(DIRECTIONS_RAD), np.cos(DIRECTIONS_RAD)], 1)
    reach_mm = np.max([(normals @ move[1:3] @ points).max(1) for move in (np.eye(4), *moves)], 0) + _HOLDER_MM
    return Support(tuple(np.minimum(reach_mm, np.add(active.reach_mm, SCALP_AND_SKULL_MM)).tolist()))


def moved_map(still: AttenuationMap, move: Coordinates, active: Support, geometry: SinogramGeometry) -> AttenuationMap:
    """The map once the head, whose activity lies within `active`, has moved. The bed stays."""
    support = head_outline(still, (), geometry.plane_mm, active)
    matrix, pixel_mm = still.mu_per_mm.shape[1], still.pixel_mm
    roomy = 2 * math.ceil((support.half_width_mm + _ROOM_MM) / pixel_mm) + matrix % 2
    old, new = (Lattice(Grid(size, pixel_mm), support, replace(geometry, planes=1)) for size in (matrix, roomy))
    head = new.on_grid(old.in_box(still.mu_per_mm) * old.mask)
    maps = still.mu_per_mm, moved(head, (geometry.plane_mm, pixel_mm, pixel_mm), move) - head
    before, gained = (np.pad(mu, [(0, 0), *[((max(matrix, roomy) - mu.shape[1]) // 2,) * 2] * 2]) for mu in maps)
    return AttenuationMap(np.maximum(before + gained, 0), pixel_mm)
