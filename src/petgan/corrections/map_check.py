"""Whether an attenuation map belongs where it lies, judged by a coarse image of the emission without attenuation.

Activity outside the body is evidence against a map. Matter without activity is none, since a scalp, a bed or a cold
phantom shows nothing. A map that is far too large is known by the totals of the views, which a right map makes equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse

from petgan.core.data import ProjectionData
from petgan.core.dead_bins import reciprocal
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates, centres_mm
from petgan.core.image import Image, scanner_affine, scanner_to_lps
from petgan.core.sinogram import Correction, ScanInfo
from petgan.corrections.mu_map import PlacedMap
from petgan.operators.resampling import resample

Mask = NDArray[np.bool_]
_CELL_MM, _VIEWS = 5.0, 48
_STEEPEST = 0.08  # steeper segments would smear the outline along the axis
_SMOOTHING_MM = (3.0, 6.0, 10.0)  # sigmas, tried in turn
_SIGNIFICANT, _CLEAR = 4.0, 7.0  # in standard deviations: a voxel with activity, and a level whose outline can be drawn
_EDGE = 0.3  # of that level
_BODY_PER_MM = 0.0015  # less than a lung
_MOST_OUTSIDE = 0.03  # of the activity's volume, where a shift would bring it in
_MENDED = 0.4  # what such a shift leaves outside, as a share of what was
_NEVER_OUTSIDE, _SPOTS_OUTSIDE = 0.2, 0.6  # shift or not; hot spots can be markers, or lie in the skin
_MOST_UNREACHED = 0.1
_DOME_MM, _CROWN_MM = 12.0, 100.0  # the least height of a dome's flank, and how far down a head is widest
_THICKEST_MM, _MOST_ABOVE_MM = 25.0, 18.0  # scalp and skull, and what may be left over above the brain
_MOST_CELLS = (440, 160, 160)
_LEVEL_MM = 30.0  # how far along the axis the fit is refined
_WIDE_COST, _FAR_COST = 0.03, 1e-3  # as shares outside: of a body e times as wide, and a shift e times as long
_IN_PLANE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))
_ORGAN_MM2, _HEAD_MM2 = 5_000, 12_000  # cross-sections
_TOO_LARGE = 2.0  # a body's cross-section over that of the activity
_UNEVEN, _EMPTY = 0.12, 0.04  # the swing of the views' totals, and the activity in the rest of the map


def _cells(positions_mm: Coordinates, count: int) -> Array:
    """(cells, positions): each position shared between the two nearest cells."""
    return np.maximum(1 - np.abs(centres_mm(count, _CELL_MM)[:, None] - positions_mm) / _CELL_MM, 0).astype(np.float32)


def _coarse_lines(data: ProjectionData, slabs: Array, size: int) -> tuple[Array, Coordinates]:
    """(slabs, views, cells), corrected for all but attenuation, and their angles."""
    layout, geometry = data.layout, data.layout.geometry
    groups = np.arange(geometry.views) * min(_VIEWS, geometry.views) // geometry.views
    views, bins = np.eye(groups[-1] + 1, dtype=np.float32)[:, groups], _cells(geometry.s_mm, size).T
    trues, efficiency = np.zeros((2, len(slabs), len(views), size), np.float32)
    for segment in layout.segments:
        if abs(layout.slope(segment)) <= _STEEPEST or abs(segment.ring_difference) <= 1:
            factors = np.ones(layout.shape(segment), np.float32)
            for name, read in data.factors.items():
                factors *= 1 if name == Correction.ATTENUATION else read(segment)
            net = (data.prompts(segment) - sum(term.read(segment) for term in data.additive.values())) * (factors > 0)
            for total, values in ((trues, net), (efficiency, factors)):
                total += np.tensordot(slabs[:, layout.positions(segment)], views @ values @ bins, 1)
    lines, measured = trues * reciprocal(efficiency), efficiency.any((0, 1))
    floor = np.percentile(lines.mean(1)[:, measured], 5, axis=1)  # randoms that were not subtracted
    return (lines - floor[:, None, None]) * (efficiency > 0), views @ geometry.angles_rad / views.sum(1)


def _back_projector(angles_rad: Coordinates, size: int) -> sparse.csr_array:
    axis = centres_mm(size, 1)
    at = (axis[:, None] * np.cos(angles_rad) + axis[:, None, None] * np.sin(angles_rad) - axis[0]).reshape(size**2, -1)
    low = np.clip(at, 0, size - 2).astype(np.int32)
    inside = (np.hypot(axis[:, None], axis) <= axis[-1]).reshape(-1, 1, 1)
    weights = (np.stack([1 - at + low, at - low], 2) * inside).astype(np.float32)
    columns = np.stack([low, low + 1], 2) + size * np.arange(len(angles_rad), dtype=np.int32)[:, None]
    starts = np.arange(size**2 + 1) * 2 * len(angles_rad)
    return sparse.csr_array((weights.ravel(), columns.ravel(), starts), (size**2, size * len(angles_rad)))


@dataclass(frozen=True, eq=False)
class _Emission:
    lines: Array
    back: sparse.csr_array
    image: Array
    levels: tuple[float, ...]  # that of most of the activity's volume, and that of its hottest part. Or none
    floor: Array  # the least that is significant
    blur_mm: float

    def active(self, level: float) -> Mask:
        return _filled(self.image > np.maximum(_EDGE * level, self.floor))

    def project(self, volume: np.ndarray) -> Array:
        flat = volume.reshape(len(volume), -1).T.astype(np.float32)
        return (self.back.T @ flat).T.reshape(self.lines.shape) * np.float32(_CELL_MM)


def _emission(lines: Array, angles_rad: Coordinates) -> _Emission:
    """Filtered back projection, smoothed as far as its noise needs. Views of alternate sign show that noise."""
    size, lag = lines.shape[2], np.abs(np.arange(lines.shape[2]) - np.arange(lines.shape[2])[:, None])
    ramp = np.where(lag % 2, -1 / (np.pi * np.maximum(lag, 1)) ** 2, (lag == 0) / 4).astype(np.float32)
    back, filtered = _back_projector(angles_rad, size), lines @ ramp
    signs = (1 - np.arange(len(angles_rad), dtype=np.float32) % 2 * 2)[:, None]
    sharp = [(back @ part.reshape(len(lines), -1).T).T.reshape(-1, size, size) for part in (filtered, filtered * signs)]
    for blur_mm in _SMOOTHING_MM:
        image, ripple = (ndimage.gaussian_filter(part, blur_mm / _CELL_MM, truncate=3) for part in sharp)
        noise = np.sqrt(np.maximum(ndimage.uniform_filter(ripple**2, (3, 15, 15)), 0))
        found = image > np.maximum(_SIGNIFICANT * noise, 0.02 * image.max())
        if found.any() and (level := np.percentile(image[found], 75)) > _CLEAR * np.median(noise[found]):
            levels = float(level), float(np.percentile(image[found], 99.5))
            return _Emission(lines, back, image, levels, _SIGNIFICANT * noise, blur_mm)
    return _Emission(lines, back, image, (), noise, blur_mm)


def _filled(mask: Mask) -> Mask:
    """With the holes of each plane filled."""
    labels, _ = ndimage.label(np.pad(~mask, ((0, 0), (1, 1), (1, 1)), constant_values=True), _IN_PLANE)
    return np.asarray(labels != labels[:, :1, :1])[:, 1:-1, 1:-1]


def _body(per_mm: Array) -> Mask:
    """Without thin things, such as the bed and a head holder."""
    solid = ndimage.minimum_filter(per_mm > _BODY_PER_MM, (1, 3, 3))
    return _filled(ndimage.maximum_filter(solid, (1, 3, 3)))


def _near(mask: Mask, blur_mm: float) -> Mask:
    return ndimage.binary_dilation(mask, iterations=math.ceil(blur_mm / _CELL_MM))


def _section_mm2(mask: Mask, active: Mask) -> float:
    """The mask's cross-section in the planes that hold the activity."""
    return float(np.average(mask.sum((1, 2)), weights=active.sum((1, 2)))) * _CELL_MM**2


