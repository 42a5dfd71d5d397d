"""An FDG brain, from the bundled atlas or from a label map."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates, SinogramGeometry
from petgan.core.image import Image
from petgan.core.tissues import BONE_PER_MM, WATER_PER_MM
from petgan.operators.resampling import resample
from petgan.simulation import kinetics
from petgan.simulation.anatomy import BRAIN_CENTRE_LPS_MM, Tissue, head
from petgan.simulation.settings import BrainSettings, Orientation
from petgan.simulation.subjects import Subject, fine_affine, fine_axes, water_map

# By BrainWeb's labels: uptake in the static frame with grey matter at 1, and the curve that it follows.
_UPTAKE = {
    0: (0.0, kinetics.SOFT_TISSUE),  # air
    1: (0.0, kinetics.SOFT_TISSUE),  # cerebrospinal fluid
    2: (1.0, kinetics.GREY),
    3: (0.25, kinetics.WHITE),
    4: (0.06, kinetics.SOFT_TISSUE),  # fat
    5: (0.14, kinetics.SOFT_TISSUE),  # muscle
    6: (0.14, kinetics.SOFT_TISSUE),  # skin
    7: (0.03, kinetics.SOFT_TISSUE),  # skull
    8: (0.20, kinetics.BLOOD),  # vessels
    9: (0.06, kinetics.SOFT_TISSUE),  # tissue round fat
    10: (0.06, kinetics.SOFT_TISSUE),  # dura
    11: (0.08, kinetics.SOFT_TISSUE),  # marrow
}
_LESION = len(_UPTAKE)
_MARROW = 11
_ATLAS_SIZE = 1.06  # the atlas is larger than a typical brain
_WARP = 0.6  # training warps further than real heads differ
# The head's LPS direction along each of the scanner's L, P and S (the columns), and the half widths (y, x) it needs.
_PLACEMENTS = {
    Orientation.AXIAL: (np.eye(3), (120, 100)),
    Orientation.CORONAL: (np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]), (104, 100)),
    Orientation.SAGITTAL: (np.array([[0.0, 0, -1], [1, 0, 0], [0, -1, 0]]), (104, 120)),
}


@dataclass(frozen=True)
class Ball:
    centre_lps_mm: tuple[float, float, float]
    diameter_mm: float


@dataclass(frozen=True, eq=False)
class Brain:
    """Tissue labels as they lie in the scanner, from which any frame's activity follows."""

    labels: NDArray[np.uint8]
    affine_lps: Coordinates
    lesions: tuple[Ball, ...]
    settings: BrainSettings
    geometry: SinogramGeometry
    shape: tuple[int, ...]  # of the fine grid
    pixel_mm: float

    @property
    def _table(self) -> dict[int, tuple[float, kinetics.Rates]]:
        white, lesion = (1 / self.settings.grey_white, kinetics.WHITE), (self.settings.lesion_ratio, kinetics.LESION)
        return {**_UPTAKE, Tissue.WHITE: white, _LESION: lesion}

    def models(self) -> dict[str, dict[str, float]]:
        """A tissue's curve is `scale` times what its rates make of `kinetics.input_function`."""
        found = {}
        for name, label in (("grey", Tissue.GREY), ("white", Tissue.WHITE), ("lesion", _LESION)):
            level, rates = self._table[label]
            found[name] = vars(rates) | {
                "scale": round(level * kinetics.static(kinetics.GREY) / kinetics.static(rates), 6)
            }
        return found

    def uptake(self, frame_min: tuple[float, float] = kinetics.STATIC_FRAME_MIN) -> Array:
        """The activity of each label in a frame."""
        table = self._table
        curves = {rates: kinetics.relative_uptake(rates, frame_min) for rates in {r for _, r in table.values()}}
        return np.array([level * curves[rates] for level, rates in table.values()], np.float32)

    def subject(self, frame_min: tuple[float, float] = kinetics.STATIC_FRAME_MIN) -> Subject:
        mu = np.full(_LESION + 1, WATER_PER_MM, np.float32)
        mu[Tissue.AIR], mu[[Tissue.SKULL, _MARROW]] = 0, BONE_PER_MM
        subject = Subject(self._fine(self.uptake(frame_min)), self._fine(mu), self.pixel_mm, self.geometry)
        if (self.labels[:, ::2, ::2] == Tissue.CSF).any() or not subject.activity.any():
            return subject
        # A map that labels no fluid leaves its ventricles as air.
        return replace(subject, mu_per_mm=np.maximum(subject.mu_per_mm, water_map(subject.images()[0]).values))

    def _fine(self, by_label: Array) -> Array:
        values, affine = by_label[self.labels], fine_affine(self.shape, self.pixel_mm, self.geometry)
        if values.shape == self.shape and np.allclose(affine, self.affine_lps):
            return values
        return resample(Image(values, self.affine_lps), self.shape, affine).values


