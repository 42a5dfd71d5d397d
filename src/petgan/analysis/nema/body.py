"""Finding the body of the NEMA phantom: its axis, its rotation and its outline."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from scipy.optimize import least_squares

from petgan.analysis.points import smooth
from petgan.core import nema_phantom as phantom
from petgan.core.errors import PetganError
from petgan.core.geometry import FWHM_PER_SIGMA, Coordinates
from petgan.core.image import Image
from petgan.operators.resampling import coarsened, to_index, to_lps

CHECK_SIZE = "Give an image of that phantom with an active background, and check the voxel size in its header."
_AREA_CM2 = 540.0
_AREA_RANGE = (0.76, 1.35)  # a 22 cm cylinder is 0.70
_CENTROID_V_MM = -9.1
_OUTLINE_SLACK_MM = 3.0
_ANGLES = np.radians(np.arange(0.5, 360))
_RAYS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])


class NotThePhantomError(PetganError):
    def __init__(self, cause: str, remedy: str = "Give an image of that phantom with an active background.") -> None:
        super().__init__(f"this does not look like the NEMA body phantom: {cause}. {remedy}")


@dataclass(frozen=True, eq=False)
class Frame:
    """The phantom's own (u, v, w) in patient coordinates; w runs along the lung insert."""

    origin_lps: Coordinates
    axes_lps: Coordinates  # one unit vector a row

    def to_lps(self, uvw: ArrayLike) -> Coordinates:
        return self.origin_lps + np.asarray(uvw) @ self.axes_lps

    def to_own(self, points_lps: ArrayLike) -> Coordinates:
        return (np.asarray(points_lps) - self.origin_lps) @ self.axes_lps.T

    def moved(self, uvw: ArrayLike) -> Frame:
        return replace(self, origin_lps=self.to_lps(uvw))

    def turned(self, angle_rad: float, about: int) -> Frame:
        pair, axes = [(about + 1) % 3, (about + 2) % 3], self.axes_lps.copy()
        cos, sin = np.cos(angle_rad), np.sin(angle_rad)
        axes[pair] = [[cos, sin], [-sin, cos]] @ axes[pair]
        return replace(self, axes_lps=axes)


@dataclass(frozen=True, eq=False)
class Body:
    frame: Frame  # on the lung insert, or where it belongs
    outline_mm: Coordinates  # (360, 2): the inner wall in (u, v), drawn in where the activity or the image ends sooner
    standard: bool  # whether the outline has the standard's shape
    has_lung: bool


def with_slices_along(image: Image, axis: int) -> Image:
    """A view of the image whose slices are stacked along what was array axis `axis`."""
    order = [axis, *(other for other in range(3) if other != axis)]
    return Image(image.values.transpose(order), image.affine_lps[:, [*(2 - n for n in order[::-1]), 3]], image.units)


def find_body(image: Image) -> Body:
    """The phantom whose axis runs roughly across the image's slices."""
    coarse = coarsened(image, 5.0)
    blurred = smooth(coarse, 5.0 * FWHM_PER_SIGMA, "reflect", sigmas=2.5)
    mask, level = _mask(blurred)
    wall, on_border = _wall(blurred, mask, level)
    if on_border.mean() > 0.75:
        raise NotThePhantomError("its outline is not in view")
    frame, misfit_mm = _fit(_first_guess(blurred, mask, wall[~on_border]), wall[~on_border])
    standard = misfit_mm < 1.5
    lung_mm = _lung(coarse, frame, np.percentile(frame.to_own(wall)[:, 2], [10, 90]), 12 if standard else 45)
    shift = np.zeros(2) if lung_mm is None else lung_mm
    if not standard and lung_mm is None:  # the insert belongs in the middle of the outline's bounding box
        shift = np.percentile(frame.to_own(wall)[:, :2], [1, 99], axis=0).mean(axis=0)
    frame = frame.moved([*shift, 0])
    return Body(frame, _outline(frame.to_own(wall), shift), standard, lung_mm is not None)


def _mask(blurred: Image) -> tuple[NDArray[np.bool_], float]:
    """The filled body in the slices that cut it whole, and the level of its background."""
    values, (slice_mm, row_mm, column_mm) = blurred.values, blurred.voxel_mm
    pixel_cm2 = row_mm * column_mm / 100
    # Spheres are small and artefacts at the field's edge are thin: what is both broad and bright is the background.
    broad = ndimage.minimum_filter(values, (1, 7, 7), mode="constant")
    third = _AREA_CM2 / pixel_cm2 * min(len(values), phantom.BODY_LENGTH_MM / slice_mm) / 3
    seeds = broad >= np.quantile(broad, max(1 - third / values.size, 0))
    level = float(np.median(values[seeds]))
    parts, _ = ndimage.label(values > level / 2)
    if level <= 0:
        raise NotThePhantomError("it holds no large active body")
    mask = parts == 1 + np.bincount(parts[seeds])[1:].argmax()
    level = float(np.median(values[mask]))
    for plane in np.flatnonzero(mask.any(axis=(1, 2))):
        outside, _ = ndimage.label(np.pad(~mask[plane], 1, constant_values=True))
        mask[plane] = outside[1:-1, 1:-1] != 1
    areas = mask.sum(axis=(1, 2)) * pixel_cm2
    area = np.percentile(areas[areas > areas.max() / 2], 70)
    if not _AREA_RANGE[0] < area / _AREA_CM2 < _AREA_RANGE[1]:
        raise NotThePhantomError(f"its cross-section is {area:.0f} cm2, not about {_AREA_CM2:.0f}", CHECK_SIZE)
    mask[areas < min(0.95 * area, areas.max())] = False
    return mask, level


