"""An attenuation map from the emission data alone: water inside the outline, and a skull under the scalp."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy import optimize

from petgan.core.data import AttenuationMap
from petgan.core.dead_bins import fill_gaps
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates, Grid, SinogramGeometry
from petgan.core.sinogram import Sinogram
from petgan.core.tissues import BONE_PER_MM, WATER_PER_MM
from petgan.corrections.outline import Outline, find_outline
from petgan.corrections.settings import SCALP_AND_SKULL_MM, CorrectionOptions
from petgan.operators.blur import blur
from petgan.operators.support import DIRECTIONS_RAD, Support
from petgan.recon.linear import LinearImager

SKULL_DEPTH_MM = (7.0, 13.0)  # under the skin
HEAD_LIMITS_MM = (215.0, 275.0)  # the most that a head measures across and along, nose and ears included
_SMALLEST_MM = 50.0
_RIM_MM = 12.0  # and the blur under which noise no longer hides what the object is
# Depths under the outline, in mm.
_SCALP, _BONE, _BRAIN, _UNDER_WALL = (4, 8), ((7, 11), (10, 14), (13, 17)), (18, 34), (6, 12)
_COLD_BONE = 0.3  # of the brain's uptake: so cold a layer is not brain
_BONE_DIP = (0.95, 0.85)  # of the scalp's and of the brain's uptake: the dip that a warmer skull leaves
_FLAT_RIM = (0.95, 1.2)  # of the inside. A cold wall of 5 mm leaves 0.94, and costs a tenth of the activity
_UNIFORM, _NEARLY_UNIFORM = 0.2, 0.35  # how far the inside may stray from its median
_MOST_NOISE = 0.35  # that is allowed for on top; more could hide a brain's pattern
_LOOKS_CORRECTED = (0.15, 0.3)  # uniform to the first before correction, and not to the second after it
_SWING, _SWING_GROWTH = 0.05, 4  # correcting twice makes the views' totals swing by both of these
_EMPTY, _MOST_EMPTY = 0.15, 0.35  # below that share of the mean, a pixel is empty; so many of them may be
_SCATTER_SIGMAS_MM, _TAIL_MM = (40, 80, 160), 12  # scatter's blurs, and how far from the outline its tails start
_REMEDY = "Give a measured map with `mu_map`, or its factors with `acf`."


def estimate_attenuation(
    sinogram: Sinogram, psf_fwhm_mm: float, options: CorrectionOptions, device: str = "cpu"
) -> tuple[AttenuationMap, str]:
    """The map, and a note on what it holds. The data decide whatever the options leave open, or are refused."""
    geometry, emission = sinogram.geometry, fill_gaps(sinogram)
    outline = find_outline(emission, geometry, psf_fwhm_mm)
    size_mm = _size_mm(outline, geometry)
    size = "{:.0f} x {:.0f} mm".format(*size_mm)
    survey, skull, rim_mm = _Survey(emission, outline, geometry, device), options.skull, options.cold_rim_mm
    head_sized = all(mm <= limit for mm, limit in zip(size_mm, HEAD_LIMITS_MM, strict=True))
    survey.check()
    if not head_sized and not survey.is_uniform(survey.trues, _NEARLY_UNIFORM, noisy=True):
        raise PetganError(
            f"the object is too large for a head ({size}) and is not a uniform phantom, so it may hold lung or bone "
            f"that the emission data cannot place. {_REMEDY}"
        )
    if skull is None:
        skull = head_sized and (survey.shows_skull() or (rim_mm or 0) >= SKULL_DEPTH_MM[1])
        if not (skull or rim_mm is not None or survey.fills_its_surface()):
            raise PetganError(
                f"the activity ({size}) shows no scalp and skull, and is not uniform up to its edge, so the data "
                f"cannot tell what lies round it. For a head whose scalp has no uptake, add "
                f"`cold_rim_mm={SCALP_AND_SKULL_MM}`. For a phantom, add `skull=False`, and its wall with "
                "`cold_rim_mm`. Or give a measured map with `mu_map`."
            )
    tissue = "soft tissue, with a skull {:g} to {:g} mm under the skin".format(*SKULL_DEPTH_MM)
    rim = f" and {rim_mm:g} mm round it" if rim_mm else ""
    note = f"Attenuation was estimated from the emission outline ({size}){rim}: {tissue if skull else 'water alone'}."
    return _filled(outline.grown(rim_mm or 0), geometry, skull), note


def water_inside(sinogram: Sinogram) -> AttenuationMap:
    """Water that fills the emission outline, whatever the object is."""
    geometry, known_mm = sinogram.geometry, sinogram.info.resolution_fwhm_mm
    outline = find_outline(fill_gaps(sinogram), geometry, 2 * geometry.bin_mm if known_mm is None else known_mm)
    _size_mm(outline, geometry)
    return _filled(outline, geometry, skull=False)


def _filled(outline: Outline, geometry: SinogramGeometry, skull: bool) -> AttenuationMap:
    pixel_mm = min(geometry.bin_mm, 2.5)
    grid = Grid(2 * math.ceil(outline.reach_mm.max() / pixel_mm + 1), pixel_mm)
    mu = outline.filled(grid) * np.float32(WATER_PER_MM)
    if skull:
        outer, inner = (outline.grown(-depth).filled(grid) for depth in SKULL_DEPTH_MM)
        mu += (outer - inner) * np.float32(BONE_PER_MM - WATER_PER_MM)
    return AttenuationMap(mu, pixel_mm)


def _size_mm(outline: Outline, geometry: SinogramGeometry) -> list[float]:
    """The object's usual breadth and length. A few wider planes, such as shoulders, do not count."""
    widths = outline.widths_mm[np.isfinite(outline.reach_mm[:, 0])]
    if not len(widths) or widths.min(1).max() < _SMALLEST_MM:
        raise PetganError(f"no outline of a head or phantom shows in the emission data. {_REMEDY}")
    if np.median(outline.reach_mm.max(1)) > geometry.field_radius_mm - 2 * geometry.bin_mm:
        raise PetganError(f"the activity runs to the edge of the field, so its outline is unknown. {_REMEDY}")
    return np.percentile([widths.min(1), widths.max(1)], 75, axis=1).tolist()


