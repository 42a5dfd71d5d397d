"""Decay, frame length and calibration, for projection data and for 2D stacks. Each applies only once."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from petgan.core.isotopes import decay_factor
from petgan.core.sinogram import QUANTITATIVE, Correction, Data, noted

_NOT_CALIBRATED = "The calibration is not applied: Bq/mL also needs"


def _corrected(data: Data, factor: float, kind: Correction, **facts: Any) -> Data:
    info = replace(data.info, corrections=data.info.corrections | {kind}, **facts)
    return replace(data, info=info).scaled(factor, kind)


def correct_decay(data: Data) -> Data:
    """Refer the data to the scan's start, if the half-life and timing are known."""
    info = data.info
    if Correction.DECAY in info.corrections or not (info.half_life_s and info.duration_s):
        return data
    start_s = info.frame_start_s or 0.0
    if abs(start_s) > 30 * info.half_life_s:
        return noted(data, "The frame starts over 30 half-lives from the scan's start; decay is not corrected.")
    factor = decay_factor(start_s, info.duration_s, info.half_life_s)
    return _corrected(data, factor, Correction.DECAY, decay_factor=factor)


def per_second(data: Data) -> Data:
    if Correction.FRAME_LENGTH in data.info.corrections or not data.info.duration_s:
        return data
    return _corrected(data, 1 / data.info.duration_s, Correction.FRAME_LENGTH)


def calibrate(data: Data) -> Data:
    """To Bq/mL with `info.calibration`, but only once every other correction is in. Call it again after adding one."""
    info = data.info
    if not info.calibration or Correction.CALIBRATION in info.corrections:
        return data
    notes = tuple(note for note in info.notes if not note.startswith(_NOT_CALIBRATED))
    if lacking := [kind for kind in QUANTITATIVE if kind not in info.corrections]:
        return replace(data, info=replace(info, notes=(*notes, f"{_NOT_CALIBRATED} {', '.join(lacking)}.")))
    factor = info.calibration / (info.branching_fraction or 1)
    return _corrected(data, factor, Correction.CALIBRATION, units="Bq/mL", notes=notes)
