"""Reading NIfTI with its BIDS sidecar, and what else nibabel reads: Analyze, MGZ, MINC and ECAT 7."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.image import LPS_RAS, scanner_affine
from petgan.core.isotopes import find_isotope, mean_decay_s
from petgan.core.sinogram import ScanInfo
from petgan.io.images.stored import ImageFacts, StoredImage, check_size, finite, known_units, per_frame
from petgan.io.images.suv import Dosing
from petgan.io.tables import read_text

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
_BQ = {"bq": 1.0, "kbq": 1e3, "mbq": 1e6, "gbq": 1e9, "uci": 3.7e4, "\u00b5ci": 3.7e4, "mci": 3.7e7}
_ECAT_VOLUMES, _ECAT_HEAD_FIRST_SUPINE = (6, 7), 3
_ECAT_ATTENUATION, _ECAT_DECAY = 2 | 4, 512  # bits of the corrections applied; the first is measured or calculated
_ECAT_ASSUMED = (
    "The orientation is taken as head first and supine, which the file does not state. Check left and right."
)


def read_nibabel(path: Path, *_: object) -> StoredImage:
    file: Any = nibabel.load(path, mmap=False, keep_file_open=True)  # or each frame is unzipped from the start
    time_first = isinstance(file, nibabel.Minc1Image) and file.ndim == 4
    shape = tuple(map(int, (*(np.roll(file.shape, -1) if time_first else file.shape), 1, 1, 1)))
    check_size(path, shape[:4] if 0 in shape else shape[:3])
    if file.get_data_dtype().kind not in "iuf" or max(shape[4:]) > 1:
        raise PetganError(f"{path}: holds colours or vectors, not one number a voxel. Export the image's values.")
    affine, oriented, described = LPS_RAS @ file.affine, True, ""
    if isinstance(header := file.header, nibabel.AnalyzeHeader):
        affine[:3] *= _MM_PER_UNIT.get(int(header.get("xyzt_units", 0)) % 8, 1.0)
        oriented = bool(header.get("sform_code", 0) or header.get("qform_code", 0))
        text = header["descrip"].item().decode("ascii", "replace")
        described = text.partition("; ")[2] if text.startswith("petgan") else ""

    def load(frame: int) -> Array:
        chosen = frame if time_first else np.s_[:, :, :, frame]
        values = file.dataobj[chosen] if shape[3] > 1 else np.asarray(file.dataobj)
        return np.ascontiguousarray(values.reshape(shape[:3]).T, np.float32)

    files = tuple(Path(part.filename) for part in file.file_map.values())
    stored = StoredImage(load, shape[3], affine, known_units(described), ImageFacts(oriented=oriented), files)
    return _with_sidecar(stored, (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix(".json"))


def _with_sidecar(stored: StoredImage, path: Path) -> StoredImage:
    try:
        keys = dict(json.loads(read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise PetganError(f"{path}: this sidecar is not valid JSON ({error}). Mend or remove it.") from error

    def text(name: str) -> str:
        return str(value).strip() if isinstance(value := keys.get(name), str | int) and value != "n/a" else ""

    starts_s = per_frame(keys.get("FrameTimesStart"), stored.frames)
    durations_s = per_frame(keys.get("FrameDuration"), stored.frames, above=0)
    isotope, corrected = find_isotope(text("TracerRadionuclide")), keys.get("ImageDecayCorrected")
    half_life_s = finite(keys.get("RadionuclideHalfLife")) or (isotope.half_life_s if isotope else None)
    corrected_s = finite(keys.get("ImageDecayCorrectionTime")) if corrected is True else None
    injected_s = finite(keys.get("InjectionStart"))
    dose_bq = (finite(keys.get("InjectedRadioactivity")) or 0) * _BQ.get(text("InjectedRadioactivityUnits").lower(), 0)
    dosing = Dosing(
        weight_kg=finite(keys.get("BodyWeight", keys.get("PatientWeight"))),
        height_m=finite(keys.get("PatientSize")),
        sex=text("PatientSex"),
        dose_bq=dose_bq,
        half_life_s=half_life_s,
        attenuation_corrected=text("AttenuationCorrection").lower() != "none",
    )
    facts = replace(
        stored.facts,
        subject=text("Subject") or None,
        method=text("Method") or None,
        scanner=text("ManufacturersModelName") or None,
        reconstruction=text("ReconMethodName") or text("ReconstructionMethod") or None,
        reference_time=None if corrected_s is None else _clock(text("TimeZero"), text("TimeZone"), corrected_s),
        decay_corrected=corrected if isinstance(corrected, bool) else None,
        half_life_s=half_life_s,
    )
    units, files = known_units(text("Units") or stored.units), (*stored.files, path)
    stored = replace(stored, units=units, facts=facts, files=files, starts_s=starts_s, durations_s=durations_s)
    return _dosed(stored, dosing, injected_s, corrected_s)


def _dosed(stored: StoredImage, dosing: Dosing, injected_s: float | None, corrected_s: float | None) -> StoredImage:
    """With each frame's delay. The injection, and the moment to which decay is corrected, count from time zero."""
    starts_s, durations_s = stored.starts_s, stored.durations_s

    def of_frame(frame: int) -> list[Dosing]:
        held_s = corrected_s
        if stored.facts.decay_corrected is False and starts_s and durations_s and dosing.half_life_s:
            held_s = starts_s[frame] + mean_decay_s(durations_s[frame], dosing.half_life_s)
        delay_s = None if held_s is None or injected_s is None else held_s - injected_s
        return [replace(dosing, delay_s=delay_s, scan_left_s=max(sum(durations_s or ()), dosing.scan_left_s))]

    return replace(stored, dosing=of_frame)


