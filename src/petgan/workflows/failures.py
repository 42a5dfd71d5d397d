"""Putting a failure into words for the user."""

from __future__ import annotations

from petgan.core.errors import PetganError


def explain(error: BaseException) -> str:
    if isinstance(error, PetganError):
        return str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}. Check the path, its permissions and the free space."
    if isinstance(error, MemoryError):
        return "out of memory. Ask for a smaller job, or use a machine with more."
    return f"petgan failed unexpectedly ({type(error).__name__}: {error}). Please report this, with the command."
