"""Where weights come from: the package, a file, or a download, which may have a name."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from petgan.core.errors import PetganError
from petgan.core.progress import Progress
from petgan.io.atomic import output_file, read_json
from petgan.io.downloads import cache_folder, download, file_sha256, is_remote

DEFAULT = "compact"
SUFFIX = ".safetensors"
RUN_WEIGHTS: str = f"last{SUFFIX}"
SHIPPED = Path(__file__).resolve().parents[1] / "data" / "weights"
_NAME_VERSION = 1
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


class Located(NamedTuple):
    path: Path
    name: str
    sha256: str


def shipped_weights() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in SHIPPED.glob(f"*{SUFFIX}")))


def cached_weights() -> list[tuple[Path, list[str]]]:
    """Each download, which is filed under its SHA-256, with the names that it was given."""
    names = {path.stem: _named_digest(path) for path in sorted(cache_folder().glob("*.json"))}
    files = sorted(cache_folder().glob(f"*{SUFFIX}"))
    return [(path, [name for name, digest in names.items() if digest == path.stem]) for path in files]


def name_download(name: str, sha256: str, overwrite: bool = False) -> None:
    record = name_record(name)
    if record.exists() and not _named_digest(record):
        raise PetganError(f"{record}: is in the way, and is not the record of a name. Move it, or give another `name`.")
    if record.exists() and not overwrite and _named_digest(record) != sha256:
        raise PetganError(f"`name` {name}: other weights have this name. Choose another, or add `overwrite`.")
    with output_file(record, overwrite=True) as staged:
        staged.write_text(json.dumps({"version": _NAME_VERSION, "sha256": sha256}), encoding="utf-8")


def name_record(name: str) -> Path:
    if not _NAME.fullmatch(name.lower()) or name.lower() in shipped_weights():
        raise PetganError(f"`name` {name}: use up to 64 letters, digits, - and _, and not a shipped name.")
    return cache_folder() / f"{name.lower()}.json"


def locate(spec: str | Path | None, sha256: str | None = None, progress: Progress | None = None) -> Located:
    """Text is tried as a shipped name, a path, a URL or DOI, and a download's name, in that order."""
    expected, text = _parse_digest(sha256), str(DEFAULT if spec is None else spec).strip()
    name, shipped = text.lower(), shipped_weights()
    if name in shipped and not isinstance(spec, Path):
        path = shipped[name]
    elif text and os.path.exists(spec or text):  # noqa: PTH110 (Path.exists raises on a long URL)
        path = Path(spec or text)
        name, path = (path.resolve().name, path / RUN_WEIGHTS) if path.is_dir() else (path.name, path)
    elif is_remote(text):
        return Located(*download(text, expected, SUFFIX, progress), str(expected))
    elif _NAME.fullmatch(name) and name not in shipped and (digest := _named_digest(name_record(name))):
        path, expected = cache_folder() / f"{digest}{SUFFIX}", expected or digest
    else:
        raise PetganError(
            f"{text}: no weights have this name, and there is no such file. To see the names, run: petgan weights list"
        )
    if not path.is_file():
        raise PetganError(f"{path}: no such file. Give a {SUFFIX} file, or the folder of a training run.")
    digest = file_sha256(path)
    if expected not in (None, digest):
        raise PetganError(f"{path}: its SHA-256 is {digest}, not {expected}. Check the hash, or fetch the file again.")
    return Located(path, name, digest)


def _parse_digest(text: str | None) -> str | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(?:sha-?256[:=]\s*)?([0-9a-f]{64})(?:\s.*)?", text.strip().lower()):
        return match[1]
    raise PetganError(f"{text:.80}: a SHA-256 has 64 hexadecimal digits. Copy all of it from the weights' publisher.")


def _named_digest(record: Path) -> str | None:
    entry = read_json(record)
    sound = entry.get("version") == _NAME_VERSION and re.fullmatch("[0-9a-f]{64}", str(entry.get("sha256")))
    return entry["sha256"] if sound else None
