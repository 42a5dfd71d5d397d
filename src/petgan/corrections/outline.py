"""The body's outline in each plane, found from where the emission sinogram ends."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from petgan.core.geometry import FWHM_PER_SIGMA, Array, Coordinates, Grid, SinogramGeometry
from petgan.core.tissues import WATER_PER_MM

_DIRECTIONS = 72
_HARMONICS = 10
_OFFSETS_MM = np.arange(-20.0, 56.0)  # where profiles are sampled, outward from the current edge
_OCCUPIED = 0.1  # of the brightest plane's peak
_BULK, _SKIN, _FAINTEST = 0.45, 0.07, 0.02  # of a profile's peak
_FAR_TAIL_MM, _NEAR_TAILS_MM, _TAIL_MM = 32, (14, 10, 10), 24  # scatter is fitted from there outward, over so much
_HEAD_RADIUS_MM = 85
_SMOOTHING = ("reflect", "wrap", "nearest")  # at the ends of the planes, the directions and the offsets


@dataclass(frozen=True, eq=False)
class Outline:
    """A convex shape in each plane, given by its reach along each direction. Empty planes reach -inf."""

    reach_mm: Coordinates  # (planes, directions)
    angles_rad: Coordinates
    plane_mm: float

    @property
    def widths_mm(self) -> Coordinates:
        half = len(self.angles_rad) // 2
        return self.reach_mm[:, :half] + self.reach_mm[:, half:]

    def grown(self, mm: float) -> Outline:
        """The surface moved outward in 3D, or inward if `mm` is negative. The body goes on past the stack's ends."""
        steps = int(abs(mm) / self.plane_mm)
        ball = np.sqrt(np.maximum(mm**2 - (np.arange(-steps, steps + 1) * self.plane_mm) ** 2, 0))
        operation = ndimage.grey_dilation if mm > 0 else ndimage.grey_erosion
        return replace(self, reach_mm=operation(self.reach_mm.clip(-1e6), structure=ball[:, None], mode="nearest"))

    def filled(self, grid: Grid) -> Array:
        """The share of each pixel that lies inside, of shape (planes, y, x)."""
        return np.clip(self.depth_mm(grid) / np.float32(grid.pixel_mm) + 0.5, 0, 1)

    def depth_mm(self, grid: Grid) -> Array:
        """How far each pixel lies under its plane's outline."""
        axis, reach = grid.axis_mm.astype(np.float32), self.reach_mm.astype(np.float32)
        depth = np.full((len(reach), grid.matrix, grid.matrix), np.inf, np.float32)
        for angle, limit in zip(self.angles_rad.astype(np.float32), reach.T, strict=True):
            np.minimum(depth, limit[:, None, None] - (axis * np.cos(angle) + axis[:, None] * np.sin(angle)), out=depth)
        return depth