@dataclass(frozen=True, eq=False)
class _WholeBody:
    """The body in all of the map, on scanner axes."""

    mask: Mask
    centre: Coordinates  # (z, y, x) cells from the scanner's centre
    to_lps: Coordinates  # from such cells to mm

    @classmethod
    def of(cls, image: Image, info: ScanInfo) -> _WholeBody:
        axes, extent = scanner_to_lps(info.patient_position), np.array(image.values.shape[::-1])
        centre = image.affine_lps[:3] @ np.append((extent - 1) / 2, 1)
        cells = np.abs(axes.T @ image.affine_lps[:3, :3]) @ extent / _CELL_MM
        shape = tuple(np.clip(cells[::-1], 1, _MOST_CELLS).astype(int))
        affine = scanner_affine(shape, _CELL_MM, _CELL_MM, replace(info, centre_lps_mm=tuple(centre)))
        mask, to_lps = _body(resample(image, shape, affine).values / np.float32(10)), axes[:, ::-1] * _CELL_MM
        return cls(mask, np.linalg.solve(to_lps, centre - info.centre_lps_mm), to_lps)


def _ends_mm(radii_mm: Coordinates, level_mm: float) -> tuple[float, float]:
    """Where a profile first and last passes the level, from its middle. NaN if it does so beyond its ends."""
    above = np.flatnonzero(radii_mm > level_mm)
    low, high = (
        np.interp(level_mm, radii_mm[[out, end]], [out, end]) if 0 <= out < len(radii_mm) else math.nan
        for end, out in ((above[0], above[0] - 1), (above[-1], above[-1] + 1))
    )
    return (low - (len(radii_mm) - 1) / 2) * _CELL_MM, (high - (len(radii_mm) - 1) / 2) * _CELL_MM


