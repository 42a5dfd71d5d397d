"""From a mu-map or a CT to attenuation on scanner axes, placed by its coordinates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from petgan.core.data import AttenuationMap
from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates, SinogramGeometry
from petgan.core.image import Image, scanner_affine, scanner_to_lps
from petgan.core.segments import Layout, Reader
from petgan.core.sinogram import ScanInfo
from petgan.core.tissues import WATER_PER_MM
from petgan.corrections.rebinning import tilted
from petgan.io.interfile import Header, find_header, read_header
from petgan.io.scans.keys import gantry_offset_mm, has_bed_position

_ROOM_MM = 30.0  # round the map, for motion correction to move it in
_AIR_PER_MM = 1e-4  # below this lie air and a CT's noise
# Carney et al., Med Phys 33:976, 2006: the tube voltage, where bone begins in HU, and its slope in 1/cm per HU.
_KVP = (80, 100, 110, 120, 130, 140)
_BONE_HU = (50, 52, 43, 47, 37, 30)
_BONE_SLOPE = (3.64e-5, 4.43e-5, 4.92e-5, 5.1e-5, 5.51e-5, 5.64e-5)
_USUAL_KVP = 120.0


@dataclass(frozen=True, eq=False)
class MuMap:
    image: Image  # in 1/cm
    files: tuple[Path, ...]
    unit: str  # that of the file
    notes: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class PlacedMap(AttenuationMap):
    reached: NDArray[np.bool_]  # the planes that the map covers
    path: Path
    image: Image  # all of it, in 1/cm, where it was put
    shift_mm: tuple[float, float, float]  # LPS, as the user gave it
    notes: tuple[str, ...]


def ct_to_per_cm(hu: Array, kvp: float = _USUAL_KVP) -> Array:
    """Two straight lines from a CT to 511 keV: air to soft tissue, then toward bone."""
    bone_hu, slope = (float(np.interp(kvp, _KVP, column)) for column in (_BONE_HU, _BONE_SLOPE))
    soft = 10 * WATER_PER_MM * (1 + np.clip(hu, -1000, bone_hu) / 1000)
    return (soft + slope * np.maximum(hu - bone_hu, 0)).astype(np.float32)


def to_per_cm(image: Image, kvp: float = _USUAL_KVP) -> tuple[Array, str] | None:
    """The map in 1/cm, with the unit that its values show. None if they fit no unit."""
    values = image.values
    if image.units == "HU" or np.mean(values < -500) > 0.01:
        return ct_to_per_cm(values, kvp), "HU"
    matter = values[values > 0.05 * np.percentile(values[values > 0], 99)] if values.max() > 0 else np.zeros(1)
    typical = float(np.percentile(matter, 75))
    for unit, per_cm in (("1/cm", 1), ("1/mm", 10)):
        if 0.04 < typical * per_cm < 0.3:
            return np.maximum(values, 0) * np.float32(per_cm), unit
    return None


def read_map(path: Path, scale: float | None = None) -> MuMap:
    """`scale` turns the values into 1/cm. Without it, they must show their unit."""
    from petgan.io.images.registry import read_labelled

    labelled = read_labelled(path, modality="CT")
    image, kvp = labelled.image, labelled.facts.kvp or _USUAL_KVP
    scaled = (np.maximum(image.values, 0) * np.float32(scale), "scaled units") if scale else None
    if not (converted := scaled or to_per_cm(image, kvp)):
        raise PetganError(f"{path}: its values are not HU, 1/cm or 1/mm. Give a CT or a map, or `mu_scale` for 1/cm.")
    per_cm, unit = converted
    notes = (f"Bone is converted as for a CT at {np.clip(kvp, _KVP[0], _KVP[-1]):g} kV.",) * (unit == "HU")
    return MuMap(replace(image, values=per_cm, units="1/cm"), tuple(labelled.files), unit, notes)


def on_scanner_axes(mu_per_cm: Image, geometry: SinogramGeometry, info: ScanInfo) -> tuple[Array, NDArray[np.bool_]]:
    """The map in 1/mm, as centred (planes, y, x) with pixels of a bin's size, and the planes that it reaches."""
    from petgan.operators.resampling import resample, to_lps

    corners = np.array(list(product(*((-1, count) for count in mu_per_cm.values.shape))))
    reach_mm = np.abs(to_lps(mu_per_cm, corners) - info.centre_lps_mm)[:, :2].max() + _ROOM_MM
    matrix = 2 * math.ceil(min(reach_mm, geometry.field_radius_mm) / geometry.bin_mm) + 1
    shape = (geometry.planes, matrix, matrix)
    affine = scanner_affine(shape, geometry.bin_mm, geometry.plane_mm, info)
    placed = resample(mu_per_cm, shape, affine, fill=np.nan).values
    reached = np.asarray(np.isfinite(placed).any((1, 2)))
    volume = np.nan_to_num(placed / np.float32(10), copy=False)
    volume[volume < _AIR_PER_MM] = 0
    if reached.any():  # the body goes on beyond the map's end
        volume = volume[np.clip(np.arange(len(volume)), *np.flatnonzero(reached)[[0, -1]])]
    return volume, reached


