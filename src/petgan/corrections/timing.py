"""Corrections of a 2D stack: dead bins, decay, frame length and calibration."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from petgan.core.dead_bins import fill, fill_gaps, reciprocal  # noqa: F401
from petgan.core.sinogram import QUANTITATIVE, Correction, Sinogram, missing, noted  # noqa: F401


def decay_factor(start_s: float, duration_s: float, half_life_s: float) -> float:
    """Refers the mean activity of a frame to the time `start_s` before it began."""
    rate = math.log(2) / half_life_s
    return math.exp(rate * start_s) * rate * duration_s / -math.expm1(-rate * duration_s)


def scaled(sinogram: Sinogram, factor: float, *corrections: Correction) -> Sinogram:
    """The sinogram with `factor` in its multiplier, so that its values stay counts."""
    multiplier = np.ones((1, 1, 1), np.float32) if sinogram.multiplier is None else sinogram.multiplier
    info = replace(sinogram.info, corrections=sinogram.info.corrections | set(corrections))
    return replace(sinogram, multiplier=multiplier * np.float32(factor), info=info)


def correct_decay(sinogram: Sinogram) -> Sinogram:
    """Refer the data to the scan's start, if that is still to do and the half-life and timing are known."""
    info = sinogram.info
    if Correction.DECAY in info.corrections or not (info.half_life_s and info.duration_s):
        return sinogram
    start_s = info.frame_start_s or 0.0
    if abs(start_s) > 30 * info.half_life_s:
        return noted(sinogram, "The frame starts over 30 half-lives from the scan's start; decay is not corrected.")
    factor = decay_factor(start_s, info.duration_s, info.half_life_s)
    return scaled(replace(sinogram, info=replace(info, decay_factor=factor)), factor, Correction.DECAY)


def per_second(sinogram: Sinogram) -> Sinogram:
    info = sinogram.info
    if Correction.FRAME_LENGTH in info.corrections or not info.duration_s:
        return sinogram
    return scaled(sinogram, 1 / info.duration_s, Correction.FRAME_LENGTH)


def calibrate(sinogram: Sinogram, factor: float) -> Sinogram:
    """To Bq/mL, but only once every other correction is in."""
    info = sinogram.info
    if lacking := [kind for kind in QUANTITATIVE if kind not in info.corrections]:
        return noted(sinogram, f"The calibration is not applied: Bq/mL also needs {', '.join(lacking)}.")
    in_bq = replace(sinogram, info=replace(info, units="Bq/mL"))
    return scaled(in_bq, factor / (info.branching_fraction or 1), Correction.CALIBRATION)
