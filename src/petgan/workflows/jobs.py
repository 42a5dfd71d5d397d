"""Planning a run: which scans there are, what each is called, where its results go, and which exist already."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from petgan import __version__
from petgan.errors import PetganError
from petgan.io.manifest import SUFFIXES, read_manifest
from petgan.recon.settings import Method
from petgan.workflows.load import identify
from petgan.workflows.reconstruct_options import ReconstructOptions

RECORD = "cohort.csv"
_FILE_COLUMNS = ("norm", "acf", "mu_map", "background", "randoms", "scatter", "e7_folder")
_COLUMNS = ("subject", *_FILE_COLUMNS, "frames", "calibration", "psf_fwhm", "like")
_RESERVED = re.compile(rf"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|{re.escape(RECORD)}", re.IGNORECASE)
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
    several = len(entries) > 1 or any(map(is_manifest, sources))
    for flag, value in (("--subject", options.subject), ("--like", options.like)):
        if value and len(entries) > 1:
            raise PetganError(f"{flag}: would file several scans as one patient. Use a manifest's {flag[2:]} column.")
    jobs = []
    for entry, subject in zip(entries, _subjects(entries), strict=True):
        home = out / _folder_name(subject) if several else out
        tasks = []
        for method in variants:
            own = replace(entry.options, method=method, subject=subject)
            tasks.append(Task(own, home / own.method_name if len(variants) > 1 else home, _stamp(entry.files, own)))
        apart = [
            task for task in tasks if options.correct.motion and task.options.method == Method.FBP
        ]  # models no turn
        groups = ([task for task in tasks if task not in apart], apart)
        jobs += [Job(entry.source, tuple(group)) for group in groups if group]
    return jobs


def anchored(options: _Options) -> _Options:
    """Options, or a job, with absolute paths, for a worker that has another working folder."""
    changes: dict[str, Any] = {}
    for name, value in vars(options).items():
        if isinstance(value, Path):
            changes[name] = value.absolute()
        elif name == "weights" and value and os.path.isfile(value):  # noqa: PTH113
            changes[name] = str(Path(value).absolute())
        elif name == "tasks":
            changes[name] = tuple(map(anchored, value))
        elif name in ("options", "load"):
            changes[name] = anchored(value)
    return replace(options, **changes)  # type: ignore[type-var]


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
            numbers = {name: _number(name, row[name]) for name in ("calibration", "psf_fwhm") if name in row}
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


def _subjects(entries: Sequence[_Entry]) -> list[str]:
    """The subjects as given, else the files' names, with as many parent folders as tell them apart."""
    names = [entry.options.subject or entry.name for entry in entries]
    parents = [list(entry.source.absolute().parent.parts[1:]) for entry in entries]
    while True:
        counts = Counter(_folder_name(name).casefold() for name in names)
        clashes = [n for n, name in enumerate(names) if counts[_folder_name(name).casefold()] > 1]
        if not clashes:
            return names
        free = [n for n in clashes if parents[n] and not entries[n].options.subject]
        if not free:
            n = clashes[0]
            raise PetganError(
                f"{entries[n].source}: shares the subject '{entries[n].options.subject or entries[n].name}' with "
                "another scan. Give each its own in a manifest with the columns input,subject."
            )
        for n in free:
            names[n] = f"{parents[n].pop()}_{names[n]}"


def _folder_name(subject: str) -> str:
    """One path component that every system accepts."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", subject).strip(". ")
    name = name.encode(errors="replace")[:120].decode(errors="ignore")
    return f"_{name}" if not name or _RESERVED.fullmatch(name) else name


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