def _interfile_header(path: Path) -> Header | None:
    return read_header(find_header(path)) if path.name.lower().endswith((".hv", ".v", ".v.hdr")) else None


def stated_gantry_offset_mm(path: Path) -> tuple[float, float, float] | None:
    """A Siemens map knows the offset that its scan's header lacks."""
    header = _interfile_header(path)
    return gantry_offset_mm(header) if header else None


def _affine(path: Path, image: Image, info: ScanInfo) -> Coordinates:
    """An Interfile map without a bed position lies on the scanner's axes, wherever the scan puts the patient."""
    affine = image.affine_lps.copy()
    if not (header := _interfile_header(path)):
        return affine
    if header.is_siemens:
        if has_bed_position(header):
            return affine
        affine[2, 3] -= affine[2] @ np.append((np.array(image.values.shape[::-1]) - 1) / 2, 1)
    affine[:3] = scanner_to_lps(info.patient_position) @ scanner_to_lps(header.patient_position or "HFS").T @ affine[:3]
    affine[:3, 3] += info.centre_lps_mm
    return affine


def place(
    path: Path,
    geometry: SinogramGeometry,
    info: ScanInfo,
    scale: float | None = None,
    shift_mm: tuple[float, float, float] | None = None,
) -> PlacedMap:
    read = read_map(path, scale)
    if info.lacks_gantry_offset and not shift_mm and (read.unit == "HU" or stated_gantry_offset_mm(path)):
        raise PetganError(
            f"{path}: a CT cannot be placed: the scan's header lacks the offset of some 750 mm between PET and CT. "
            "Give `gantry_offset_mm`, from any image header of this scanner, or 0 0 0 if the map is aligned already."
        )
    affine = _affine(path, read.image, info)
    affine[:3, 3] += shift_mm or 0
    image = replace(read.image, affine_lps=affine)
    per_mm, reached = on_scanner_axes(image, geometry, info)
    if max(per_mm.sum(axis).max() for axis in (1, 2)) * geometry.bin_mm > math.log(1e9):
        raise PetganError(f"{path}: it would absorb everything. Check its units, and `mu_scale`.")
    notes = (f"Attenuation comes from a map in {read.unit}, placed by its coordinates.", *read.notes)
    if beyond := int((~reached).sum()):
        notes += (f"The map does not reach {beyond} of the planes; its end slices are repeated there.",)
    return PlacedMap(per_mm, geometry.bin_mm, reached, path, image, shift_mm or (0.0, 0.0, 0.0), notes)


def line_integrals(placed: AttenuationMap, layout: Layout) -> Reader:
    from petgan.operators.planar import project

    return tilted(layout, project(placed.mu_per_mm, placed.pixel_mm, layout.geometry))
