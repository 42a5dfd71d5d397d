"""Results appear whole or not at all: they are written to a hidden staging folder and then moved into place.

A JSON record in each result folder lists its files with their checksums, and only those are ever replaced.
"""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from petgan import __version__
from petgan.core.errors import PetganError, remedy
from petgan.io.swap import files_in, remove, rename, swap, undo

FILES = "Files"  # the record's key
RIVAL = "another run is writing here, or has just done so. Wait for it, or give another `out`."
_STAGING = ".petgan-partial-"
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # what file managers leave in a folder that looks empty
_SIGNATURE = re.compile(rb'"petgan": "\d|Made by petgan \d')  # in every record and report


def contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from the remains of killed runs."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(p for p in entries if not p.name.startswith(_STAGING) and p.name not in _CLUTTER)


def checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return f"{path.stat().st_size} bytes, CRC-32 {total:08x}"


def read_json(path: Path) -> dict[str, Any]:
    """A record, or nothing if it is missing or damaged."""
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(path.read_bytes()), dict):
            return found
    return {}


def listed(record: Path) -> dict[str, str]:
    """The checksum of each file that a record lists, by its path within the record's folder."""
    files = read_json(record).get(FILES)
    entries = files.items() if isinstance(files, dict) else ()
    return {name: total for name, total in entries if not Path(name).anchor and ".." not in Path(name).parts}


def is_intact(path: Path, total: str) -> bool:
    return path.is_file() and checksum(path) == total


def check_folder(path: Path, overwrite: bool) -> None:
    """Refuse a folder that `output_folder` would refuse, without touching the disk."""
    if path.exists() and not path.is_dir():
        raise PetganError(f"{path}: is a file, but the output is a folder. Give another name for `out`.")
    if not overwrite and contents(path):
        raise PetganError(f"{path}: the output folder is not empty. Give another `out`, or add `overwrite=True`.")


def recover(path: Path) -> None:
    """Undo and clear what a killed run left of writing the folder `path`, unless a run is writing it now."""
    if path.is_dir() and any(map(_remains, (_inside(path), *_beside(path)))):
        with suppress(PetganError), _staging(path, _inside(path.resolve())):
            _clear_beside(path)


@contextmanager
def output_folder(
    path: Path,
    overwrite: bool = False,
    *,
    record: str = "petgan.json",
    inputs: Iterable[Path] = (),
    unlisted: Callable[[Path], Iterable[str]] | None = None,
) -> Iterator[Path]:
    """Yield an empty folder whose files appear under `path` if the block succeeds.

    They are listed in the JSON file `record`, which is made if the block writes none. With `overwrite`, the files that
    the earlier record lists make way. The result is refused if any other file, or one of `inputs`, is in its way.
    `unlisted(path)` gives glob patterns of petgan's files where there is no list, as in the results of version 0.1.
    """
    check_folder(path, overwrite)
    folder, (beside, twin) = path.resolve(), _beside(path)
    with _staging(path, _inside(folder) if folder.is_dir() else beside) as staging:
        new = staging / "new"
        yield new
        files = {name: checksum(new / name) for name in files_in(new) if name != record}
        document = (read_json(new / record) or {"petgan": __version__}) | {FILES: files}
        (new / record).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        if contents(path) and (staging == beside or not overwrite):  # it was empty a moment ago
            raise PetganError(f"{path}: {RIVAL}")
        if staging == beside:
            rename(new, folder)
            return
        arriving = [*files, record]  # the record vouches for the rest, so it comes last and leaves first
        leaving = _earlier(path, record, arriving, unlisted or partial(_signed, arriving))
        _check_way(path, leaving, arriving)
        _spare(path, leaving, inputs)
        _clear_beside(path)
        swap(folder, staging.name, leaving, arriving, twin)


