"""What a simulation is asked to do. Importing this imports nothing heavy."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from petgan.core.errors import PetganError

TRUES_PER_PLANE = 400_000
MOST_COUNTS = 1e13
MOST_CASES = 200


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


@dataclass(frozen=True)
class NemaSettings:
    spheres: tuple[float, ...] = (8.0, 8.0, 8.0, 8.0, 0.0, 0.0)  # activities, from small to large
    background: float = 1.0

    def __post_init__(self) -> None:
        if len(self.spheres) != 6:
            raise PetganError("--spheres: the phantom has six. Give six activities, such as 8,8,8,8,0,0.")
        for activity in self.spheres:
            require("--spheres", activity, 0, 1e12)
        require("--background-activity", self.background, 0, 1e12)


@dataclass(frozen=True)
class ScannerSettings:
    """None takes the figure from the scanner table."""

    scanner: str = "horizon"
    planes: int | None = None
    views: int | None = None
    bins: int | None = None
    bin_mm: float | None = None
    plane_mm: float | None = None
    psf_fwhm_mm: float | None = None
    arc_corrected: bool = True

    def __post_init__(self) -> None:
        require("--planes", self.planes, 1, 1000)
        require("--views", self.views, 8, 1024)
        require("--bins", self.bins, 16, 1024)
        require("--bin-size", self.bin_mm, 0.2, 20)
        require("--plane-spacing", self.plane_mm, 0.2, 20)
        require("--psf-fwhm", self.psf_fwhm_mm, 0, 30)


@dataclass(frozen=True)
class SimulateOptions:
    scanner: ScannerSettings = ScannerSettings()
    brain: BrainSettings = BrainSettings()
    nema: NemaSettings = NemaSettings()
    labels: Path | None = None
    mu_map: Path | None = None  # for an activity image; None fills its outline with water
    frame: str | None = None  # of an activity image that has several
    frames: str | None = None  # a dynamic brain's schedule, from the injection
    counts: float | None = None  # expected trues in all planes and frames; None is `TRUES_PER_PLANE` in each plane
    noise: bool = True
    attenuation: bool = True
    randoms: float = 0.3  # over trues
    scatter: float = 0.25  # over trues plus scatter
    raw: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        require("--counts", self.counts, 1, MOST_COUNTS)
        require("--randoms", self.randoms, 0, 100)
        require("--scatter", self.scatter, 0, 0.9)
        require("--seed", self.seed, 0)
        if self.counts and not self.noise:
            raise PetganError("--counts sets the noise, and --no-noise removes it. Give one of them.")
        if self.raw and self.frames:
            raise PetganError("--raw writes one frame. Leave out --frames, or --raw.")
        if self.mu_map and not self.attenuation:
            raise PetganError("--mu-map has no use with --no-attenuation. Give one of them.")


@dataclass(frozen=True)
class ArtefactOptions:
    """Each tuple lists the values of a sweep, and every combination is made."""

    counts: tuple[float, ...] = ()
    motion: tuple[tuple[float, ...], ...] = ()  # for each case, the turns in degrees that share `motion_share`
    cavities: tuple[int, ...] = ()
    wedge: tuple[float, ...] = ()  # degrees
    rigid: tuple[tuple[float, ...], ...] = ()  # further poses in every case: three turns and three shifts, in LPS
    motion_share: float | None = None  # of the scan, away from the reference pose; None: 0.3, or equal frames
    as_frames: bool = False
    cavity_mm: float = 12.0
    attenuate: bool = False
    mu_map: Path | None = None
    frame: str | None = None
    scanner: ScannerSettings = ScannerSettings()
    seed: int = 0

    def __post_init__(self) -> None:
        turns = [degrees for case in self.motion for degrees in case]
        for option, values, low, high in (
            ("--counts", self.counts, 1, MOST_COUNTS),
            ("--motion", turns, -180, 180),
            ("--cavities", self.cavities, 0, 200),
            ("--wedge", self.wedge, 0, 180),
            ("--rigid", [value for move in self.rigid for value in move], -180, 180),
            ("--motion-share", [self.motion_share], 0.01, 0.99),
            ("--cavity-size", [self.cavity_mm], 2, 100),
            ("--seed", [self.seed], 0, math.inf),
        ):
            for value in values:
                require(option, value, low, high)
        if any(len(move) != 6 for move in self.rigid):
            raise PetganError("--rigid: give three turns in degrees and three shifts in mm, such as 5,0,3,2,0,-4.")
        if (self.as_frames or self.motion_share) and not (self.motion or self.rigid):
            raise PetganError("--as-frames and --motion-share need a move. Add --motion or --rigid.")
        if self.mu_map and not self.attenuate:
            raise PetganError("--mu-map is the map that --attenuate uses. Add --attenuate, or leave it out.")
        sweeps = (self.counts, self.motion, self.cavities, self.wedge)
        if not (any(sweeps) or self.rigid or self.attenuate):
            raise PetganError(
                "No artefact was asked for. Give --counts, --motion, --rigid, --cavities, --wedge or --attenuate."
            )
        if (cases := math.prod(len(values) or 1 for values in sweeps)) > MOST_CASES:
            raise PetganError(f"The lists make {cases} cases, past the limit of {MOST_CASES}. Split the sweep.")


def parse_number(option: str, word: str) -> float:
    """A number, perhaps with k, M or G after it."""
    bare = word.strip().lower().replace("\u2212", "-").removesuffix("\u00b0")
    scale = {"k": 1e3, "m": 1e6, "g": 1e9}.get(bare[-1:]) if option == "--counts" else None
    try:
        return float(bare[:-1]) * scale if scale else float(bare)
    except ValueError:
        raise PetganError(f"{option}: '{word.strip()}' is not a number. Write numbers like 5, 2.5 or 2e6.") from None


def split_list(option: str, texts: Iterable[str]) -> list[str]:
    """The items of lists separated by commas, semicolons or spaces."""
    words = []
    for text in texts:
        if option == "--counts" and re.search(r"\d[, ]0\d\d\b|^\s*\d{1,3}([, ]\d{3})+\s*$", text):
            raise PetganError(f"--counts: '{text}' could be one number or a list. Write numbers like 2e6 or 2M.")
        if not (found := re.findall(r"[^,;\s]+", re.sub(r"(?<=\d)\s*\+\s+", "+", text))):
            raise PetganError(f"{option}: is empty. Give a number.")
        words += found
    return words


def parse_numbers(option: str, texts: Iterable[str]) -> tuple[float, ...]:
    return tuple(parse_number(option, word) for word in split_list(option, texts))
