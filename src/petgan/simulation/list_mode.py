"""A scanner's raw export: Siemens 32-bit list mode and its `.n` norm, from the photon Monte Carlo."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.random import Generator

from petgan.core.errors import PetganError
from petgan.core.image import scanner_to_lps
from petgan.core.isotopes import F18, decay_factor
from petgan.core.progress import Progress
from petgan.core.scanners import find_scanner
from petgan.core.sinogram import ScanInfo
from petgan.operators.rigid import Move
from petgan.simulation.detector import PAIR_EFFICIENCY, Detector
from petgan.simulation.photons import Body
from petgan.simulation.scenes import Scene, Window
from petgan.simulation.settings import LIST_MODE_S, SimulateOptions
from petgan.simulation.subjects import Subject

LIST_MODE, NORM = "scan.l", "scan.n"
BRANCHING = 0.9673  # of F-18
_INJECTION = datetime(2000, 1, 1, 12)
_PROMPT, _TIME_TAG = 1 << 30, 1 << 31
_BATCH_PAIRS, _BATCH_MS = 1 << 17, 10_000  # a batch fits the cache, and the decay within it is negligible
_PILOT_TRUES, _PILOT_BATCHES = 10_000, 50


@dataclass(frozen=True, eq=False)
class Recorder:
    """Scans subjects, whose activity is in any unit. The scan is shared equally among the moves."""

    detector: Detector
    psf_fwhm_mm: float
    moves: Sequence[Move]
    length_s: float
    randoms: float  # over trues
    scatter: bool

    @classmethod
    def of(cls, scene: Scene, options: SimulateOptions, windows: list[Window | None], rng: Generator) -> Recorder:
        """With a scanner of the table, cut down to the scene's planes, views and bins."""
        whole, (planes, views, bins) = find_scanner(options.scanner.scanner), scene.geometry.shape
        half, rings = whole.crystals // 2, (planes + 1) // 2
        if (
            planes % 2 == 0
            or not 1 < rings <= whole.rings
            or bins > whole.bins
            or (views != whole.views and half % views)
        ):
            raise PetganError(
                f"{whole.name}: its crystals cannot give that sampling. Give an odd number of `planes` from 3 to "
                f"{2 * whole.rings - 1}, up to {whole.bins} `bins`, and `views` that divide {half}."
            )
        reach = min(whole.max_difference, rings - 1)
        detector = Detector.of(replace(whole, rings=rings, views=views, bins=bins, max_difference=reach), rng)
        length_s = windows[-1][1] if windows[-1] else options.duration_s or LIST_MODE_S
        moves = [Move(), *map(Move.of, options.rigid)]
        return cls(detector, scene.psf_fwhm_mm, moves, length_s, options.randoms, options.scatter > 0)

    def trues_per_s(self, subject: Subject, rng: Generator) -> float:
        """With one Bq/mL for each unit of activity, from a short scan."""
        body, trues, batches = self._body(subject, self.moves[0]), 0, 0
        while body.volume_ml and trues < _PILOT_TRUES and batches < _PILOT_BATCHES:
            trues, batches = trues + int((~body.emit(_BATCH_PAIRS, rng).scattered).sum()), batches + 1
        if trues < _PILOT_TRUES / 10:
            raise PetganError("Next to no activity lies in the scanner's field. Check the image's values and position.")
        return _pairs_per_s(body) * trues / (batches * _BATCH_PAIRS)

    def record(
        self,
        file: BinaryIO,
        subject: Subject,
        window_s: Window,
        bq_per_ml: float,
        rng: Generator,
        progress: Progress,
    ) -> Counter[str]:
        """Write the words of one frame, whose activity is stated at time 0. Returns how many of each kind they hold."""
        totals = Counter(dict.fromkeys(("trues", "scatter", "randoms", "delayeds"), 0))
        start_ms, stop_ms = (round(1000 * time_s) for time_s in window_s)
        changes_ms = np.linspace(0, 1000 * self.length_s, len(self.moves) + 1).round().clip(start_ms, stop_ms)
        for move, (first, last) in zip(self.moves, pairwise(changes_ms.astype(int).tolist()), strict=True):
            if first == last:
                continue
            body = self._body(subject, move)
            rate = bq_per_ml * _pairs_per_s(body) / 1000
            step = int(max(_BATCH_PAIRS / max(rate, _BATCH_PAIRS / _BATCH_MS), 1))
            batches = [range(ms, min(ms + step, last)) for ms in range(first, last, step)]
            jobs = [body] * len(batches), [rate] * len(batches), batches, rng.spawn(len(batches))
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                for batch, (words, counts) in zip(batches, pool.map(self._words, *jobs), strict=True):
                    file.write(words.tobytes())
                    totals.update(counts)
                    progress(batch.stop / (1000 * self.length_s))
        return totals

    def _body(self, subject: Subject, move: Move) -> Body:
        axes = np.eye(4)
        axes[:3, :3] = scanner_to_lps("HFS")
        return Body(subject, self.detector, self.psf_fwhm_mm, axes.T @ move.lps_matrix @ axes)

    def _words(self, body: Body, rate: float, ms: range, rng: Generator) -> tuple[np.ndarray, dict[str, int]]:
        """The events of some milliseconds, each after its time tag."""
        expected = rate * 1000 * exposure_s((ms.start / 1000, ms.stop / 1000))
        addresses, scattered = body.emit(rng.poisson(expected), rng)
        trues, addresses = int((~scattered).sum()), addresses if self.scatter else addresses[~scattered]
        randoms, delayeds = (
            self.detector.randoms(rng.poisson(self.randoms * trues), rng, late) for late in (False, True)
        )
        events = np.concatenate([addresses + _PROMPT, randoms + _PROMPT, delayeds])
        ticks = np.arange(ms.start, ms.stop)
        order = np.argsort(np.append(ticks, rng.integers(ms.start, ms.stop, len(events))), kind="stable")
        counts = {"trues": trues, "scatter": len(addresses) - trues, "randoms": len(randoms), "delayeds": len(delayeds)}
        return np.append(ticks + _TIME_TAG, events)[order].astype("<u4"), counts


