"""Finding the slices of one DICOM series among files in any order, and reading their attributes and values."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.pixels import get_decoder, pixel_array
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from petgan.core.errors import PetganError
from petgan.core.geometry import Coordinates
from petgan.io.images.stored import decoding, finite, is_dicom

MAX_FILES = 100_000
_GATE_KEYS = (
    "TriggerTime",
    "NominalCardiacTriggerDelayTime",
    "NominalRespiratoryTriggerDelayTime",
    "NominalPercentageOfCardiacPhase",
    "NominalPercentageOfRespiratoryPhase",
)


@dataclass(frozen=True, eq=False)
class Slice:
    file: Path
    header: Dataset
    index: int  # within a multi-frame file

    @cached_property
    def _sources(self) -> list[Dataset]:
        """Enhanced and legacy-converted files keep attributes in functional groups."""
        found = []
        for name, at in (("PerFrameFunctionalGroupsSequence", self.index), ("SharedFunctionalGroupsSequence", 0)):
            if groups := self.header.get(name):
                macros = (macro for macro in groups[at] if macro.VR == "SQ" and not macro.is_private)
                found += [groups[at], *(macro.value[0] for macro in macros if macro.value)]
        return [*found, self.header]

    def get(self, key: str | int) -> Any:
        tag = Tag(key)
        value = next((source[tag].value for source in self._sources if tag in source), None)
        return value.decode("ascii", "ignore").strip("\0 ") if isinstance(value, bytes) else value  # a private tag

    def text(self, key: str | int) -> str:
        return "" if (value := self.get(key)) is None else " ".join(str(value).split())

    def number(self, key: str | int) -> float | None:
        return finite(self.get(key))

    def vector(self, keyword: str, length: int) -> Coordinates:
        value = np.array(self.get(keyword) or (), np.float64)
        if value.shape != (length,) or not np.isfinite(value).all():
            raise PetganError(f"{self.file}: has no valid {keyword}. Export the reconstructed slices, not a screen.")
        return value

    @cached_property
    def time_key(self) -> tuple[Any, ...]:
        """Orders the slices that share a position. A gate's reference time says nothing about its phase."""
        kind = self.text("SeriesType")
        gates = () if "DYNAMIC" in kind else (*_GATE_KEYS, *["ImageIndex"] * ("GATED" in kind))
        numbers = (self.number(key) or 0 for key in ("TemporalPositionIndex", *gates, "FrameReferenceTime"))
        return (*numbers, *map(self.text, ("FrameAcquisitionDateTime", "AcquisitionDate", "AcquisitionTime")))

    def stored(self) -> Any:
        if get_decoder(self.header.file_meta.TransferSyntaxUID).is_available:
            return pixel_array(self.header, index=self.index)
        import SimpleITK  # decodes the lossless JPEG that archives favour, but also applies the slope

        if "PerFrameFunctionalGroupsSequence" in self.header:
            raise PetganError(f"{self.file}: a multi-frame file in this compression cannot be read. Export it plain.")
        values = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(self.file), imageIO="GDCMImageIO"))[self.index]
        return (values - (self.number("RescaleIntercept") or 0)) / (self.number("RescaleSlope") or 1)


def find_series(path: Path, series: str | None, modality: str) -> list[Slice]:
    """The series in a folder, or the one to which a file belongs. Among several, a lone one of `modality` is taken."""
    return _choose(path, all_series(path), series, modality)


def _files(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(found) > MAX_FILES:
            raise PetganError(f"{folder}: holds more than {MAX_FILES:,} files. Give the folder of one series.")
    return sorted(found)


def _slices(file: Path) -> list[Slice]:
    if not file.is_file() or not is_dicom(file):
        return []
    with decoding(file):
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
        return [Slice(file, header, n) for n in range(int(header.get("NumberOfFrames") or 1))]


def all_series(path: Path) -> list[list[Slice]]:
    """Slices by series, with second copies of a file left out."""
    own = _slices(path)
    files = _files(path) if path.is_dir() else sorted(path.parent.iterdir()) if len(own) == 1 else [path]
    found: dict[str, dict[object, Slice]] = defaultdict(dict)
    for item in (item for file in files for item in (own if file == path else _slices(file))):
        with decoding(item.file):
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


def _choose(path: Path, candidates: list[list[Slice]], series: str | None, modality: str) -> list[Slice]:
    def names(slices: list[Slice]) -> list[str]:
        return [slices[0].text(name) for name in ("SeriesNumber", "SeriesDescription", "SeriesInstanceUID")]

    def line(slices: list[Slice]) -> str:
        number, description, _ = names(slices)
        kind = slices[0].text("Modality")
        return f"  {number or '-'}: {kind} '{description}', {len(slices)} slices, such as {slices[0].file}"

    if len(candidates) == 1:
        return candidates[0]
    with decoding(path):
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
        f"or its number or description as `series`:\n{listing}"
    )
