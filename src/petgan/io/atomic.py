"""Results appear whole or not at all: they are written to a hidden staging folder and then moved into place."""

from __future__ import annotations

import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from petgan.core.errors import PetganError

_STAGING = ".petgan-partial-"
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}  # what file managers leave in a folder that looks empty


def contents(folder: Path) -> list[Path]:
    """What a folder holds, apart from the remains of killed runs."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(p for p in entries if not p.name.startswith(_STAGING) and p.name not in _CLUTTER)


def clear_remains(path: Path) -> None:
    """Remove the staging folders of killed runs that were writing `path`, now that it is complete."""
    for home in {path, path.parent, path.resolve().parent}:
        for abandoned in home.glob(f"{_prefix(path)}*"):
            shutil.rmtree(abandoned, ignore_errors=True)


def check_folder(path: Path, overwrite: bool) -> None:
    """Refuse a folder that `output_folder` would refuse, without touching the disk."""
    if path.exists() and not path.is_dir():
        raise PetganError(f"{path}: is a file, but the output is a folder. Give another name with -o.")
    if not overwrite and contents(path):
        raise PetganError(f"{path}: the output folder is not empty. Give another with -o, or add --overwrite.")


@contextmanager
def output_folder(
    path: Path, overwrite: bool = False, *, stale: Iterable[str] = (), inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield an empty folder whose files appear under `path` if the block succeeds.

    With `overwrite`, files of the same name are replaced and those that match the glob patterns `stale` are removed.
    Nothing else in `path` is touched, and the result is refused if it would replace one of `inputs`.
    """
    check_folder(path, overwrite)
    with _staging(path, path if path.is_dir() else path.resolve().parent) as (new, old):
        yield new
        check_folder(path, overwrite)
        if path.is_dir():
            _merge(new, path, old, [p for pattern in stale for p in path.glob(pattern) if p.is_file()], inputs)
        else:
            new.rename(path.resolve())


@contextmanager
def output_file(path: Path, overwrite: bool = False, *, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a path of the same name that becomes `path` if the block succeeds. Files written beside it follow it."""
    _check_file(path, overwrite)
    with _staging(path, path.parent) as (new, old):
        yield new / path.name
        for file in new.iterdir():
            _check_file(path.with_name(file.name), overwrite)
        _merge(new, path.parent, old, [], inputs)


def _check_file(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise PetganError(f"{path}: is a folder, but the output is a file. Give a file name with -o.")
    if path.exists() and not overwrite:
        raise PetganError(f"{path}: already exists. Give another name with -o, or add --overwrite.")


@contextmanager
def _staging(path: Path, home: Path) -> Iterator[tuple[Path, Path]]:
    """Folders in `home`, and so on the same disk, for the new files and for those they replace."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        root = Path(tempfile.mkdtemp(prefix=_prefix(path), dir=home))
    except OSError as error:
        raise PetganError(f"{path}: cannot write here ({error.strerror}). Give another place with -o.") from error
    try:
        for name in ("new", "old"):
            (root / name).mkdir()
        yield root / "new", root / "old"
    except OSError as error:
        if error.filename and root.name not in str(error.filename):
            raise
        raise PetganError(
            f"{path}: could not be written ({error.strerror or error}). Free some space, or give another place with -o."
        ) from error
    finally:
        shutil.rmtree(root, ignore_errors=True)
    clear_remains(path)


def _prefix(path: Path) -> str:
    return f"{_STAGING}{zlib.crc32(bytes(path.resolve())):08x}-"


def _merge(new: Path, folder: Path, old: Path, stale: list[Path], inputs: Iterable[Path]) -> None:
    """Move the files of `new` into `folder`, undoing it on failure. JSON files, which vouch for the rest, go last."""
    files = sorted((p for p in new.rglob("*") if p.is_file()), key=lambda p: (p.suffix == ".json", p))
    arrivals = [(file, folder / file.relative_to(new)) for file in files]
    replaced = list(dict.fromkeys([target for _, target in reversed(arrivals) if target.exists()] + stale))
    protected = {p.resolve() for p in inputs}
    for target in replaced:
        if target.is_dir():
            raise PetganError(f"{target}: is a folder, where the result has a file. Give another place with -o.")
        if target.resolve() in protected:
            raise PetganError(f"{target}: is an input of this run, and would be replaced. Give another place with -o.")
    if not old.is_dir():  # another run finished first and cleared this one's staging folder
        raise PetganError(f"{folder}: another run wrote here at the same time. Give each run its own output.")
    lone = len(arrivals) == 1 and not stale  # one rename then does it all, and not even a kill can split that
    moves = [(target, old / str(n)) for n, target in enumerate(replaced) if not lone] + arrivals
    begun = 0
    try:
        for source, target in moves:
            begun += 1
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves[:begun]):
            with suppress(OSError):
                if not lone and not source.exists():
                    target.replace(source)
        raise
