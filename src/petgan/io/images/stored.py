"""What every image reader returns: frames that load on demand, and the facts stored with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.geometry import Array, Coordinates

MAX_VOXELS = 500_000_000  # in one frame
UNKNOWN_UNITS = "unknown"
BQ_PER_ML = {"Bq/mL": 1.0, "kBq/mL": 1e3, "MBq/mL": 1e6}
HALF_LIVES_S = {
    "F-18": 6586.2,
    "C-11": 1221.8,
    "N-13": 597.9,
    "O-15": 122.24,
    "Cu-64": 45_724.0,
    "Ga-68": 4062.6,
    "Ge-68": 23_410_000.0,
    "Zr-89": 282_280.0,
    "Y-90": 230_580.0,
    "I-124": 360_810.0,
}
_UNITS = {
    "BQML": "Bq/mL",
    **{name.upper().replace("ML", volume): name for name in BQ_PER_ML for volume in ("ML", "CC", "CCM", "CM3")},
    "GML": "SUV",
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
    reference_time: datetime | time | None = None  # the moment to which decay is corrected, on the scanner's clock
    half_life_s: float | None = None
    suv_factor: float | None = None  # turns the values into body-weight SUV
    suv_obstacle: str = "the file records no dose and weight"  # why there is no factor
    notes: tuple[str, ...] = ()

    def with_suv(self, outcome: float | str) -> ImageFacts:
        """These facts with the outcome of `body_weight_suv`."""
        return replace(self, suv_obstacle=outcome) if isinstance(outcome, str) else replace(self, suv_factor=outcome)


@dataclass(frozen=True, eq=False)
class StoredImage:
    load: Callable[[int], Array]  # a frame, counted from 0, as (z, y, x)
    frames: int
    affine_lps: Coordinates
    units: str
    facts: ImageFacts
    files: tuple[Path, ...]
    durations_s: Sequence[float] | None = None
    starts_s: Sequence[float] | None = None


def known_units(text: str) -> str:
    """petgan's spelling of a unit, from DICOM's code or another writer's spelling."""
    return _UNITS.get(text.upper().replace(" ", ""), text or UNKNOWN_UNITS)


def half_life_of(nuclide: str) -> float | None:
    """In seconds, for a name such as `F-18`, `f18` or `18F`."""

    def plain(name: str) -> list[str]:
        return sorted(filter(str.isalnum, name.upper()), key=str.isdigit)

    return next((seconds for name, seconds in HALF_LIVES_S.items() if plain(name) == plain(nuclide)), None)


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


def body_weight_suv(
    units: str, weight_kg: float | None, dose_bq: float | None, half_life_s: float | None, delay_s: float | None
) -> float | str:
    """The factor from `units` to SUV, or the reason why there is none. `delay_s` is injection to reference time."""
    if units == "SUV":
        return 1.0
    if units not in BQ_PER_ML:
        return f"its units are {units}, not Bq/mL"
    if not weight_kg or weight_kg < 0:
        return "the body weight is not recorded"
    if not dose_bq or dose_bq < 0:
        return "the injected activity is not recorded"
    if not half_life_s or half_life_s < 0:
        return "the half-life is not recorded"
    if delay_s is None:
        return "the time of injection or of decay correction is not recorded"
    if not 0 <= delay_s < 20 * half_life_s:
        return f"the recorded injection is {delay_s / 60:.0f} minutes before the scan, which cannot be right"
    if weight_kg > 1000 or dose_bq < 1e4:
        return f"{weight_kg:g} kg and {dose_bq:g} Bq cannot be right; they may be in other units"
    return 1000 * BQ_PER_ML[units] * weight_kg / dose_bq * 2 ** (delay_s / half_life_s)
