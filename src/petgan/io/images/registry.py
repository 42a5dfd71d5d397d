"""Reading an image in any format, with the subject and method that label it in tables."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.geometry import Array
from petgan.core.image import Image, ImageSeries, ascending
from petgan.io.images.stored import ImageFacts, StoredImage
from petgan.io.interfile import header_beside

ALL_FRAMES = "mean"
UNKNOWN_METHOD = "unknown"
_RESULT = "image.nii.gz"
_COHORT_TABLE = "cohort.csv"
_SUFFIX = re.compile(r"\.(nii|nii\.gz|img|img\.gz|v\.hdr|hdr|mhdr|hv|h33|v|i33|mha|mhd|nrrd|nhdr|dcm|ima)$", re.I)
_METHOD = re.compile(r"(?<![a-z])(osem[-_+ ]?psf|osem|mlem|bsrem|fbp|gan|truth)(?![a-z])", re.I)
_GENERIC = {"image", "dicom", "pet"}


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
) -> LabelledImage:
    """Read NIfTI, Interfile, MetaImage, NRRD, a DICOM folder (or one file of a series) or a petgan output folder.

    An image with several frames is refused unless `frame` is a number from 1, or "mean" for the mean over time.
    In a folder of several DICOM series, `series` picks by number, description or UID, or else a lone one of `modality`
    is taken. `suv` converts to body-weight SUV, or refuses with the reason. CT comes in units of "HU".
    Voxels that hold no finite number become `missing`.
    """
    path = Path(path)
    stored = _open(path, series, modality)
    affine, facts = stored.affine_lps, stored.facts
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < 1e-9:
        raise PetganError(f"{path}: its voxel size or orientation is zero or not a number. Export the image again.")
    if suv and facts.suv_factor is None:
        raise PetganError(f"{path}: SUV cannot be computed: {facts.suv_obstacle}. Measure it in its own units.")
    values, notes = _volume(path, stored, frame)
    if not (valid := np.isfinite(values)).all():
        fate = "left out" if np.isnan(missing) else f"read as {missing:g}"
        notes.append(f"{values.size - valid.sum():,} voxels that hold no finite number were {fate}.")
        values = np.where(valid, values, np.float32(missing))
    image = (
        Image(values * np.float32(facts.suv_factor or 1), affine, "SUV") if suv else Image(values, affine, stored.units)
    )
    facts = replace(facts, notes=(*facts.notes, *notes))
    return LabelledImage(ascending(image), *_names(path, facts), facts, stored.files)


def read_series(path: Path | str, *, series: str | None = None, suv: bool = False, missing: float = 0.0) -> ImageSeries:
    """Every frame with its start and duration; see `read_labelled`."""
    stored = _open(Path(path), series, "PT")
    times = (tuple(given) if given else None for given in (stored.starts_s, stored.durations_s))
    return ImageSeries(
        lambda n: read_labelled(path, frame=n + 1, series=series, suv=suv, missing=missing).image, stored.frames, *times
    )


def read_names(path: Path, series: str | None = None) -> tuple[str, str]:
    """The subject and method that `read_labelled` gives, from the headers alone."""
    return _names(path, _open(path, series, "PT").facts)


def expand_cohorts(paths: Iterable[Path]) -> list[Path]:
    """The paths, with each folder of petgan output folders replaced by those."""
    found: list[Path] = []
    given = list(map(Path, paths))
    for path in given:
        if path.name != _COHORT_TABLE or len(given) == 1:  # which OUT/* lists beside the results
            found += [path] if (path / _RESULT).is_file() else _results_in(path) or [path]
    return found


def image_name(path: Path) -> str:
    """The name by which a user knows an image: the file's, or the folder's where the file's says nothing."""
    parts = [_SUFFIX.sub("", part) for part in path.absolute().parts[:0:-1] if part != ".."]
    return next((part for part in parts if part and part.lower() not in _GENERIC), path.name)


def _results_in(folder: Path) -> list[Path]:
    """A cohort's results lie in SUBJECT or SUBJECT/METHOD. Hidden folders are the remains of killed runs."""
    found = (file.parent for depth in ("*", "*/*") for file in folder.glob(f"{depth}/{_RESULT}"))
    return sorted(result for result in found if not any(p.startswith(".") for p in result.relative_to(folder).parts))