class _Survey:
    """Coarse images of the object's widest planes, before and after correction for water, to see what it is."""

    def __init__(self, emission: Array, outline: Outline, geometry: SinogramGeometry, device: str) -> None:
        breadth = outline.widths_mm.min(1)
        wide = np.flatnonzero(breadth > 0.85 * np.percentile(breadth[np.isfinite(breadth)], 75))
        slabs = np.array_split(wide, min(6, math.ceil(len(wide) * geometry.plane_mm / 16), len(wide)))
        data, reach = (np.stack([a[planes].mean(0) for planes in slabs]) for a in (emission, outline.reach_mm))
        sides = np.interp(DIRECTIONS_RAD, outline.angles_rad, reach.max(0), period=2 * np.pi)
        imager = LinearImager(geometry, Support(tuple(sides.tolist())), max(3.0, geometry.bin_mm), device)
        shape = replace(outline, reach_mm=reach)
        self.depth_mm, self.voxel_mm = shape.depth_mm(imager.grid), (math.inf, *[imager.grid.pixel_mm] * 2)
        paths = imager.project(shape.filled(imager.grid) * np.float32(WATER_PER_MM))
        self.before, self.after = (imager.image(a) for a in (data, data * np.exp(paths)))
        trues = (data - _scatter(data, shape, geometry)) * np.exp(paths)
        signs = 1 - np.arange(geometry.views, dtype=np.float32)[:, None] % 2 * 2  # of views, which leave only noise
        self.trues, self.noise = imager.image(trues), self._interior(imager.image(trues * signs))
        self.swings = [_swing(a * (paths > 0), geometry) for a in (data, data * np.exp(paths))]

    def check(self) -> None:
        interior = blur(self.after, _RIM_MM, self.voxel_mm)[self.depth_mm > _SCALP[1]]
        # Correcting for water that is not there fills the gaps between sources, so the rim is judged without it.
        rim = blur(self.before, _RIM_MM, self.voxel_mm)[(self.depth_mm > 0) & (self.depth_mm < _RIM_MM)]
        if _mostly_empty(interior) or _mostly_empty(rim):
            raise PetganError(f"the activity does not fill its outline, as in a head or a uniform phantom. {_REMEDY}")
        was_uniform, stays_uniform = map(self.is_uniform, (self.before, self.after), _LOOKS_CORRECTED)
        if self.swings[1] > max(_SWING, _SWING_GROWTH * self.swings[0]) or (was_uniform and not stays_uniform):
            raise PetganError(
                "the data look corrected for attenuation already, though the header does not say so. "
                "Leave out `attenuation`."
            )

    def shows_skull(self) -> bool:
        """Bone takes up little tracer. Under a bare brain's surface, by contrast, the activity only rises."""
        scalp, brain, *bones = (self._layer(self.after, depths_mm) for depths_mm in (_SCALP, _BRAIN, *_BONE))
        bone = min(bones)
        return bone < _COLD_BONE * brain or bone < min(_BONE_DIP[0] * scalp, _BONE_DIP[1] * brain)

    def fills_its_surface(self) -> bool:
        """Cold matter round a uniform object absorbs most on the lines that graze it, and so darkens its rim."""
        rim, inside = (self._layer(self.trues, depths_mm) for depths_mm in (_UNDER_WALL, _BRAIN))
        return self.is_uniform(self.trues, _UNIFORM, noisy=True) and _FLAT_RIM[0] * inside < rim < _FLAT_RIM[1] * inside

    def is_uniform(self, images: Array, tolerance: float, noisy: bool = False) -> bool:
        """With `noisy`, the spread that the noise of `trues` explains is allowed too."""
        if not (interior := self._interior(images)).size:
            return False
        low, middle, high = np.percentile(interior, (1, 50, 99))
        noise = min(np.percentile(np.abs(self.noise), 99) / middle, _MOST_NOISE) if noisy and middle > 0 else 0
        return bool(max(middle - low, high - middle) < math.hypot(tolerance, noise) * middle)

    def _interior(self, images: Array) -> Array:
        return blur(images, _RIM_MM, self.voxel_mm).mean(0)[self.depth_mm.min(0) > _RIM_MM]

    def _layer(self, images: Array, depths_mm: tuple[int, int]) -> float:
        layer = images[(depths_mm[0] < self.depth_mm) & (self.depth_mm < depths_mm[1])]
        return float(layer.sum() / max(layer.size, 1))


