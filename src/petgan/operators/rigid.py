"""Rigid moves of the head, in patient axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from petgan.core.geometry import Array, Coordinates, Pose
from petgan.core.image import scanner_to_lps

Moves = tuple[tuple[float, Coordinates], ...]  # each share of the time, and its move of points (plane, y, x) in mm


@dataclass(frozen=True)
class Move:
    """Right-handed rotations about the L, then P, then S axis through the scanner's centre, and then a shift."""

    degrees: tuple[float, float, float] = (0.0, 0.0, 0.0)
    shift_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)

    @property
    def lps_matrix(self) -> Coordinates:
        from scipy.spatial.transform import Rotation  # slow to import

        matrix = np.eye(4)
        matrix[:3, :3] = Rotation.from_euler("xyz", self.degrees, degrees=True).as_matrix()
        matrix[:3, 3] = self.shift_mm
        return matrix

    @classmethod
    def of(cls, numbers: Sequence[float]) -> Move:
        rx, ry, rz, x, y, z = numbers
        return cls((rx, ry, rz), (x, y, z))

    @classmethod
    def from_scanner(cls, matrix: Coordinates, patient_position: str) -> Move:
        """From the 4 x 4 matrix that moves a point (plane, y, x), in millimetres on scanner axes."""
        from scipy.spatial.transform import Rotation

        axes = scanner_to_lps(patient_position)[:, ::-1]
        rx, ry, rz = Rotation.from_matrix(axes @ matrix[:3, :3] @ axes.T).as_euler("xyz", degrees=True).tolist()
        x, y, z = (axes @ matrix[:3, 3]).tolist()
        return cls((rx, ry, rz), (x, y, z))


def rotation(axis: Coordinates, angle_rad: float) -> Coordinates:
    """The 3 x 3 matrix, by Rodrigues' formula."""
    cross = np.cross(np.eye(3), axis / (np.linalg.norm(axis) or 1))
    return np.eye(3) + np.sin(angle_rad) * cross + (1 - np.cos(angle_rad)) * cross @ cross


def pose_matrix(pose: Pose) -> Coordinates:
    """The 4 x 4 matrix that moves a point (plane, y, x)."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[1:3, 3] = rotation(np.array([-1.0, 0, 0]), pose.turn_rad), pose.shift_xy_mm[::-1]
    return matrix


def inverse(matrix: Coordinates) -> Coordinates:
    return np.asarray(np.linalg.inv(matrix), np.float64)


def index_matrix(matrix: Coordinates, shape: tuple[int, ...], voxel_mm: tuple[float, float, float]) -> Coordinates:
    """The same move, on the indices of a centred array."""
    to_mm = np.diag([*voxel_mm, 1.0])
    to_mm[:3, 3] = -np.array(voxel_mm) * (np.array(shape) - 1) / 2
    return inverse(to_mm) @ matrix @ to_mm


def moved(volume: Array, voxel_mm: tuple[float, float, float], matrix: Coordinates, order: int = 1) -> Array:
    """A centred volume after the move. Its first and last planes go on past its ends."""
    from scipy import ndimage

    source = index_matrix(inverse(matrix), volume.shape, voxel_mm)
    return ndimage.affine_transform(volume, source, order=order, mode="nearest", output=np.float32)
