"""Choosing where torch computes."""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
from contextlib import suppress
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.options import option

HELP = "Where to compute: auto, cpu, cuda or cuda:N. auto takes a CUDA GPU if there is one."


def device_name(text: str) -> str:
    """Check the spelling alone, which needs no torch."""
    name = text.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d*))?", name):
        raise PetganError(f"`device`: '{text}' is unknown. Choose from auto, cpu, cuda, or a GPU such as cuda:1.")
    return name


def device_option() -> Any:
    """The field `device` of an `Options` class."""
    return option("auto", "--device", HELP, "DEVICE", parse=device_name)


def memory_bytes() -> float:
    """Of the whole machine. Where the system does not say, there is no limit."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def release_memory() -> None:
    """Hand glibc's freed blocks back to the system. For a whole TOF sinogram they are a quarter of the peak."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


def choose_device(name: str = "auto") -> str:
    """Turn "auto", "cpu", "cuda" or "cuda:N" into the name of a torch device that exists."""
    name = device_name(name)
    if name == "cpu":
        return name
    import torch

    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.cuda.is_available():
        cause = "finds no CUDA GPU" if torch.version.cuda else "was built without CUDA"
        raise PetganError(
            f'`device="{name}"`: this torch {cause}. Use `device="cpu"`, or a CUDA build of torch and a GPU.'
        )
    if int(name.partition(":")[2] or 0) >= (count := torch.cuda.device_count()):
        raise PetganError(f'`device="{name}"`: there is no such GPU. The last is cuda:{count - 1}.')
    return name
