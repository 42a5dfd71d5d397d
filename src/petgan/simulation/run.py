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
from petgan.core.isotopes import F18, decay_factor
from petgan.core.progress import Progress
from petgan.core.sinogram import Correction, Sinogram
from petgan.io.atomic import check_folder, output_folder, read_json
from petgan.io.images.registry import read_labelled
from petgan.io.nifti import NiftiWriter, nifti_series, write_nifti
from petgan.io.preview import write_preview
from petgan.io.scans.frames import parse_frames
from petgan.io.scans.stir import write_stir
from petgan.recon.grid import choose_grid
from petgan.simulation import kinetics
from petgan.simulation.acquisition import Acquisition, Protocol
from petgan.simulation.brain import brain
from petgan.simulation.files import PREVIEW, SINOGRAM, TRUTH, write_raw, write_record
from petgan.simulation.settings import TRUES_PER_PLANE, NemaSettings, SimulateOptions
from petgan.simulation.sources import Setup, built_in, place_image, set_up_for
from petgan.simulation.subjects import Subject, from_images, nema

MOST_FRAMES, MOST_HOURS = 200, 6
_RECORD, _MU_MAP = "simulation.json", "mu_map.nii.gz"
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
    with output_folder(out, overwrite, record=_RECORD, inputs=scene.files, unlisted=_unlisted) as folder:
        frames: list[dict[str, Any]] = []
        with nifti_series(folder / TRUTH, len(windows)) as truths:
            scans = _scans(scene, windows, options, noise_rng, folder, truths, frames, progress)
            write_stir(folder / SINOGRAM, scans)
        facts = {"geometry": scene.setup.geometry, "psf_fwhm_mm": scene.setup.psf_fwhm_mm, **scene.facts}
        return write_record(
            folder / _RECORD, Path(source), options.subject, scene.notes, options=options, **facts, frames=frames
        )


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
    windows = parse_frames(spec, 60 * kinetics.STATIC_FRAME_MIN[1])
    if len(windows) > MOST_FRAMES or max(end for _, end in windows) > 3600 * MOST_HOURS:
        raise PetganError(f"`frames`: a simulation has at most {MOST_FRAMES}, within {MOST_HOURS} hours. Give fewer.")
    return [*windows]


def _scene(source: str | Path, options: SimulateOptions, rng: np.random.Generator) -> _Scene:
    kind = built_in(source) or "IMAGE"
    owned = {"brain": {"labels", "frames", *options.brain.given()}, "nema": {*options.nema.given()}}
    for owner, names in (owned | {"IMAGE": {"mu_map", "frame"}}).items():
        if kind != owner and (stray := ", ".join(f"`{name}`" for name in options.given() if name in names)):
            raise PetganError(f"{source}: some options belong to 'simulate {owner}'. Leave out {stray}.")
    if kind == "IMAGE":
        placed = place_image(Path(source), options, options.attenuation)
        (subject,) = from_images(placed.activity, placed.mu_per_mm, placed.setup.geometry)
        return _Scene(
            placed.setup, lambda _: subject, centre_lps_mm=placed.centre_lps_mm, files=placed.files, notes=placed.notes
        )
    setup = set_up_for(kind, options.scanner)
    return _brain_scene(setup, options, rng) if kind == "brain" else _nema_scene(setup, options.nema)


def _nema_scene(setup: Setup, fill: NemaSettings) -> _Scene:
    levels = fill.activities
    rows = zip(nema_phantom.SPHERE_DIAMETERS_MM, nema_phantom.sphere_centres_mm().round(2), levels, strict=True)
    spheres = [{"diameter_mm": d, "centre_lps_mm": (u + 0, 0 - v, 0.0), "activity": a} for d, (u, v), a in rows]
    return _Scene(setup, lambda _: nema(setup.geometry, levels, fill.background), facts={"spheres": spheres})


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
        scene.total(w) * (w[1] - w[0]) / decay_factor(w[0], w[1] - w[0], F18.half_life_s) if w else 1.0 for w in windows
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
            isotope=F18.name,
            tracer="FDG",
            half_life_s=F18.half_life_s,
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
        prompts, norm = replace(scan.sinogram, info=like.info), np.full_like(scan.prompts, 1 / scan.sensitivity)
        write_raw(folder, prompts, background=scan.background, norm=norm, acf=1 / scan.survival)
