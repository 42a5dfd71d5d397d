"""`petgan simulate`: scan a brain, the NEMA phantom or an image, and write the sinogram with its truth."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core.errors import PetganError
from petgan.core.image import to_patient
from petgan.core.isotopes import F18, decay_factor
from petgan.core.progress import Progress, part
from petgan.core.sinogram import QUANTITATIVE, Sinogram
from petgan.io.atomic import check_folder, output_folder, read_json
from petgan.io.nifti import nifti_series, write_nifti
from petgan.io.preview import write_preview
from petgan.io.scans.frames import parse_frames
from petgan.io.scans.stir import write_stir
from petgan.recon.grid import choose_grid
from petgan.simulation.acquisition import Protocol
from petgan.simulation.files import PREVIEW, SINOGRAM, TRUTH, write_raw, write_record
from petgan.simulation.kinetics import STATIC_FRAME_MIN
from petgan.simulation.scenes import Scene, Window, open_scene
from petgan.simulation.settings import TRUES_PER_PLANE, SimulateOptions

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
    windows, scene = _windows(options.frames), open_scene(source, options)
    with output_folder(Path(out), overwrite, record=_RECORD, inputs=scene.files, unlisted=_unlisted) as folder:
        frames: list[dict[str, Any]] = []
        write_stir(folder / SINOGRAM, _scans(scene, windows, options, folder, frames, part(progress, 0, 1)))
        facts = {"geometry": scene.geometry, "psf_fwhm_mm": scene.psf_fwhm_mm, **scene.facts, "frames": frames}
        return write_record(folder / _RECORD, Path(source), options.subject, scene.notes, options=options, **facts)


def _unlisted(folder: Path) -> list[str]:
    """The files of a record that lists none, as its options imply."""
    if not isinstance(asked := read_json(folder / _RECORD).get("options"), dict):
        return []
    stacks = ["sinogram", *["prompts", "background", "norm", "acf"] * bool(asked.get("raw"))]
    images = [TRUTH, PREVIEW, *[_MU_MAP] * bool(asked.get("attenuation"))]
    return [_RECORD, *images, *(f"{name}.{end}" for name in stacks for end in ("hs", "s"))]


def _windows(spec: str | None) -> list[Window | None]:
    if spec is None:
        return [None]
    windows = parse_frames(spec, 60 * STATIC_FRAME_MIN[1])
    if len(windows) > MOST_FRAMES or max(end for _, end in windows) > 3600 * MOST_HOURS:
        raise PetganError(f"`frames`: a simulation has at most {MOST_FRAMES}, within {MOST_HOURS} hours. Give fewer.")
    return [*windows]


def _scans(
    scene: Scene, windows: list[Window | None], options: SimulateOptions, folder: Path, frames: list, progress: Progress
) -> Iterator[Sinogram]:
    """Yield each frame's corrected sinogram, once its truth is written and its counts are in `frames`."""
    geometry, grid, rng = scene.geometry, None, np.random.default_rng(options.seed).spawn(2)[1]
    # Each frame's share of the counts follows its activity, its length and the decay.
    weights = [
        scene.total(w) * (w[1] - w[0]) / decay_factor(w[0], w[1] - w[0], F18.half_life_s) if w else 1.0 for w in windows
    ]
    counts = options.counts or TRUES_PER_PLANE * geometry.planes
    # Without noise or raw files, a background would only leave rounding errors.
    background = (options.randoms, options.scatter) if options.noise or options.raw else (0, 0)
    with nifti_series(folder / TRUTH, len(windows)) as truths:
        for window, weight in zip(windows, weights, strict=True):
            subject, info, timing = scene.subject(window), scene.info, {}
            trues = counts * weight / (math.fsum(weights) or 1) if options.noise else None
            scan = subject.scan(Protocol(geometry, scene.psf_fwhm_mm, trues, *background), rng, options.attenuation)
            if window:
                timing = {"start_s": (start_s := window[0]), "duration_s": (length_s := window[1] - window[0])}
                info = replace(info, isotope=F18.name, tracer="FDG", half_life_s=F18.half_life_s)
                info = replace(info, frame_start_s=start_s, duration_s=length_s, corrections=frozenset(QUANTITATIVE))
            sinogram = replace(scan.corrected, info=info)
            grid = grid or choose_grid([sinogram])
            truths.add(truth := to_patient(subject.on_grid(grid), grid.pixel_mm, geometry.plane_mm, info))
            prompts = None if trues is None else round(scan.prompts.sum(dtype=np.float64))
            frames.append({**timing, "expected_trues": trues and round(trues), "prompts": prompts})
            progress(len(frames) / len(windows))
            yield sinogram
    write_preview(folder / PREVIEW, truth, "The truth")
    if options.attenuation and grid:
        per_cm, info = 10 * subject.on_grid(grid, subject.mu_per_mm), replace(info, units="1/cm")
        write_nifti(folder / _MU_MAP, to_patient(per_cm, grid.pixel_mm, geometry.plane_mm, info))
    if options.raw:
        norm, acf = np.full_like(scan.prompts, 1 / scan.sensitivity), np.reciprocal(scan.survival)
        write_raw(folder, replace(scan.sinogram, info=scene.info), background=scan.background, norm=norm, acf=acf)