def _vertex_shift_mm(active: Mask, seen: Mask, up: int, whole: Callable[[], _WholeBody]) -> float:
    """A map that lies too high still holds the brain. But a head is as thick above the brain as round it.

    Gives the shift toward the head's top that makes it so. NaN unless both end in a dome, as a head does, and
    the planes there are `seen` well enough that noise does not draw it.
    """
    inner = np.sqrt(active.sum((1, 2))[::up] / np.pi) * _CELL_MM
    (bottom, top), shoulder = _ends_mm(inner, inner.max() / 2), _ends_mm(inner, 0.9 * inner.max())[1]
    if not (
        top - shoulder > _DOME_MM and seen[::up][np.flatnonzero(inner > inner.max() / 2)[-1] + 1] and whole().mask.any()
    ):
        return math.nan
    parts = ndimage.label(whole().mask)[0]
    outer = np.sqrt((parts == np.bincount(parts[parts > 0]).argmax()).sum((1, 2))[::up] / np.pi) * _CELL_MM
    crown = outer[: np.flatnonzero(outer)[-1] + 1][-round(_CROWN_MM / _CELL_MM) :].max()
    base, vertex = np.add(_ends_mm(outer, crown / 2), up * whole().centre[0] * _CELL_MM)
    domed = _ends_mm(outer, crown / 2)[1] - _ends_mm(outer, 0.9 * crown)[1] > _DOME_MM
    if not domed or not -_CELL_MM * 2 < crown - inner.max() < _THICKEST_MM:
        return math.nan
    concentric = abs(base + vertex - bottom - top) / 2 < _CELL_MM  # a phantom
    return 0.0 if concentric else top + math.sqrt(3) / 2 * (crown - inner.max()) - vertex