def _wall(blurred: Image, mask: NDArray[np.bool_], level: float) -> tuple[Coordinates, NDArray[np.bool_]]:
    """Points where the activity falls to half, and which of them merely lie on the image's border."""
    cross = ndimage.generate_binary_structure(2, 1)[None]
    rim = np.nonzero(mask & ~ndimage.binary_erosion(mask, cross))
    index = np.column_stack(rim).astype(np.float64)
    on_border = ((index[:, 1:] == 0) | (index[:, 1:] == np.array(mask.shape[1:]) - 1)).any(axis=1)
    slope = np.column_stack([np.gradient(blurred.values, axis=axis)[rim] / level for axis in (1, 2)])
    step = (0.5 - blurred.values[rim] / level) / np.maximum((slope**2).sum(axis=1), 1e-6)
    index[:, 1:] += np.clip(slope * step[:, None], -1, 1) * ~on_border[:, None]
    return to_lps(blurred, index), on_border


def _first_guess(blurred: Image, mask: NDArray[np.bool_], wall: Coordinates) -> Frame:
    """On the line through the slices' centroids, at the rotation that fits the wall best."""
    index = np.argwhere(mask)
    middle = index.mean(axis=0)
    along = index[:, 0] - middle[0]
    drift = along @ (index - middle) / (along @ along) if np.ptp(along) * blurred.voxel_mm[0] > 30 else (1, 0, 0)
    w = to_lps(blurred, middle + drift) - to_lps(blurred, middle)
    v = np.cross(blurred.affine_lps[:3, 0], w)
    axes = np.array([np.cross(v, w), v, w])
    centred = Frame(to_lps(blurred, middle), axes / np.linalg.norm(axes, axis=1, keepdims=True))
    frames = [centred.turned(angle, 2).moved([0, -_CENTROID_V_MM, 0]) for angle in np.radians(range(0, 360, 6))]
    sample = wall[:: len(wall) // 500 + 1]
    return min(frames, key=lambda frame: np.abs(phantom.depth_mm(*frame.to_own(sample).T[:2])).clip(0, 15).mean())


def _fit(guess: Frame, wall: Coordinates) -> tuple[Frame, float]:
    """The pose that lays the standard's outline on the wall, and the typical distance that remains."""

    def pose(p: Coordinates) -> Frame:
        return guess.moved([p[0], p[1], 0]).turned(p[2] / 100, 0).turned(p[3] / 100, 1).turned(p[4] / 100, 2)

    def residuals(p: Coordinates) -> Coordinates:
        # p[5] lets the wall lie a little in or out; the last terms hold the tilt where few slices leave it open.
        return np.concatenate([phantom.depth_mm(*pose(p).to_own(wall).T[:2]) - p[5], p[2:4]])

    fit = least_squares(residuals, np.zeros(6), loss="cauchy", f_scale=2.0, xtol=1e-3, ftol=1e-5, max_nfev=30)
    misfits = _by_sector(pose(fit.x).to_own(wall), fit.fun[:-2], 15)[1]
    return pose(fit.x), float(np.median(np.abs(misfits)) + max(abs(fit.x[5]) - 5, 0))


def _by_sector(uvw: Coordinates, values: Coordinates, width_deg: int) -> tuple[Coordinates, Coordinates]:
    """The middle angle of each sector that holds points, and the median of their values."""
    sectors = (np.degrees(np.arctan2(uvw[:, 1], uvw[:, 0])) % 360 // width_deg).astype(int)
    found = np.unique(sectors)
    return (found + 0.5) * width_deg, ndimage.median(values, sectors, found)


def _lung(coarse: Image, frame: Frame, span_mm: Coordinates, reach_mm: float) -> Coordinates | None:
    """Where the cold insert lies in (u, v), if there is one within reach of the frame's origin."""
    axis = np.arange(-80.0, 81, 2)
    grid = np.stack(np.meshgrid(axis, axis, np.linspace(span_mm[0], span_mm[1], 16), indexing="ij"), axis=-1)
    samples = ndimage.map_coordinates(coarse.values, to_index(coarse, frame.to_lps(grid)).T, order=1, mode="nearest")
    section, uv = np.median(samples, axis=0).T, grid[:, :, 0, :2]
    near = np.linalg.norm(uv, axis=-1) < reach_mm
    centre = uv[near][ndimage.gaussian_filter(section, 6, mode="nearest")[near].argmin()]
    for _ in range(4):
        radius = np.linalg.norm(uv - centre, axis=-1)
        core, around = section[radius < 15].mean(), np.median(section[(radius > 30) & (radius < 38)])
        if not core < 0.7 * around or around <= 0:
            return None
        cold = np.clip((around - section) / (around - core) - 0.25, 0, 0.5) * (radius < 32)
        centre = np.tensordot(cold, uv, 2) / cold.sum()
    return centre if np.linalg.norm(centre) < reach_mm else None


def _outline(wall_uvw: Coordinates, shift_mm: Coordinates) -> Coordinates:
    radii = np.full(len(_RAYS), 100.0)
    for _ in range(8):
        radii += phantom.depth_mm(*(_RAYS * radii[:, None] + shift_mm).T)
    measured = np.interp(np.degrees(_ANGLES), *_by_sector(wall_uvw, np.hypot(*wall_uvw.T[:2]), 5), period=360)
    return _RAYS * np.minimum(radii, measured + _OUTLINE_SLACK_MM)[:, None]
