"""`petgan simulate`: scan a brain, the NEMA phantom or an image, and write the sinogram with its truth."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from petgan.core import nema_phantom
from petgan.core.errors import PetganError
from petgan.core.geometry import Grid
from petgan.core.image import to_patient
from petgan.core.progress import Progress
from petgan.core.sinogram import Correction, Sinogram
from petgan.corrections.timing import decay_factor
from petgan.io.atomic import check_folder, output_folder
from petgan.io.images.registry import read_labelled
from petgan.io.images.stored import HALF_LIVES_S
from petgan.io.nifti import NiftiWriter, nifti_series, write_nifti
from petgan.io.preview import write_preview
from petgan.io.scans.frames import parse_frames
from petgan.io.scans.stir import write_stir
from petgan.recon.methods import choose_grid
from petgan.simulation import kinetics
from petgan.simulation.acquisition import Acquisition, Protocol
from petgan.simulation.brain import brain
from petgan.simulation.settings import TRUES_PER_PLANE, BrainSettings, NemaSettings, SimulateOptions
from petgan.simulation.sources import (
    PREVIEW,
    RAW,
    SINOGRAM,
    TRUTH,
    Setup,
    built_in,
    place_image,
    set_up_for,
    write_raw,
    write_record,
)
from petgan.simulation.subjects import Subject, from_images, nema

F18_HALF_LIFE_S = HALF_LIVES_S["F-18"]
MOST_FRAMES = 200
_MU_MAP = "mu_map.nii.gz"
Window = tuple[float, float]  # seconds after injection


@dataclass(frozen=True, eq=False)
class _Scene:
    setup: Setup
    subject: Callable[[Window | None], Subject]
    total: Callable[[Window], float] = lambda window: 1.0  # of the activity, in any unit
    centre_lps_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)
    facts: dict[str, Any] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


def simulate(
    source: str | Path,
    out: str | Path,
    options: SimulateOptions = SimulateOptions(),  # noqa: B008
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Scan "brain", "nema" or the image at a path into the folder `out`. Returns what `simulation.json` holds."""
    out = Path(out)
    check_folder(out, overwrite)
    windows = _windows(options.frames)
    anatomy_rng, noise_rng = np.random.default_rng(options.seed).spawn(2)
    scene = _scene(source, options, anatomy_rng)
    with output_folder(out, overwrite, stale=(*RAW, _MU_MAP), inputs=scene.files) as folder:
        frames: list[dict[str, Any]] = []
        with nifti_series(folder / TRUTH, len(windows)) as truths:
            scans = _scans(scene, windows, options, noise_rng, folder, truths, frames, progress)
            write_stir(folder / SINOGRAM, scans)
        record = {
            "source": Path(source).name,
            "options": options,
            "geometry": scene.setup.geometry,
            "psf_fwhm_mm": scene.setup.psf_fwhm_mm,
            **scene.facts,
            "frames": frames,
            "notes": scene.notes,
        }
        write_record(folder / "simulation.json", record)
    return record


def _windows(spec: str | None) -> list[Window | None]:
    if spec is None:
        return [None]
    windows = parse_frames(spec, 60 * kinetics.STATIC_FRAME_MIN[1])
    if len(windows) > MOST_FRAMES or max(end for _, end in windows) > 6 * 3600:
        raise PetganError(f"--frames: a simulation has at most {MOST_FRAMES} frames, within 6 hours. Give fewer.")
    return [*windows]


def _scene(source: str | Path, options: SimulateOptions, rng: np.random.Generator) -> _Scene:
    kind = built_in(source) or "IMAGE"
    for owner, flags, given in (
        ("brain", "--labels, --frames and the options for anatomy", options.labels or options.frames),
        ("brain", "the options for anatomy and lesions", options.brain != BrainSettings()),
        ("nema", "the phantom's activities", options.nema != NemaSettings()),
        ("IMAGE", "--mu-map and --frame", options.mu_map or options.frame),
    ):
        if given and kind != owner:
            raise PetganError(f"{source}: {flags} belong to 'simulate {owner}'. Leave them out.")
    if kind == "IMAGE":
        placed = place_image(Path(source), options.frame, options.mu_map, options.attenuation, options.scanner)
        (subject,) = from_images(placed.activity, placed.mu_per_mm, placed.setup.geometry)
        return _Scene(
            placed.setup, lambda _: subject, centre_lps_mm=placed.centre_lps_mm, files=placed.files, notes=placed.notes
        )
    setup = set_up_for(kind, options.scanner)
    return _brain_scene(setup, options, rng) if kind == "brain" else _nema_scene(setup, options.nema)


