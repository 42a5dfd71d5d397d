"""Rigid 3D registration of short frames to each other."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petgan.core.geometry import Array, Coordinates, centres_mm
from petgan.operators.blur import blur
from petgan.operators.rigid import index_matrix, inverse, moved, rotation

VOXEL_MM = 3.5  # of the images that are registered
SAME_POSE_MM = 0.6  # RMS over the head; a smaller move blurs the image by under 2 %
_VOXEL = (VOXEL_MM,) * 3
_SEARCH_FWHM_MM = 16.0
_WORST_ERROR_MM = 2.5
_LEAST_CORRELATION = 0.5
_FEWEST_SLICES = 6  # a thinner stack shows only moves within its plane
_BLOCK_MM = 21.0  # noise is independent between blocks of this size
_SAME_POSE_ERRORS = 2.5  # standard errors
_HEAD_SHARE = 0.15  # of the brightest tissue: what is fainter takes no part
_FEWEST_VOXELS = 200
_HEAD_RADIUS_MM, _SETTLED_MM, _MOST_STEPS = 60, 0.01, 40


@dataclass(frozen=True, eq=False)
class Track:
    """Matrices move a point (plane, y, x), in millimetres on scanner axes, from the reference pose."""

    measured: list[Coordinates | None]  # for each frame; None where it shows too little to register
    errors_mm: list[float]  # the standard error of each, RMS over the head
    displacements_mm: list[float]  # RMS over the head
    groups: list[int]  # frames that cannot be told apart share a group; group 0 is the reference pose
    poses: list[Coordinates]  # for each group
    in_plane: bool

    def members(self, group: int) -> list[int]:
        return [n for n, own in enumerate(self.groups) if own == group]


@dataclass(frozen=True, eq=False)
class _Fit:
    matrix: Coordinates
    error_mm: float
    correlation: float

    @property
    def reliable(self) -> bool:
        return self.error_mm < _WORST_ERROR_MM and self.correlation > _LEAST_CORRELATION


def track(images: Sequence[Array], durations: Sequence[float], reference: int | None = None) -> Track:
    """Register centred images of `VOXEL_MM`, first to the frame with most counts, then each to all the others.

    The reference pose is that of frame `reference`, or else the one held longest.
    """
    counts = np.array([max(float(image.sum()), 0) * time for image, time in zip(images, durations, strict=True)])
    counts /= max(counts.max(), 1e-30)
    best = int(counts.argmax())
    fits = _first_fits(images, best)
    fits = _refined_fits(images, fits, counts * [fit.reliable for fit in fits])
    points = _Template(images[best], np.ones(images[best].shape, bool)).points
    moments = points.T @ points / max(len(points), 1)

    def distance_mm(first: Coordinates, second: Coordinates) -> float:
        return float(np.sqrt(np.trace((first - second) @ moments @ (first - second).T)))

    reliable = [n for n, fit in enumerate(fits) if fit.reliable] or [best]
    members: list[list[int]] = []
    for n in sorted(reliable, key=lambda n: fits[n].error_mm):
        apart = [distance_mm(fits[n].matrix, _mean_pose(fits, group)) for group in members]
        if apart and min(apart) < max(SAME_POSE_MM, _SAME_POSE_ERRORS * fits[n].error_mm):
            members[int(np.argmin(apart))].append(n)
        else:
            members.append([n])
    group_of = {n: group for group in members for n in group}
    joined = [group_of[min(reliable, key=lambda m: abs(m - n))] for n in range(len(fits))]
    held = [sum(time for time, other in zip(durations, joined, strict=True) if other is group) for group in joined]
    home = joined[int(np.argmax(np.array(held) > 0.95 * max(held))) if reference is None else reference]
    members.sort(key=lambda group: (group is not home, min(group)))
    home_pose = _mean_pose(fits, home)
    back = inverse(home_pose)
    return Track(
        [fit.matrix @ back if fit.reliable else None for fit in fits],
        [fit.error_mm if fit.reliable else np.nan for fit in fits],
        [distance_mm(fit.matrix, home_pose) if fit.reliable else np.nan for fit in fits],
        [members.index(group) for group in joined],
        [_mean_pose(fits, group) @ back for group in members],
        len(images[0]) < _FEWEST_SLICES,
    )


def _first_fits(images: Sequence[Array], best: int) -> list[_Fit]:
    everywhere = np.ones(images[best].shape, bool)
    rough = _Template(blur(images[best], _SEARCH_FWHM_MM, _VOXEL), everywhere, stride=2)
    fine = _Template(images[best], everywhere)
    fits, start = [], np.eye(4)
    for image in images:
        fit = fine.register(image, rough.register(blur(image, _SEARCH_FWHM_MM, _VOXEL), start).matrix)
        fits.append(fit)
        start = fit.matrix if fit.reliable else start
    return fits


def _refined_fits(images: Sequence[Array], fits: list[_Fit], weights: Coordinates) -> list[_Fit]:
    """Each frame is left out of its own template, or its noise would hold it in place."""

    def aligned(n: int) -> Array:
        back = inverse(fits[n].matrix)
        seen = scanned(images[n].shape, _VOXEL, fits[n].matrix) * np.float32(weights[n])
        return np.stack([moved(images[n], _VOXEL, back) * seen / max(float(images[n].mean()), 1e-30), seen])

    used = np.flatnonzero(weights).tolist()
    if len(used) < 2:
        return fits
    total = np.zeros((2, *images[0].shape), np.float32)
    for n in used:
        total += aligned(n)
    refined = []
    for n, (image, fit) in enumerate(zip(images, fits, strict=True)):
        others, cover = total - aligned(n) if weights[n] else total
        template = _Template(others / np.maximum(cover, 1e-6), cover > 0.3 * cover.max())
        again = template.register(image, fit.matrix if fit.reliable else np.eye(4))
        # Two frames would each move to where the other was.
        refined.append(_Fit(fit.matrix, again.error_mm, again.correlation) if len(used) == 2 and weights[n] else again)
    return refined


def scanned(shape: tuple[int, ...], voxel_mm: tuple[float, float, float], matrix: Coordinates) -> Array:
    """For each voxel, the share that is still within the stack's planes after the move."""
    row = index_matrix(matrix, shape, voxel_mm)[0].astype(np.float32)
    z, y, x = (index.astype(np.float32) for index in np.indices(shape, sparse=True))
    plane = row[0] * z + (row[1] * y + row[2] * x + row[3])
    return np.clip((shape[0] + 1) / 2 - np.abs(plane - (shape[0] - 1) / 2), 0, 1)


