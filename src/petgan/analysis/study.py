"""The images of a study, each with the subject and method that name its rows."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from petgan.analysis.options import SUBJECT_MARK, Reading
from petgan.core.errors import PetganError
from petgan.core.image import Image
from petgan.core.naming import RECORD, UNKNOWN_METHOD, as_word, distinguishing, image_name
from petgan.io.atomic import checksum, read_json
from petgan.io.cohort import IMAGE, SIDECAR, Outcome, Status, read_cohort
from petgan.io.images.registry import LabelledImage, expand_cohorts, read_labelled, read_names
from petgan.io.tables import Row

T = TypeVar("T")
Paths = Path | str | Sequence[Path | str]
_LEARNED = re.compile(r"(?<![a-z])(gan|deeppet|learned|deep learning|dl|pdl|dpr|aice|subtlepet)(?![a-z])", re.I)


@dataclass(frozen=True)
class Entry:
    path: Path
    subject: str
    method: str

    @property
    def key(self) -> tuple[str, str]:
        return self.subject.casefold(), self.method.casefold()

    def rows(self, results: Mapping[str, Mapping[str, float]]) -> list[Row]:
        """From values by region, then metric."""
        return [Row(self.subject, self.method, name, *item) for name, held in results.items() for item in held.items()]

    def own(self, path: Path) -> Path:
        """The path with this subject's name in place of `{subject}`."""
        return Path(str(path).replace(SUBJECT_MARK, self.subject))


@dataclass(frozen=True)
class Study:
    """No two entries share both names, since their rows could not be paired."""

    entries: list[Entry]
    warnings: list[str]
    reading: Reading
    files: list[Path] = field(default_factory=list)  # all that has been read, which no output may replace

    def read_aid(self, path: Path, modality: str = "PT") -> Image:
        """A template or an MRI, to which the study's frame, series and SUV do not apply."""
        scan = read_labelled(path, modality=modality)
        self.files.extend(scan.files)
        return scan.image

    def read(self, path: Path, missing: float = 0.0, gaps: bool = False, **changes: Any) -> LabelledImage:
        reading = replace(self.reading, **changes)
        scan = read_labelled(
            path, frame=reading.frame, series=reading.series, suv=reading.suv, missing=missing, gaps=gaps
        )
        self.files.extend(scan.files)
        return scan


def cnr_caveat(entry: Entry, scan: LabelledImage) -> list[str]:
    """What must stand beside the noise and CNR of an image that its names or its header call learned."""
    if not _LEARNED.search(f"{entry.method} {scan.method} {scan.facts.reconstruction}"):
        return []
    return [
        "This is a learned image. The network flattens a uniform background, so its noise and CNR overstate what can "
        "be detected. Judge it by contrast and by lesion detection."
    ]


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Put a file's name before any refusal."""
    try:
        yield
    except PetganError as error:
        raise PetganError(f"{culprit}: {error}") from error


def listed(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, Path | str) else list(map(Path, paths))


