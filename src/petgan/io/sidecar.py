"""`image.json`: the keys of BIDS-PET that the scan's headers can answer, and petgan's own beside them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from petgan.core.sinogram import Correction, ScanInfo
from petgan.io.dicom import nuclide
from petgan.recon.settings import Method, Settings

FORMAT_VERSION = 1
_UNKNOWN = "n/a"
_Parameters = list[tuple[str, str, float]]  # label, unit and value


def write_sidecar(path: Path, infos: Sequence[ScanInfo], settings: Settings, own: dict[str, Any]) -> None:
    """A number that the source does not give is left out, never made up."""
    keys = {"SidecarVersion": FORMAT_VERSION, **own, **_scan(infos[0]), **_times(infos), **_method(settings)}
    text = json.dumps({key: value for key, value in keys.items() if value is not None}, indent=2)
    path.write_text(text + "\n", encoding="utf-8")


def _scan(info: ScanInfo) -> dict[str, Any]:
    return {
        "Manufacturer": "Siemens" if any(s in (info.scanner or "") for s in ("Siemens", "Biograph")) else _UNKNOWN,
        "ManufacturersModelName": info.scanner or _UNKNOWN,
        "Units": info.units,
        "TracerName": info.tracer or _UNKNOWN,
        "TracerRadionuclide": nuclide(info.isotope) or _UNKNOWN,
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
        "ScanStart": 0,
        "InjectionStart": (injected - start).total_seconds() if start and injected else None,
        "FrameTimesStart": [info.frame_start_s or 0 for info in infos] if timed else None,
        "FrameDuration": [info.duration_s for info in infos] if timed else None,
        "ImageDecayCorrected": decayed,
        "ImageDecayCorrectionTime": 0,
        "DecayCorrectionFactor": [i.decay_factor for i in infos] if all(i.decay_factor for i in infos) else None,
    }


def _method(settings: Settings) -> dict[str, Any]:
    osem: _Parameters = [("iterations", "none", settings.iterations), ("subsets", "none", settings.subsets)]
    psf: _Parameters = [("psf_fwhm", "mm", settings.psf_fwhm_mm)]
    methods: dict[Method, tuple[str, _Parameters]] = {
        Method.GAN: ("Modular GAN", [*psf, ("modules", "none", settings.modules), ("seed", "none", settings.seed)]),
        Method.FBP: (f"2D FBP, {settings.filter} filter", [("cutoff", "Nyquist", settings.cutoff)]),
        Method.OSEM: ("2D OSEM", osem),
        Method.OSEM_PSF: ("2D OSEM-PSF", osem + psf),
    }
    name, parameters = methods[settings.method]
    labels, units, values = zip(*parameters, strict=True)
    return {
        "ReconMethodName": name,
        "ReconMethodParameterLabels": labels,
        "ReconMethodParameterUnits": units,
        "ReconMethodParameterValues": values,
        "ReconFilterType": "Gaussian" if settings.post_filter_mm else "none",
        "ReconFilterSize": settings.post_filter_mm or None,
    }
