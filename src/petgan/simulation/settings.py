"""What a simulation is asked to do. Importing this imports nothing heavy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum

from petgan.errors import PetganError


def require(option: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuse a value outside its range, and NaN."""
    if value is not None and not (low <= value <= high and math.isfinite(value)):
        wanted = f"{low:g} or more" if high == math.inf else f"{low:g} to {high:g}"
        raise PetganError(f"{option}: {value:g} is out of range. Give {wanted}.")


class Orientation(StrEnum):
    """Which slices of the head the scanner's planes show."""

    AXIAL = "axial"
    CORONAL = "coronal"
    SAGITTAL = "sagittal"


@dataclass(frozen=True)
class BrainSettings:
    grey_white: float = 4.0
    lesions: int = 0
    lesion_ratio: float = 2.0  # to grey matter
    orientation: Orientation = Orientation.AXIAL
    level_mm: float = 0.0  # of the middle plane, from the middle of the brain

    def __post_init__(self) -> None:
        require("--grey-white", self.grey_white, 0.01, 100)
        require("--lesions", self.lesions, 0, 200)
        require("--lesion-ratio", self.lesion_ratio, 0, 1000)
        require("--level", self.level_mm, -80, 80)
