"""The images of a study, each with the subject and method that name its rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from petgan.analysis.options import SUBJECT_MARK, Reading
from petgan.core.errors import PetganError
from petgan.io.images.registry import (
    UNKNOWN_METHOD,
    LabelledImage,
    expand_cohorts,
    image_name,
    read_labelled,
    read_names,
)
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

    def read(self, path: Path, missing: float = 0.0, **changes: Any) -> LabelledImage:
        reading = replace(self.reading, **changes)
        scan = read_labelled(path, frame=reading.frame, series=reading.series, suv=reading.suv, missing=missing)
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
    if not images:
        raise PetganError("No image was given. Give at least one.")
    reading, paths, entries = reading or Reading(), expand_cohorts(listed(images)), []
    subjects = one_each("subjects", reading.subjects or [""], len(paths))
    methods = one_each("methods", reading.methods or [""], len(paths))
    for path, subject, method in zip(paths, map(str.strip, subjects), map(str.strip, methods), strict=True):
        own_subject, own_method = read_names(path, reading.series)
        if phantom and not method and own_method == UNKNOWN_METHOD:  # only the file's name tells the methods apart
            own_subject, own_method = "phantom" if own_subject == image_name(path) else own_subject, image_name(path)
        entries.append(Entry(path, subject or own_subject, method or own_method))
    for name in (image_name, Path.as_posix) if phantom else ():
        entries = _after_files(entries, "subject" if reading.methods else "method", name)
    if not (twins := _twins(entries)):
        return Study(entries, [], reading)
    for role, given, rename in (("subject", reading.subjects, _as_subjects), ("method", reading.methods, _as_methods)):
        if not given and (renamed := rename(entries)) and not _twins(renamed):
            names = ", ".join(list(dict.fromkeys(getattr(entry, role) for entry in renamed))[:8])
            warning = f"Several images record the same names, so their paths give each {role} ({names})."
            return Study(renamed, [warning], reading)
    first, second, *_ = (entry for entry in twins if entry.key == twins[0].key)
    raise PetganError(
        f"{second.path}: is subject '{second.subject}' by method '{second.method}', and so is {first.path}. "
        "Tell them apart by giving `subjects` or `methods` once for each image."
    )


def _twins(entries: Sequence[Entry]) -> list[Entry]:
    counts = Counter(entry.key for entry in entries)
    return [entry for entry in entries if counts[entry.key] > 1]


def _after_files(entries: Sequence[Entry], role: str, name: Callable[[Path], Any]) -> list[Entry]:
    twins = set(_twins(entries))
    return [replace(entry, **{role: name(entry.path)}) if entry in twins else entry for entry in entries]


def _as_subjects(entries: Sequence[Entry]) -> list[Entry]:
    """For people whose files all had one name, or one anonymous ID. Every new subject must have two methods to pair."""
    names = _distinguishing([(entry.path, entry.method) for entry in entries])
    needed = min(len({entry.method.casefold() for entry in entries}), 2)
    if len({entry.subject for entry in entries}) > 1 or not all(names) or min(Counter(names).values()) < needed:
        return []
    return [replace(entry, subject=name) for entry, name in zip(entries, names, strict=True)]


def _as_methods(entries: Sequence[Entry]) -> list[Entry]:
    """For one method at several settings, in folders such as s1/osem_2it and s1/osem_4it."""
    names = _distinguishing([(entry.path, entry.subject) for entry in entries])
    renamed = [replace(entry, method=name) for entry, name in zip(entries, names, strict=True)]
    kept = (e.method != UNKNOWN_METHOD and _pattern(e.method).search(n) for e, n in zip(entries, names, strict=True))
    return renamed if all(kept) else []


def _pattern(name: str) -> re.Pattern[str]:
    """The name as a word of a path, with any separators."""
    words = "[-_+ ]?".join(map(re.escape, re.split("[-_+ ]", name)))
    return re.compile(rf"(?<![a-z]){words}(?![a-z])", re.IGNORECASE)


def _distinguishing(images: Sequence[tuple[Path, str]]) -> list[str]:
    """What sets each path apart from the others, once the given name is taken out of it."""
    remains = []
    for path, name in images:
        parts = [*path.absolute().parent.parts, image_name(path)]
        parts = [_pattern(name).sub("", part).strip("-_. ") for part in dict.fromkeys(parts)]
        remains.append([part for part in parts if part])
    for end in (0, -1):
        while all(remains) and len({parts[end] for parts in remains}) == 1:
            for parts in remains:
                del parts[end]
    return ["_".join(parts) for parts in remains]