def brain(
    geometry: SinogramGeometry,
    rng: np.random.Generator,
    settings: BrainSettings = BrainSettings(),  # noqa: B008
    label_map: Image | None = None,
    fine_mm: float | None = None,
) -> Brain:
    """Without a label map, each state of `rng` gives another individual. `brain(...).subject()` is ready to scan."""
    turn, half_widths = _PLACEMENTS[settings.orientation]
    axes, pixel_mm = fine_axes(geometry, half_widths if label_map is None else (128, 128), fine_mm)
    shape = tuple(len(axis) for axis in axes)
    if label_map is None:
        affine = fine_affine(shape, pixel_mm, geometry)
        x, y, z = (BRAIN_CENTRE_LPS_MM + turn[:, 2] * settings.level_mm).tolist()
        labels = head(axes, rng, _ATLAS_SIZE * turn * (1, 1, -1), (x, y, z), _WARP)  # planes count toward the feet
    else:
        labels, affine = _placed(label_map, turn, settings.level_mm)
    lesions = _add_lesions(labels, affine, settings.lesions, geometry.planes * geometry.plane_mm / 2, rng)
    return Brain(labels, affine, lesions, settings, geometry, shape, pixel_mm)


def _placed(label_map: Image, turn: Coordinates, level_mm: float) -> tuple[NDArray[np.uint8], Coordinates]:
    """The labels, and an affine that puts the middle of the brain at the scanner's centre."""
    labels = label_map.values.clip(0, 255).astype(np.uint8)
    if labels.max() >= _LESION or not np.array_equal(labels, label_map.values):
        raise PetganError(
            "the values are not BrainWeb's labels, the whole numbers 0 to 11. Renumber them: 0 air, 1 fluid, "
            "2 grey matter, 3 white matter, 6 other soft tissue, 7 skull."
        )
    matter = (labels == Tissue.GREY) | (labels == Tissue.WHITE)
    if not matter.any():
        raise PetganError("it has no grey or white matter. Label them 2 and 3, as BrainWeb does.")
    middle = [np.flatnonzero(matter.any(others))[[0, -1]].mean() for others in ((0, 1), (0, 2), (1, 2))]
    affine = np.eye(4)
    affine[:3, :3] = turn.T @ label_map.affine_lps[:3, :3]
    affine[:3, 3] = -affine[:3, :3] @ middle - (0, 0, level_mm)
    return labels, affine


def _add_lesions(
    labels: NDArray[np.uint8], affine: Coordinates, count: int, half_length_mm: float, rng: np.random.Generator
) -> tuple[Ball, ...]:
    """Paint separate balls of 6 to 16 mm into the scanned brain."""
    if not count:
        return ()
    coarse = labels[::3, ::3, ::3]
    indices = 3 * np.argwhere((coarse == Tissue.GREY) | (coarse == Tissue.WHITE))
    points = indices[:, ::-1] @ affine[:3, :3].T + affine[:3, 3]
    scanned = np.abs(points[:, 2]) <= max(half_length_mm - 8, min(half_length_mm, 2))
    balls = scatter_balls(rng.permutation(points[scanned]), rng.uniform(6, 16, count).round(1), "lesions")
    for ball in balls:
        box, depth_mm = ball_depth(ball, labels.shape, affine)
        labels[box][(depth_mm > 0) & np.isin(labels[box], (Tissue.CSF, Tissue.GREY, Tissue.WHITE))] = _LESION
    return balls


def scatter_balls(points_lps_mm: Coordinates, diameters_mm: Coordinates, option: str) -> tuple[Ball, ...]:
    """Each ball goes to the first of the points that leaves 6 mm between it and the others."""
    balls: list[Ball] = []
    clearance_mm = np.full(len(points_lps_mm), np.inf)
    for diameter in diameters_mm.tolist():
        free = clearance_mm > diameter / 2 + 6
        if not free.any():
            raise PetganError(
                f"`{option}`: there is room for only {len(balls)} in the scanned activity. Ask for fewer."
            )
        centre = points_lps_mm[free.argmax()]
        clearance_mm = np.minimum(clearance_mm, np.linalg.norm(points_lps_mm - centre, axis=1) - diameter / 2)
        x, y, z = centre.round(2).tolist()
        balls.append(Ball((x, y, z), diameter))
    return tuple(balls)


def ball_depth(ball: Ball, shape: tuple[int, ...], affine_lps: Coordinates) -> tuple[tuple[slice, ...], Coordinates]:
    """The box of voxels round a ball, and the depth of each under its surface."""
    inverse = np.linalg.inv(affine_lps)
    centre = (inverse @ (*ball.centre_lps_mm, 1))[2::-1]
    reach = ball.diameter_mm / 2 * np.linalg.norm(inverse[2::-1, :3], axis=1) + 2
    box = tuple(slice(max(int(c - r), 0), min(int(c + r) + 1, n)) for c, r, n in zip(centre, reach, shape, strict=True))
    points = np.moveaxis(np.mgrid[box][::-1], 0, -1) @ affine_lps[:3, :3].T + affine_lps[:3, 3]
    return box, ball.diameter_mm / 2 - np.linalg.norm(points - ball.centre_lps_mm, axis=-1)