def exposure_s(window: Window) -> float:
    """The length of a window, less what has decayed since time 0."""
    start_s, length_s = window[0], window[1] - window[0]
    return length_s / decay_factor(start_s, length_s, F18.half_life_s)


def _pairs_per_s(body: Body) -> float:
    return body.volume_ml * BRANCHING * PAIR_EFFICIENCY * body.band


def write_headers(folder: Path, recorder: Recorder, info: ScanInfo, uptake_s: float) -> None:
    """The list mode's header, and the norm with its own. The scan starts `uptake_s` after the injection."""
    detector, scanner = recorder.detector, recorder.detector.scanner
    keys: dict[str, object] = {"%SMS-MI header name space": "PETLINK bin address", "name of data file": LIST_MODE}
    for name, moment in (("study", _INJECTION + timedelta(seconds=uptake_s)), ("tracer injection", _INJECTION)):
        keys[f"%{name} date (yyyy:mm:dd)"] = f"{moment:%Y:%m:%d}"
        keys[f"%{name} time (hh:mm:ss GMT+00:00)"] = f"{moment:%H:%M:%S}"
    keys |= {
        "isotope name": F18.name,
        "isotope gamma halflife (sec)": F18.half_life_s,
        "isotope branching factor": BRANCHING,
        "radiopharmaceutical": "FDG",
        "%patient orientation": "HFS",
        "data format": "CoincidenceList",
        "distance between rings (cm)": scanner.ring_mm / 10,
        "gantry crystal radius (cm)": scanner.face_radius_mm / 10,
        "bin size (cm)": scanner.face_bin_mm / 10,
        "%number of TOF time bins": detector.tof_bins,
        "image duration (sec)": recorder.length_s,
        "%total listmode word counts": (folder / LIST_MODE).stat().st_size // 4,
        "%LM event and tag words format (bits)": 32,
        "%number of projections": scanner.bins,
        "%number of views": scanner.views,
        # Siemens has no keys for these.
        "resolution FWHM (mm)": recorder.psf_fwhm_mm,
        "centre LPS (mm)": _braced(info.centre_lps_mm),
    }
    _write_header(folder / LIST_MODE, detector, keys)
    _write_norm(folder / NORM, detector)


def _write_norm(path: Path, detector: Detector) -> None:
    """A norm numbers its crystals from the one after the gap, and holds a filler for the gaps within a ring."""
    scanner, efficiency = detector.scanner, detector.efficiency
    mean = efficiency[efficiency > 0].mean()
    components = {
        "geometric effects": np.tile(detector.geometric, (2 * scanner.rings - 1, 1)),
        "crystal interference": detector.interference,
        "crystal efficiencies": np.roll(np.where(efficiency.any(0), efficiency / mean, 1), -1, 1),
        "axial effects": 1 / detector.axial_efficiency(),
        "paralyzing ring DT parameters": np.zeros(scanner.rings),
        "non-paralyzing ring DT parameters": np.zeros(scanner.rings),
        "TX crystal DT parameter": np.zeros(detector.interference.shape[1]),
    }
    keys: dict[str, object] = {
        "%SMS-MI header name space": "normalization header",
        "!name of data file": path.name,
        "!PET data type": "normalization",
        "number format": "float",
        "number of bytes per pixel": 4,
        "%scanner quantification factor (Bq*s/ECAT counts)": detector.calibration / float(mean) ** 2,
        "%number of normalization components": len(components),
    }
    with path.open("wb") as file:
        for number, (name, values) in enumerate(components.items(), 1):
            keys[f"%normalization component [{number}]"] = name
            keys[f"data offset in bytes [{number}]"] = file.tell()
            keys[f"number of dimensions [{number}]"] = values.ndim
            keys[f"%matrix size [{number}]"] = _braced(values.shape[::-1])
            file.write(values.astype("<f4").tobytes())
    _write_header(path, detector, keys)


def _braced(values: Sequence[float]) -> str:
    return "{" + ",".join(map(str, values)) + "}"


def _write_header(data: Path, detector: Detector, own: dict[str, object]) -> None:
    scanner = detector.scanner
    keys = {
        "!INTERFILE": "",
        "%comment": "Simulated by petgan",
        "!originating system": scanner.models[0],
        "image data byte order": "LITTLEENDIAN",
        "number of rings": scanner.rings,
        "%axial compression": scanner.span,
        "%maximum ring difference": scanner.max_difference,
        "%energy window lower level (keV) [1]": scanner.energy_window_kev[0],
        "%energy window upper level (keV) [1]": scanner.energy_window_kev[1],
    }
    lines = (
        f"{key}:={value:.9g}" if isinstance(value, float) else f"{key}:={value}" for key, value in (keys | own).items()
    )
    data.with_name(f"{data.name}.hdr").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\r\n")
