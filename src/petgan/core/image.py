"""A volume in patient coordinates, and the one step from scanner axes to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from petgan.core.geometry import Array, Coordinates
from petgan.core.sinogram import ScanInfo

# The scanner's x and y axes in LPS for a head-first patient, by the letters after "HF".
_HEAD_FIRST = {
    "S": ((1, 0), (0, 1)),
    "P": ((-1, 0), (0, -1)),
    "DL": ((0, -1), (1, 0)),
    "DR": ((0, 1), (-1, 0)),
}
PATIENT_POSITIONS = tuple(end + lying for end in ("HF", "FF") for lying in _HEAD_FIRST)
LPS_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # from either to the other


@dataclass(frozen=True, eq=False)
class Image:
    """Values of shape (z, y, x). `affine_lps` takes the index (x, y, z, 1) to DICOM LPS millimetres."""

    values: Array
    affine_lps: Coordinates
    units: str = "proportional counts"

    @property
    def voxel_mm(self) -> tuple[float, float, float]:
        """Voxel size in the array's order: (z, y, x)."""
        x, y, z = np.linalg.norm(self.affine_lps[:3, :3], axis=0)
        return float(z), float(y), float(x)


@dataclass(frozen=True, eq=False)
class ImageSeries(Sequence):
    """The frames or gates of a scan on one grid, indexed from 0. Each is loaded when it is asked for."""

    load: Callable[[int], Image]
    frames: int
    starts_s: tuple[float, ...] | None = None  # after the scan's start. None means that the source does not say
    durations_s: tuple[float, ...] | None = None

    def __len__(self) -> int:
        return self.frames

    def __getitem__(self, frame: Any) -> Any:
        chosen = range(self.frames)[frame]
        return [*map(self.load, chosen)] if isinstance(chosen, range) else self.load(chosen)

    def __iter__(self) -> Iterator[Image]:
        return map(self.load, range(self.frames))

    def mean(self) -> Image:
        """The mean over time. Frames of unknown duration count equally."""
        weights, values = np.array(self.durations_s or [1] * self.frames, np.float32), np.zeros((), np.float32)
        for image, weight in zip(self, weights / weights.sum(), strict=True):
            values = values + weight * image.values
        return Image(np.asarray(values), image.affine_lps, image.units)


def scanner_to_lps(patient_position: str) -> Coordinates:
    """The signed permutation whose columns are the scanner's x, y and plane axes in LPS."""
    across, down = _HEAD_FIRST[patient_position[2:]]
    head = 1 if patient_position.startswith("HF") else -1
    return np.array([[head * across[0], down[0], 0], [head * across[1], down[1], 0], [0, 0, -head]], np.float64)


def scanner_affine(shape: tuple[int, ...], pixel_mm: float, plane_mm: float, info: ScanInfo) -> Coordinates:
    """The affine of a centred (planes, y, x) array on scanner axes."""
    affine = np.eye(4)
    affine[:3, :3] = scanner_to_lps(info.patient_position) * (pixel_mm, pixel_mm, plane_mm)
    affine[:3, 3] = info.centre_lps_mm - affine[:3, :3] @ ((np.array(shape[::-1]) - 1) / 2)
    return affine


def to_patient(volume: Array, pixel_mm: float, plane_mm: float, info: ScanInfo) -> Image:
    """Place a centred (planes, y, x) array from scanner axes. Each axis of the result ascends in LPS."""
    return ascending(Image(volume, scanner_affine(volume.shape, pixel_mm, plane_mm, info), info.units))


def ascending(image: Image) -> Image:
    """The same voxels, transposed and flipped so that the axes come nearest to ascending L, P and S."""
    directions = np.abs(image.affine_lps[:3, :3]) / image.voxel_mm[::-1]
    order = [0, 0, 0]
    for _ in range(3):
        world, index = divmod(int(directions.argmax()), 3)
        order[world] = index
        directions[world], directions[:, index] = -1, -1
    values, affine = image.values.T.transpose(order), image.affine_lps[:, [*order, 3]]
    for axis in range(3):
        if affine[axis, axis] < 0:
            affine[:3, 3] += affine[:3, axis] * (values.shape[axis] - 1)
            affine[:3, axis] *= -1
            values = np.flip(values, axis)
    return Image(np.ascontiguousarray(values.T), affine + 0.0, image.units)
