"""The one exception that users are meant to see, and the words for the others."""

import errno
import re

_WINDOWS_IN_USE = (32, 33)  # sharing and lock violations


class PetganError(Exception):
    """Input that petgan cannot use. The message names the file or option, the cause and the remedy."""


def out_of_memory(error: BaseException) -> bool:
    """torch raises a `RuntimeError` for it, and only its text tells for the CPU, cuBLAS and cuDNN."""
    said = re.search(r"out of memory|can't allocate memory|not enough memory|ALLOC\w*_FAILED", str(error))
    named = type(error).__name__ == "OutOfMemoryError"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(said or named))


def remedy(error: OSError) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "Free some space, or write to another disk."
    if getattr(error, "winerror", None) in _WINDOWS_IN_USE or error.errno in (errno.EBUSY, errno.ETXTBSY):
        return "It is locked by another program. Close it there, and run this again."
    if isinstance(error, PermissionError):
        return "Check its permissions, and close it if it is open in another program."
    return "Check the path."


def explain(error: BaseException) -> str:
    """The cause and the remedy of any failure."""
    if isinstance(error, PetganError):
        return str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}. {remedy(error)}"
    if out_of_memory(error):
        if isinstance(error, MemoryError) or "CPUAllocator" in str(error):
            return "out of memory. Ask for a smaller job, or use a machine with more."
        return 'the GPU is out of memory. Free it of other jobs, ask for a smaller one, or use `device="cpu"`.'
    return f"petgan failed unexpectedly ({type(error).__name__}: {error}). Please report this, with the command."
