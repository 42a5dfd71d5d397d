"""`mu_map`: an image placed by its coordinates, projected, and checked against the emission data."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates
from petgan.core.image import Image, scanner_to_lps
from petgan.core.segments import Layout, Reader
from petgan.core.sinogram import ScanInfo
from petgan.core.source import Source
from petgan.corrections import attenuation_map
from petgan.corrections.rebinning import tilted
from petgan.io.interfile import Header, find_header, read_header
from petgan.io.scans.keys import gantry_offset_mm, has_bed_position
from petgan.io.scans.options import LoadOptions

_MOST_OUTSIDE = 0.03  # of the emission, on lines that miss the map
_MOST_UNREACHED = 0.1  # of the counts, in planes beyond the map's ends


@dataclass(frozen=True, eq=False)
class PlacedMap:
    per_mm: Array
    pixel_mm: float
    reached: NDArray[np.bool_]
    unit: str  # that of the file
    centre_lps_mm: Coordinates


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
        affine[2, 3] -= affine[2] @ _middle(image)
    affine[:3] = scanner_to_lps(info.patient_position) @ scanner_to_lps(header.patient_position or "HFS").T @ affine[:3]
    affine[:3, 3] += info.centre_lps_mm
    return affine


def _middle(image: Image) -> Coordinates:
    return np.append((np.array(image.values.shape[::-1]) - 1) / 2, 1)


def place(source: Source, options: LoadOptions) -> PlacedMap:
    from petgan.io.images.registry import read_image

    assert options.mu_map
    image = read_image(options.mu_map, modality="CT")
    scaled = (np.maximum(image.values, 0) * np.float32(options.mu_scale), "scaled units") if options.mu_scale else None
    if not (converted := scaled or attenuation_map.to_per_cm(image)):
        raise PetganError(f"{options.mu_map}: its values are not HU, 1/cm or 1/mm. Give `mu_scale` to make them 1/cm.")
    (per_cm, unit), affine, geometry = converted, _affine(options.mu_map, image, source.info), source.layout.geometry
    affine[:3, 3] += options.mu_shift_mm or 0
    moved = replace(image, values=per_cm, affine_lps=affine)
    per_mm, reached = attenuation_map.on_scanner_axes(moved, geometry, source.info)
    return PlacedMap(per_mm, geometry.bin_mm, reached, unit, affine[:3] @ _middle(image))


def line_integrals(placed: PlacedMap, layout: Layout) -> Reader:
    from petgan.operators.planar import project

    return tilted(layout, project(placed.per_mm, placed.pixel_mm, layout.geometry))


def check(placed: PlacedMap, source: Source, options: LoadOptions, emission: Array) -> tuple[str, ...]:
    from petgan.operators.planar import project

    integrals = project(placed.per_mm, placed.pixel_mm, source.layout.geometry)
    if integrals.max() > math.log(1e9):
        raise PetganError(f"{options.mu_map}: it would absorb everything. Check its units, and `mu_scale`.")
    profile = np.abs(emission.sum((1, 2), dtype=np.float64))
    unreached = float(profile[~placed.reached].sum() / max(profile.sum(), 1e-30))
    outside = attenuation_map.share_outside(emission, integrals)
    if outside > _MOST_OUTSIDE or unreached > _MOST_UNREACHED or not placed.reached.any():
        ours, its = (" ".join(f"{mm:.0f}" for mm in at) for at in (source.info.centre_lps_mm, placed.centre_lps_mm))
        raise PetganError(
            f"{options.mu_map}: it misses the emission outline ({max(outside, unreached):.0%} of the counts). Its "
            f"centre is at LPS {its} mm, and the scan's at {ours}. Give this scan's map, or move it with `mu_shift_mm`."
        )
    notes = [f"Attenuation comes from a map in {placed.unit}, placed by its coordinates."]
    if beyond := int((~placed.reached).sum()):
        notes.append(f"The map does not reach {beyond} of the planes; its end slices are repeated there.")
    return tuple(notes)
