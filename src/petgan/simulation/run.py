"""`petgan simulate`: scan a brain, the NEMA phantom or an image, and write the sinogram or list mode with its truth."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from petgan.core.errors import PetganError
from petgan.core.geometry import Grid
from petgan.core.image import Image, to_patient
from petgan.core.isotopes import F18
from petgan.core.progress import Progress, part
from petgan.core.sinogram import QUANTITATIVE, ScanInfo, Sinogram
from petgan.io.atomic import check_folder, output_folder, read_json
from petgan.io.nifti import nifti_series, write_nifti
from petgan.io.preview import write_preview
from petgan.io.scans.frames import parse_frames
from petgan.io.scans.stir import write_stir
from petgan.recon.grid import DEFAULT_MATRIX, choose_grid
from petgan.simulation.acquisition import Protocol
from petgan.simulation.files import PREVIEW, SINOGRAM, TRUTH, write_blood, write_raw, write_record
from petgan.simulation.kinetics import STATIC_FRAME_MIN
from petgan.simulation.list_mode import LIST_MODE, Recorder, exposure_s, write_headers
from petgan.simulation.scenes import Scene, Window, open_scene
from petgan.simulation.settings import LIST_MODE_TRUES, TRUES_PER_PLANE, SimulateOptions
from petgan.simulation.subjects import Subject

MOST_FRAMES, MOST_HOURS = 200, 6
_RECORD, _MU_MAP = "simulation.json", "mu_map.nii.gz"


def simulate(
    source: str | Path,
    out: str | Path,
    options: SimulateOptions = SimulateOptions(),  # noqa: B008
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Scan "brain", "nema" or the image at a path into the folder `out`. Returns what `simulation.json` holds."""
    check_folder(Path(out), overwrite)
    windows, scene = _windows(options), open_scene(source, options, roomy=options.list_mode)
    with output_folder(Path(out), overwrite, record=_RECORD, inputs=scene.files, unlisted=_unlisted) as folder:
        frames: list[dict[str, Any]] = []
        facts = {"geometry": scene.geometry, "psf_fwhm_mm": scene.psf_fwhm_mm, **scene.facts, "frames": frames}
        rng, told = np.random.default_rng(options.seed).spawn(2)[1], part(progress, 0, 1)
        scale, units = 1.0, scene.info.units
        if options.list_mode:
            recorder = Recorder.of(scene, options, windows, rng)
            scale, units = _list_mode(recorder, scene, windows, options, rng, folder, frames, told), "Bq/mL"
            facts |= {"tof_bins": recorder.detector.tof_bins, "bq_per_ml": scale}
        else:
            write_stir(folder / SINOGRAM, _scans(scene, windows, options, rng, folder, frames, told))
        if options.frames:
            write_blood(folder, max(window[1] for window in windows if window), scale, units)
        return write_record(folder / _RECORD, Path(source), options.subject, scene.notes, options=options, **facts)


def _unlisted(folder: Path) -> list[str]:
    """The files of a record that lists none, as its options imply."""
    if not isinstance(asked := read_json(folder / _RECORD).get("options"), dict):
        return []
    stacks = ["sinogram", *["prompts", "background", "norm", "acf"] * bool(asked.get("raw"))]
    images = [TRUTH, PREVIEW, *[_MU_MAP] * bool(asked.get("attenuation"))]
    return [_RECORD, *images, *(f"{name}.{end}" for name in stacks for end in ("hs", "s"))]


def _windows(options: SimulateOptions) -> list[Window | None]:
    if options.frames is None:
        return [None]
    windows = parse_frames(options.frames, 60 * STATIC_FRAME_MIN[1])
    if len(windows) > MOST_FRAMES or max(end for _, end in windows) > 3600 * MOST_HOURS:
        raise PetganError(f"`frames`: a simulation has at most {MOST_FRAMES}, within {MOST_HOURS} hours. Give fewer.")
    if options.list_mode and [start for start, _ in windows] != [0, *(end for _, end in windows[:-1])]:
        raise PetganError("`frames`: list mode runs from the injection without a pause. Give frames that follow on.")
    return [*windows]


def _weights(scene: Scene, windows: list[Window | None]) -> list[float]:
    """Each frame's share of the counts follows its activity, its length and the decay."""
    return [scene.total(w) * exposure_s(w) if w else 1.0 for w in windows]


def _timing(window: Window | None) -> dict[str, float]:
    return {"start_s": window[0], "duration_s": window[1] - window[0]} if window else {}


