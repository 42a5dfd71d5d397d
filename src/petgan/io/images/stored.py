"""What every image reader returns: frames that load on demand, and the facts stored with them."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates
from petgan.core.isotopes import Moment
from petgan.io.images.suv import BQ_PER_ML, SUV_TYPES, Dosing

MAX_VOXELS = 500_000_000  # in one frame
UNKNOWN_UNITS = "unknown"
_UNITS = {
    "BQML": "Bq/mL",
    **{name.upper().replace("ML", volume): name for name in BQ_PER_ML for volume in ("ML", "CC", "CCM", "CM3")},
    "GML": "SUV",
    "CM2ML": "SUV (BSA)",
    "CNTS": "counts",
    "PROPCNTS": "proportional counts",
    "CPS": "counts/s",
    "PROPCPS": "proportional counts/s",
    "1CM": "1/cm",
    "NONE": UNKNOWN_UNITS,
    "N/A": UNKNOWN_UNITS,
}


@dataclass(frozen=True)
class ImageFacts:
    """None means that the source does not say."""

    subject: str | None = None
    method: str | None = None
    scanner: str | None = None
    reconstruction: str | None = None
    # The moment to which decay is corrected: on the local clock, or else marked as UTC.
    reference_time: Moment | None = None
    decay_corrected: bool | None = None
    half_life_s: float | None = None
    duration_s: float | None = None  # of the frames that were read
    kvp: float | None = None  # of a CT
    oriented: bool = True  # whether the file says which side is the patient's left
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class StoredImage:
    load: Callable[[int], Array]  # a frame, counted from 0, as (z, y, x)
    frames: int
    affine_lps: Coordinates
    units: str
    facts: ImageFacts
    files: tuple[Path, ...]
    starts_s: tuple[float, ...] | None = None
    durations_s: tuple[float, ...] | None = None
    dosing: Callable[[int], Sequence[Dosing]] = lambda frame: [Dosing()]  # for the whole frame, or for each plane
    segments: Mapping[int, str] = field(default_factory=dict)  # of a segmentation, whose layers are the frames
    gap: str = ""  # which slices are missing; they load as NaN


def known_units(text: str) -> str:
    """petgan's spelling of a unit, from DICOM's code, UCUM or another writer's spelling."""
    code = text.upper().replace(" ", "")
    if (suv := re.search(r"SUV([^}]*)", code)) and (kind := re.sub(r"[\W_]", "", suv[1])) in ("", "BW", *SUV_TYPES):
        return f"SUV ({kind})" if kind in SUV_TYPES else "SUV"
    return _UNITS.get(code, text or UNKNOWN_UNITS)


def finite(value: Any) -> float | None:
    """An optional header value as a number, or None if it is not one."""
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        return None


def check_size(path: Path, shape: Sequence[int]) -> None:
    size = " x ".join(map(str, shape))
    if min(shape) < 1:
        raise PetganError(f"{path}: the header gives an empty image, {size}. Export the image again.")
    if math.prod(shape) > MAX_VOXELS:
        raise PetganError(f"{path}: {size} is more than the limit of {MAX_VOXELS:,} voxels a frame. Crop the image.")


def per_frame(values: Any, frames: int, above: float = -math.inf) -> tuple[float, ...] | None:
    """One number for each frame, or None unless all are known."""
    numbers = map(finite, values if isinstance(values, list) else [values])
    known = tuple(number for number in numbers if number is not None and number > above)
    return known if len(known) == frames else None


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Writers break minor rules all the time, and libraries report real damage with many kinds of exception."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (PetganError, MemoryError, PermissionError):
        raise
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2][:160]
        raise PetganError(
            f"{path}: is cut short, damaged or not the format its name says ({cause}). Copy or export it again."
        ) from error


def starts_with(file: Path, start: bytes | tuple[bytes, ...], at: int = 0) -> bool:
    with file.open("rb") as stream:
        return stream.read(at + 16).startswith(start, at)


def is_dicom(file: Path) -> bool:
    return starts_with(file, b"DICM", 128) or starts_with(file, b"\x08\x00")  # old archives leave out the preamble
