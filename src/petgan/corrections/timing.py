"""Corrections of a 2D stack: dead bins, decay, frame length and calibration."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from petgan.core.geometry import Array
from petgan.core.sinogram import Correction, ScanInfo, Sinogram

PHYSICAL = (Correction.RANDOMS, Correction.NORMALISATION, Correction.ATTENUATION, Correction.SCATTER)
QUANTITATIVE = (*PHYSICAL, Correction.DECAY, Correction.FRAME_LENGTH)


def missing(info: ScanInfo) -> list[str]:
    """The corrections that still stand between these data and Bq/mL."""
    return sorted(str(kind) for kind in (*QUANTITATIVE, Correction.CALIBRATION) if kind not in info.corrections)


def reciprocal(values: Array) -> Array:
    """Efficiency to multiplier and back: dead bins stay 0."""
    return np.divide(1, values, out=np.zeros(values.shape, np.float32), where=values > 0)


def _interpolate(values: Array, dead: NDArray[np.bool_], axis: int) -> NDArray[np.bool_]:
    """Fill dead bins in place from the nearest live ones along `axis`. Returns those that had none."""
    length = dead.shape[axis]
    index = np.arange(length, dtype=np.int16).reshape([-1 if other == axis else 1 for other in range(3)])
    before = np.maximum.accumulate(np.where(dead, np.int16(-1), index), axis)
    after = np.flip(np.minimum.accumulate(np.flip(np.where(dead, np.int16(length), index), axis), axis), axis)
    stranded = (before < 0) & (after == length)
    at = np.nonzero(dead & ~stranded)
    low, high = before[at], after[at]
    low, high = np.where(low < 0, high, low), np.where(high == length, low, high)
    share = ((at[axis] - low) / np.maximum(high - low, 1)).astype(np.float32)

    def key(position: NDArray) -> tuple:
        planes, views, bins = (position if other == axis else at[other] for other in range(3))
        return planes if len(dead) > 1 else slice(None), views, bins

    values[key(at[axis])] = values[key(low)] * (1 - share) + values[key(high)] * share
    return stranded


def fill(values: Array, live: NDArray[np.bool_]) -> Array:
    """Interpolate dead bins in place: between views, where the sinogram is smoothest, else planes, else bins."""
    if live.all():
        return values
    dead = np.broadcast_to(~live, values.shape)
    if dead.strides[0] == 0 or (dead == dead[:1]).all():  # gaps between blocks are the same in every plane
        dead = dead[:1]
    for axis in (1, 0, 2):
        if dead.any():
            dead = _interpolate(values, dead, axis)
    return values


def fill_gaps(sinogram: Sinogram) -> Array:
    """Corrected values with the dead bins interpolated, for methods that cannot leave bins out."""
    if sinogram.multiplier is None:
        return sinogram.corrected
    return fill(sinogram.corrected, np.asarray(sinogram.multiplier) > 0)


def decay_factor(start_s: float, duration_s: float, half_life_s: float) -> float:
    """Refers the mean activity of a frame to the time `start_s` before it began."""
    rate = math.log(2) / half_life_s
    return math.exp(rate * start_s) * rate * duration_s / -math.expm1(-rate * duration_s)


def scaled(sinogram: Sinogram, factor: float, *corrections: Correction) -> Sinogram:
    """The sinogram with `factor` in its multiplier, so that its values stay counts."""
    multiplier = np.ones((1, 1, 1), np.float32) if sinogram.multiplier is None else sinogram.multiplier
    info = replace(sinogram.info, corrections=sinogram.info.corrections | set(corrections))
    return replace(sinogram, multiplier=multiplier * np.float32(factor), info=info)


def noted(sinogram: Sinogram, *notes: str) -> Sinogram:
    return replace(sinogram, info=replace(sinogram.info, notes=tuple(dict.fromkeys(sinogram.info.notes + notes))))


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
