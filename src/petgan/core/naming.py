"""What a scan or an image is called in tables, in DICOM and on disk, when the user has not said."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from petgan.core.errors import PetganError

RECORD = "cohort.csv"
UNKNOWN_METHOD = "unknown"
UNNAMED = "[input]"
_RESERVED = re.compile(rf"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|{re.escape(RECORD)}", re.I)
_ANY_SCAN = re.compile(r"sino(gram)?s?|inputs?|scans?|prompts|data|raw|pet|debug|emis_\d+|\.\.", re.I)
_ANY_IMAGE = re.compile(r"image|dicom|pet|\.\.|", re.I)
_SUFFIX = re.compile(
    r"\.(nii(\.gz)?|img(\.gz)?|v\.hdr|m?hdr|hv|h33|v(\.gz)?|i33|i(\.hdr)?|mh[ad]|nrrd|nhdr|dcm|ima|mg[hz]|mnc(\.gz)?)$",
    re.I,
)
_METHOD = re.compile(r"(?<![a-z])(osem[-_+ ]?psf|osem|mlem|bsrem|fbp|gan|truth)(?![a-z])", re.I)


def default_subject(source: Path, name: str) -> str:
    """The scan's `name`, or if that says nothing, the nearest folder in `source`, as typed, that does."""
    return _telling((name, *source.parent.parts[bool(source.anchor) :][::-1]), _ANY_SCAN) or name


def image_name(path: Path) -> str:
    """The name by which a user knows an image: the file's, or the folder's where the file's says nothing."""
    return _telling((_SUFFIX.sub("", part) for part in path.absolute().parts[:0:-1]), _ANY_IMAGE) or path.name


def names_in(path: Path) -> tuple[str, str]:
    """An image's subject and method from `sub-01_rec-osem_pet`, `s01_osem`, `s01/osem` or `osem/s01`."""
    name = image_name(path)
    bids = re.match(r"sub-[^_]+(_ses-[^_]+)?", name)
    if bids and (named := re.search(r"_rec-([^_]+)", name)):
        return bids[0], named[1]
    places = (path.absolute(), *path.absolute().parents)
    folder = next((image_name(p.parent) for p in places if _SUFFIX.sub("", p.name) == name), "")
    if not (found := _METHOD.search(name)):
        return bids[0] if bids else name, _spelling(folder) if _METHOD.match(folder) else UNKNOWN_METHOD
    before, after = name[: found.start()].strip("-_. "), name[found.end() :].strip("-_. ")
    if before:  # what follows the method's name is its settings
        return before, _spelling(name[found.start() :])
    if after and not re.match(r"\d+(i|it|x|mm)|tof|psf", after, re.I):
        return after, _spelling(found[0])
    return folder or name, _spelling(name)


def distinct_subjects(
    sources: Sequence[Path], names: Sequence[str], given: Sequence[str | None], taken: Collection[str] = ()
) -> list[str]:
    """The subjects as given, else the defaults, with as many parent folders in front as tell them apart.

    No default is one of `taken`.
    """
    first = [own or default_subject(path, name) for path, name, own in zip(sources, names, given, strict=True)]
    subjects, others = list(first), {_key(name) for name in taken} - {_key(own) for own in given if own}
    for n in _clashes(subjects, others):  # scans in one folder differ by their names alone
        subjects[n] = given[n] or names[n]
    parents = [list(path.absolute().parent.parts[1:]) for path in sources]
    while clashes := _clashes(subjects, others):
        free = [n for n in clashes if parents[n] and not given[n]]
        if not free:
            raise PetganError(
                f"{sources[clashes[0]]}: shares the subject '{first[clashes[0]]}' with another scan. "
                "Give each its own in a manifest with the columns input,subject."
            )
        for n in free:
            subjects[n] = f"{parents[n].pop()}_{subjects[n]}"
    return subjects


def distinguishing(images: Sequence[tuple[Path, str]]) -> list[str]:
    """What sets each path apart from the others, once the given name is taken out of it."""
    remains = []
    for path, name in images:
        parts = dict.fromkeys([*path.absolute().parent.parts, image_name(path)])
        remains.append([rest for part in parts if (rest := as_word(name).sub("", part).strip("-_. "))])
    for end in (0, -1):
        while all(remains) and len({rest[end] for rest in remains}) == 1:
            remains = [rest[1:] if end == 0 else rest[:-1] for rest in remains]
    return ["_".join(rest) for rest in remains]


def as_word(name: str) -> re.Pattern[str]:
    """The name as a word of a path, with any separators."""
    words = "[-_+ ]?".join(map(re.escape, re.split("[-_+ ]", name)))
    return re.compile(rf"(?<![a-z]){words}(?![a-z])", re.I)


def without_names(text: str, paths: Iterable[Path]) -> str:
    """The text without these paths and their names, which are often patients'."""
    spellings = {str(form) for path in paths for form in (path, path.absolute(), path.resolve(), path.name)}
    named = (name for name in spellings if name in text and not re.fullmatch(r"[\d.]{0,4}", name))  # not a slice number
    for name in sorted(named, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", UNNAMED, text)
    return text


def folder_name(text: str) -> str:
    """One path component that every system accepts."""
    short = text.encode(errors="replace")[:120].decode(errors="ignore")
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", short).strip(". ")
    return f"_{name}" if not name or _RESERVED.fullmatch(name) else name


def _telling(names: Iterable[str], generic: re.Pattern[str]) -> str | None:
    return next((name for name in names if not generic.fullmatch(name)), None)


def _spelling(method: str) -> str:
    return re.sub(r"^osem[-_+ ]?psf", "osem-psf", method.lower())


def _key(subject: str) -> str:
    return folder_name(subject).casefold()


def _clashes(subjects: Sequence[str], taken: Collection[str]) -> list[int]:
    counts = Counter([*map(_key, subjects), *taken])
    return [n for n, subject in enumerate(subjects) if counts[_key(subject)] > 1]