def _best_shift(whole: _WholeBody, active: Mask, blur_mm: float, up_mm: float) -> tuple[Coordinates, float]:
    """The least LPS shift that fits the body round the activity, and the share of it that then stays outside.

    `up_mm` is its axial part, if that is known.
    """
    from scipy.signal import fftconvolve

    body = whole.mask
    box = ndimage.find_objects(active.astype(np.int8))[0]
    part, pad = active[box].astype(np.float32), ((box[0].stop - box[0].start,) * 2, (0, 0), (0, 0))
    body = np.pad(np.pad(body, pad, "edge"), ((0, 0), *((side, side) for side in np.array(part.shape[1:]) // 2)))
    covered = np.pad(np.ones(len(whole.mask), np.float32), pad[0])

    def overlap(values: np.ndarray, weights: np.ndarray = part) -> np.ndarray:
        return fftconvolve(values.astype(np.float32), np.flip(weights), "valid") / part.sum()

    outside = 1 - overlap(_near(body, blur_mm))
    depth = overlap(ndimage.gaussian_filter(body.astype(np.float32), (0, 3, 3)) + body) / 2
    sections = np.convolve(body.sum((1, 2)), np.flip(part.any((1, 2))), "valid") / part.sum()  # a trunk holds any head
    beyond = np.maximum(1 - overlap(covered, part.sum((1, 2))) - _MOST_UNREACHED / 2, 0)
    at_rest = np.array([s.start for s in box]) - (np.array(active.shape) - body.shape) / 2 - whole.centre
    axial = beyond + _FAR_COST * np.log1p(np.abs(np.arange(len(depth)) - at_rest[0]))
    level = (outside.min((1, 2)) + axial + 3 * _WIDE_COST * np.log1p(sections)).argmin()  # by depth, a trunk would win
    axial += _WIDE_COST * np.log1p(sections) + (np.abs(np.arange(len(depth)) - level) > _LEVEL_MM / _CELL_MM)
    if not math.isnan(up_mm):
        axial = np.abs(np.arange(len(depth)) - at_rest[0] + up_mm / whole.to_lps[2, 0]) ** 2
    score = depth - axial[:, None, None]
    best = np.unravel_index(score.argmax(), score.shape)
    cells = np.array(best, float)
    for axis, index in enumerate(best):  # to the peak of a parabola
        if (
            len(three := np.moveaxis(score, axis, -1)[best[:axis] + best[axis + 1 :]][max(index - 1, 0) : index + 2])
            == 3
        ):
            cells[axis] += (three[2] - three[0]) / max(2 * (2 * three[1] - three[0] - three[2]), 1e-9)
    return whole.to_lps @ (at_rest - cells), float(outside[best] + beyond[best[0]])


def _swing(totals: np.ndarray) -> float:
    """The relative amplitude with which the totals of the views vary over half a rotation."""
    spectrum = np.abs(np.fft.rfft(totals))
    return float(2 * spectrum[1] / max(spectrum[0], 1e-30))


def _too_large(emission: _Emission, active: Mask, per_mm: Array, body: Mask) -> bool:
    section_mm2 = _section_mm2(active, active)
    if section_mm2 < _ORGAN_MM2 or _section_mm2(body, active) < _TOO_LARGE * section_mm2:
        return False
    through = emission.lines * (emission.project(ndimage.binary_dilation(active, iterations=2)) > 0)
    plain, corrected = (_swing((through * f).sum((0, 2))) for f in (1, np.exp(emission.project(per_mm))))
    rest = body & ~ndimage.binary_dilation(active, iterations=4) & active.any((1, 2), keepdims=True)
    empty = (
        section_mm2 > _HEAD_MM2 and rest.any() and emission.image[rest].mean() < _EMPTY * emission.image[active].mean()
    )
    return corrected > max(_UNEVEN, 1.2 * plain) or bool(empty and corrected + 0.02 > 0.7 * plain)


def _refusal(placed: PlacedMap, cause: str, shift_mm: Coordinates | None) -> PetganError:
    remedy = "No shift mends that. Give this scan's map"
    if shift_mm is not None:
        given = " ".join(str(round(mm)) for mm in shift_mm + placed.shift_mm)
        remedy = f"It lies {np.linalg.norm(shift_mm):.0f} mm off. Give `mu_shift_mm` {given}, or this scan's map"
    return PetganError(f"{placed.path}: {cause}. {remedy}. If it is right as it lies, give `mu_check=False`.")


def check(placed: PlacedMap, data: ProjectionData) -> tuple[str, ...]:
    """Refuse a map that the data contradict. Returns a note if they are too few to tell."""
    geometry = data.layout.geometry
    size = 2 * math.ceil(geometry.field_radius_mm / _CELL_MM) + 1
    planes_mm = centres_mm(geometry.planes, geometry.plane_mm)
    slabs = _cells(planes_mm, round(2 * planes_mm[-1] / _CELL_MM) + 1) + 1e-6
    slabs /= slabs.sum(1, keepdims=True)
    emission = _emission(*_coarse_lines(data, slabs, size))
    if not emission.levels:
        if not placed.mu_per_mm.any():
            raise _refusal(placed, "it misses the scan", None)
        return ("The counts are too few to check the position of the attenuation map.",)
    pixels = _cells(centres_mm(placed.mu_per_mm.shape[-1], placed.pixel_mm), size)
    pixels *= reciprocal(pixels.sum(1, keepdims=True))
    per_mm = pixels @ np.tensordot(slabs, placed.mu_per_mm, 1) @ pixels.T
    body = _body(per_mm)
    near = _near(body | (per_mm > _BODY_PER_MM), emission.blur_mm)
    whole, up = (
        cache(lambda: _WholeBody.of(placed.image, data.info)),
        int(scanner_to_lps(data.info.patient_position)[2, 2]),
    )
    for level in emission.levels:
        if not (active := emission.active(level)).any():
            continue
        outside, unreached = 1 - near[active].mean(), np.average(slabs @ ~placed.reached, weights=active.sum((1, 2)))
        extended = _section_mm2(active, active) > max(_ORGAN_MM2, 0.3 * _section_mm2(body, active))
        # Scatter can pass for activity at the lower level. It surrounds the body, so no shift brings it in.
        certain = unreached > _MOST_UNREACHED or outside > (_NEVER_OUTSIDE if extended else _SPOTS_OUTSIDE)
        certain &= level == emission.levels[-1]
        seen = np.median(emission.floor[:, active.any(0)], 1) < _EDGE * level
        up_mm = _vertex_shift_mm(active, seen, up, whole) if _section_mm2(active, active) > _ORGAN_MM2 else math.nan
        fit = cache(partial(_best_shift, active=active, blur_mm=emission.blur_mm, up_mm=up_mm))
        if certain or (extended and outside > _MOST_OUTSIDE):
            shift_mm, left = fit(whole())
            mended = left < _MENDED * max(outside, unreached) and np.linalg.norm(shift_mm) > 1.5 * _CELL_MM
            if mended or certain:
                cause = f"it misses the emission outline ({max(outside, unreached):.0%} of the activity)"
                raise _refusal(placed, cause, shift_mm if mended else None)
        if up_mm < -_MOST_ABOVE_MM and fit(whole())[1] < _MOST_OUTSIDE:
            raise _refusal(placed, "its head lies higher than that of the emission", fit(whole())[0])
        if Correction.ATTENUATION in data.factors and _too_large(emission, active, per_mm, body):
            shift_mm, left = fit(whole())
            elsewhere = left < _MOST_OUTSIDE and abs(shift_mm[2]) > planes_mm[-1]
            raise _refusal(placed, "it shows a far larger body than the emission does", shift_mm if elsewhere else None)
    return ()