def _write_images(folder: Path, truth: Image, subject: Subject, grid: Grid, info: ScanInfo) -> None:
    write_preview(folder / PREVIEW, truth, "The truth")
    if subject.mu_per_mm.any():
        per_cm, info = 10 * subject.on_grid(grid, subject.mu_per_mm), replace(info, units="1/cm")
        write_nifti(folder / _MU_MAP, to_patient(per_cm, grid.pixel_mm, subject.geometry.plane_mm, info))


def _subject(scene: Scene, window: Window | None, options: SimulateOptions) -> Subject:
    subject = scene.subject(window)
    return subject if options.attenuation else replace(subject, mu_per_mm=np.zeros_like(subject.mu_per_mm))


def _scans(
    scene: Scene,
    windows: list[Window | None],
    options: SimulateOptions,
    rng: Generator,
    folder: Path,
    frames: list,
    progress: Progress,
) -> Iterator[Sinogram]:
    """Yield each frame's corrected sinogram, once its truth is written and its counts are in `frames`."""
    geometry, grid, weights = scene.geometry, None, _weights(scene, windows)
    counts = options.counts or TRUES_PER_PLANE * geometry.planes
    # Without noise or raw files, a background would only leave rounding errors.
    background = (options.randoms, options.scatter) if options.noise or options.raw else (0, 0)
    with nifti_series(folder / TRUTH, len(windows)) as truths:
        for window, weight in zip(windows, weights, strict=True):
            subject, info = _subject(scene, window, options), scene.info
            trues = counts * weight / (math.fsum(weights) or 1) if options.noise else None
            scan = subject.scan(Protocol(geometry, scene.psf_fwhm_mm, trues, *background), rng, options.attenuation)
            if window:
                info = replace(info, isotope=F18.name, tracer="FDG", half_life_s=F18.half_life_s)
                info = replace(info, corrections=frozenset(QUANTITATIVE))
                info = replace(info, frame_start_s=window[0], duration_s=window[1] - window[0])
            sinogram = replace(scan.corrected, info=info)
            grid = grid or choose_grid([sinogram])
            truths.add(truth := to_patient(subject.on_grid(grid), grid.pixel_mm, geometry.plane_mm, info))
            prompts = None if trues is None else round(scan.prompts.sum(dtype=np.float64))
            frames.append({**_timing(window), "expected_trues": trues and round(trues), "prompts": prompts})
            progress(len(frames) / len(windows))
            if len(frames) == len(windows):
                _write_images(folder, truth, subject, grid, info)
            yield sinogram
    if options.raw:
        norm, acf = np.full_like(scan.prompts, 1 / scan.sensitivity), np.reciprocal(scan.survival)
        write_raw(folder, replace(scan.sinogram, info=scene.info), background=scan.background, norm=norm, acf=acf)


def _list_mode(
    recorder: Recorder,
    scene: Scene,
    windows: list[Window | None],
    options: SimulateOptions,
    rng: Generator,
    folder: Path,
    frames: list,
    progress: Progress,
) -> float:
    """Write the export and its truth. Returns the Bq/mL of one unit of the scene's activity that gives the counts."""
    geometry, weights, info = scene.geometry, _weights(scene, windows), replace(scene.info, units="Bq/mL")
    spans, last = [window or (0.0, recorder.length_s) for window in windows], _subject(scene, windows[-1], options)
    trues = [(options.counts or LIST_MODE_TRUES) * weight / math.fsum(weights) for weight in weights]
    scale = trues[-1] / (recorder.trues_per_s(last, rng) * exposure_s(spans[-1]))
    grid = Grid(DEFAULT_MATRIX, max(geometry.bin_mm, max(last.activity.shape[1:]) * last.pixel_mm / DEFAULT_MATRIX))
    room = (last.geometry.planes - geometry.planes) // 2
    with (folder / LIST_MODE).open("wb") as file, nifti_series(folder / TRUTH, len(windows)) as truths:
        for window, span, expected in zip(windows, spans, trues, strict=True):
            subject = last if window == windows[-1] else _subject(scene, window, options)
            totals = recorder.record(file, subject, span, scale, rng, progress)
            frames.append({**_timing(span), "expected_trues": round(expected), **totals})
            scanned = np.float32(scale) * subject.on_grid(grid)[room:-room]
            truths.add(truth := to_patient(scanned, grid.pixel_mm, geometry.plane_mm, info))
    _write_images(folder, truth, last, grid, info)
    write_headers(folder, recorder, info, 0 if options.frames else 60 * STATIC_FRAME_MIN[0])
    return scale
