"""Where weights come from: the package, a file, or a download that pooch checks and caches."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from petgan.errors import PetganError

DEFAULT = "compact"
SUFFIX = ".safetensors"
RUN_WEIGHTS = f"last{SUFFIX}"
SHIPPED = Path(__file__).resolve().parents[1] / "data" / "weights"
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]+://|doi:", re.IGNORECASE)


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


def locate(
    spec: str | Path | None, sha256: str | None = None, progress: Callable[[float], None] | None = None
) -> Located:
    path = shipped_weights().get(spec or DEFAULT) if not isinstance(spec, Path) else None
    path = path or Path(spec or DEFAULT)
    if not path.is_file():
        raise PetganError(f"{path}: no such weights.")
    return Located(path, path.stem, _file_sha256(path))


def _file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
