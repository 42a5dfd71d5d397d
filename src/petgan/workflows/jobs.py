"""Planning a run: which scans there are, what each is called, where its results go, and which exist already."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from petgan import __version__
from petgan.core.errors import PetganError
from petgan.core.naming import distinct_subjects, folder_name
from petgan.corrections.scan import identify
from petgan.io.manifest import SUFFIXES, read_manifest
from petgan.networks.sources import shipped_weights
from petgan.workflows.reconstruct_options import ReconstructOptions
from petgan.workflows.record import read_record

_FILE_COLUMNS = ("norm", "acf", "mu_map", "background", "randoms", "scatter", "e7_folder")
_NUMBER_COLUMNS = ("calibration", "keep", "psf_fwhm")
_COLUMNS = ("subject", "like", "frames", "patient_position", *_FILE_COLUMNS, *_NUMBER_COLUMNS)
_Options = TypeVar("_Options")


@dataclass(frozen=True)
class Task:
    """One scan by one method."""

    options: ReconstructOptions
    folder: Path
    stamp: str  # a hash of the inputs' sizes and times, the options and petgan's version

    def earlier_result(self) -> dict[str, Any] | None:
        """The sidecar of this very task, if a run has written it."""
        try:
            sidecar = json.loads((self.folder / "image.json").read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return None
        return sidecar if isinstance(sidecar, dict) and sidecar.get("Stamp") == self.stamp else None

    @property
    def has_images(self) -> bool:
        return all((self.folder / name).exists() for name in ("image.nii.gz", "dicom", "preview.png"))


@dataclass(frozen=True)
class Job:
    """The tasks that share one reading of a scan."""

    source: Path
    tasks: tuple[Task, ...]


@dataclass(frozen=True)
class _Entry:
    source: Path
    name: str
    files: tuple[Path, ...]  # the header first
    options: ReconstructOptions


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def plan(sources: Sequence[Path], out: Path, options: ReconstructOptions, methods: Sequence[str] = ()) -> list[Job]:
    """Results go to `out`, under the subject if there are several scans, and under the method if there are several."""
    variants = list(dict.fromkeys(replace(options, method=m).method for m in methods)) or [options.method]  # type: ignore[arg-type]
    if options.label and len(variants) > 1:
        raise PetganError("--label: names one method, but there are several. Run them one by one.")
    entries = _entries(sources, options)
    for flag, value in (("--subject", options.subject), ("--like", options.like)):
        if value and len(entries) > 1:
            raise PetganError(f"{flag}: would file several scans as one patient. Use a manifest's {flag[2:]} column.")
    by_subject, by_method = _levels(out, len(entries) > 1 or any(map(is_manifest, sources)), len(variants) > 1)
    subjects = distinct_subjects(*zip(*((e.source, e.name, e.options.subject) for e in entries), strict=True))
    jobs = []
    for entry, subject in zip(entries, subjects, strict=True):
        home = out / folder_name(subject) if by_subject else out
        owns = (replace(entry.options, method=method, subject=subject) for method in variants)
        tasks = (
            Task(o, home / folder_name(o.method_name) if by_method else home, _stamp(entry.files, o)) for o in owns
        )
        jobs.append(Job(entry.source, tuple(tasks)))
    return jobs


def anchored(options: _Options) -> _Options:
    """Options, or a job, with absolute paths, for a worker that has another working folder."""
    changes: dict[str, Any] = {}
    for name, value in vars(options).items():
        if isinstance(value, Path):
            changes[name] = value.absolute()
        elif name == "weights" and value and value not in shipped_weights() and os.path.exists(value):  # noqa: PTH110
            changes[name] = str(Path(value).absolute())
        elif name == "tasks":
            changes[name] = tuple(map(anchored, value))
        elif name in ("options", "load"):
            changes[name] = anchored(value)
    return replace(options, **changes)  # type: ignore[type-var]


def _levels(out: Path, by_subject: bool, by_method: bool) -> tuple[bool, bool]:
    """Whether subjects and methods get subfolders. A cohort keeps its levels, as a result would hide those under it."""
    rows = [row for row in read_record(out) if (out / row["folder"]).is_dir()]
    if rows:
        has_methods = all(Path(row["folder"]).name == folder_name(row["method"]) for row in rows)
        has_subjects = len(Path(rows[0]["folder"]).parts) > has_methods
    elif (out / "image.json").exists():
        has_subjects = has_methods = False
    else:
        return by_subject, by_method
    for asked, present, what in ((by_subject, has_subjects, "scan"), (by_method, has_methods, "method")):
        if asked and not present:
            raise PetganError(f"{out}: holds results of one {what}, with no subfolder for others. Give another -o.")
    return has_subjects, has_methods


def _entries(sources: Sequence[Path], options: ReconstructOptions) -> list[_Entry]:
    """Each scan once, though a wildcard may have named both its header and its data."""
    entries: dict[object, _Entry] = {}
    for source in sources:
        for path, own in _rows(source, options) if is_manifest(source) else [(source, options)]:
            try:
                found = identify(path)
                entry = _Entry(path, found.name, found.files, own)
            except (PetganError, OSError):  # reading it will say why, without stopping the other scans
                entry = _Entry(path, path.name.partition(".")[0] or "scan", (path,), own)
            entries.setdefault((entry.files[0].resolve(), own), entry)
    if not entries:
        raise PetganError("There is no scan to reconstruct. Name a sinogram or a manifest.")
    return list(entries.values())


def _rows(manifest: Path, options: ReconstructOptions) -> Iterable[tuple[Path, ReconstructOptions]]:
    for line, row in read_manifest(manifest, _COLUMNS):
        paths = {
            name: manifest.parent / Path(row[name].replace("\\", "/")).expanduser()
            for name in ("input", "like", *_FILE_COLUMNS)
            if name in row
        }
        try:
            numbers = {name: _number(name, row[name]) for name in _NUMBER_COLUMNS if name in row}
            cells: dict[str, Any] = row | paths | numbers
            source = cells.pop("input")
            if "psf_fwhm" in cells:
                cells["psf_fwhm_mm"] = cells.pop("psf_fwhm")
            own = {name: cells.pop(name) for name in ("subject", "like", "psf_fwhm_mm") if name in cells}
            yield source, replace(options, **own, load=replace(options.load, **cells))
        except PetganError as error:
            raise PetganError(f"{manifest}, line {line}: {error}") from error


def _number(column: str, text: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise PetganError(f"in the {column} '{text}', the comma could mark decimals or thousands. Use a point or none.")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise PetganError(f"the {column} '{text}' is not a number. Write one such as 4.5, without a unit.") from None


def _stamp(files: Iterable[Path], options: ReconstructOptions) -> str:
    facts = []
    for path in (*files, *options.input_files):
        try:
            found = sorted(path.iterdir()) if path.is_dir() else [path]
            facts += [(file.name, (status := file.stat()).st_size, status.st_mtime_ns) for file in found]
        except OSError:
            continue
    asked = anchored(replace(options, device="auto"))
    return hashlib.sha256(ascii((__version__, facts, asked)).encode()).hexdigest()[:32]
