"""Reading a DICOM series: classic or enhanced, static or dynamic, in any file order."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.pixels import get_decoder, pixel_array
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pydicom.valuerep import DA, DT, TM

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates
from petgan.io.images.stored import ImageFacts, StoredImage, body_weight_suv, check_size, finite, known_units

MAX_FILES = 100_000
_SAME_PLACE_MM = 0.02
_PHILIPS_SUV_FACTOR = 0x70531000


@dataclass(frozen=True, eq=False)
class _Slice:
    file: Path
    header: Dataset
    index: int  # within a multi-frame file

    def get(self, keyword: str, macro: str) -> Any:
        """An attribute, which an enhanced file keeps in a functional group."""
        for groups, at in (("PerFrameFunctionalGroupsSequence", self.index), ("SharedFunctionalGroupsSequence", 0)):
            if (items := self.header.get(groups)) and (item := items[at].get(macro)) and keyword in item[0]:
                return item[0].get(keyword)
        return self.header.get(keyword)

    def vector(self, keyword: str, macro: str, length: int) -> Coordinates:
        value = np.array(self.get(keyword, macro) or (), np.float64)
        if value.shape != (length,) or not np.isfinite(value).all():
            raise PetganError(f"{self.file}: has no valid {keyword}. Export the reconstructed slices, not a screen.")
        return value

    @property
    def time_key(self) -> tuple[float, float, float, str]:
        """Orders the slices that share a position. Empty for all of them if they are not frames of a series."""
        return (
            finite(self.get("TemporalPositionIndex", "FrameContentSequence")) or 0,
            finite(self.header.get("FrameReferenceTime")) or 0,
            finite(self.header.get("TriggerTime")) or 0,
            f"{self.header.get('AcquisitionDate')}{self.header.get('AcquisitionTime')}",
        )


def read_dicom(path: Path, series: str | None, modality: str) -> StoredImage:
    """The series in a folder, or the one to which a file belongs. Among several, a lone one of `modality` is taken."""
    slices = _choose(path, _gather(path), series, modality)
    with _decoding(path):
        frames, affine = _stack(path, slices)
        header = frames[0][0].header
        check_size(path, (header.Columns, header.Rows, len(frames[0])))
        durations = [_duration_s(frame[0]) for frame in frames]
        units = _units(frames[0][0])
        facts = _facts(frames[0], units)
    files = tuple(dict.fromkeys(item.file for item in slices))
    return StoredImage(
        lambda n: _load(frames[n]), len(frames), affine, units, facts, files, durations if all(durations) else None
    )


def is_dicom(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(132)
    return start[128:] == b"DICM" or start[:2] == b"\x08\x00"  # old archives leave out the preamble


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    """Scanners break minor rules all the time, and pydicom reports real damage with many kinds of exception."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (PetganError, MemoryError, PermissionError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:160]
        raise PetganError(f"{path}: this DICOM is damaged or incomplete ({cause}). Copy or export it again.") from error


