"""Figures of known scanners. They fill only what a header lacks; docs/formats.md says which are unverified."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from petgan.core.errors import PetganError
from petgan.core.geometry import SinogramGeometry


def mashing(crystals: int, views: int) -> int:
    """How many of the ring's views each stored view sums."""
    return max(round(crystals / (2 * views)), 1)


def mashing_rad(crystals: int, views: int) -> float:
    """Summing neighbouring views turns the first one by this angle, which no header states."""
    return (mashing(crystals, views) - 1) * math.pi / crystals if crystals and not crystals % (2 * views) else 0.0


@dataclass(frozen=True)
class Scanner:
    """Rings and crystals include the virtual ones that stand for the gaps between blocks."""

    key: str
    name: str
    models: tuple[str, ...]  # Siemens model numbers
    rings: int
    crystals: int
    face_radius_mm: float
    ring_mm: float
    face_bin_mm: float  # as Siemens headers give it, without the depth of interaction
    bins: int
    views: int
    span: int
    max_difference: int
    resolution_fwhm_mm: float
    depth_mm: float = 6.7
    gap_period: int | None = None  # one crystal in so many is virtual
    ring_gap_period: int | None = None  # and one ring in so many
    view_offset_rad: float = 0.0
    verified: bool = True
    pixel_mm: float | None = None  # of the vendor's images, where the depth of interaction does not explain it
    has_ct: bool = True
    manufacturer: str = "Siemens"
    tof_bins: int = 1
    tof_window_ps: float = 0.0  # the coincidence window, which the TOF bins fill
    tof_fwhm_ps: float = 0.0  # as the vendor's reconstruction has it
    tof_offset_ps: float = 0.0
    energy_window_kev: tuple[float, float] = (435.0, 650.0)
    energy_resolution: float = 0.115  # the FWHM at 511 keV, as a share
    block_rings: int = 14  # the virtual one included
    sensitivity_cps_per_kbq: float = 9.6  # NEMA NU 2, at `max_difference`

    @property
    def ring_pairs(self) -> int:
        return self.rings**2 - (self.rings - self.max_difference) * (self.rings - self.max_difference - 1)

    @property
    def radius_mm(self) -> float:
        return self.face_radius_mm + self.depth_mm

    @property
    def bin_mm(self) -> float:
        return self.pixel_mm or self.face_bin_mm * self.radius_mm / self.face_radius_mm

    @property
    def caveats(self) -> tuple[str, ...]:
        """Notes for a scan that takes figures from the table."""
        note = f"The table's figures for the {self.name} are unverified; check the size of a phantom."
        return () if self.verified else (note,)

    def virtual_rings(self, rings: int) -> range:
        period = self.ring_gap_period
        return range(period - 1, rings, period) if period else range(0)

    def geometry(self, arc_corrected: bool = True) -> SinogramGeometry:
        """The scanner's usual stack of direct sinograms."""
        first_view_rad = self.view_offset_rad + mashing_rad(self.crystals, self.views)
        arc_mm = None if arc_corrected else self.bin_mm * self.crystals / math.pi
        planes = 2 * self.rings - 1
        return SinogramGeometry(planes, self.views, self.bins, self.ring_mm / 2, self.bin_mm, first_view_rad, arc_mm)


