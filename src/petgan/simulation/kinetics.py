"""FDG uptake from the irreversible two-compartment model. Times are minutes after injection."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from petgan.core.geometry import Coordinates

STATIC_FRAME_MIN = (53.0, 60.0)  # the paper's frame, in which contrasts are stated
_STEP_MIN = 1 / 600


@dataclass(frozen=True)
class Rates:
    """Rate constants per minute, and the share of the tissue that is blood."""

    k1: float
    k2: float
    k3: float
    blood: float


GREY = Rates(0.102, 0.130, 0.062, 0.05)
WHITE = Rates(0.054, 0.109, 0.045, 0.03)
SOFT_TISSUE = Rates(0.030, 0.200, 0.020, 0.02)
LESION = Rates(0.110, 0.120, 0.130, 0.05)
BLOOD = Rates(0.0, 1.0, 0.0, 1.0)


def plasma(t_min: Coordinates) -> Coordinates:
    """Feng's three-exponential input function, in arbitrary units."""
    fast, middle, slow = (np.exp(-rate * t_min) for rate in (4.134, 0.1191, 0.0104))
    return (851.1 * t_min - 21.88 - 20.81) * fast + 21.88 * middle + 20.81 * slow


def frame_mean(rates: Rates, start_min: float, end_min: float) -> float:
    """The tissue's mean concentration over a frame, corrected for decay, in the units of `plasma`."""
    t = np.arange(0, end_min + 2 * _STEP_MIN, _STEP_MIN)
    supply = plasma(t)
    outflow = rates.k2 + rates.k3
    response = rates.k1 * (rates.k3 + rates.k2 * np.exp(-outflow * t)) / outflow
    size = 1 << (2 * t.size).bit_length()
    tissue = np.fft.irfft(np.fft.rfft(supply, size) * np.fft.rfft(response, size), size)[: t.size] * _STEP_MIN
    curve = (1 - rates.blood) * tissue + rates.blood * supply
    return max(0.0, float(np.interp(np.linspace(start_min, end_min, 512), t, curve).mean()))


@cache
def static(rates: Rates) -> float:
    return frame_mean(rates, *STATIC_FRAME_MIN)


def relative_uptake(rates: Rates, frame_min: tuple[float, float]) -> float:
    """Uptake in a frame over uptake in the static frame."""
    return frame_mean(rates, *frame_min) / static(rates)


def input_function(t_min: Coordinates) -> Coordinates:
    """The plasma's activity where grey matter has 1 in the static frame. Whole blood has the same."""
    return np.maximum(plasma(t_min), 0) / static(GREY)