def _nema_scene(setup: Setup, fill: NemaSettings) -> _Scene:
    rows = zip(nema_phantom.SPHERE_DIAMETERS_MM, nema_phantom.sphere_centres_mm().round(2), fill.spheres, strict=True)
    spheres = [{"diameter_mm": d, "centre_lps_mm": (u + 0, 0 - v, 0.0), "activity": a} for d, (u, v), a in rows]
    return _Scene(setup, lambda _: nema(setup.geometry, fill.spheres, fill.background), facts={"spheres": spheres})


def _brain_scene(setup: Setup, options: SimulateOptions, rng: np.random.Generator) -> _Scene:
    labelled = read_labelled(options.labels) if options.labels else None
    try:
        model = brain(setup.geometry, rng, options.brain, labelled.image if labelled else None)
    except PetganError as error:
        raise PetganError(f"{options.labels}: {error}" if labelled else str(error)) from None

    def minutes(window: Window | None) -> Window:
        return (window[0] / 60, window[1] / 60) if window else kinetics.STATIC_FRAME_MIN

    def total(window: Window) -> float:
        return float(model.uptake(minutes(window))[model.labels[::3, ::3, ::3]].sum())

    files = tuple(labelled.files) if labelled else ()
    return _Scene(setup, lambda w: model.subject(minutes(w)), total, facts={"lesions": model.lesions}, files=files)


def _trues(scene: _Scene, windows: list[Window | None], options: SimulateOptions) -> list[float | None]:
    """Each frame's share of the counts follows its activity, its length and the decay."""
    if not options.noise:
        return [None] * len(windows)
    weights = [
        scene.total(w) * (w[1] - w[0]) / decay_factor(w[0], w[1] - w[0], F18_HALF_LIFE_S) if w else 1.0 for w in windows
    ]
    counts = options.counts or TRUES_PER_PLANE * scene.setup.geometry.planes
    return [counts * weight / (math.fsum(weights) or 1) for weight in weights]


def _scans(
    scene: _Scene,
    windows: list[Window | None],
    options: SimulateOptions,
    rng: np.random.Generator,
    folder: Path,
    truths: NiftiWriter,
    frames: list[dict[str, Any]],
    progress: Progress | None,
) -> Iterator[Sinogram]:
    """Yield each frame's corrected sinogram, once its truth is written and its counts are in `frames`."""
    setup, grid = scene.setup, None
    for window, trues in zip(windows, _trues(scene, windows, options), strict=True):
        subject = scene.subject(window)
        protocol = Protocol(setup.geometry, setup.psf_fwhm_mm, trues, options.randoms, options.scatter)
        if not options.noise and not options.raw:  # the background would only leave rounding errors
            protocol = replace(protocol, randoms_fraction=0, scatter_fraction=0)
        scan = subject.scan(protocol, rng, options.attenuation)
        sinogram = _described(scan.corrected, scene, window)
        grid = grid or choose_grid([sinogram])
        truth = to_patient(subject.on_grid(grid), grid.pixel_mm, setup.geometry.plane_mm, sinogram.info)
        truths.add(truth)
        timing = {"start_s": window[0], "duration_s": window[1] - window[0]} if window else {}
        prompts = None if trues is None else round(scan.prompts.sum(dtype=np.float64))
        frames.append({**timing, "expected_trues": trues and round(trues), "prompts": prompts})
        if len(frames) == len(windows):
            write_preview(folder / PREVIEW, truth, "The truth")
            _write_extras(folder, subject, scan, sinogram, grid, options)
        if progress:
            progress(len(frames) / len(windows))
        yield sinogram


def _described(sinogram: Sinogram, scene: _Scene, window: Window | None) -> Sinogram:
    info = scene.setup.describe(sinogram.info, scene.centre_lps_mm)
    if window:
        start_s, duration_s = window[0], window[1] - window[0]
        info = replace(
            info,
            frame_start_s=start_s,
            duration_s=duration_s,
            isotope="F-18",
            tracer="FDG",
            half_life_s=F18_HALF_LIFE_S,
            corrections=info.corrections | {Correction.DECAY, Correction.FRAME_LENGTH},
        )
    return replace(sinogram, info=info)


def _write_extras(
    folder: Path, subject: Subject, scan: Acquisition, like: Sinogram, grid: Grid, options: SimulateOptions
) -> None:
    if options.attenuation:
        per_cm, info = 10 * subject.on_grid(grid, subject.mu_per_mm), replace(like.info, units="1/cm")
        write_nifti(folder / _MU_MAP, to_patient(per_cm, grid.pixel_mm, like.geometry.plane_mm, info))
    if options.raw:
        norm = np.full_like(scan.prompts, 1 / scan.sensitivity)
        write_raw(
            folder, like, prompts=scan.prompts, background=scan.background, norm=norm, acf=np.reciprocal(scan.survival)
        )
