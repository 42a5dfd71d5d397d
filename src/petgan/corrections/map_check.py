"""Whether an attenuation map belongs where it lies, judged by a coarse image of the emission without attenuation.

Activity outside the body is evidence against a map. Matter without activity is none, since a scalp, a bed or a cold
phantom shows nothing. A map that is far too large is known by the totals of the views, which a right map makes equal.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse

from petgan.core.data import ProjectionData
from petgan.core.dead_bins import reciprocal
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates, centres_mm
from petgan.core.image import scanner_affine, scanner_to_lps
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
    signs = np.resize(np.float32([1, -1]), (len(angles_rad), 1))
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


def _best_shift(placed: PlacedMap, info: ScanInfo, active: Mask, blur_mm: float) -> tuple[Coordinates, float]:
    """The least LPS shift that fits the body round the activity, and the share of it that then stays outside."""
    from scipy.signal import fftconvolve

    axes, image = scanner_to_lps(info.patient_position), placed.image
    extent = np.array(image.values.shape[::-1])
    centre = image.affine_lps[:3] @ np.append((extent - 1) / 2, 1)
    shape = tuple(
        np.clip(np.abs(axes.T @ image.affine_lps[:3, :3]) @ extent / _CELL_MM, 1, (160, 160, 440)).astype(int)[::-1]
    )
    affine = scanner_affine(shape, _CELL_MM, _CELL_MM, replace(info, centre_lps_mm=tuple(centre)))
    body = _body(resample(image, shape, affine).values / 10)
    box = ndimage.find_objects(active.astype(np.int8))[0]
    part, pad = active[box].astype(np.float32), ((box[0].stop - box[0].start,) * 2, (0, 0), (0, 0))
    body = np.pad(np.pad(body, pad, "edge"), ((0, 0), *((side, side) for side in np.array(part.shape[1:]) // 2)))
    covered = np.pad(np.ones(shape[0], np.float32), pad[0])

    def overlap(values: np.ndarray, weights: np.ndarray = part) -> np.ndarray:
        return fftconvolve(values.astype(np.float32), np.flip(weights), "valid") / part.sum()

    outside = 1 - overlap(_near(body, blur_mm))
    depth = overlap(ndimage.gaussian_filter(body.astype(np.float32), (0, 3, 3)) + body) / 2
    sections = np.convolve(body.sum((1, 2)), np.flip(part.any((1, 2))), "valid") / part.sum()  # a trunk holds any head
    beyond = np.maximum(1 - overlap(covered, part.sum((1, 2))) - _MOST_UNREACHED / 2, 0)
    at_rest = np.array([s.start for s in box]) - (np.array(active.shape) - body.shape) / 2
    at_rest -= (axes.T @ (centre - info.centre_lps_mm))[::-1] / _CELL_MM
    axial = beyond + _FAR_COST * np.log1p(np.abs(np.arange(len(depth)) - at_rest[0]))
    level = (outside.min((1, 2)) + axial + 3 * _WIDE_COST * np.log1p(sections)).argmin()  # by depth, a trunk would win
    axial += _WIDE_COST * np.log1p(sections) + (np.abs(np.arange(len(depth)) - level) > _LEVEL_MM / _CELL_MM)
    score = depth - axial[:, None, None]
    best = np.unravel_index(score.argmax(), score.shape)
    cells = np.array(best, float)
    for axis, index in enumerate(best):  # to the peak of a parabola
        if (
            len(three := np.moveaxis(score, axis, -1)[best[:axis] + best[axis + 1 :]][max(index - 1, 0) : index + 2])
            == 3
        ):
            cells[axis] += (three[2] - three[0]) / max(2 * (2 * three[1] - three[0] - three[2]), 1e-9)
    return axes @ (at_rest - cells)[::-1] * _CELL_MM, float(outside[best] + beyond[best[0]])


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
    for level in emission.levels:
        if not (active := emission.active(level)).any():
            continue
        outside, unreached = 1 - near[active].mean(), np.average(slabs @ ~placed.reached, weights=active.sum((1, 2)))
        extended = _section_mm2(active, active) > max(_ORGAN_MM2, 0.3 * _section_mm2(body, active))
        # Scatter can pass for activity at the lower level. It surrounds the body, so no shift brings it in.
        certain = unreached > _MOST_UNREACHED or outside > (_NEVER_OUTSIDE if extended else _SPOTS_OUTSIDE)
        certain &= level == emission.levels[-1]
        if certain or (extended and outside > _MOST_OUTSIDE):
            shift_mm, left = _best_shift(placed, data.info, active, emission.blur_mm)
            mended = left < _MENDED * max(outside, unreached) and np.linalg.norm(shift_mm) > 1.5 * _CELL_MM
            if mended or certain:
                cause = f"it misses the emission outline ({max(outside, unreached):.0%} of the activity)"
                raise _refusal(placed, cause, shift_mm if mended else None)
        if Correction.ATTENUATION in data.factors and _too_large(emission, active, per_mm, body):
            shift_mm, left = _best_shift(placed, data.info, active, emission.blur_mm)
            elsewhere = left < _MOST_OUTSIDE and abs(shift_mm[2]) > planes_mm[-1]
            raise _refusal(placed, "it shows a far larger body than the emission does", shift_mm if elsewhere else None)
    return ()