def _scatter(data: Array, outline: Outline, geometry: SinogramGeometry) -> Array:
    """A rough estimate: wide blurs of the trues and a floor, fitted to the lines that miss the object."""
    ahead, behind = (
        np.array([np.interp(angles, outline.angles_rad, reach, period=2 * np.pi) for reach in outline.reach_mm])
        for angles in (geometry.angles_rad, geometry.angles_rad + np.pi)
    )
    beyond_mm = np.maximum(geometry.s_mm - ahead[..., None], -geometry.s_mm - behind[..., None])
    tails, scatter = beyond_mm > _TAIL_MM, np.zeros_like(data)
    offsets_mm, widths_mm = geometry.s_mm[:, None] - geometry.s_mm, np.diff(geometry.edges_mm)[:, None]
    kernels = [widths_mm / mm * np.exp(-0.5 * (offsets_mm / mm) ** 2) for mm in _SCATTER_SIGMAS_MM]
    for _ in range(3 * bool(tails.any())):
        trues = (data - scatter) * ~tails
        shapes = np.stack([*(trues @ kernel for kernel in kernels), np.ones_like(data)], -1)
        scatter = (shapes @ optimize.nnls(shapes[tails], data[tails])[0]).astype(np.float32)
    return scatter


def _mostly_empty(values: Array) -> bool:
    return bool(not values.size or values.mean() <= 0 or np.mean(values < _EMPTY * values.mean()) > _MOST_EMPTY)


def _swing(data: Array, geometry: SinogramGeometry) -> float:
    """How the views' totals swing with angle. Corrected views all hold the same activity; attenuated ones do not."""
    totals: Coordinates = data.sum(0) @ np.diff(geometry.edges_mm)
    return float(2 * abs(totals @ np.exp(2j * geometry.angles_rad)) / max(totals.sum(), 1e-30))
