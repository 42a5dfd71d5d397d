"""How a scan is to be read, corrected and rebinned. Importing this does not import NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path

from petgan.core.errors import PetganError
from petgan.core.options import option
from petgan.core.overrides import Overrides

_fix, _frame = partial(option, None, panel="Corrections"), partial(option, panel="Frames and rebinning")
_dosing = partial(option, None, panel="Patient and study")


class Rebinning(StrEnum):
    AUTO = "auto"  # none where the data and the method allow; else FORE, unless the counts are too few
    NONE = "none"
    FORE = "fore"
    SSRB = "ssrb"


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Overrides):
    """The input options of every command that reads a scan; see docs/formats.md. Paths can be given as text."""

    norm: Path | None = _fix("--norm", "The scanner's .n file, or a sinogram of multipliers.", "FILE")
    acf: Path | None = _fix("--acf", "Attenuation correction factors: a multiplier, 1 or more.", "FILE")
    mu_map: Path | None = _fix("--mu-map", "Attenuation map or CT: NIfTI, Interfile or a DICOM folder.", "IMAGE")
    mu_scale: float | None = _fix("--mu-scale", "Turns the map's values into 1/cm.", "FACTOR", positive=True)
    mu_shift_mm: tuple[float, float, float] | None = _fix("--mu-shift", "Moves the map, in mm.", "L P S")
    mu_check: bool = option(
        True, "--mu-check/--no-mu-check", "Refuse a map that the data contradict.", panel="Corrections"
    )
    background: Path | None = _fix("--background", "Randoms plus scatter, in counts.", "FILE")
    randoms: Path | None = _fix("--randoms", "Smoothed randoms, in counts.", "FILE")
    scatter: Path | None = _fix("--scatter", "Scatter, in counts. Default: simulated from the map.", "FILE|none")
    scatter_correction: bool = option(
        True, "--scatter-correction/--no-scatter-correction", "Off is --scatter none.", panel="Corrections"
    )
    e7_folder: Path | None = _fix("--e7-folder", "e7-tools' debug folder, with every correction.", "FOLDER")
    ring_pairs: bool | None = _fix("--ring-pairs/--no-ring-pairs", "Default: for raw Siemens data without --norm.")
    decay: bool | None = _fix("--decay/--no-decay", "Default: whenever half-life and timing are known.")
    frame_length: bool | None = _fix("--per-second/--per-frame", "Default: per second for list mode, sets and Bq/mL.")
    calibration: float | None = _fix(
        "--calibration", "Bq/mL per corrected count per second and mm. Default: the norm's.", "FACTOR", positive=True
    )
    frames: str | None = _frame(None, "--frames", "Such as 47-59min, or 6x10s,4x5min, or 'every 30s'.", "SPEC")
    keep: float = _frame(1.0, "--keep", "Keep this fraction of the raw counts.", "FRACTION", positive=True, high=1)
    keep_seed: int = _frame(0, "--keep-seed", "Chooses the events that --keep keeps.", "N", low=0)
    keep_rest: bool = _frame(False, "--keep-rest", "Take the events that --keep would leave out.")
    rebinning: Rebinning = _frame(Rebinning.AUTO, "--rebin", "auto: none if the data are counts, but for fbp.")
    tof_fwhm_ps: float | None = _frame(
        None, "--tof-fwhm", "Timing resolution. Default: the scanner's.", "PS", low=20, high=5000
    )
    tof: bool = _frame(True, "--tof/--no-tof", "Use the time of flight, if the data have it.")
    dose_mbq: float | None = _dosing("--dose", "The activity at injection, for SUV.", "MBQ", positive=True, high=1e5)
    uptake_min: float | None = _dosing("--uptake", "From injection to the scan's start.", "MINUTES", low=-10, high=1e5)
    injection_time: str | None = _dosing("--injection-time", "On the header's clock, or as 09:30+01:00.", "HH:MM")
    scan_start: str | None = _dosing("--scan-start", "yyyy-mm-dd hh:mm:ss, if the header lacks it.", "TIME")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scatter and self.scatter.name.lower() == "none" and not self.scatter.is_file():
            object.__setattr__(self, "scatter", None)
            object.__setattr__(self, "scatter_correction", False)
        if not self.scatter_correction and (self.scatter or self.background):
            raise PetganError("`scatter_correction=False` contradicts `scatter` and `background`. Give one of them.")
        if not self.mu_map and (self.mu_scale or self.mu_shift_mm):
            raise PetganError("`mu_scale` and `mu_shift_mm` need a map. Give `mu_map`, or leave them out.")
        if self.injection_time and self.uptake_min is not None:
            raise PetganError("`injection_time` and `uptake_min` say the same. Give one of them.")
        if self.keep_rest and self.keep == 1:
            raise PetganError("`keep_rest`: no events are left out. Give `keep` a fraction below 1.")
        if self.acf and self.mu_map:
            raise PetganError("`acf` and `mu_map` would correct attenuation twice. Give one of them.")
        if self.background and (self.randoms or self.scatter):
            raise PetganError("`background` already holds randoms and scatter. Give it, or `randoms` and `scatter`.")