def _mean_pose(fits: list[_Fit], members: list[int]) -> Coordinates:
    weights = [1 / max(min(fits[n].error_mm, 1e3), 0.01) ** 2 for n in members]
    matrix = np.average([fits[n].matrix for n in members], axis=0, weights=weights)
    left, _, right = np.linalg.svd(matrix[:3, :3])
    matrix[:3, :3] = left @ right
    return matrix


class _Template:
    """Inverse-compositional Gauss-Newton registration, with a free gain, offset and shading.

    The slopes come from the template alone. Interpolation smooths the other image's noise by an amount that depends
    on the move, which would pull a plain least-squares fit toward half-voxel shifts.
    """

    def __init__(self, image: Array, valid: np.ndarray, stride: int = 1) -> None:
        self.shape, self.in_plane = image.shape, len(image) < _FEWEST_SLICES
        smooth = blur(image, _SEARCH_FWHM_MM, _VOXEL)
        chosen = ndimage.minimum_filter(valid, (3, 1, 1), mode="constant", cval=self.in_plane)
        chosen &= smooth > _HEAD_SHARE * np.percentile(smooth, 99.5)
        chosen &= np.arange(self.shape[2]) % stride == 0
        at = np.nonzero(chosen)
        xyz = np.stack([centres_mm(count, VOXEL_MM)[index] for count, index in zip(self.shape, at, strict=True)], 1)
        self.points = np.column_stack([xyz, np.ones(len(xyz))])
        scaled = image / max(float(np.abs(image).max()), 1e-30)
        self.values, padded = scaled[at], np.pad(scaled, 1, "edge")
        slopes = np.stack([g[1:-1, 1:-1, 1:-1][at] for g in np.gradient(padded, VOXEL_MM)], 1)
        self.free = [0, 4, 5] if self.in_plane else list(range(6))
        motion = np.hstack([np.cross(xyz, slopes), slopes])[:, self.free]
        offsets = (xyz - xyz.sum(0) / max(len(xyz), 1)) / 100
        self.design = np.column_stack([motion, self.values, self.points[:, 3], offsets * self.values[:, None]])
        self.blocks = np.unique(np.floor(xyz / _BLOCK_MM) @ (1e6, 1e3, 1), return_inverse=True)[1]

    def register(self, image: Array, start: Coordinates) -> _Fit:
        matrix, count, failed = start, len(self.free), _Fit(start, np.inf, 0.0)
        to_index = np.column_stack([np.eye(3) / VOXEL_MM, (np.array(self.shape) - 1) / 2])
        for _ in range(_MOST_STEPS):
            index = to_index @ matrix @ self.points.T
            inside = self.in_plane | (np.abs(index[0] - (self.shape[0] - 1) / 2) <= self.shape[0] / 2 - 1)
            if inside.sum() < _FEWEST_VOXELS:
                return failed
            design = self.design[inside]
            sampled = ndimage.map_coordinates(image, index[:, inside], np.float64, order=1, mode="nearest")
            covariance = np.linalg.pinv(design.T @ design, hermitian=True)
            solution = covariance @ (design.T @ sampled)
            if not solution[count] > 0:
                return failed
            step = np.zeros(6)
            step[self.free] = solution[:count] / solution[count]
            update = np.eye(4)
            update[:3, :3], update[:3, 3] = rotation(step[:3], math.hypot(*step[:3])), step[3:]
            matrix = matrix @ inverse(update)
            if np.abs(step * np.repeat((_HEAD_RADIUS_MM, 1), 3)).max() < _SETTLED_MM:
                break
        # Noise is correlated between neighbours, so the scores are summed over blocks before they are squared.
        scores = design * (sampled - design @ solution)[:, None] / solution[count]
        sums = np.stack([np.bincount(self.blocks[inside], score) for score in scores.T], 1) @ covariance[:, :count]
        return _Fit(matrix, self._rms_mm(sums), float(np.corrcoef(sampled, self.values[inside])[0, 1]))

    def _rms_mm(self, steps: np.ndarray) -> float:
        """The root of the summed squares of the displacements that these steps make, averaged over the head."""
        full, xyz = np.zeros((len(steps), 6)), self.points[:: max(len(self.points) // 100, 1), :3]
        full[:, self.free] = steps
        displacement = np.cross(full[:, None, :3], xyz) + full[:, None, 3:]
        return float(np.sqrt((displacement**2).sum((0, 2)).mean()))
