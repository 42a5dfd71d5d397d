"""Reading a DICOM series: classic, enhanced or a segmentation; static, dynamic or gated."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates
from petgan.io.images.dicom_facts import Timing, duration_s, units_of, value_mapping
from petgan.io.images.dicom_files import Slice, find_series
from petgan.io.images.stored import UNKNOWN_UNITS, ImageFacts, StoredImage, check_size, decoding, per_frame

_SAME_PLACE_MM = 0.02
_OFF_GRID = 0.1  # of the slice spacing: what rounded positions can amount to
_MISSING_GAP = 1.5  # times the usual gap
_MAX_PLANES = 5000  # with the missing ones
_FINEST_CT_MM = 0.5


def read_dicom(path: Path, series: str | None, modality: str) -> StoredImage:
    slices = find_series(path, series, modality)
    files = tuple(dict.fromkeys(item.file for item in slices))
    places, corners, affine = _places(path, slices)
    heights = corners @ affine[:3, 2]
    if slices[0].text("Modality") == "SEG":
        return _read_segments(path, places, heights, affine, files)
    frames, first = _frames(path, places, heights), slices[0]
    levels, gap = _levels(path, corners, heights, uneven=first.text("Modality") == "CT")
    affine[:3, 2] *= first.number("SliceThickness") or 1
    if len(levels) > 1:
        affine[:3, 2] = (corners[-1] - corners[0]) / (len(levels) - 1)
    check_size(path, (first.header.Columns, first.header.Rows, len(levels)))
    _check_scales(slices)
    timing, count = Timing(frames), len(frames)
    times = per_frame(timing.starts_s(), count), per_frame([duration_s(frame[0]) for frame in frames], count, above=0)
    return StoredImage(
        lambda n: _load(frames[n], levels),
        count,
        affine,
        units_of(first),
        timing.facts(),
        files,
        *times,
        dosing=lambda n: [timing.dosing(item) for item in frames[n][: 1 if gap else None]],
        gap=gap,
    )


def _places(path: Path, slices: list[Slice]) -> tuple[list[list[Slice]], Coordinates, Coordinates]:
    """The slices at each position along the normal, the corners there, and the affine for slices 1 mm apart."""
    axes = np.array([item.vector("ImageOrientationPatient", 6) for item in slices])
    spacing = np.array([item.vector("PixelSpacing", 2) for item in slices])
    sizes = {(item.header.Rows, item.header.Columns) for item in slices}
    if len(sizes) > 1 or np.ptp(axes, axis=0).max() > 1e-3 or np.ptp(spacing, axis=0).max() > 1e-3:
        raise PetganError(f"{path}: the slices differ in size or orientation. Give a folder with one stack of slices.")
    normal = np.cross(axes[0, :3], axes[0, 3:])
    origins = np.array([item.vector("ImagePositionPatient", 3) for item in slices])
    order = np.argsort(origins @ normal)
    places = np.split(order, np.flatnonzero(np.diff(origins[order] @ normal) > _SAME_PLACE_MM) + 1)
    corners = origins[[place[0] for place in places]]
    affine = np.eye(4)
    affine[:3, 0], affine[:3, 1] = axes[0, :3] * spacing[0, 1], axes[0, 3:] * spacing[0, 0]
    affine[:3, 2], affine[:3, 3] = normal, corners[0]
    return [[slices[n] for n in place] for place in places], corners, affine


def _levels(path: Path, corners: Coordinates, heights: Coordinates, uneven: bool) -> tuple[Coordinates, str]:
    """Where evenly spaced planes lie among the slices, as fractional indices, and in words which are missing.

    A missing one's index is NaN. A CT's spacing may be `uneven`.
    """
    index, gaps, span = np.arange(len(heights), dtype=np.float64), np.diff(heights), np.ptp(heights)
    if not span:
        return index, ""
    slack = _OFF_GRID * span / len(gaps)
    if np.abs(corners - corners[0] - np.outer((heights - heights[0]) / span, corners[-1] - corners[0])).max() < slack:
        if np.abs(heights - np.linspace(heights[0], heights[-1], len(heights))).max() < slack:
            return index, ""
        usual = np.maximum(np.r_[0, gaps[:-1]], np.r_[gaps[1:], 0]) if uneven else np.full_like(gaps, gaps.min())
        if (wide := gaps >= _MISSING_GAP * usual).any():
            at, missing = wide.argmax(), int(np.round(gaps / usual - 1)[wide].sum())
            gap = (
                f"{'1 slice is' if missing == 1 else f'{missing} slices are'} missing: there is none between "
                f"{heights[at]:.1f} and {heights[at + 1]:.1f} mm."
            )
            steps = np.r_[0, np.rint(gaps / gaps.min()).cumsum()]
            if (
                uneven
                or steps[-1] > _MAX_PLANES
                or np.abs((heights - heights[0]) * steps[-1] / span - steps).max() > _OFF_GRID
            ):
                raise PetganError(f"{path}: {gap} Copy the whole series.")
            levels = np.full(int(steps[-1]) + 1, np.nan)
            levels[steps.astype(int)] = index
            return levels, gap
        if uneven:
            count = round(span / max(gaps.min(), _FINEST_CT_MM)) + 1
            return np.interp(np.linspace(heights[0], heights[-1], count), heights, index), ""
    raise PetganError(f"{path}: the slices are not evenly spaced along a line. Export them at one spacing.")


def _frames(path: Path, places: list[list[Slice]], heights: Coordinates) -> list[list[Slice]]:
    count = max(map(len, places))
    for place, height in zip(places, heights, strict=True):
        if len({item.time_key for item in place}) < len(place):
            raise PetganError(
                f"{path}: two different slices lie at {height:.1f} mm at the same time, such as {place[0].file.name}. "
                "Put each reconstruction in its own folder."
            )
        if len(place) < count:
            raise PetganError(
                f"{path}: the slice at {height:.1f} mm is missing from {count - len(place)} of the {count} frames. "
                "Copy the whole series."
            )
    return [list(frame) for frame in zip(*(sorted(p, key=lambda item: item.time_key) for p in places), strict=True)]


def _scale(item: Slice) -> tuple[float | None, float | None]:
    if (mapping := value_mapping(item)) and "RealWorldValueSlope" in mapping:
        return mapping.RealWorldValueSlope, mapping.get("RealWorldValueIntercept", 0)
    return item.number("RescaleSlope"), item.number("RescaleIntercept")


def _check_scales(slices: list[Slice]) -> None:
    """Slopes differ from slice to slice, so one that is missing cannot be made up."""
    for name, values in zip(("slope", "intercept"), zip(*map(_scale, slices), strict=True), strict=True):
        for item, value in zip(slices, values, strict=True) if any(values) else ():
            if (value is None or (name == "slope" and value == 0)) and item.stored().any():
                raise PetganError(f"{item.file}: has no rescale {name}, unlike the other slices. Export them again.")


def _load(frame: list[Slice], levels: Coordinates) -> Array:
    values = np.empty((len(frame), frame[0].header.Rows, frame[0].header.Columns), np.float32)
    for plane, item in zip(values, frame, strict=True):
        with decoding(item.file):
            (slope, intercept), mapping = _scale(item), value_mapping(item)
            if mapping and "RealWorldValueLUTData" in mapping:
                plane[:] = np.take(
                    mapping.RealWorldValueLUTData, item.stored() - mapping.RealWorldValueFirstValueMapped
                )
            else:
                plane[:] = item.stored() * (slope or 1.0) + (intercept or 0)
    if np.array_equal(levels, range(len(frame))):
        return values
    if np.isnan(levels).any():
        whole = np.full((len(levels), *values.shape[1:]), np.nan, np.float32)
        whole[np.isfinite(levels)] = values
        return whole
    below = np.minimum(levels.astype(int), len(frame) - 2)
    return values[below] + np.diff(values, axis=0)[below] * (levels - below).astype(np.float32)[:, None, None]


def _read_segments(
    path: Path, places: list[list[Slice]], heights: Coordinates, affine: Coordinates, files: tuple[Path, ...]
) -> StoredImage:
    """Empty planes are left out of such a file. Each segment goes to the first layer in which it overlaps no other."""
    first, heights = places[0][0], heights - heights[0]
    steps = first.number("SpacingBetweenSlices"), first.number("SliceThickness"), min(np.diff(heights), default=1)
    fitting = (abs(mm) for mm in steps if mm and np.abs(heights / mm - np.rint(heights / mm)).max() < _OFF_GRID)
    origins = np.array([item.vector("ImagePositionPatient", 3) for place in places for item in place])
    shifts = np.linalg.solve(affine[:3, :3], (origins - affine[:3, 3]).T)[:2]
    if not (step := next(fitting, None)) or np.abs(shifts).max() > _OFF_GRID:
        raise PetganError(f"{path}: its segments do not lie on one grid. Export them as NIfTI or NRRD.")
    affine[:3, 2] *= step
    shape = round(heights[-1] / step) + 1, first.header.Rows, first.header.Columns
    check_size(path, shape[::-1])
    kind, layers = first.text("SegmentationType"), [np.zeros(shape, np.uint16)]
    least = (first.number("MaximumFractionalValue") or 255) / 2 if kind == "FRACTIONAL" else 1
    planes: dict[int, list[tuple[int, Any]]] = defaultdict(list)
    for place, z in zip(places, np.rint(heights / step).astype(int), strict=True):
        for item in place:
            if kind == "LABELMAP":
                layers[0][z] = item.stored()
            else:
                planes[item.get("ReferencedSegmentNumber")].append((z, np.nonzero(item.stored() >= least)))
    for number, parts in planes.items():
        layer = next((layer for layer in layers if not any(layer[z][at].any() for z, at in parts)), None)
        if layer is None:
            check_size(path, (*shape[::-1], len(layers) + 1))
            layers.append(layer := np.zeros(shape, np.uint16))
        for z, at in parts:
            layer[z][at] = number
    names = {int(s.SegmentNumber): str(s.get("SegmentLabel") or s.SegmentNumber) for s in first.header.SegmentSequence}
    return StoredImage(
        lambda n: layers[n].astype(np.float32), len(layers), affine, UNKNOWN_UNITS, ImageFacts(), files, segments=names
    )
