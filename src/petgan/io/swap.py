"""Replacing several files of a folder so that a kill leaves the old set or the new one.

The moves are journalled, and the next run undoes those of a killed one. Where the system can exchange two folders in
one step, a twin of hard links that looks like the finished folder stands in for it meanwhile.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

MOST_TWIN_FILES = 50_000  # a folder that holds more is left to the journal alone
_JOURNAL = "journal.json"
_WAITS_S = (0.05, 0.1, 0.2, 0.4, 0.8)  # virus scanners and indexers hold a new file for a moment
_AT_FDCWD, _EXCHANGE = -100, 2


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def rename(source: Path, target: Path) -> None:
    for wait_s in _WAITS_S:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(wait_s)
    source.replace(target)


def swap(folder: Path, staging: str, leaving: Sequence[str], arriving: Sequence[str], twin: Path | None) -> None:
    """Move `leaving` from `folder` to its subfolder `staging`, and `arriving` the other way, from `staging`/new."""
    moves = [(name, f"{staging}/old-{n}") for n, name in enumerate(leaving)]
    moves += [(f"{staging}/new/{name}", name) for name in arriving]
    with _standing_in(folder, staging, leaving, twin) as home:
        journal = home / staging / _JOURNAL
        journal.with_suffix("").write_text(json.dumps(moves), encoding="utf-8")
        rename(journal.with_suffix(""), journal)
        try:
            for source, target in moves:
                (home / target).parent.mkdir(parents=True, exist_ok=True)
                rename(home / source, home / target)
        except BaseException as error:
            undo(home / staging)
            if isinstance(error, OSError):
                error.filename = folder / (target if source.startswith(staging) else source)
            raise
        journal.unlink()
        for emptied in sorted({parent for name in leaving for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (home / emptied).rmdir()


def undo(staging: Path) -> None:
    """Take back the moves of a swap that did not finish, if there is one."""
    journal, home = staging / _JOURNAL, staging.parent
    if journal.exists():
        for source, target in reversed(json.loads(journal.read_text(encoding="utf-8"))):
            if os.path.lexists(home / target) and not os.path.lexists(home / source):
                rename(home / target, home / source)
        journal.unlink()


def remove(folder: Path) -> None:
    for inner, _, _ in os.walk(folder):  # a twin copies the modes of read-only folders
        with suppress(OSError):
            Path(inner).chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _standing_in(folder: Path, staging: str, leaving: Sequence[str], twin: Path | None) -> Iterator[Path]:
    """Yield where `folder` lies while its twin stands in. It then returns, so a shell that is in it stays there."""
    if not twin:
        yield folder
        return
    original = folder.stat().st_ino
    try:
        linked = set(files_in(twin)) if _link_twin(folder, staging, leaving, twin) else set()
        yield twin if linked and _exchange(folder, twin) else folder
    finally:
        if folder.stat().st_ino != original and _exchange(folder, twin):
            for name in set(files_in(twin)) - linked:  # saved there by another program in the meantime
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                rename(twin / name, folder / name)
        remove(twin)


def _link_twin(folder: Path, staging: str, leaving: Sequence[str], twin: Path) -> bool:
    new, gone = folder / staging / "new", {folder / name for name in (staging, *leaving)}
    through_link = any((folder / inner.relative_to(new)).is_symlink() for inner in new.rglob("*/"))
    if through_link or any(islice(folder.rglob("*"), MOST_TWIN_FILES, None)):
        return False

    def left_out(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name) in gone]

    try:
        shutil.copytree(new, twin, copy_function=os.link)
        shutil.copytree(folder, twin, symlinks=True, ignore=left_out, copy_function=os.link, dirs_exist_ok=True)
    except OSError:
        return False
    return True


def _exchange(one: Path, other: Path) -> bool:
    """False if the system or the file system cannot."""
    with suppress(AttributeError):
        if sys.platform == "linux":
            return not ctypes.CDLL(None).renameat2(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _EXCHANGE)
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(bytes(one), bytes(other), _EXCHANGE)
    return False
