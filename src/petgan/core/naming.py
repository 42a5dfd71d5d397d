"""What a scan is called in tables, in DICOM and on disk, when the user has not said."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from petgan.core.errors import PetganError

RECORD = "cohort.csv"
_RESERVED = re.compile(rf"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|{re.escape(RECORD)}", re.IGNORECASE)
_GENERIC = re.compile(r"sino(gram)?s?|inputs?|scans?|prompts|data|raw|pet|debug|emis_\d+|\.\.", re.IGNORECASE)


def default_subject(source: Path, name: str) -> str:
    """The scan's `name`, or if that says nothing, the nearest folder in `source`, as typed, that does."""
    typed = (name, *source.parent.parts[bool(source.anchor) :][::-1])
    return next((part for part in typed if not _GENERIC.fullmatch(part)), name)


def distinct_subjects(sources: Sequence[Path], names: Sequence[str], given: Sequence[str | None]) -> list[str]:
    """The subjects as given, else the defaults, with as many parent folders in front as tell them apart."""
    first = [own or default_subject(path, name) for path, name, own in zip(sources, names, given, strict=True)]
    subjects = list(first)
    # Scans in one folder differ by their names alone.
    for n in _clashes(subjects):
        subjects[n] = given[n] or names[n]
    parents = [list(path.absolute().parent.parts[1:]) for path in sources]
    while clashes := _clashes(subjects):
        free = [n for n in clashes if parents[n] and not given[n]]
        if not free:
            raise PetganError(
                f"{sources[clashes[0]]}: shares the subject '{first[clashes[0]]}' with another scan. "
                "Give each its own in a manifest with the columns input,subject."
            )
        for n in free:
            subjects[n] = f"{parents[n].pop()}_{subjects[n]}"
    return subjects


def folder_name(text: str) -> str:
    """One path component that every system accepts."""
    short = text.encode(errors="replace")[:120].decode(errors="ignore")
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", short).strip(". ")
    return f"_{name}" if not name or _RESERVED.fullmatch(name) else name


def _clashes(subjects: Sequence[str]) -> list[int]:
    folders = [folder_name(subject).casefold() for subject in subjects]
    counts = Counter(folders)
    return [n for n, folder in enumerate(folders) if counts[folder] > 1]