def find_outline(emission: Array, geometry: SinogramGeometry, psf_fwhm_mm: float) -> Outline:
    """Trace the outermost activity in data that are not corrected for attenuation. They may hold scatter.

    Each pass straightens the profiles along the current edge, so that averaging neighbours does not blur it.
    The first finds the bulk of the activity, the next two step out to the faint skin, and the rest settle on the
    height at which a blurred curved surface truly ends.
    """
    profiles, angles = _outward_profiles(emission, geometry)
    smooth = ndimage.gaussian_filter(profiles, (2 / geometry.plane_mm, 1, 2 / geometry.bin_mm), mode=_SMOOTHING)
    peak = np.median(smooth.max(2), axis=1)
    occupied = ndimage.binary_fill_holes(peak > _OCCUPIED * peak.max()) & (profiles.max(2).mean(1) > 0)
    reach = np.full(profiles.shape[:2], -np.inf)
    if not occupied.any():
        return Outline(reach, angles, geometry.plane_mm)
    s_mm = np.arange(-(profiles.shape[2] // 2), profiles.shape[2] // 2 + 1) * geometry.bin_mm
    edge = _smooth_round(s_mm[::-1][bright(smooth[occupied], _BULK)[..., ::-1].argmax(2)], geometry.plane_mm)
    inner_mm, edge_share = _edge_height(max(psf_fwhm_mm / FWHM_PER_SIGMA, 0.1), 0.5 * geometry.bin_mm)
    for tail_mm in (_FAR_TAIL_MM, _FAR_TAIL_MM, *_NEAR_TAILS_MM):
        straight = _straightened(profiles[occupied], (edge[..., None] + _OFFSETS_MM - s_mm[0]) / geometry.bin_mm)
        straight -= _scatter_tail(straight, tail_mm, geometry.plane_mm)
        if tail_mm == _FAR_TAIL_MM:
            level = _SKIN * peak[occupied]
        else:
            level = edge_share * np.array([np.interp(-inner_mm, _OFFSETS_MM, row) for row in straight.mean(1)])
        level = np.maximum(ndimage.gaussian_filter1d(level, 2 / geometry.plane_mm), _FAINTEST * peak.max())
        straight = _denoised(straight, float(np.median(level)), geometry.plane_mm)
        edge = _smooth_round(edge + _first_fall(straight - level[:, None, None]), geometry.plane_mm)
    reach[occupied] = edge
    return Outline(reach, angles, geometry.plane_mm)


def bright(profiles: Array, share: float) -> NDArray[np.bool_]:
    """The lines through the bulk of the activity: those above a share of their own profile's peak."""
    return profiles > share * profiles.max(-1, keepdims=True)


def _outward_profiles(emission: Array, geometry: SinogramGeometry) -> tuple[Array, Coordinates]:
    """Profiles over a whole turn, on even radial steps about the axis, with neighbouring views pooled."""
    half = int(geometry.field_radius_mm / geometry.bin_mm - 0.5)
    index = np.interp(np.arange(-half, half + 1) * geometry.bin_mm, geometry.s_mm, np.arange(geometry.bins))
    starts = np.unique(np.arange(_DIRECTIONS // 2) * geometry.views // (_DIRECTIONS // 2))
    sizes = np.diff(starts, append=geometry.views)
    pooled = (np.add.reduceat(emission, starts, axis=1) / sizes[:, None]).astype(np.float32)
    even = _straightened(pooled, np.broadcast_to(index, (*pooled.shape[:2], len(index))))
    angles = np.add.reduceat(geometry.angles_rad, starts) / sizes
    return np.concatenate([even, even[..., ::-1]], 1), np.concatenate([angles, angles + np.pi])


def _straightened(profiles: Array, index: Coordinates) -> Array:
    """Sample each profile at its own fractional indices. Past its ends, its end values go on."""
    index = index.clip(0, profiles.shape[2] - 1)
    low = np.minimum(index.astype(np.intp), profiles.shape[2] - 2)
    below, above = (np.take_along_axis(profiles, low + step, 2) for step in (0, 1))
    return below + (index - low).astype(np.float32) * (above - below)


def _scatter_tail(straight: Array, start_mm: float, plane_mm: float) -> Array:
    """A straight line through what lies well outside the edge, pooled over directions and nearby planes."""
    outside = (start_mm <= _OFFSETS_MM) & (start_mm + _TAIL_MM > _OFFSETS_MM)
    nearby = ndimage.gaussian_filter(straight, (6 / plane_mm, 2, 0), mode=_SMOOTHING)
    pooled = np.median(nearby, 1)  # in some directions the face may still lie outside the edge
    slope, height = np.polyfit(_OFFSETS_MM[outside], pooled[:, outside].T, 1)
    return (height[:, None] + np.minimum(slope, 0)[:, None] * _OFFSETS_MM)[:, None].astype(np.float32)


def _edge_height(blur_sigma_mm: float, sampling_sigma_mm: float) -> tuple[float, float]:
    """A depth, and a blurred profile's height at the true edge as a share of its height at that depth."""
    depth = np.arange(-40, 40, 0.1)
    chord = 2 * np.sqrt(2 * _HEAD_RADIUS_MM * depth.clip(0))
    profile = ndimage.gaussian_filter1d(chord, blur_sigma_mm / 0.1) * np.exp(-WATER_PER_MM * chord)
    profile = ndimage.gaussian_filter1d(profile, sampling_sigma_mm / 0.1)
    inner_mm = 2 * float(np.hypot(blur_sigma_mm, sampling_sigma_mm))
    return inner_mm, float(np.interp(0, depth, profile) / np.interp(inner_mm, depth, profile))


def _denoised(straight: Array, level: float, plane_mm: float) -> Array:
    """Average along the edge until the noise is well below `level`."""
    noise = np.diff(straight[..., np.abs(_OFFSETS_MM - 3) < 5], axis=1).std() / np.sqrt(2)
    width = float(np.clip(noise / level, 0.4, 4))
    return ndimage.gaussian_filter(straight, (2 * width / plane_mm, width, 0), mode=_SMOOTHING)


def _first_fall(excess: Array) -> Coordinates:
    """The offset at which each profile ends: the cut that best parts positive values from negative ones."""
    votes = np.tanh(excess / (np.abs(np.median(excess[..., -10:])) + 1e-30))
    last = np.minimum(votes.cumsum(2).argmax(2), len(_OFFSETS_MM) - 2)[..., None]
    inside, outside = (np.take_along_axis(excess, last + step, 2)[..., 0] for step in (0, 1))
    return _OFFSETS_MM[last[..., 0]] + np.clip(inside / np.maximum(inside - outside, 1e-30), 0, 1)


def _smooth_round(edge_mm: NDArray[np.floating], plane_mm: float) -> Coordinates:
    """Drop stray values, and keep only the slow changes round the body."""
    planes = 2 * round(2 / plane_mm) + 1
    steady = ndimage.median_filter(np.pad(edge_mm, ((0, 0), (1, 1)), "wrap"), (planes, 3), mode="mirror")[:, 1:-1]
    return np.fft.irfft(np.fft.rfft(steady)[:, : _HARMONICS + 1], edge_mm.shape[1])
