"""How a scan is to be read, corrected and rebinned. Importing this does not import NumPy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from petgan.core.errors import PetganError
from petgan.core.overrides import Overrides, require_positive


class Rebinning(StrEnum):
    AUTO = "auto"  # FORE, unless the counts are too few
    FORE = "fore"
    SSRB = "ssrb"


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Overrides):
    """The input options of every command that reads a scan; see docs/formats.md. Paths can be given as text."""

    norm: Path | None = None  # a multiplier
    acf: Path | None = None  # a multiplier
    mu_map: Path | None = None
    mu_scale: float | None = None  # turns the map's values into 1/cm
    mu_shift_mm: tuple[float, float, float] | None = None  # LPS
    background: Path | None = None  # randoms plus scatter, in counts
    randoms: Path | None = None  # in counts
    scatter: Path | None = None  # in counts
    e7_folder: Path | None = None
    ring_pairs: bool | None = None  # None: for raw Siemens data without a norm
    decay: bool | None = None  # None: whenever the header allows it
    frame_length: bool | None = None  # None: for list mode, several frames or beds, and calibrated data
    calibration: float | None = None  # Bq/mL per corrected count per second and mm
    rebinning: Rebinning = Rebinning.AUTO
    frames: str | None = None
    keep: float = 1.0  # the fraction of list-mode events
    keep_seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("norm", "acf", "mu_map", "background", "randoms", "scatter", "e7_folder"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, Path(path))
        if self.rebinning not in list(Rebinning):
            raise PetganError(f"--rebin: '{self.rebinning}' is unknown. Choose from {', '.join(Rebinning)}.")
        if not all(map(math.isfinite, self.mu_shift_mm or ())):
            raise PetganError(f"--mu-shift: {self.mu_shift_mm} is not a distance. Give three numbers in mm.")
        if not self.mu_map and (self.mu_scale or self.mu_shift_mm):
            raise PetganError("--mu-scale and --mu-shift need a map. Give --mu-map, or leave them out.")
        require_positive("--calibration", self.calibration)
        require_positive("--mu-scale", self.mu_scale)
        if not 0 < self.keep <= 1:
            raise PetganError(f"--keep: {self.keep} is not a fraction. Give one above 0 and at most 1, such as 0.1.")
        if self.keep_seed < 0:
            raise PetganError(f"--keep-seed: {self.keep_seed} is negative. Give 0 or more.")
        if self.acf and self.mu_map:
            raise PetganError("--acf and --mu-map would correct attenuation twice. Give one of them.")
        if self.background and (self.randoms or self.scatter):
            raise PetganError("--background already holds randoms and scatter. Give it, or --randoms and --scatter.")
