"""The positron emitters that petgan knows, and their decay."""

from __future__ import annotations

import math
import re
from datetime import datetime, time
from typing import NamedTuple

Moment = datetime | time
LONGEST_UNDATED_HALF_LIFE_S = 3 * 3600  # with a longer one, a scan may come days after the injection


class Isotope(NamedTuple):
    symbol: str
    mass_number: int
    element: str
    half_life_s: float
    snomed_code: str  # DICOM PS3.16, context group 4020

    @property
    def name(self) -> str:
        return f"{self.symbol}-{self.mass_number}"

    @property
    def bids_name(self) -> str:
        return f"{self.symbol}{self.mass_number}"

    @property
    def dicom_meaning(self) -> str:
        return f"^{self.mass_number}^{self.element}"


F18 = Isotope("F", 18, "Fluorine", 6586.2, "77004003")
ISOTOPES = (
    F18,
    Isotope("C", 11, "Carbon", 1221.8, "40565003"),
    Isotope("N", 13, "Nitrogen", 597.9, "21576001"),
    Isotope("O", 15, "Oxygen", 122.24, "129504001"),
    Isotope("Na", 22, "Sodium", 82_110_000.0, "71633006"),
    Isotope("Cu", 64, "Copper", 45_724.0, "3932008"),
    Isotope("Ga", 68, "Gallium", 4062.6, "35337001"),
    Isotope("Ge", 68, "Germanium", 23_410_000.0, "53315004"),
    Isotope("Rb", 82, "Rubidium", 75.45, "79197006"),
    Isotope("Zr", 89, "Zirconium", 282_280.0, "63360001"),
    Isotope("Y", 90, "Yttrium", 230_580.0, "14691008"),
    Isotope("I", 124, "Iodine", 360_810.0, "40937006"),
)


def find_isotope(name: str | None) -> Isotope | None:
    """From any usual spelling: `F-18`, `f18`, `18F`, `Fluorine-18` or `^18^Fluorine`."""
    letters, digits = (re.sub(other, "", name or "").capitalize() for other in (r"[^A-Za-z]", r"\D"))
    return next((i for i in ISOTOPES if digits == str(i.mass_number) and letters in (i.symbol, i.element)), None)


def decay_factor(start_s: float, duration_s: float, half_life_s: float) -> float:
    """Turns a frame's mean activity into the activity `start_s` before the frame began."""
    rate = math.log(2) / half_life_s
    during = rate * duration_s / -math.expm1(-rate * duration_s) if duration_s else 1.0
    return math.exp(rate * start_s) * during


def mean_decay_s(duration_s: float, half_life_s: float) -> float:
    """How long after a frame's start the activity equals its mean over the frame."""
    return half_life_s * math.log2(decay_factor(0, duration_s, half_life_s))


def clock_difference_s(start: Moment, end: Moment, ahead_s: float = 0) -> float:
    """From the times of day alone: `end`, on a clock `ahead_s` ahead, lies 6 hours before to 18 after `start`."""
    seconds = 3600 * (end.hour - start.hour) + 60 * (end.minute - start.minute) + end.second - start.second
    return (seconds - ahead_s + 6 * 3600) % 86_400 - 6 * 3600
