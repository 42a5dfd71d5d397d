"""Settings for a process that lives for seconds. A program that imports petgan keeps its process as it was.

The figures are CPU seconds saved, of the 2.6 that the GAN takes for an 81-plane head on one thread.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def prepare(arguments: Sequence[str]) -> None:
    """Call this with the command line, before NumPy and torch are imported."""
    gc.set_threshold(50_000, 20, 100)  # 0.13 s: importing torch sets off hundreds of collections
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # 0.2 s for each idle thread of NumPy's, which would spin
    if "train" not in arguments[:1]:  # which runs for hours, and needs its memory
        _reuse_memory()


def _reuse_memory() -> None:
    """0.2 s of system time: glibc keeps freed blocks, where it would take fresh pages for every tensor."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def leave(status: list[int]) -> None:
    """0.5 s: end without taking torch's modules apart. petgan's libraries have run their exit handlers by now."""
    if status and "torch" in sys.modules:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status[0])
