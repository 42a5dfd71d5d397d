"""A stack of direct sinograms, and what is known of the scan behind it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeVar

import numpy as np

from petgan.core.geometry import STILL, Array, Pose, SinogramGeometry


class Correction(StrEnum):
    RANDOMS = "randoms"
    NORMALISATION = "normalisation"
    ATTENUATION = "attenuation"
    SCATTER = "scatter"
    DEAD_TIME = "dead time"
    DECAY = "decay"
    FRAME_LENGTH = "frame length"
    CALIBRATION = "calibration"
    MOTION = "motion"


PHYSICAL = (Correction.RANDOMS, Correction.NORMALISATION, Correction.ATTENUATION, Correction.SCATTER)
QUANTITATIVE = (*PHYSICAL, Correction.DECAY, Correction.FRAME_LENGTH)


class Statistics(StrEnum):
    """Declared by whoever makes the data. The noise model follows it, and never the values."""

    POISSON = "Poisson counts"  # perhaps on a constant scale
    PRECORRECTED = "precorrected"


@dataclass(frozen=True)
class ScatterFit:
    """A scatter estimate, and how it meets the data in one view, summed over the planes."""

    fraction: float  # of the prompts that are not randoms
    scale: float  # of the simulation, which has no free constant: near 1
    scale_error: float
    s_mm: tuple[float, ...]
    measured: tuple[float, ...]  # prompts less randoms
    scatter: tuple[float, ...]
    in_tails: tuple[bool, ...]


@dataclass(frozen=True)
class ScanInfo:
    """Facts about one frame. None means that the source does not say."""

    scanner: str | None = None
    resolution_fwhm_mm: float | None = None
    patient_position: str = "HFS"  # a DICOM Patient Position term
    # Where the centre of the stack lies in patient coordinates, given the bed's position.
    centre_lps_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)
    scan_start: datetime | None = None
    frame_start_s: float | None = None  # after `scan_start`
    duration_s: float | None = None
    isotope: str | None = None
    half_life_s: float | None = None
    branching_fraction: float | None = None
    tracer: str | None = None
    injected_bq: float | None = None
    injection_time: datetime | None = None
    decay_factor: float | None = None  # the factor applied, which refers activity to `scan_start`
    corrections: frozenset[Correction] = frozenset()  # all that `Sinogram.corrected` includes
    units: str = "proportional counts"  # or "Bq/mL"
    notes: tuple[str, ...] = ()  # steps taken and assumptions made, for the summary and the sidecar
    manufacturer: str | None = None
    lacks_gantry_offset: bool = False  # the centre is in the PET ring's coordinates, some 750 mm from the CT's
    calibration: float | None = None  # the factor at hand, which applies once every other correction is in
    energy_window_kev: tuple[float, float] | None = None
    scatter: ScatterFit | None = None  # if petgan estimated it


@dataclass(frozen=True)
class Totals:
    """The counts of one frame and bed as the file holds them, before any correction."""

    prompts: float
    delayeds: float | None


@dataclass(frozen=True, eq=False)
class Sinogram:
    """Data of shape (planes, views, bins), with their pending corrections kept apart for the noise model.

    Line integrals of the image, in mm, reproduce `(values - background) * multiplier`.
    Both terms broadcast against `values`. A multiplier of 0 marks a dead bin.
    """

    values: Array
    geometry: SinogramGeometry
    info: ScanInfo = field(default_factory=ScanInfo)
    multiplier: Array | None = None
    background: Array | None = None
    poses: tuple[Pose, ...] = STILL  # known motion, which the iterative methods model
    statistics: Statistics = Statistics.PRECORRECTED  # POISSON: `values` are raw counts, and the terms correct them
    totals: Totals | None = None

    def __post_init__(self) -> None:
        if self.values.shape != self.geometry.shape:
            raise ValueError(f"values of shape {self.values.shape} on a geometry of {self.geometry.shape}")

    @property
    def corrected(self) -> Array:
        trues = self.values if self.background is None else self.values - self.background
        return np.asarray(trues if self.multiplier is None else trues * self.multiplier, np.float32)

    def scaled(self, factor: float, name: str) -> Sinogram:
        """With `factor` in its multiplier, so that its values stay counts."""
        multiplier = np.ones((1, 1, 1), np.float32) if self.multiplier is None else self.multiplier
        return replace(self, multiplier=multiplier * np.float32(factor))

    def slab(self, first: int, stop: int) -> Sinogram:
        """A view of planes `first` up to `stop`. The scan's facts, its position included, stay as they are."""
        values, multiplier, background = (
            None if array is None else np.broadcast_to(array, self.geometry.shape)[first:stop]
            for array in (self.values, self.multiplier, self.background)
        )
        assert values is not None
        geometry = replace(self.geometry, planes=len(values))
        return replace(self, values=values, geometry=geometry, multiplier=multiplier, background=background)


Data = TypeVar("Data", bound=Any)  # a frozen record with an `info`


def noted(data: Data, *notes: str) -> Data:
    return replace(data, info=replace(data.info, notes=tuple(dict.fromkeys(data.info.notes + notes))))


def missing(info: ScanInfo) -> list[str]:
    """The corrections that still stand between these data and Bq/mL."""
    return sorted(str(kind) for kind in (*QUANTITATIVE, Correction.CALIBRATION) if kind not in info.corrections)
