"""Reading NIfTI with its BIDS sidecar, and the other one-file research formats: Analyze, MetaImage and NRRD."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.io.images.stored import (
    UNKNOWN_UNITS,
    ImageFacts,
    StoredImage,
    body_weight_suv,
    check_size,
    finite,
    half_life_of,
    known_units,
)

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
_BQ = {"bq": 1.0, "kbq": 1e3, "mbq": 1e6, "gbq": 1e9, "mci": 3.7e7}


def read_nifti(path: Path, sidecar: Path) -> StoredImage:
    import nibabel

    with _decoding(path, nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError):
        file: Any = nibabel.load(path, mmap=False, keep_file_open=True)  # or each frame is unzipped from the start
    shape = (*file.shape, 1, 1, 1)
    check_size(path, shape[:4] if 0 in shape else shape[:3])
    if file.get_data_dtype().kind not in "iuf" or max(shape[4:]) > 1:
        raise PetganError(f"{path}: holds colours or vectors, not one number a voxel. Export the image's values.")
    affine = np.diag([-1.0, -1.0, 1.0, 1.0]) @ file.affine  # from RAS
    affine[:3] *= _MM_PER_UNIT.get(int(file.header.get("xyzt_units", 0)) % 8, 1.0)
    placed = file.header.get("sform_code", 0) or file.header.get("qform_code", 0)
    notes = () if placed else ("The file does not record its orientation: left and right may be exchanged.",)
    keys = _read_sidecar(sidecar)
    writer, _, described = file.header["descrip"].item().decode("ascii", "replace").partition("; ")
    units = known_units(_text(keys, "Units") or (described if writer.startswith("petgan") else ""))

    def load(frame: int) -> Array:
        with _decoding(path):
            values = file.dataobj[:, :, :, frame] if shape[3] > 1 else np.asarray(file.dataobj)
        return np.ascontiguousarray(values.reshape(shape[:3]).T, np.float32)

    durations = [finite(item) or 0 for item in np.atleast_1d(np.array(keys.get("FrameDuration"), object))]
    timed = len(durations) == shape[3] and min(durations) > 0
    starts = keys.get("FrameTimesStart") if timed else None
    facts = _facts(keys, units, notes)
    return StoredImage(load, shape[3], affine, units, facts, (path, sidecar), durations if timed else None, starts)


def read_itk(path: Path) -> StoredImage:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    with _decoding(path, RuntimeError):
        reader.ReadImageInformation()
    if reader.GetDimension() != 3 or reader.GetNumberOfComponents() != 1:
        raise PetganError(f"{path}: is not one 3D volume of numbers. Export one volume, or NIfTI.")
    check_size(path, reader.GetSize())
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = np.reshape(reader.GetDirection(), (3, 3)) * reader.GetSpacing(), reader.GetOrigin()

    def load(frame: int) -> Array:
        with _decoding(path, RuntimeError):
            return np.asarray(SimpleITK.GetArrayFromImage(reader.Execute()), np.float32)

    return StoredImage(load, 1, affine, UNKNOWN_UNITS, ImageFacts(), (path,))


@contextmanager
def _decoding(path: Path, *failures: type[Exception]) -> Iterator[None]:
    failures = (OSError, EOFError, ValueError, zlib.error, *failures)
    try:
        yield
    except PermissionError:
        raise
    except failures as error:
        raise PetganError(f"{path}: is cut short, damaged or not the format its name says. Copy it again.") from error


def _read_sidecar(path: Path) -> dict[str, Any]:
    try:
        keys = json.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    except ValueError as error:
        raise PetganError(f"{path}: this sidecar is not valid JSON in UTF-8 ({error}). Mend or remove it.") from error
    return keys if isinstance(keys, dict) else {}


def _text(keys: dict[str, Any], name: str) -> str:
    value = keys.get(name)
    return str(value).strip() if isinstance(value, str | int) and value != "n/a" else ""


def _clock(time_zero: str, later_s: float) -> time | None:
    """BIDS records no date."""
    try:
        return (datetime.strptime(time_zero, "%H:%M:%S") + timedelta(seconds=later_s)).time()
    except (ValueError, OverflowError):
        return None


def _facts(keys: dict[str, Any], units: str, notes: tuple[str, ...]) -> ImageFacts:
    half_life_s = finite(keys.get("RadionuclideHalfLife")) or half_life_of(_text(keys, "TracerRadionuclide"))
    corrected_s = finite(keys.get("ImageDecayCorrectionTime")) if keys.get("ImageDecayCorrected") is True else None
    injected_s = finite(keys.get("InjectionStart"))
    delay_s = None if corrected_s is None or injected_s is None else corrected_s - injected_s
    dose = finite(keys.get("InjectedRadioactivity")) or 0
    dose_bq = dose * _BQ.get(_text(keys, "InjectedRadioactivityUnits").lower(), 0)
    weight_kg = finite(keys.get("BodyWeight", keys.get("PatientWeight")))
    return ImageFacts(
        subject=_text(keys, "Subject") or None,
        method=_text(keys, "Method") or None,
        scanner=_text(keys, "ManufacturersModelName") or None,
        reconstruction=_text(keys, "ReconMethodName") or _text(keys, "ReconstructionMethod") or None,
        reference_time=None if corrected_s is None else _clock(_text(keys, "TimeZero"), corrected_s),
        half_life_s=half_life_s,
        notes=notes,
    ).with_suv(body_weight_suv(units, weight_kg, dose_bq, half_life_s, delay_s))
