"""Simulated examples on disk. Several processes and runs may share them."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable
from pathlib import Path

import numpy as np

from petgan.core.errors import PetganError


def folder_for(identity: object) -> str:
    """A name for the examples of these settings."""
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]


def cached(path: Path, simulate: Callable[[], np.ndarray]) -> np.ndarray:
    """The array in `path`, memory-mapped. It is simulated first if the file is missing, or was cut short by a crash."""
    try:
        return np.load(path, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError):
        example = simulate()
    partial = path.with_name(f".{uuid.uuid4().hex}.npy")  # rivals write the same values, so either may win
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(partial, example)
        partial.replace(path)
    except OSError as error:
        if not path.exists():  # Windows refuses to replace a file that a rival has mapped
            raise PetganError(
                f"{path.parent}: cannot keep the simulated examples ({error.strerror or error}). "
                "Free some space, or give another folder with --cache."
            ) from None
    finally:
        partial.unlink(missing_ok=True)
    return example
