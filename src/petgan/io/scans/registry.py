"""The readers of scans, which serve `reconstruct`, correction files, `info` and `train` alike.

A format is one module in `_READERS`, with `claims(path) -> bool` and `open_file(path) -> ScanFile`.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.overrides import AS_STORED, Overrides
from petgan.core.sinogram import Correction, missing
from petgan.core.source import NoScanError, ScanFile, Source, Sources
from petgan.io.scans import arrays, hdf5, interfile_scans
from petgan.io.scans.containers import DicomImageError

_READERS = (arrays, hdf5, interfile_scans)
INFO_VERSION = 1
_PENDING = "Scatter is simulated from the stored map, and any calibration applied, when the file is reconstructed."
Facts = dict[str, Any]


def identify(path: str | Path) -> ScanFile:
    """A scan's kind, name and files, from its headers alone."""
    return next(reader for reader in _READERS if reader.claims(Path(path))).open_file(Path(path))


def describe(path: str | Path, overrides: Overrides = AS_STORED) -> Source:
    """The first sinogram of a scan, from its headers alone."""
    return identify(path).describe(overrides).listed[0]


def _known(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else round(value, 6)


def _of_source(source: Source) -> Facts:
    layout, geometry, info = source.layout, source.layout.geometry, source.info
    delay = info.scan_start - info.injection_time if info.scan_start and info.injection_time else None
    pending = bool(source.mu_map and source.scatter_correction and Correction.SCATTER not in info.corrections)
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
        "notes": [*info.notes, *[_PENDING] * pending],
        "obstacles": list(source.obstacles),
    }


def _of_sources(sources: Sources) -> Facts:
    facts = _of_source(sources[0][0]) | {"gates" if sources.gated else "frames": len(sources), "beds": len(sources[0])}
    if len(sources) > 1:
        infos = [sources[frame][0].info for frame in range(len(sources))]
        facts["frame_starts_s"] = [info.frame_start_s for info in infos]
        facts["frame_durations_s"] = [info.duration_s for info in infos]
    return facts


def describe_file(path: str | Path, overrides: Overrides = AS_STORED) -> Facts:
    """Plain values, fit for JSON. `obstacles` says what would stop `reconstruct`; None means unknown."""
    facts: Facts = {"version": INFO_VERSION, "file": str(path), "kind": None}
    facts |= dict.fromkeys(("scanner", "views", "bins", "planes", "tof_bins", "arc_corrected"))
    try:
        file = identify(path)
    except PetganError as error:
        from petgan.io.images.info import describe_dicom, describe_image

        dicom = Path(path).is_dir() or isinstance(error, DicomImageError)
        if not (image := (describe_dicom if dicom else describe_image)(Path(path))):
            raise
        return facts | {"notes": []} | image
    try:
        described = _of_sources(file.describe(overrides))
    except NoScanError as error:
        described = {"obstacles": [str(error).removeprefix(f"{file.files[0]}: ")]}
    own = file.facts()
    remarks = {name: [*described.get(name, ()), *own.get(name, ())] for name in ("notes", "obstacles")}
    return facts | {"kind": file.kind} | described | own | remarks
