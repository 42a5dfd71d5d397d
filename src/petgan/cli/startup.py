"""Settings for a process that lives for seconds, most of which would go on importing libraries and on leaving.

Only the command applies them. A program that imports petgan keeps its process as it was.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

# torch's import order is delicate, so any other release, and any CUDA build, is imported whole.
CHECKED_TORCH = "2.13"
# These take a third of the time that importing torch does. Until they are loaded, `torch.Generator()` raises.
_FOR_COMPILING = ("torch._meta_registrations", "torch.export")
_TRAINING_NOTHING = ("reconstruct", "demo", "simulate", "simulate-artefacts")
_FOR_DOWNLOADING = ("requests",)  # pydicom imports it, to fetch its own sample files
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _Deferred(ModuleType):
    """Stands in for a module until something is asked of it. `LazyLoader` would load at the first import statement."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, None)

    def __getattr__(self, name: str) -> Any:
        if name == "__file__":  # `inspect` asks this of every module
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)


def prepare(arguments: Sequence[str]) -> None:
    """Call this with the command line, before torch is imported."""
    gc.set_threshold(50_000, 20, 100)  # at the default, importing torch sets off hundreds of collections
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # NumPy's idle threads would spin, and hold up torch's
    _reuse_memory()
    if arguments and arguments[0] in _TRAINING_NOTHING:
        spec = find_spec("torch")
        checked = spec and spec.origin and any(Path(spec.origin).parents[1].glob(f"torch-{CHECKED_TORCH}.*+cpu*"))
        for name in _FOR_DOWNLOADING + _FOR_COMPILING * bool(checked):
            sys.modules.setdefault(name, _Deferred(name))


def _reuse_memory() -> None:
    """Have glibc keep freed blocks. Taking fresh pages for every tensor costs as much as the arithmetic on it."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def leave(status: list[int]) -> None:
    """End without taking torch's modules apart, which is slower than writing the image."""
    if status and "torch" in sys.modules:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status[0])
