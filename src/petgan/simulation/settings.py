"""What a simulation is asked to do. Importing this imports nothing heavy."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

from petgan.core.errors import PetganError
from petgan.core.options import Options, option

TRUES_PER_PLANE, LIST_MODE_TRUES = 400_000, 5_000_000
MOST_COUNTS, MOST_EVENTS = 10**13, 10**9
LIST_MODE_S = 600.0
MOST_CASES = 200
_SUFFIXES = {"k": 1e3, "m": 1e6, "g": 1e9}


def parse_numbers(name: str, text: str) -> tuple[float, ...]:
    """A list separated by commas, semicolons or spaces. Counts may have k, M or G after them."""
    if name == "counts" and re.search(r"\d[, ]0\d\d\b|^\s*\d{1,3}([, ]\d{3})+\s*$", text):
        raise PetganError(f"`counts`: '{text}' could be one number or a list. Write numbers like 2e6 or 2M.")
    numbers = []
    for word in re.findall(r"[^,;\s]+", text) or [text]:
        bare = word.lower().replace("\u2212", "-").removesuffix("\u00b0")
        scale = _SUFFIXES.get(bare[-1:]) if name == "counts" else None
        try:
            numbers.append(float(bare[:-1]) * scale if scale else float(bare))
        except ValueError:
            raise PetganError(f"`{name}`: '{word}' is not a number. Write numbers like 5, 2.5 or 2e6.") from None
    return tuple(numbers)


def _parse_total(text: str) -> float:
    total, *more = parse_numbers("counts", text)
    if more:
        raise PetganError("`counts`: simulate makes one scan. For a sweep, use simulate-artefacts.")
    return total


def _parse_motion(text: str) -> tuple[tuple[float, ...], ...]:
    cases = re.findall(r"[^,;\s]+", re.sub(r"(?<=\d)\s*\+\s+", "+", text)) or [text]
    return tuple(parse_numbers("motion", re.sub(r"(?<=[\d.])\+", ",", case)) for case in cases)


def _parse_move(text: str) -> tuple[tuple[float, ...]]:
    return (parse_numbers("rigid", text),)


def _listed(name: str, text: str, metavar: str, low: float, high: float, **more: Any) -> Any:
    return option((), f"--{name}", text, metavar, low=low, high=high, **{"parse": partial(parse_numbers, name)} | more)


_brain, _nema, _scanner = (partial(option, panel=title) for title in ("Brain", "NEMA phantom", "Scanner"))


class Orientation(StrEnum):
    AXIAL = "axial"
    CORONAL = "coronal"
    SAGITTAL = "sagittal"


@dataclass(frozen=True)
class BrainSettings(Options):
    grey_white: float = _brain(4.0, "--grey-white", "Grey over white matter.", "RATIO", low=0.01, high=100)
    lesions: int = _brain(0, "--lesions", "Random lesions of 6 to 16 mm.", "N", low=0, high=200)
    lesion_ratio: float = _brain(2.0, "--lesion-ratio", "Lesions over grey matter.", "RATIO", low=0, high=1000)
    orientation: Orientation = _brain(Orientation.AXIAL, "--orientation", "Which slices the planes show.")
    level_mm: float = _brain(0.0, "--level", "The middle plane, from the brain's middle.", "MM", low=-80, high=80)


@dataclass(frozen=True)
class NemaSettings(Options):
    spheres: tuple[float, ...] = _listed(
        "spheres", "Six activities, from small to large.", "LIST", 0, 1e12, panel="NEMA phantom"
    )
    background: float = _nema(1.0, "--background-activity", "The background's activity.", "A", low=0, high=1e12)
    ratio: float | None = _nema(None, "--ratio", "Hot spheres over background. Default: 8.", "R", low=0, high=1e6)
    cold: int | None = _nema(None, "--cold", "How many of the largest are cold. Default: 2.", "N", low=0, high=6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spheres and (self.ratio, self.cold) != (None, None):
            raise PetganError("`spheres` gives every activity already. Leave out `ratio` and `cold`.")
        if len(self.activities) != 6 or not (self.spheres or self.background):
            raise PetganError("`spheres`: the phantom has six. Give six activities, such as 8,8,8,8,0,0.")

    @property
    def activities(self) -> tuple[float, ...]:
        ratio, cold = 8.0 if self.ratio is None else self.ratio, 2 if self.cold is None else self.cold
        return self.spheres or (ratio * self.background,) * (6 - cold) + (0.0,) * cold


@dataclass(frozen=True)
class ScannerSettings(Options):
    """None takes the figure from the scanner table."""

    scanner: str = _scanner("horizon", "--scanner", "mct, mmr, vision, ... It gives the defaults below.", "NAME")
    planes: int | None = _scanner(None, "--planes", "An image gets no more than it fills.", "N", low=1, high=1000)
    views: int | None = _scanner(None, "--views", "Over half a rotation.", "N", low=8, high=1024)
    bins: int | None = _scanner(None, "--bins", "In each view.", "N", low=16, high=1024)
    bin_mm: float | None = _scanner(None, "--bin-size", "At the centre.", "MM", low=0.2, high=20)
    plane_mm: float | None = _scanner(None, "--plane-spacing", "Half the ring spacing.", "MM", low=0.2, high=20)
    psf_fwhm_mm: float | None = _scanner(None, "--psf-fwhm", "Gaussian blur; 0 for none.", "MM", low=0, high=30)
    arc_corrected: bool = _scanner(True, "--arc-corrected/--not-arc-corrected", "Whether bins are evenly spaced.")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    """What both simulation commands take."""

    scanner: ScannerSettings = ScannerSettings()
    mu_map: Path | None = option(None, "--mu-map", "A map or CT. Default: water inside the outline.", "IMAGE")
    frame: str | None = option(None, "--frame", "Of an image with several: one, from 1, or their mean.", "N|mean")
    rigid: tuple[tuple[float, ...], ...] = _listed(
        "rigid", "Add a pose: degrees and mm in LPS. May repeat.", "RX,RY,RZ,X,Y,Z", -180, 180, parse=_parse_move
    )
    subject: str | None = option(None, "--subject", "Record this name, and no input file's.", "NAME")
    seed: int = option(0, "--seed", "The same seed gives the same bytes.", "N", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(len(move) != 6 for move in self.rigid):
            raise PetganError("`rigid`: give three rotations in degrees and three shifts in mm, as in 5,0,3,2,0,-4.")


@dataclass(frozen=True, kw_only=True)
class SimulateOptions(SourceOptions):
    brain: BrainSettings = BrainSettings()
    nema: NemaSettings = NemaSettings()
    labels: Path | None = _brain(None, "--labels", "A label map numbered as BrainWeb's.", "IMAGE")
    frames: str | None = _brain(None, "--frames", "A dynamic scan, such as 6x10s,4x1min,11x5min.", "SPEC")
    counts: float | None = option(
        None,
        "--counts",
        "All trues, as 20M. Default: 400k a plane, or 5M in list mode.",
        "N",
        low=1,
        high=MOST_COUNTS,
        parse=_parse_total,
    )
    noise: bool = option(True, "--noise/--no-noise", "Poisson noise.")
    attenuation: bool = option(True, "--attenuation/--no-attenuation", "Attenuate, and then correct.")
    randoms: float = option(0.3, "--randoms", "Randoms over trues.", "RATIO", low=0, high=100)
    scatter: float = option(0.25, "--scatter", "Scatter over trues plus scatter.", "FRACTION", low=0, high=0.9)
    raw: bool = option(False, "--raw", "Also write the prompts and their corrections.")
    list_mode: bool = option(False, "--list-mode", "Follow photons, and write a scanner's 3D list mode and norm.")
    duration_s: float | None = option(None, "--duration", "Of static list mode. Default: 600.", "S", low=1, high=21600)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.list_mode:
            self._check_list_mode()
        elif self.rigid or self.duration_s:
            raise PetganError("`rigid` and `duration_s` need `list_mode`. To move a sinogram, use simulate-artefacts.")
        if self.counts and not self.noise:
            raise PetganError("`counts` sets the noise, and `noise=False` removes it. Give one of them.")
        if self.raw and self.frames:
            raise PetganError("`raw` writes one frame. Leave out `frames`, or `raw`.")
        if self.mu_map and not self.attenuation:
            raise PetganError("`mu_map` has no use with `attenuation=False`. Give one of them.")

    def _check_list_mode(self) -> None:
        fixed = {"noise", "raw", "bin_mm", "plane_mm", *["scatter"] * bool(self.scatter)}
        if stray := sorted(fixed & self.given().keys()):
            raise PetganError(f"In `list_mode`, the physics and the crystals decide `{stray[0]}`. Leave it out.")
        if self.frames and self.duration_s:
            raise PetganError("`frames` set the length of the scan. Leave out `duration_s`.")
        if (self.counts or LIST_MODE_TRUES) * (1 + 2 * self.randoms) > MOST_EVENTS:
            raise PetganError(f"The list mode would pass the limit of {MOST_EVENTS:,} events. Give fewer `counts`.")


@dataclass(frozen=True, kw_only=True)
class ArtefactOptions(SourceOptions):
    """`counts`, `motion`, `cavities` and `wedge` list the values of a sweep, and every combination is made."""

    counts: tuple[float, ...] = _listed("counts", "Poisson noise at this total, or thinning.", "N", 1, MOST_COUNTS)
    motion: tuple[tuple[float, ...], ...] = _listed(
        "motion", "Add a copy rotated about the axis. 2+5+10 adds three.", "DEGREES", -180, 180, parse=_parse_motion
    )
    motion_share: float | None = option(
        None, "--motion-share", "Of the scan, spent moved. Default: 0.3, or equal frames.", "SHARE", low=0.01, high=0.99
    )
    as_frames: bool = option(False, "--as-frames", "Write each pose as a frame, and not their sum.")
    cavities: tuple[int, ...] = _listed("cavities", "Cut out this many cold balls. Needs an image.", "N", 0, 200)
    cavity_mm: float = option(12.0, "--cavity-size", "Their diameter.", "MM", low=2, high=100)
    wedge: tuple[float, ...] = _listed("wedge", "Cut out a cold sector. Needs an image.", "DEGREES", 0, 180)
    attenuate: bool = option(False, "--attenuate", "Attenuate, and leave it uncorrected.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.as_frames or self.motion_share) and not (self.motion or self.rigid):
            raise PetganError("`as_frames` and `motion_share` need a move. Add `motion` or `rigid`.")
        if self.mu_map and not self.attenuate:
            raise PetganError("`mu_map` is the map that `attenuate` uses. Add `attenuate`, or leave it out.")
        sweeps = (self.counts, self.motion, self.cavities, self.wedge)
        if not (any(sweeps) or self.rigid or self.attenuate):
            raise PetganError(
                "No artefact is given. Add `counts`, `motion`, `rigid`, `cavities`, `wedge` or `attenuate`."
            )
        if (cases := math.prod(len(values) or 1 for values in sweeps)) > MOST_CASES:
            raise PetganError(f"The lists make {cases} cases, past the limit of {MOST_CASES}. Split the sweep.")