def move_result(folder: Path, into: str, record: str, unlisted: Callable[[Path], Iterable[str]]) -> None:
    """Move petgan's files in `folder` down to its subfolder `into`. Users' files stay."""
    if leaving := _earlier(folder, record, listed(folder / record), unlisted):
        with _staging(folder, _inside(folder.resolve())) as staging:
            arriving = [f"{into}/{name}" for name in reversed(leaving)]
            _check_way(folder, leaving, arriving)
            for source, target in zip(reversed(leaving), arriving, strict=True):
                (staging / "new" / target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(folder / source, staging / "new" / target)
            swap(folder.resolve(), staging.name, leaving, arriving, _beside(folder)[1])


@contextmanager
def output_file(
    path: Path, overwrite: bool = False, *, inputs: Iterable[Path] = (), wait_s: float = 0
) -> Iterator[Path]:
    """Yield a path of the same name that becomes `path` if the block succeeds. Files written beside it follow it.

    Those replace their namesakes only along with an earlier `path`, or if petgan signed them.
    No other run can write `path` during the block. One that is at it already is waited for, up to `wait_s`.
    """
    _check_file(path, overwrite)
    with _staging(path, path.parent / _hidden(path.name), wait_s) as staging:
        yield staging / "new" / path.name
        arriving = files_in(staging / "new")
        for name in arriving:
            _check_file(path.parent / name, overwrite)
        leaving = [name for name in arriving if (path.parent / name).exists()]
        _spare(path.parent, leaving, inputs)
        if not (path.exists() or _signed(leaving, path.parent)):
            _check_way(path.parent, [], leaving)
        if len(arriving) == 1:
            rename(staging / "new" / arriving[0], path.parent / arriving[0])
        else:
            swap(path.parent, staging.name, leaving, arriving, None)


def _check_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise PetganError(f"{path}: is a folder, but the output is a file. Give a file name for `out`.")
    if path.exists() and not overwrite:
        raise PetganError(f"{path}: already exists. Give another `out`, or add `overwrite=True`.")


def _earlier(folder: Path, record: str, renewed: Iterable[str], unlisted: Callable[[Path], Iterable[str]]) -> list[str]:
    """The earlier result's files. One that was edited since is the user's, unless it is a slice or is `renewed`."""
    if files := listed(folder / record):
        names = [record, *files.keys() & set(renewed)]
        names += [name for name, total in files.items() if name.endswith(".dcm") or is_intact(folder / name, total)]
    else:
        names = [path.relative_to(folder).as_posix() for pattern in unlisted(folder) for path in folder.glob(pattern)]
    return [name for name in dict.fromkeys(names) if (folder / name).is_symlink() or (folder / name).is_file()]


def _signed(names: list[str], folder: Path) -> list[str]:
    """All these names, if one of them is a record or a report by petgan."""
    texts = (folder / name for name in names if name.endswith((".json", ".html")))
    signed = any(text.is_file() and _SIGNATURE.search(text.read_bytes()) for text in texts)
    return [glob.escape(name) for name in reversed(names) if signed]


def _check_way(folder: Path, leaving: list[str], arriving: list[str]) -> None:
    for name in sorted(set(arriving) - set(leaving)):
        if os.path.lexists(folder / name):
            raise PetganError(
                f"{folder / name}: is in the result's way, and no earlier petgan record there lists it. "
                "Move it, or give another `out`."
            )


def _spare(folder: Path, leaving: list[str], inputs: Iterable[Path]) -> None:
    protected = {path.resolve() for path in inputs} if leaving else set()
    for path in (folder / name for name in leaving):
        if path.resolve() in protected:
            raise PetganError(f"{path}: is an input of this run, and would be replaced. Give another `out`.")


def _hidden(name: str) -> str:
    return f"{_STAGING}{zlib.crc32(os.fsencode(name)):08x}"


def _lock(staging: Path) -> Path:
    return staging.with_name(f"{staging.name}.lock")


def _remains(staging: Path) -> bool:
    return staging.exists() or _lock(staging).exists()


def _inside(folder: Path) -> Path:
    return folder / _hidden(".")


def _beside(folder: Path) -> tuple[Path, Path]:
    """The staging folder of a result whose folder is yet to be made, and the twin of one whose folder exists."""
    staging = folder.resolve().parent / _hidden(folder.resolve().name)
    return staging, staging.with_name(f"{staging.name}-twin")


def _clear_beside(folder: Path) -> None:
    staging, twin = _beside(folder)
    remove(twin)
    if _remains(staging):
        with suppress(PetganError), _staging(folder, staging):
            pass


@contextmanager
def _staging(path: Path, staging: Path, wait_s: float = 0) -> Iterator[Path]:
    """Lock `staging`, and give it an empty folder `new`. A plain `mkdir` keeps the permissions that colleagues need."""
    from filelock import FileLock, Timeout

    lock = _lock(staging)
    try:
        with ExitStack() as stack:
            staging.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(lock, timeout=wait_s))
            stack.callback(_tidy, staging, lock)
            _tidy(staging)
            (staging / "new").mkdir(parents=True)
            yield staging
    except Timeout:
        raise PetganError(f"{path}: {RIVAL}") from None
    except OSError as error:
        place = str(error.filename or "")
        if place and _STAGING not in place and staging.parent.is_dir():
            raise
        raise PetganError(f"{path}: cannot write here ({error.strerror or error}). {remedy(error)}") from error


def _tidy(staging: Path, lock: Path | None = None) -> None:
    undo(staging)
    remove(staging)
    if lock:
        with suppress(OSError):  # Windows removes it on release
            lock.unlink()
