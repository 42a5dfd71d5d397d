"""Files that pooch fetches from a URL or a DOI. Each is checked, and cached under its SHA-256."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from petgan.core.errors import PetganError
from petgan.core.progress import Progress

MOST_BYTES = 4 * 10**9
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+://|doi:|10\.\d{4,9}/", re.IGNORECASE)
_DOI = re.compile(r"(?:doi:\s*|https?://(?:dx\.)?doi\.org/)?(10\.\d{4,9}/.*)", re.IGNORECASE)


def cache_folder() -> Path:
    if folder := os.environ.get("PETGAN_CACHE"):
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("petgan"))


def is_remote(spec: str) -> bool:
    return bool(_REMOTE.match(spec.strip()))


def file_sha256(path: Path) -> str:
    _check_size(path, path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download(url: str, sha256: str | None, suffix: str, progress: Progress | None = None) -> tuple[Path, str]:
    """The file in the cache, and its name on the server."""
    shown = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)  # passwords and tokens stay out of messages and sidecars
    if doi := _DOI.fullmatch(url):
        url = f"doi:{doi[1]}"
        if url.count("/") < 2:
            raise PetganError(f"{shown}: names an archive, not a file in it. Add the file: {url}/FILE{suffix}")
    elif not url.lower().startswith(("http://", "https://")):
        raise PetganError(f"{shown}: weights are fetched by https://, http:// or doi: only. Give one of those.")
    if sha256 is None:
        raise PetganError(f"{shown}: a download must be checked. Give its publisher's hash with `sha256`.")
    path = cache_folder() / f"{sha256}{suffix}"
    cached = path.is_file() and file_sha256(path) == sha256
    if not cached and (failure := _fetch(url, path, _Meter(shown, progress))):
        raise PetganError(f"{shown}: {failure} Nothing was kept.")
    return path, unquote(shown.rsplit("/", 1)[-1]) or sha256[:12]


def _fetch(url: str, path: Path, meter: _Meter) -> str | None:
    """Returns what went wrong, if anything."""
    import pooch
    import requests

    kind = pooch.DOIDownloader if url.startswith("doi:") else pooch.HTTPDownloader
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            partial = Path(folder, path.name)
            kind(progressbar=meter, chunk_size=2**16)(url, str(partial), None)
            if (found := file_sha256(partial)) != path.stem:
                return f"its SHA-256 is {found}, not {path.stem}. Check the address and the hash, or try again."
            partial.replace(path)
    except requests.HTTPError as error:
        return f"the server answered {getattr(error.response, 'status_code', 'with an error')}. Check the address."
    except requests.RequestException as error:
        return f"the download failed ({type(error).__name__}). Check the address and the connection, and try again."
    except OSError as error:
        return f"cannot write to {path.parent} ({error.strerror}). Set PETGAN_CACHE to another folder."
    except (ValueError, KeyError) as error:
        return f"could not be fetched ({error!s:.200}). Check the address."
    return None


def _check_size(name: Path | str, size: int) -> None:
    if size > MOST_BYTES:
        raise PetganError(
            f"{name}: weights may take at most {MOST_BYTES // 10**9} GB. Check that it is the right file."
        )


@dataclass
class _Meter:
    """What pooch takes for a progress bar. It also stops a download that is too large."""

    shown: str
    progress: Progress | None
    total: int = 0
    done: int = 0

    def update(self, count: int) -> None:
        self.done += count
        _check_size(self.shown, max(self.total, self.done))
        if self.progress and self.total:
            self.progress(min(self.done / self.total, 1))

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        """The caller owns the bar."""