def one_each(name: str, given: Sequence[T], count: int) -> list[T]:
    if len(given) not in (1, count):
        raise PetganError(f"`{name}`: given {len(given)} times for {count} image(s). Give it once, or once for each.")
    return list(given) * (count // len(given))


def open_study(images: Paths, reading: Reading | None, phantom: bool = False) -> Study:
    """Name the images from their headers alone. Images of a `phantom` are taken to show one subject."""
    reading, (paths, warnings), entries = reading or Reading(), _current(listed(images)), []
    if not paths:
        raise PetganError(" ".join([*warnings, "There is no image to measure. Give at least one."]))
    subjects = one_each("subjects", reading.subjects or [""], len(paths))
    methods = one_each("methods", reading.methods or [""], len(paths))
    for path, subject, method in zip(paths, map(str.strip, subjects), map(str.strip, methods), strict=True):
        own_subject, own_method = read_names(path, reading.series)
        if phantom and not method and own_method == UNKNOWN_METHOD:  # only the file's name tells the methods apart
            own_subject, own_method = "phantom" if own_subject == image_name(path) else own_subject, image_name(path)
        entries.append(Entry(path, subject or own_subject, method or own_method))
    for name in (image_name, Path.as_posix) if phantom else ():
        entries = _after_files(entries, "subject" if reading.methods else "method", name)
    for role, given, rename in (("subject", reading.subjects, _as_subjects), ("method", reading.methods, _as_methods)):
        if _twins(entries) and not given and (renamed := rename(entries)) and not _twins(renamed):
            names = ", ".join(list(dict.fromkeys(getattr(entry, role) for entry in renamed))[:8])
            warnings.append(f"Several images record the same names, so their paths give each {role} ({names}).")
            entries = renamed
    if not reading.methods and (renamed := _by_settings(entries)) != entries:
        names = "; ".join(dict.fromkeys(entry.method for entry in renamed if entry not in entries))
        warnings.append(f"Results whose settings differ are kept apart: {names}. To pool them, name their `methods`.")
        entries = renamed
    if twins := _twins(entries):
        first, second, *_ = (entry for entry in twins if entry.key == twins[0].key)
        raise PetganError(
            f"{second.path}: is subject '{second.subject}' by method '{second.method}', and so is {first.path}. "
            "Tell them apart by giving `subjects` or `methods` once for each image."
        )
    return Study(entries, warnings, reading)


def _result_folder(path: Path) -> Path:
    return path.resolve().parent if path.name in (IMAGE, "dicom") else path.resolve()


def _current(given: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The images, less the results that their cohort's record disowns or holds twice; and why each is left out."""
    paths, named = expand_cohorts(given), set(map(_result_folder, given))
    folders, left_out, scans = set(map(_result_folder, paths)), {}, defaultdict(list)
    for home in sorted({home for folder in folders for home in (folder, *folder.parents[:2])}):
        with suppress(PetganError):  # the user's own table may have the record's name
            for result in read_cohort(home) if (home / RECORD).is_file() else ():
                if not result.summary and (home in named or result.folder in folders):
                    left_out[result.folder] = f"its reconstruction failed. {result.message}"
                elif result.summary and result.folder in folders and "Provenance" not in result.summary:
                    scans[result.summary.get("Source"), checksum(result.folder / IMAGE)].append(result)
    for same in scans.values():  # version 0.1 kept `rest` when a larger cohort renamed it `ann_rest`
        for old, new in itertools.permutations(same, 2):
            if new.subject.endswith(f"_{old.subject}"):
                left_out[old.folder] = f"it is the same scan as {new.subject}."
    kept = [path for path in paths if _result_folder(path) not in left_out]
    return kept, [f"{folder}: left out, as {reason}" for folder, reason in left_out.items()]


def _by_settings(entries: Sequence[Entry]) -> list[Entry]:
    """A method that petgan ran with several settings becomes one method for each."""
    settings = [_settings(entry.path) for entry in entries]
    seen, renamed = defaultdict(set), []
    for entry, own in zip(entries, settings, strict=True):
        for name, value in own.items():
            seen[entry.key[1], name].add(json.dumps(value))
    for entry, own in zip(entries, settings, strict=True):
        marks = (f" {name}={value!s:.20}" for name, value in own.items() if len(seen[entry.key[1], name]) > 1)
        renamed.append(replace(entry, method=entry.method + "".join(marks)))
    return renamed


def sidecar_of(path: Path) -> dict[str, Any]:
    """Of the petgan result that `path` is or belongs to; else nothing."""
    return read_json(_result_folder(path) / SIDECAR)


def _settings(path: Path) -> dict[str, Any]:
    summary = sidecar_of(path)
    return Outcome(path, "", "", path, Status.DONE, summary=summary).settings if "Settings" in summary else {}


def _twins(entries: Sequence[Entry]) -> list[Entry]:
    counts = Counter(entry.key for entry in entries)
    return [entry for entry in entries if counts[entry.key] > 1]


def _after_files(entries: Sequence[Entry], role: str, name: Callable[[Path], Any]) -> list[Entry]:
    twins = set(_twins(entries))
    return [replace(entry, **{role: name(entry.path)}) if entry in twins else entry for entry in entries]


def _as_subjects(entries: Sequence[Entry]) -> list[Entry]:
    """For people whose files all had one name, or one anonymous ID. Every new subject must have two methods to pair."""
    names = distinguishing([(entry.path, entry.method) for entry in entries])
    needed = min(len({entry.method.casefold() for entry in entries}), 2)
    if len({entry.subject for entry in entries}) > 1 or not all(names) or min(Counter(names).values()) < needed:
        return []
    return [replace(entry, subject=name) for entry, name in zip(entries, names, strict=True)]


def _as_methods(entries: Sequence[Entry]) -> list[Entry]:
    """For one method at several settings, in folders such as s1/osem_2it and s1/osem_4it."""
    names = distinguishing([(entry.path, entry.subject) for entry in entries])
    renamed = [replace(entry, method=name) for entry, name in zip(entries, names, strict=True)]
    kept = (e.method != UNKNOWN_METHOD and as_word(e.method).search(n) for e, n in zip(entries, names, strict=True))
    return renamed if all(kept) else []