UNKNOWN = Scanner("", "", (), 0, 0, math.nan, math.nan, math.nan, 0, 0, 0, 0, math.nan)
_MCT = Scanner("mct", "Biograph mCT", ("1104",), 55, 672, 427.6, 4.054, 2.005, 400, 168, 11, 49, 4.4, 6.7, 14, 14)
_MMR = Scanner("mmr", "Biograph mMR", ("2008",), 64, 504, 328.0, 4.0625, 2.0445, 344, 252, 11, 60, 4.3, 6.7, 9)
_VISION = Scanner("vision", "Biograph Vision", ("1208",), 80, 798, 410.0, 3.29114, 1.6, 520, 50, 19, 79, 3.6, 10.0, 21)
_MCT = replace(_MCT, tof_bins=13, tof_window_ps=4062.5, tof_fwhm_ps=580.0, tof_offset_ps=39.0625)
_VISION = replace(
    _VISION, view_offset_rad=0.0324, tof_bins=33, tof_window_ps=4726.62, tof_fwhm_ps=214.0, tof_offset_ps=4.333
)
_VISION = replace(_VISION, energy_window_kev=(435.0, 585.0), energy_resolution=0.1, pixel_mm=1.65)
_VISION = replace(_VISION, block_rings=10, sensitivity_cps_per_kbq=16.4)
_MMR = replace(_MMR, energy_window_kev=(430.0, 610.0), energy_resolution=0.145, has_ct=False)
_MMR = replace(_MMR, block_rings=8, sensitivity_cps_per_kbq=15.0)
_LIKE_MCT = replace(_MCT, verified=False)
_HORIZON = replace(_LIKE_MCT, crystals=560, face_radius_mm=360.0, face_bin_mm=2.02, bins=360, views=140)
_HORIZON = replace(_HORIZON, tof_fwhm_ps=540.0)
_TRUEPOINT = replace(_LIKE_MCT, bins=336, views=336, tof_bins=1, tof_window_ps=0.0, tof_fwhm_ps=0.0, tof_offset_ps=0.0)
_THREE_BLOCKS: dict = {"rings": 41, "max_difference": 27, "sensitivity_cps_per_kbq": 4.8}  # the mCT's, by ring pairs

SCANNERS = (
    replace(_HORIZON, key="horizon", name="Biograph Horizon", models=("1113",), **_THREE_BLOCKS),
    replace(_HORIZON, key="horizon-4r", name="Biograph Horizon 4R", models=("1114",)),
    _MCT,
    replace(_LIKE_MCT, key="mct-3r", name="Biograph mCT 3R", models=("1103",), **_THREE_BLOCKS),
    _MMR,
    _VISION,
    replace(
        _VISION,
        key="quadra",
        name="Biograph Vision Quadra",
        models=("1232",),
        rings=323,
        max_difference=85,
        ring_gap_period=81,
        sensitivity_cps_per_kbq=83.0,
    ),
    replace(_TRUEPOINT, key="truepoint", name="Biograph TruePoint", models=("1093",), **_THREE_BLOCKS),
    replace(_TRUEPOINT, key="truev", name="Biograph TruePoint TrueV", models=("1094",), max_difference=38),
    replace(
        _TRUEPOINT,
        key="biograph-16",
        name="Biograph 16",
        models=("1080",),
        face_radius_mm=412.0,
        depth_mm=7.0,
        ring_mm=4.0,
        face_bin_mm=2.0,
        **_THREE_BLOCKS,
    ),
)


def _bare(name: str) -> str:
    return re.sub(r"siemens|biograph|[\W_]", "", name.lower())


def known_scanner(name: str) -> Scanner | None:
    """The scanner of a key, a name or a model number."""
    bare = _bare(name)
    for scanner in SCANNERS:
        if bare in (_bare(scanner.key), _bare(scanner.name), *scanner.models):
            return scanner
    return _VISION if re.fullmatch(r"12\d\d|vision\d+", bare) else None


def find_scanner(name: str) -> Scanner:
    if scanner := known_scanner(name):
        return scanner
    raise PetganError(f"`scanner`: '{name}' is unknown. Choose from {', '.join(s.key for s in SCANNERS)}.")


def scanner_with_sampling(bins: int, views: int, rings: int | None) -> Scanner | None:
    """The only scanner with that sampling, for headers that name no model."""
    matches = [s for s in SCANNERS if (s.bins, s.views) == (bins, views) and rings in (s.rings, None)]
    return matches[0] if len(matches) == 1 else None
