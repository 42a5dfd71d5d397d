"""What petgan understands of a file, from its header alone."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.overrides import AS_STORED, Overrides
from petgan.core.source import Source
from petgan.corrections.timing import missing
from petgan.io.interfile import Header
from petgan.io.scans import hdf5, listmode
from petgan.io.scans.arrays import describe_array, is_array
from petgan.io.scans.registry import arrange
from petgan.io.scans.sinogram_files import REFUSALS, Kind, kind_of, member_names, open_header, sources_of

VERSION = 1
Facts = dict[str, Any]


def _known(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else round(value, 6)


def _of_source(source: Source) -> Facts:
    layout, geometry, info = source.layout, source.layout.geometry, source.info
    delay = info.scan_start - info.injection_time if info.scan_start and info.injection_time else None
    return {
        "scanner": info.scanner,
        "views": geometry.views,
        "bins": geometry.bins,
        "planes": layout.planes,
        "tof_bins": source.tof_bins,
        "arc_corrected": geometry.arc_radius_mm is None,
        "segments": len(layout.segments),
        "direct_planes": geometry.planes,
        "max_ring_difference": layout.max_difference,
        "bin_mm": _known(geometry.bin_mm),
        "plane_mm": _known(geometry.plane_mm),
        "ring_radius_mm": _known(layout.radius_mm),
        "field_diameter_mm": _known(round(2 * geometry.field_radius_mm, 1)),
        "first_view_deg": _known(math.degrees(geometry.first_view_rad)),
        "resolution_fwhm_mm": info.resolution_fwhm_mm,
        "patient_position": info.patient_position,
        "centre_lps_mm": [_known(mm) for mm in info.centre_lps_mm],
        "scan_start": info.scan_start and info.scan_start.isoformat(),
        "frame_start_s": info.frame_start_s,
        "duration_s": info.duration_s,
        "tracer": info.tracer,
        "isotope": info.isotope,
        "half_life_s": info.half_life_s,
        "injected_bq": info.injected_bq,
        "injection_time": info.injection_time and info.injection_time.isoformat(),
        "injection_to_scan_s": None if delay is None else delay.total_seconds(),
        "corrections_applied": sorted(map(str, info.corrections)),
        "corrections_missing": missing(info),
        "notes": list(info.notes),
        "obstacles": list(source.obstacles),
    }


def _of_frames(frames: list[list[Source]], gated: bool) -> Facts:
    facts = _of_source(frames[0][0]) | {"gates" if gated else "frames": len(frames), "beds": len(frames[0])}
    if len(frames) > 1:
        facts["frame_starts_s"] = [frame[0].info.frame_start_s for frame in frames]
        facts["frame_durations_s"] = [frame[0].info.duration_s for frame in frames]
    return facts


def _listed(header: Header, key: str) -> list[str]:
    count = next(index for index in range(len(header.entries) + 1) if f"{key} [{index + 1}]" not in header)
    return [header.text(f"{key} [{index + 1}]") for index in range(count)]


def _of_other(header: Header, kind: Kind) -> Facts:
    facts: Facts = {"scanner": header.text("originating system", None), "obstacles": [REFUSALS[kind]]}
    if kind == Kind.NORM:
        return facts | {"components": _listed(header, "normalization component")}
    if kind == Kind.IMAGE_SET:
        return facts | {"data_sets": member_names(header)}
    sizes = (header.first(f"scaling factor (mm/pixel) [{n}]", f"scale factor (mm/pixel) [{n}]") for n in (1, 2, 3))
    return facts | {
        "matrix": [header.integer(f"matrix size [{axis}]", 1) for axis in (1, 2, 3)],
        "voxel_mm": [header.number(key, None) for key in sizes],
        "units": header.text("quantification units", None),
        "patient_position": header.patient_position,
        "corrections_applied": header.items("applied corrections"),
    }


def _of_header(header: Header, overrides: Overrides) -> Facts:
    kind = kind_of(header)
    if kind in REFUSALS:
        return {"kind": str(kind), **_of_other(header, kind)}
    if kind == Kind.SET:
        facts: Facts = {"kind": str(kind), "data_sets": member_names(header)}
        try:
            return facts | _of_frames(*arrange(header, sources_of(header, overrides)))
        except PetganError as error:
            return facts | {"obstacles": [str(error)]}
    sources = sources_of(header, overrides)
    facts = {"kind": str(kind), **_of_frames([[source] for source in sources], False)}
    if blocks := _listed(header, "scan data type description"):
        facts["blocks"] = [f"{blocks.count(name)} of {name}" for name in dict.fromkeys(blocks)]
    try:
        facts["data_file"] = str(header.payload().path)
        if kind == Kind.LISTMODE:
            first_s, end_s = listmode.recorded_s(listmode.open_stream(header))
            facts["duration_s"] = round(end_s - first_s, 3)
    except PetganError as error:
        facts["obstacles"].append(str(error).removeprefix(f"{header.path}: "))
    return facts


def describe_file(path: str | Path, overrides: Overrides = AS_STORED) -> Facts:
    """Plain values, fit for JSON. `obstacles` says what would stop `reconstruct`; None means unknown."""
    path = Path(path)
    if is_array(path):
        facts = {"kind": "NumPy array", **_of_source(describe_array(path, overrides))}
    elif hdf5.is_hdf5(path):
        facts = {"kind": "petgan sinogram", **_of_frames(*hdf5.describe_hdf5(path, overrides))}
        facts["provenance"] = hdf5.provenance(path)
    else:
        facts = _of_header(open_header(path), overrides)
    always = dict.fromkeys(("kind", "scanner", "views", "bins", "planes", "tof_bins", "arc_corrected"))
    return {"version": VERSION, "file": str(path)} | always | facts
