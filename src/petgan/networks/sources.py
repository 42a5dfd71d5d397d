"""Where weights come from: the package, a file, or a download that pooch checks and caches."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from petgan.core.errors import PetganError
from petgan.io.atomic import output_file

DEFAULT = "compact"
SUFFIX = ".safetensors"
RUN_WEIGHTS = f"last{SUFFIX}"
SHIPPED = Path(__file__).resolve().parents[1] / "data" / "weights"
MOST_BYTES = 4 * 10**9
_NAME_VERSION = 1
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+://|doi:|10\.\d{4,9}/", re.IGNORECASE)
_DOI = re.compile(r"(?:doi:\s*|https?://(?:dx\.)?doi\.org/)?(10\.\d{4,9}/.*)", re.IGNORECASE)
Progress = Callable[[float], None]


class Located(NamedTuple):
    path: Path
    name: str
    sha256: str


def cache_folder() -> Path:
    if folder := os.environ.get("PETGAN_CACHE"):
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("petgan"))


def shipped_weights() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob(f"*{SUFFIX}"))}


def cached_weights() -> list[tuple[Path, list[str]]]:
    """Each download, which is filed under its SHA-256, with the names that it was given."""
    names = {path.stem: _named_digest(path) for path in sorted(cache_folder().glob("*.json"))}
    files = sorted(cache_folder().glob(f"*{SUFFIX}"))
    return [(path, [name for name, digest in names.items() if digest == path.stem]) for path in files]


def name_download(name: str, sha256: str, overwrite: bool = False) -> None:
    record = name_record(name)
    if record.exists() and not overwrite and _named_digest(record) != sha256:
        raise PetganError(f"--name {name}: other weights have this name. Choose another, or add --overwrite.")
    with output_file(record, overwrite=True) as staged:
        staged.write_text(json.dumps({"version": _NAME_VERSION, "sha256": sha256}), encoding="utf-8")


def name_record(name: str) -> Path:
    if not _NAME.fullmatch(name.lower()) or name.lower() in shipped_weights():
        raise PetganError(f"--name {name}: use up to 64 letters, digits, - and _, and not a shipped name.")
    return cache_folder() / f"{name.lower()}.json"


def is_remote(spec: str) -> bool:
    return bool(_REMOTE.match(spec.strip()))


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
        return _download(text, expected, progress)
    elif _NAME.fullmatch(name) and (record := cache_folder() / f"{name}.json").is_file():
        digest = _named_digest(record)
        path, expected = cache_folder() / f"{digest}{SUFFIX}", expected or digest
    else:
        raise PetganError(
            f"{text}: no weights have this name, and there is no such file. `petgan weights list` shows the names."
        )
    if not path.is_file():
        raise PetganError(f"{path}: no such file. Give a {SUFFIX} file, or the folder of a training run.")
    digest = _file_sha256(path)
    if expected not in (None, digest):
        raise PetganError(f"{path}: its SHA-256 is {digest}, not {expected}. Check the hash, or fetch the file again.")
    return Located(path, name, digest)


def _parse_digest(text: str | None) -> str | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(?:sha-?256[:=]\s*)?([0-9a-f]{64})(?:\s.*)?", text.strip().lower()):
        return match[1]
    raise PetganError(f"{text:.80}: a SHA-256 has 64 hexadecimal digits. Copy all of it from the weights' publisher.")


def _named_digest(record: Path) -> str:
    try:
        entry = json.loads(record.read_text(encoding="utf-8"))
        if entry["version"] == _NAME_VERSION and re.fullmatch("[0-9a-f]{64}", entry["sha256"]):
            return str(entry["sha256"])
    except (ValueError, KeyError, TypeError):
        pass
    raise PetganError(f"{record}: this record of a name is damaged. Delete it and fetch the weights again.")


def _file_sha256(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise PetganError(
            f"{path}: weights may take at most {MOST_BYTES // 10**9} GB. Check that it is the right file."
        )
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(url: str, sha256: str | None, progress: Progress | None) -> Located:
    shown = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)  # passwords and tokens stay out of messages and sidecars
    if doi := _DOI.fullmatch(url):
        url = f"doi:{doi[1]}"
        if url.count("/") < 2:
            raise PetganError(f"{shown}: names an archive, not a file in it. Add the file: {url}/FILE{SUFFIX}")
    elif not url.lower().startswith(("http://", "https://")):
        raise PetganError(f"{shown}: weights are fetched by https://, http:// or doi: only. Give one of those.")
    if sha256 is None:
        raise PetganError(f"{shown}: a download must be checked. Give its publisher's hash with --sha256.")
    import pooch

    logger, kind = pooch.get_logger(), pooch.DOIDownloader if doi else pooch.HTTPDownloader
    downloader = kind(progressbar=_Meter(shown, progress), chunk_size=2**16)
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        path = pooch.retrieve(url, f"sha256:{sha256}", f"{sha256}{SUFFIX}", cache_folder(), downloader=downloader)
    except (OSError, ValueError, KeyError) as error:
        raise PetganError(f"{shown}: {_failure(error, sha256)} Nothing was kept.") from None
    finally:
        logger.setLevel(level)
    return Located(Path(path), unquote(shown.rsplit("/", 1)[-1]) or sha256[:12], sha256)


def _failure(error: Exception, sha256: str) -> str:
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}. Check the address."
    if isinstance(error, requests.RequestException):
        return f"the download failed ({type(error).__name__}). Check the address and the connection, and try again."
    if isinstance(error, OSError):
        return f"cannot write to {cache_folder()} ({error.strerror}). Set PETGAN_CACHE to another folder."
    if got := re.search(r"but got ([0-9a-f]{64})", str(error)):
        return f"the download's SHA-256 is {got[1]}, not {sha256}. Check the address and the hash, or try again."
    return f"could not be fetched ({error!s:.200}). Check the address."


class _Meter:
    """What pooch takes for a progress bar. It also stops a download that is too large to be weights."""

    def __init__(self, shown: str, progress: Progress | None) -> None:
        self.shown, self.progress, self.total, self.done = shown, progress, 0, 0

    def update(self, count: int) -> None:
        self.done += count
        if max(self.total, self.done) > MOST_BYTES:
            raise PetganError(f"{self.shown}: weights may take at most {MOST_BYTES // 10**9} GB. Check the address.")
        if self.progress and self.total:
            self.progress(min(self.done / self.total, 1))

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        """The caller owns the bar."""
