"""Reading an image in any format, with the subject and method that label it in tables."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.image import Image, ImageSeries, ascending
from petgan.core.naming import RECORD, names_in
from petgan.io.cohort import IMAGE
from petgan.io.images.stored import ImageFacts, StoredImage, decoding, is_dicom, starts_with
from petgan.io.interfile import header_beside

ALL_FRAMES = "mean"


class Format(NamedTuple):
    name: str
    reader: str  # a function of (path, series, modality), imported on demand: its library loads slower than an image
    suffixes: tuple[str, ...]  # these settle the format
    claims: Callable[[Path], object] = lambda path: False  # for any other name, in the order of FORMATS


def _is_analyze(path: Path) -> bool:
    """`.hdr` is also the binary header of Analyze and two-file NIfTI, which starts with its own length."""
    starts = tuple(struct.pack(order, size) for size in (348, 540) for order in ("<i", ">i"))
    return bool((header := header_beside(path)) and starts_with(header, starts))


FORMATS = (
    Format("NIfTI", "nifti.read_nibabel", (".nii", ".nii.gz", ".img.gz"), _is_analyze),
    Format("MGZ", "nifti.read_nibabel", (".mgz", ".mgh")),
    Format("MINC", "nifti.read_nibabel", (".mnc", ".mnc.gz")),
    Format("ECAT 7", "nifti.read_ecat", (".v.gz",), lambda path: starts_with(path, b"MATRIX7")),
    Format("MetaImage", "itk.read_itk", (".mha", ".mhd")),
    Format("NRRD", "itk.read_itk", (".nrrd", ".nhdr")),
    Format("Interfile", "interfile.read_interfile", (".hv", ".h33"), header_beside),
    Format("DICOM", "dicom.read_dicom", (".dcm", ".ima"), is_dicom),
)


@dataclass(frozen=True, eq=False)
class LabelledImage:
    image: Image
    subject: str
    method: str
    facts: ImageFacts
    files: tuple[Path, ...]  # all that was read, so that no output replaces it


def read_image(
    path: Path | str,
    *,
    frame: int | str | None = None,
    series: str | None = None,
    suv: bool = False,
    modality: str = "PT",
) -> Image:
    """One volume, with axes that ascend in LPS; see `read_labelled`."""
    return read_labelled(path, frame=frame, series=series, suv=suv, modality=modality).image


def read_labelled(
    path: Path | str,
    *,
    frame: int | str | None = None,
    series: str | None = None,
    suv: bool = False,
    modality: str = "PT",
    missing: float = 0.0,
    gaps: bool = False,
) -> LabelledImage:
    """Read any of `FORMATS`, a DICOM folder (or one file of a series) or a petgan output folder.

    An image with several frames is refused unless `frame` is a number from 1, or "mean" for the mean over time.
    In a folder of several DICOM series, `series` picks by number, description or UID, or else a lone one of `modality`
    is taken. `suv` converts to body-weight SUV, or refuses with the reason. CT comes in units of "HU".
    Voxels that hold no finite number become `missing`, and with `gaps` so do a DICOM series' missing slices.
    """
    path, choice = Path(path), str(frame).strip().lower()
    stored, notes = open_image(path, series, modality, gaps), list[str]()
    frames = frames_of(path, stored, suv, missing, notes)
    count, durations_s = len(frames), frames.durations_s
    if count > 1 and choice == ALL_FRAMES:
        weighting = "weighted by duration" if durations_s else "weighted equally: their durations are unknown"
        notes.append(f"The mean of {count} frames, {weighting}.")
        image, duration_s = frames.mean(), sum(durations_s) if durations_s else None
    elif count == 1 or (choice.isdecimal() and 1 <= int(choice) <= count):
        index = int(choice) - 1 if count > 1 else 0
        notes += [f"Frame {choice} of {count}."] * (count > 1)
        image, duration_s = frames[index], durations_s[index] if durations_s else None
    else:
        raise PetganError(
            f"{path}: holds {count} frames, where one volume is needed. "
            f"Choose with `frame`: a number from 1 to {count}, or '{ALL_FRAMES}'."
        )
    facts = replace(stored.facts, duration_s=duration_s, notes=tuple(dict.fromkeys((*stored.facts.notes, *notes))))
    return LabelledImage(image, *_names(path, facts), facts, stored.files)


def read_series(path: Path | str, *, series: str | None = None, suv: bool = False, missing: float = 0.0) -> ImageSeries:
    """Every frame with its start and duration; see `read_labelled`."""
    return frames_of(Path(path), open_image(Path(path), series), suv, missing)


def read_names(path: Path, series: str | None = None) -> tuple[str, str]:
    """The subject and method that `read_labelled` gives, from the headers alone."""
    return _names(path, open_image(path, series, gaps=True).facts)


def is_image(path: Path) -> bool:
    """By its name, for commands that also take a sinogram."""
    suffixes = (*(suffix for known in FORMATS for suffix in known.suffixes), ".v", ".v.hdr", ".i", ".i.hdr", ".i33")
    return path.is_dir() or path.name.lower().endswith(suffixes) or (path.is_file() and _is_analyze(path))


def format_of(path: Path) -> Format | None:
    named = (known for known in FORMATS if path.name.lower().endswith(known.suffixes))
    claiming = (known for known in FORMATS if path.is_file() and known.claims(path))
    return FORMATS[-1] if path.is_dir() else next(chain(named, claiming), None)


def open_image(path: Path, series: str | None = None, modality: str = "PT", gaps: bool = False) -> StoredImage:
    if not path.exists():
        raise PetganError(f"{path}: no such file or folder. Check the name.")
    if (path / IMAGE).is_file():
        path /= IMAGE
    elif results := _results_in(path):
        raise PetganError(f"{path}: is a folder of {len(results)} result(s). Give one of them, such as {results[0]}.")
    if not (known := format_of(path)):
        names = ", ".join(known.name for known in FORMATS)
        raise PetganError(f"{path}: is not an image. Give {names} or a petgan output folder.")
    module, function = known.reader.split(".")
    read = getattr(import_module(f"{__package__}.{module}"), function)
    with decoding(path):
        stored: StoredImage = read(path, series, modality)
    if not np.isfinite(stored.affine_lps).all() or abs(np.linalg.det(stored.affine_lps)) < 1e-9:
        raise PetganError(f"{path}: its voxel size or orientation is zero or not a number. Export the image again.")
    if stored.gap:
        if not gaps:
            raise PetganError(f"{path}: {stored.gap} Copy the whole series.")
        stored = replace(stored, facts=replace(stored.facts, notes=(*stored.facts.notes, stored.gap)))
    if not stored.facts.oriented:
        note = "The file does not settle its orientation: left and right may be exchanged."
        return replace(stored, facts=replace(stored.facts, notes=(*stored.facts.notes, note)))
    return stored


def frames_of(
    path: Path, stored: StoredImage, suv: bool = False, missing: float = 0.0, notes: list[str] | None = None
) -> ImageSeries:
    """What is assumed or changed while a frame loads is added to `notes`."""
    said = [] if notes is None else notes

    def suv_factors(frame: int) -> list[float]:
        try:
            planes = stored.dosing(frame)
            said.extend(note for dosing in planes for note in dosing.notes)
            return [dosing.suv_factor(stored.units) for dosing in planes]
        except PetganError as reason:
            raise PetganError(f"{path}: SUV cannot be computed: {reason}. Measure it in its own units.") from None

    def load(frame: int) -> Image:
        with decoding(path):
            factors, values = suv_factors(frame) if suv else None, stored.load(frame)
        if factors:
            values = values * np.array(factors, np.float32)[:, None, None]
        if not (valid := np.isfinite(values)).all():
            fate = "left out" if np.isnan(missing) else f"read as {missing:g}"
            said.extend(
                [f"{values.size - valid.sum():,} voxels that hold no finite number were {fate}."] * (not stored.gap)
            )
            values = np.where(valid, values, np.float32(missing))
        return ascending(Image(values, stored.affine_lps, "SUV" if suv else stored.units))

    return ImageSeries(load, stored.frames, stored.starts_s, stored.durations_s)


def expand_cohorts(paths: Iterable[Path]) -> list[Path]:
    """The paths, with each folder of petgan output folders replaced by those."""
    found: list[Path] = []
    given = list(map(Path, paths))
    for path in given:
        if path.name != RECORD or len(given) == 1:  # which OUT/* lists beside the results
            found += [path] if (path / IMAGE).is_file() else _results_in(path) or [path]
    return found


def _results_in(folder: Path) -> list[Path]:
    """A cohort's results lie in SUBJECT or SUBJECT/METHOD. Hidden folders are the remains of killed runs."""
    found = (file.parent for depth in ("*", "*/*") for file in folder.glob(f"{depth}/{IMAGE}"))
    return sorted(result for result in found if not any(p.startswith(".") for p in result.relative_to(folder).parts))


def _names(path: Path, facts: ImageFacts) -> tuple[str, str]:
    subject, method = names_in(path)
    return facts.subject or subject, facts.method or method
