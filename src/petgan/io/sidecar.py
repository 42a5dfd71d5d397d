"""`image.json`: the keys of BIDS-PET that the scan's headers can answer, and petgan's own beside them."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydicom import Dataset

from petgan.core.isotopes import find_isotope
from petgan.core.sinogram import Correction, ScanInfo
from petgan.io.atomic import read_json
from petgan.io.cohort import IMAGE, SIDECAR
from petgan.io.dicom import FILE_PATTERN

FORMAT_VERSION = 1
_UNKNOWN = "n/a"


def write_sidecar(path: Path, infos: Sequence[ScanInfo], study: Dataset, own: dict[str, Any]) -> None:
    """A number that the source does not give is left out, never made up."""
    weight_kg, height_m = (float(study.get(keyword) or 0) or None for keyword in ("PatientWeight", "PatientSize"))
    keys = {"SidecarVersion": FORMAT_VERSION, **own, **_scan(infos[0]), **_times(infos)}
    keys |= {"BodyWeight": weight_kg, "PatientSize": height_m}
    text = json.dumps({key: value for key, value in keys.items() if value is not None}, indent=2, default=vars)
    path.write_text(text + "\n", encoding="utf-8")


def unlisted_files(folder: Path) -> list[str]:
    """Patterns for the files of a result whose sidecar lists none: one of version 0.1, or a damaged one."""
    sidecar, slices = read_json(folder / SIDECAR), f"dicom/{FILE_PATTERN}"
    if not (str(sidecar.get("Software")).startswith("petgan") if sidecar else any(folder.glob(slices))):
        return []
    corrected = sidecar.get("CorrectionOptions", {})
    traced = any(note.startswith(("Motion: ", "No motion stands out")) for note in sidecar.get("Notes", ()))
    maps = ["attenuation_map.nii.gz", "attenuation_map.png"] * bool(corrected.get("attenuation"))
    return [SIDECAR, IMAGE, "preview.png", slices, *maps, *["motion.csv", "motion.png"] * traced]


def _scan(info: ScanInfo) -> dict[str, Any]:
    isotope = find_isotope(info.isotope)
    return {
        "Manufacturer": info.manufacturer or _UNKNOWN,
        "ManufacturersModelName": info.scanner or _UNKNOWN,
        "Units": info.units,
        "TracerName": info.tracer or _UNKNOWN,
        "TracerRadionuclide": isotope.bids_name if isotope else info.isotope or _UNKNOWN,
        "RadionuclideHalfLife": info.half_life_s,
        "InjectedRadioactivity": info.injected_bq / 1e6 if info.injected_bq else None,
        "InjectedRadioactivityUnits": "MBq" if info.injected_bq else None,
        "InjectedMass": _UNKNOWN,
        "InjectedMassUnits": _UNKNOWN,
        "SpecificRadioactivity": _UNKNOWN,
        "SpecificRadioactivityUnits": _UNKNOWN,
        "ModeOfAdministration": _UNKNOWN,
        "AttenuationCorrection": "applied" if Correction.ATTENUATION in info.corrections else "none",
    }


def _times(infos: Sequence[ScanInfo]) -> dict[str, Any]:
    start, injected = infos[0].scan_start, infos[0].injection_time
    timed, decayed = all(info.duration_s for info in infos), Correction.DECAY in infos[0].corrections
    return {
        "TimeZero": f"{start:%H:%M:%S}" if start else None,
        "TimeZone": re.sub(r"(..)$", r":\1", f"{start:%z}") if start and start.tzinfo else None,
        "ScanStart": 0,
        "InjectionStart": (injected - start).total_seconds() if start and injected else None,
        "FrameTimesStart": [info.frame_start_s or 0 for info in infos] if timed else None,
        "FrameDuration": [info.duration_s for info in infos] if timed else None,
        "ImageDecayCorrected": decayed,
        "ImageDecayCorrectionTime": 0,
        "DecayCorrectionFactor": [i.decay_factor for i in infos] if all(i.decay_factor for i in infos) else None,
    }