def _clock(time_zero: str, zone: str, later_s: float) -> time | None:
    """BIDS records no date."""
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(f"2000-01-01 {time_zero}{zone}") + timedelta(seconds=later_s)
        return moment.timetz() if moment.tzinfo == UTC else moment.time()
    return None


def read_ecat(path: Path, *_: object) -> StoredImage:
    from nibabel import ecat

    with nibabel.openers.ImageOpener(str(path)) as stream:
        main = ecat.EcatHeader.from_fileobj(stream)
        directory = ecat.read_mlist(stream, main.endianness)
        if main["file_type"] not in _ECAT_VOLUMES or len(set(directory[:, 0] >> 12 & 15)) > 1:  # the bed's number
            raise PetganError(f"{path}: is not an ECAT 7 volume of one bed position. Export a reconstructed volume.")
        directory = directory[[row for _, (row, _) in sorted(ecat.get_frame_order(directory.copy()).items())]]
        frames = ecat.read_subheaders(stream, directory, main.endianness)
    shape = tuple(int(frames[0][f"{axis}_dimension"]) for axis in "zyx")
    check_size(path, shape[::-1])
    affine = scanner_affine(shape, 10 * frames[0]["x_pixel_size"], 10 * frames[0]["z_pixel_size"], ScanInfo())

    def load(frame: int) -> Array:
        with nibabel.openers.ImageOpener(str(path)) as stream:
            raw = ecat.EcatSubHeader(main, directory[frame:][:1], stream).raw_data_from_fileobj(0, "neurological")
        raw = np.flip(raw.astype(np.int16) if raw.dtype.itemsize == 2 else raw).T  # nibabel flips, and drops the sign
        return np.asarray(raw * (frames[frame]["scale_factor"] * (main["ecat_calibration_factor"] or 1)), np.float32)

    applied, half_life_s = frames[0]["corrections_applied"], finite(main["isotope_halflife"])
    corrected, scanned, injected = (
        bool(applied & _ECAT_DECAY),
        int(main["scan_start_time"]),
        int(main["dose_start_time"]),
    )
    dosing = Dosing(
        weight_kg=finite(main["patient_weight"]),
        dose_bq=finite(main["dosage"]),
        half_life_s=half_life_s,
        attenuation_corrected=bool(applied & _ECAT_ATTENUATION) or applied in (0, _ECAT_DECAY),  # converters omit it
    )
    subject, units = (
        main[key].item().partition(b"\0")[0].decode("latin-1").strip() for key in ("patient_id", "data_units")
    )
    notes = () if main["patient_orientation"] == _ECAT_HEAD_FIRST_SUPINE else (_ECAT_ASSUMED,)
    facts = ImageFacts(subject or None, decay_corrected=corrected, half_life_s=half_life_s or None, notes=notes)
    starts_s, durations_s = ([f[key] / 1000 for f in frames] for key in ("frame_start_time", "frame_duration"))
    times = per_frame(starts_s, len(frames)), per_frame(durations_s, len(frames), above=0)
    stored = StoredImage(load, len(frames), affine, known_units(units), facts, (path,), *times)
    return _dosed(stored, dosing, injected - scanned if injected and applied else None, 0 if corrected else None)
