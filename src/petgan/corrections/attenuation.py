"""An attenuation map from the emission data alone: water inside the outline, and a skull under the scalp."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates, Grid, SinogramGeometry
from petgan.core.sinogram import Correction, Sinogram
from petgan.core.tissues import BONE_PER_MM, WATER_PER_MM
from petgan.corrections.outline import Outline, find_outline
from petgan.corrections.timing import fill_gaps
from petgan.operators.blur import blur
from petgan.operators.planar import project
from petgan.operators.support import SIDES, Support
from petgan.recon.linear import LinearImager

SKULL_DEPTH_MM = (7.0, 13.0)  # under the skin
HEAD_LIMITS_MM = (215.0, 275.0)  # the most that a head measures across and along, nose and ears included
_SMALLEST_MM = 50.0
_REMEDY = "Give a measured map with --mu-map, or its factors with --acf."


@dataclass(frozen=True, eq=False)
class AttenuationMap:
    mu_per_mm: Array  # centred (planes, y, x) on scanner axes
    pixel_mm: float
    note: str = ""

    def paths(self, geometry: SinogramGeometry) -> Array:
        """The logarithm of each line's correction factor."""
        return project(self.mu_per_mm, self.pixel_mm, geometry)


def with_attenuation(sinogram: Sinogram, factors: Array, note: str) -> Sinogram:
    """The sinogram with attenuation factors among its pending corrections."""
    info = sinogram.info
    info = replace(info, corrections=info.corrections | {Correction.ATTENUATION}, notes=(*info.notes, note))
    multiplier = factors if sinogram.multiplier is None else factors * sinogram.multiplier
    return replace(sinogram, info=info, multiplier=multiplier)


def estimate_attenuation(
    sinogram: Sinogram, psf_fwhm_mm: float, skull: bool | None = None
) -> tuple[AttenuationMap, Array]:
    """The map and its correction factors. With `skull` None, the data decide whether there is one."""
    geometry, emission = sinogram.geometry, fill_gaps(sinogram)
    outline = find_outline(emission, geometry, psf_fwhm_mm)
    size_mm = _size_mm(outline, geometry)
    grid, mu = _water(outline, geometry)
    survey = _Survey(emission, outline, geometry)
    head_sized = all(size <= limit for size, limit in zip(size_mm, HEAD_LIMITS_MM, strict=True))
    survey.check(size_mm, head_sized)
    found = head_sized and survey.has_cold_layer()
    if found if skull is None else skull:
        outer, inner = (outline.eroded(depth).filled(grid) for depth in SKULL_DEPTH_MM)
        mu += (outer - inner) * np.float32(BONE_PER_MM - WATER_PER_MM)
        model = "soft tissue, with a skull {:g} to {:g} mm under the skin".format(*SKULL_DEPTH_MM)
    elif skull is None:
        model = (
            "water alone, since the data show no scalp and skull. In a head whose scalp has no uptake, that "
            "outline is too small and the values are too low"
        )
    else:
        model = "water alone"
    note = f"Attenuation was estimated from the emission outline ({size_mm[0]:.0f} x {size_mm[1]:.0f} mm): {model}."
    attenuation = AttenuationMap(mu, grid.pixel_mm, note)
    return attenuation, np.exp(attenuation.paths(geometry))


def water_paths(sinogram: Sinogram) -> Array:
    """The line integrals of water that fills the emission outline, whatever the object is."""
    geometry, known_mm = sinogram.geometry, sinogram.info.resolution_fwhm_mm
    outline = find_outline(fill_gaps(sinogram), geometry, 2 * geometry.bin_mm if known_mm is None else known_mm)
    _size_mm(outline, geometry)
    grid, mu = _water(outline, geometry)
    return AttenuationMap(mu, grid.pixel_mm).paths(geometry)


def _water(outline: Outline, geometry: SinogramGeometry) -> tuple[Grid, Array]:
    pixel_mm = min(geometry.bin_mm, 2.5)
    grid = Grid(2 * math.ceil(outline.reach_mm.max() / pixel_mm + 1), pixel_mm)
    return grid, outline.filled(grid) * np.float32(WATER_PER_MM)