def _open(path: Path, series: str | None, modality: str) -> StoredImage:
    """Each reader is imported only when it is needed: their libraries take longer to load than an image."""
    if not path.exists():
        raise PetganError(f"{path}: no such file or folder. Check the name.")
    if (path / _RESULT).is_file():
        path /= _RESULT
    name = path.name.lower()
    if path.is_file():
        if name.endswith((".mha", ".mhd", ".nrrd", ".nhdr")):
            from petgan.io.images.nifti import read_itk

            return read_itk(path)
        header = None if name.endswith((".nii", ".nii.gz", ".dcm", ".ima")) else header_beside(path)
        if name.endswith((".nii", ".nii.gz", ".img.gz")) or (header and _is_analyze(header)):
            from petgan.io.images.nifti import read_nifti

            return read_nifti(path, path.with_name(_SUFFIX.sub("", path.name) + ".json"))
        if header:
            from petgan.io.images.interfile import read_interfile

            return read_interfile(header)
    elif results := _results_in(path):
        raise PetganError(f"{path}: is a folder of {len(results)} result(s). Give one of them, such as {results[0]}.")
    from petgan.io.images.dicom import is_dicom, read_dicom

    if not path.is_dir() and not (path.is_file() and is_dicom(path)):
        raise PetganError(f"{path}: is not an image. Give NIfTI, Interfile, a DICOM folder or a petgan output folder.")
    return read_dicom(path, series, modality)


def _is_analyze(header: Path) -> bool:
    """`.hdr` is also the binary header of Analyze and two-file NIfTI, which starts with its own length."""
    with header.open("rb") as file:
        start = file.read(4)
    return bool({int.from_bytes(start, "little"), int.from_bytes(start, "big")} & {348, 540})


def _volume(path: Path, stored: StoredImage, frame: int | str | None) -> tuple[Array, list[str]]:
    count, choice = stored.frames, str(frame).strip().lower()
    if count == 1:
        return stored.load(0), []
    if choice == ALL_FRAMES:
        weights = np.array(stored.durations_s or [1] * count, np.float32)
        values = np.zeros((), np.float32)
        for index, weight in enumerate(weights / weights.sum()):
            values = values + weight * stored.load(index)
        weighting = "weighted by duration" if stored.durations_s else "weighted equally: their durations are unknown"
        return np.asarray(values), [f"The mean of {count} frames, {weighting}."]
    if not (choice.isdecimal() and 1 <= int(choice) <= count):
        raise PetganError(
            f"{path}: holds {count} frames, where one volume is needed. "
            f"Choose with --frame: a number from 1 to {count}, or '{ALL_FRAMES}'."
        )
    return stored.load(int(choice) - 1), [f"Frame {choice} of {count}."]


def _names(path: Path, facts: ImageFacts) -> tuple[str, str]:
    subject, method = _names_in(path)
    return facts.subject or subject, facts.method or method


def _names_in(path: Path) -> tuple[str, str]:
    """Subject and method from names: `sub-01_rec-osem_pet`, `s01_osem`, `s01/osem` or `osem/s01`."""
    name = image_name(path)
    if bids := re.match(r"sub-[^_]+(_ses-[^_]+)?", name):
        named = re.search(r"_rec-([^_]+)", name)
        if named:
            return bids[0], named[1]
    folder = next(
        (image_name(p.parent) for p in (path.absolute(), *path.absolute().parents) if _SUFFIX.sub("", p.name) == name),
        "",
    )
    if found := _METHOD.search(name):
        subject = name[: found.start()].strip("-_. ")
        if subject:  # what follows the method's name is its settings
            return subject, _spelling(name[found.start() :])
        rest = name[found.end() :].strip("-_. ")
        if rest and not re.match(r"\d+(i|it|x|mm)|tof|psf", rest, re.I):
            return rest, _spelling(found[0])
        return folder or name, _spelling(name)
    return bids[0] if bids else name, _spelling(folder) if _METHOD.match(folder) else UNKNOWN_METHOD


def _spelling(method: str) -> str:
    return re.sub(r"^osem[-_+ ]?psf", "osem-psf", method.lower())
