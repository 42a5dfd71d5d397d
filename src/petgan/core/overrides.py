"""What a user says of a scan. It wins over the header and over the scanner table."""

from __future__ import annotations

import math
from dataclasses import dataclass

from petgan.core.errors import PetganError


def require_positive(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise PetganError(f"{flag}: {value} is not a positive number. Give one.")


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """None leaves the matter to the file."""

    scanner: str | None = None
    bin_mm: float | None = None  # at the centre, depth of interaction included
    plane_mm: float | None = None
    ring_radius_mm: float | None = None  # depth of interaction included
    first_view_deg: float | None = None  # the view offset plus the mashing term
    arc_corrected: bool | None = None
    by_view: bool | None = None  # for Siemens headers with swapped labels, and NumPy arrays
    patient_position: str | None = None
    already_corrected: tuple[str, ...] = ()  # names of `Correction`s that the header does not list

    def __post_init__(self) -> None:
        require_positive("--bin-size", self.bin_mm)
        require_positive("--plane-spacing", self.plane_mm)
        require_positive("--ring-radius", self.ring_radius_mm)
        if not math.isfinite(self.first_view_deg or 0):
            raise PetganError(f"--first-view: {self.first_view_deg} is not an angle. Give one in degrees.")


AS_STORED = Overrides()
