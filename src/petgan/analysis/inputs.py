"""The images of a study, each with the subject and method that name its rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from petgan.core.errors import PetganError
from petgan.io.images.registry import (
    UNKNOWN_METHOD,
    LabelledImage,
    expand_cohorts,
    image_name,
    read_labelled,
    read_names,
)

T = TypeVar("T")
Paths = Path | str | Sequence[Path | str]
SUBJECT_MARK = "{subject}"


@dataclass(frozen=True)
class Reading:
    """How images are read and named. Give `subjects` and `methods` once for all images, or once for each."""

    subjects: Sequence[str] = ()
    methods: Sequence[str] = ()
    frame: str | None = None
    series: str | None = None
    suv: bool = False

    def read(self, path: Path, missing: float = 0.0) -> LabelledImage:
        return read_labelled(path, frame=self.frame, series=self.series, suv=self.suv, missing=missing)


@dataclass(frozen=True)
class Entry:
    path: Path
    subject: str
    method: str


def listed(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, Path | str) else list(map(Path, paths))


def image_paths(images: Paths) -> list[Path]:
    if not images:
        raise PetganError("No image was given. Give at least one.")
    return expand_cohorts(listed(images))


def one_each(option: str, given: Sequence[T], count: int) -> list[T]:
    if len(given) not in (1, count):
        raise PetganError(f"{option}: given {len(given)} times for {count} image(s). Give it once, or once for each.")
    return list(given) * (count // len(given))


def for_subject(path: Path | str, subject: str) -> Path:
    """The path with the subject's name in place of `{subject}`."""
    return Path(str(path).replace(SUBJECT_MARK, subject))


def name_study(images: Paths, reading: Reading) -> tuple[list[Entry], list[str]]:
    """The images with their names, and any warning. No two share both names, since their rows could not be paired."""
    paths, entries = image_paths(images), []
    subjects = one_each("--subject", reading.subjects or [""], len(paths))
    methods = one_each("--method", reading.methods or [""], len(paths))
    for path, subject, method in zip(paths, subjects, methods, strict=True):
        own_subject, own_method = read_names(path, reading.series)
        entries.append(Entry(path, subject.strip() or own_subject, method.strip() or own_method))
    if not (clash := _clash(entries)):
        return entries, []
    for role, given, rename in (("subject", reading.subjects, _as_subjects), ("method", reading.methods, _as_methods)):
        if not given and (renamed := rename(entries)) and not _clash(renamed):
            names = ", ".join(list(dict.fromkeys(getattr(entry, role) for entry in renamed))[:8])
            return renamed, [f"Several images record the same names, so their paths give each {role} ({names})."]
    first, second = clash
    raise PetganError(
        f"{second.path}: is subject '{second.subject}' by method '{second.method}', and so is {first.path}. "
        "Tell them apart by giving --subject or --method once for each image."
    )


def _clash(entries: Sequence[Entry]) -> tuple[Entry, Entry] | None:
    seen: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        if (first := seen.setdefault((entry.subject.casefold(), entry.method.casefold()), entry)) is not entry:
            return first, entry
    return None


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