def _files(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(found) > MAX_FILES:
            raise PetganError(f"{folder}: holds more than {MAX_FILES:,} files. Give the folder of one series.")
    return sorted(found)


def _slices(file: Path) -> list[_Slice]:
    if not file.is_file() or not is_dicom(file):
        return []
    with _decoding(file):
        header = pydicom.dcmread(file, defer_size="2 KB", force=True)
        if "TransferSyntaxUID" not in header.file_meta:
            implicit = header.original_encoding[0]
            header.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        kind = header.file_meta.get("MediaStorageSOPClassUID")
        if not any(name in header for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
            if kind and "Image Storage" in kind.name:
                raise ValueError("it ends before the pixels")
            return []
        if header.get("SamplesPerPixel", 1) != 1 or "LOCALIZER" in (header.get("ImageType") or ()):
            return []
        return [_Slice(file, header, n) for n in range(int(header.get("NumberOfFrames") or 1))]


def _gather(path: Path) -> list[list[_Slice]]:
    """Slices by series, with second copies of a file left out."""
    own = _slices(path)
    files = _files(path) if path.is_dir() else sorted(path.parent.iterdir()) if len(own) == 1 else [path]
    found: dict[str, dict[object, _Slice]] = defaultdict(dict)
    for item in (item for file in files for item in (own if file == path else _slices(file))):
        with _decoding(item.file):
            header = item.header
            # Some anonymisers give every file the same UID, so a copy must also agree in place and time.
            place = str(header.get("ImagePositionPatient")), item.time_key
            key = header.get("SOPInstanceUID") or item.file, item.index, place
            found[str(header.get("SeriesInstanceUID") or item.file.parent)].setdefault(key, item)
    if own:
        return [list(found[str(own[0].header.get("SeriesInstanceUID") or path.parent)].values())]
    if not found:
        raise PetganError(f"{path}: holds no DICOM slices. Give a DICOM folder, a NIfTI or an Interfile image.")
    return [list(items.values()) for items in found.values()]


def _choose(path: Path, candidates: list[list[_Slice]], series: str | None, modality: str) -> list[_Slice]:
    def names(slices: list[_Slice]) -> list[str]:
        return [_text(slices[0].header, name) for name in ("SeriesNumber", "SeriesDescription", "SeriesInstanceUID")]

    def line(slices: list[_Slice]) -> str:
        number, description, _ = names(slices)
        kind = _text(slices[0].header, "Modality")
        return f"  {number or '-'}: {kind} '{description}', {len(slices)} slices, such as {slices[0].file}"

    if len(candidates) == 1:
        return candidates[0]
    with _decoding(path):
        if series is None:
            matching = [slices for slices in candidates if slices[0].header.get("Modality") == modality]
        else:
            matching = [slices for slices in candidates if series.casefold() in map(str.casefold, names(slices))]
        if len(matching) == 1:
            return matching[0]
        listing = "\n".join(line(slices) for slices in candidates[:20])
    unclear = "" if series is None else f", of which {len(matching)} match '{series}'"
    raise PetganError(
        f"{path}: holds {len(candidates)} series{unclear}. Give one file of the series that you want, "
        f"or its number or description with --series:\n{listing}"
    )


def _stack(path: Path, slices: list[_Slice]) -> tuple[list[list[_Slice]], Coordinates]:
    """The slices of each frame in rising position, and their affine."""
    axes = np.array([item.vector("ImageOrientationPatient", "PlaneOrientationSequence", 6) for item in slices])
    spacing = np.array([item.vector("PixelSpacing", "PixelMeasuresSequence", 2) for item in slices])
    sizes = {(item.header.Rows, item.header.Columns) for item in slices}
    if len(sizes) > 1 or np.ptp(axes, axis=0).max() > 1e-3 or np.ptp(spacing, axis=0).max() > 1e-3:
        raise PetganError(f"{path}: the slices differ in size or orientation. Give a folder with one stack of slices.")
    normal = np.cross(axes[0, :3], axes[0, 3:])
    origins = np.array([item.vector("ImagePositionPatient", "PlanePositionSequence", 3) for item in slices])
    order = np.argsort(origins @ normal)
    places = np.split(order, np.flatnonzero(np.diff(origins[order] @ normal) > _SAME_PLACE_MM) + 1)
    corners = origins[[place[0] for place in places]]
    affine = np.eye(4)
    affine[:3, 0], affine[:3, 1] = axes[0, :3] * spacing[0, 1], axes[0, 3:] * spacing[0, 0]
    thickness = finite(slices[0].get("SliceThickness", "PixelMeasuresSequence")) or 1
    affine[:3, 2] = _step(path, corners, normal) if len(corners) > 1 else normal * thickness
    affine[:3, 3] = corners[0]
    return _frames(path, [[slices[n] for n in place] for place in places], corners @ normal), affine


def _step(path: Path, corners: Coordinates, normal: Coordinates) -> Coordinates:
    step: Coordinates = (corners[-1] - corners[0]) / (len(corners) - 1)
    if np.abs(corners - corners[0] - np.outer(range(len(corners)), step)).max() < 0.1 * abs(step @ normal):
        return step
    heights = corners @ normal
    gaps = np.diff(heights)
    widest, usual = int(gaps.argmax()), gaps.min()
    if gaps[widest] < 1.5 * usual:
        raise PetganError(f"{path}: the slices are not evenly spaced along a line. Export them at one spacing.")
    missing = int(np.round(gaps / usual - 1).sum())
    raise PetganError(
        f"{path}: {'1 slice is' if missing == 1 else f'{missing} slices are'} missing: they lie {usual:.3g} mm apart, "
        f"but there is none between {heights[widest]:.1f} and {heights[widest + 1]:.1f} mm. Copy the whole series."
    )


def _frames(path: Path, places: list[list[_Slice]], heights: Coordinates) -> list[list[_Slice]]:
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


def _load(frame: list[_Slice]) -> Array:
    values = np.empty((len(frame), frame[0].header.Rows, frame[0].header.Columns), np.float32)
    for plane, item in zip(values, frame, strict=True):
        with _decoding(item.file):
            plane[:] = _pixels(item)
    return values


def _pixels(item: _Slice) -> Any:
    if not get_decoder(item.header.file_meta.TransferSyntaxUID).is_available:
        import SimpleITK  # decodes the lossless JPEG that archives favour, and applies the slope itself

        reader = SimpleITK.ImageFileReader()
        reader.SetImageIO("GDCMImageIO")
        reader.SetFileName(str(item.file))
        if "PerFrameFunctionalGroupsSequence" in item.header:
            raise PetganError(f"{item.file}: a multi-frame file in this compression cannot be read. Export it plain.")
        return SimpleITK.GetArrayFromImage(reader.Execute())[0]
    slope, intercept = (
        item.get(f"Rescale{name}", "PixelValueTransformationSequence") for name in ("Slope", "Intercept")
    )
    stored = pixel_array(item.header, index=item.index)
    return stored * (1.0 if slope is None else float(slope)) + float(intercept or 0)


def _text(header: Dataset, keyword: str) -> str:
    value = header.get(keyword)
    return "" if value is None else " ".join(str(value).split())


def _duration_s(item: _Slice) -> float:
    milliseconds = item.header.get("ActualFrameDuration") or item.get(
        "FrameAcquisitionDuration", "FrameContentSequence"
    )
    return (finite(milliseconds) or 0) / 1000


def _units(item: _Slice) -> str:
    if item.header.get("Modality") == "CT":
        return "HU"
    code = _text(item.header, "Units").upper()
    if mapping := item.get("MeasurementUnitsCodeSequence", "RealWorldValueMappingSequence"):
        code = code or _text(mapping[0], "CodeValue").upper()
    if code == "GML" and (kind := _text(item.header, "SUVType")) not in ("", "BW"):
        return f"SUV ({kind})"
    return known_units(code)


def _moment(date: Any, time: Any) -> datetime | None:
    try:
        return datetime.combine(DA(str(date)), TM(str(time).replace(":", "")))
    except (TypeError, ValueError):
        return None


def _stamp(value: Any) -> datetime | None:
    """A DICOM date and time on the scanner's own clock."""
    text = str(value or "")
    try:
        return datetime.combine((stamp := DT(text)).date(), stamp.time()) if len(text) >= 12 else None
    except ValueError:
        return None


def _injection(drug: Dataset, start: datetime | None) -> datetime | None:
    if stamp := _stamp(drug.get("RadiopharmaceuticalStartDateTime")):
        return stamp
    if start is None or not (moment := _moment(f"{start:%Y%m%d}", drug.get("RadiopharmaceuticalStartTime"))):
        return None
    return moment - timedelta(days=1) if moment - start > timedelta(hours=12) else moment  # before midnight


def _facts(frame: list[_Slice], units: str) -> ImageFacts:
    header = frame[0].header
    drug = (header.get("RadiopharmaceuticalInformationSequence") or [Dataset()])[0]
    # A later reconstruction can move Series Time past the scan; the first acquisition is then the true start.
    starts = [_moment(item.header.get("AcquisitionDate"), item.header.get("AcquisitionTime")) for item in frame]
    start = min(filter(None, [_moment(header.get("SeriesDate"), header.get("SeriesTime")), *starts]), default=None)
    injection = _injection(drug, start)
    reference = {"START": start, "ADMIN": injection}.get(_text(header, "DecayCorrection"))
    reference = reference or _stamp(header.get("DecayCorrectionDateTime"))
    half_life_s = finite(drug.get("RadionuclideHalfLife"))
    enhanced = "PerFrameFunctionalGroupsSequence" in header  # which gives the dose in MBq
    dose_bq = (finite(drug.get("RadionuclideTotalDose")) or 0) * (1e6 if enhanced else 1)
    delay_s = (reference - injection).total_seconds() if reference and injection else None
    suv = body_weight_suv(units, finite(header.get("PatientWeight")), dose_bq, half_life_s, delay_s)
    if units == "counts" and _PHILIPS_SUV_FACTOR in header and "philips" in _text(header, "Manufacturer").lower():
        suv = finite(header[_PHILIPS_SUV_FACTOR].value) or suv
    notes = []
    if "ATTN" not in (header.get("CorrectedImage") or "ATTN") or header.get("AttenuationCorrected") == "NO":
        suv = "it is not corrected for attenuation"
        notes.append("The header says that the image is not corrected for attenuation.")
    if len(frame) < (expected := finite(header.get("NumberOfSlices")) or 0):
        notes.append(f"The folder holds {len(frame)} adjacent slices of the series' {expected:.0f}.")

    def joined(*keywords: str) -> str | None:
        return " ".join(filter(None, (_text(header, keyword) for keyword in keywords))) or None

    return ImageFacts(
        subject=joined("PatientID"),
        method=joined("SeriesDescription") or joined("ReconstructionMethod"),
        scanner=joined("Manufacturer", "ManufacturerModelName"),
        reconstruction=joined("ReconstructionMethod", "ConvolutionKernel"),
        reference_time=reference,
        half_life_s=half_life_s,
        notes=tuple(notes),
    ).with_suv(suv)