def _size_mm(outline: Outline, geometry: SinogramGeometry) -> tuple[float, float]:
    """The object's usual breadth and length. A few wider planes, such as shoulders, do not count."""
    widths = outline.widths_mm[np.isfinite(outline.reach_mm[:, 0])]
    if not len(widths) or widths.min(1).max() < _SMALLEST_MM:
        raise PetganError(f"no outline of a head or phantom shows in the emission data. {_REMEDY}")
    if np.median(outline.reach_mm.max(1)) > geometry.field_radius_mm - 2 * geometry.bin_mm:
        raise PetganError(f"the activity runs to the edge of the field, so its outline is unknown. {_REMEDY}")
    breadth, length = np.percentile([widths.min(1), widths.max(1)], 75, axis=1).tolist()
    return breadth, length


class _Survey:
    """Coarse images of the object's widest planes, before and after correction for water, to see what it is."""

    def __init__(self, emission: Array, outline: Outline, geometry: SinogramGeometry) -> None:
        breadth = outline.widths_mm.min(1)
        wide = np.flatnonzero(breadth > 0.85 * np.percentile(breadth[np.isfinite(breadth)], 75))
        slabs = np.array_split(wide, min(6, math.ceil(len(wide) * geometry.plane_mm / 16), len(wide)))
        data, reach = (np.stack([a[planes].mean(0) for planes in slabs]) for a in (emission, outline.reach_mm))
        sides = np.interp(np.arange(SIDES) * 2 * np.pi / SIDES, outline.angles_rad, reach.max(0), period=2 * np.pi)
        imager = LinearImager(geometry, Support(tuple(sides.tolist())), max(3.0, geometry.bin_mm))
        shape = replace(outline, reach_mm=reach)
        self.depth_mm = shape.depth_mm(imager.grid)
        paths = imager.project(shape.filled(imager.grid) * np.float32(WATER_PER_MM))
        self.before, self.after = (imager.image(a) for a in (data, data * np.exp(paths)))
        self.swings = [_swing(a * (paths > 0), geometry) for a in (data, data * np.exp(paths))]
        self.pixel_mm = imager.grid.pixel_mm

    def check(self, size_mm: tuple[float, float], head_sized: bool) -> None:
        interior = self._smooth(self.after)[self.depth_mm > 8]
        # Correcting for water that is not there fills the gaps between sources, so the rim is judged without it.
        rim = self._smooth(self.before)[(self.depth_mm > 0) & (self.depth_mm < 12)]
        if _mostly_empty(interior) or _mostly_empty(rim):
            raise PetganError(f"the activity does not fill its outline, as in a head or a uniform phantom. {_REMEDY}")
        before, after = self.swings
        if after > max(0.05, 4 * before) or (self._uniform(self.before, 0.15) and not self._uniform(self.after, 0.3)):
            raise PetganError(
                "the data look corrected for attenuation already, though the header does not say so. "
                "Leave out --correct attenuation."
            )
        if not head_sized and not self._uniform(self.after, 0.35):
            raise PetganError(
                f"the object is too large for a head ({size_mm[0]:.0f} x {size_mm[1]:.0f} mm) and is not a uniform "
                f"phantom, so it may hold lung or bone that the emission data cannot place. {_REMEDY}"
            )

    def has_cold_layer(self) -> bool:
        """Bone takes up little tracer, so in a head the activity dips under the skin."""
        layers = [self._mean_between(depth, depth + 4) for depth in (4, 6, 8, 10)]
        return min(layers) < 0.7 * self._mean_between(18, 34)

    def _mean_between(self, near_mm: float, far_mm: float) -> float:
        layer = self.after[(near_mm < self.depth_mm) & (self.depth_mm < far_mm)]
        return float(layer.sum() / max(layer.size, 1))

    def _smooth(self, images: Array) -> Array:
        return blur(images, 12, (math.inf, self.pixel_mm, self.pixel_mm))

    def _uniform(self, images: Array, tolerance: float) -> bool:
        interior = self._smooth(images).mean(0)[self.depth_mm.min(0) > 12]
        if not interior.size:
            return False
        low, middle, high = np.percentile(interior, (1, 50, 99))
        return bool(max(middle - low, high - middle) < tolerance * middle)


def _mostly_empty(values: Array) -> bool:
    return bool(not values.size or values.mean() <= 0 or np.mean(values < 0.15 * values.mean()) > 0.35)


def _swing(data: Array, geometry: SinogramGeometry) -> float:
    """How the views' totals swing with angle. Corrected views all hold the same activity; attenuated ones do not."""
    totals: Coordinates = data.sum(0) @ np.diff(geometry.edges_mm)
    return float(2 * abs(totals @ np.exp(2j * geometry.angles_rad)) / max(totals.sum(), 1e-30))
