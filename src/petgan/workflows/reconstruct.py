"""One scan, from its files to a `Result` in memory: read, correct, choose the grid, reconstruct each frame."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydicom import Dataset

from petgan.core.device import choose_device
from petgan.core.errors import PetganError
from petgan.core.geometry import Grid
from petgan.core.image import to_patient
from petgan.core.naming import default_subject
from petgan.core.progress import Progress, part
from petgan.core.sinogram import ScanInfo, Sinogram
from petgan.corrections.scan import Scan, Totals, identify, load_scan
from petgan.corrections.settings import MOTION_FRAME_S
from petgan.io.dicom import check_size
from petgan.io.dicom_study import join_study, new_study
from petgan.io.frame_store import FrameStore
from petgan.recon.beds import stitch_beds
from petgan.recon.settings import Method, Settings
from petgan.workflows.reconstruct_options import ReconstructOptions, uses
from petgan.workflows.result import Result

if TYPE_CHECKING:
    from petgan.corrections.artefacts import Corrected, Mapped
    from petgan.networks.weights import Model

MAX_VOXELS = 400_000_000  # in one frame
UNKNOWN_PSF_BINS = 1.5  # cautious, as too wide a kernel rings


@dataclass(frozen=True, eq=False)
class Prepared:
    """What the methods of one scan share."""

    source: Path
    subject: str
    frames: Scan | Mapped  # the beds of each frame, read on demand
    gated: bool
    grid: Grid
    psf_fwhm_mm: float
    psf_guessed: bool
    study: Dataset
    corrected: Corrected | None
    totals: dict[tuple[int, int], Totals]  # filled as the frames are read


def reconstruct(
    source: str | os.PathLike[str], options: ReconstructOptions | None = None, progress: Progress | None = None
) -> Result:
    """Reconstruct a sinogram, list-mode or HDF5 file. `Result.save` writes the folder that the command writes."""
    options = options or ReconstructOptions()
    return solve(prepare(Path(source), options, part(progress, 0, 0.1)), options, part(progress, 0.1, 1))


def prepare(source: Path, options: ReconstructOptions, progress: Progress | None = None) -> Prepared:
    """Bad input is refused here, and as far as possible before torch is imported."""
    load, correcting = options.load, options.correct.motion or options.correct.attenuation
    if options.correct.motion and load.frames is None and identify(source).list_mode:
        load = replace(load, frames=f"every {MOTION_FRAME_S:g}s")
    scan = load_scan(source, load, part(progress, 0, 0.5 if correcting else 1))
    typical = scan[scan.reference]
    first, subject = typical[0], options.subject or default_subject(source, scan.name)
    _check_size(source, typical, 1 if options.correct.motion else len(scan), options)
    fingerprint = hashlib.sha256(np.ascontiguousarray(first.values[::4]).data).digest()
    study = new_study(subject, first.info.scan_start, fingerprint)
    if options.like:
        study = join_study(study, options.like, first.info.scan_start, options.like_frame)
    known_mm = first.info.resolution_fwhm_mm if options.psf_fwhm_mm is None else options.psf_fwhm_mm
    psf_fwhm_mm = UNKNOWN_PSF_BINS * first.geometry.bin_mm if known_mm is None else known_mm

    from petgan.recon.methods import choose_grid

    frames: Scan | Mapped = scan
    corrected, samples = None, sorted({scan.reference, len(scan) - 1})
    if correcting:
        from petgan.corrections.artefacts import Mapped, correct

        if len(typical) > 1:
            raise PetganError(f"{source}: --correct works on one bed position. Reconstruct the beds one by one.")
        singles, told = Mapped(scan, lambda beds: beds[0]), part(progress, 0.5, 1)
        mu_map = scan.mu_map if options.correct.motion and len(scan) > 1 else None
        corrected = correct(singles, options.correct, psf_fwhm_mm, str(source), told, mu_map=mu_map)
        frames = Mapped(corrected.frames, lambda sinogram: (sinogram,))
        samples = [min(index, len(frames) - 1) for index in samples]
    grid = choose_grid((bed for index in samples for bed in frames[index]), options.matrix, options.pixel_mm)
    gated = scan.gated and len(frames) > 1
    return Prepared(source, subject, frames, gated, grid, psf_fwhm_mm, known_mm is None, study, corrected, scan.totals)


def solve(
    scan: Prepared, options: ReconstructOptions, progress: Progress | None = None, spill: Path | None = None
) -> Result:
    """Reconstruct every frame. Those that do not fit in memory wait in the folder `spill`."""
    from petgan.recon import methods

    device, model = engine(options)
    asked = Settings(**{f.name: getattr(options, f.name) for f in fields(Settings)})
    settings = replace(asked, device=device, psf_fwhm_mm=scan.psf_fwhm_mm * uses(options.method, "psf_fwhm_mm"))
    images, misfits, beds = FrameStore(spill), [], 0
    infos: list[ScanInfo] = []
    for number, frame in enumerate(scan.frames):
        beds, geometry = len(frame), frame[0].geometry
        settings = replace(settings, subsets=min(settings.subsets, geometry.views))
        steps = np.linspace(number, number + 1, beds + 1) / len(scan.frames)
        solved = [
            methods.reconstruct(bed, scan.grid, settings, model, part(progress, steps[n], steps[n + 1]))
            for n, bed in enumerate(frame)
        ]
        volume, info = stitch_beds([bed.values for bed in solved], frame)
        image = to_patient(volume, scan.grid.pixel_mm, geometry.plane_mm, info)
        if not np.isfinite([image.values.min(), image.values.max()]).all():
            raise PetganError(f"{scan.source}: the image overflowed. Check the data's number format and byte order.")
        if images and not _same_place(images[0].values.shape, infos[0], image.values.shape, info):
            raise PetganError(f"{scan.source}: its frames cover different places. Reconstruct them one by one.")
        images.append(image)
        infos.append(info)
        misfits.append(float(np.sqrt(np.mean([bed.misfit**2 for bed in solved]))))
    return Result(
        images=images,
        infos=tuple(infos),
        misfits=tuple(misfits),
        notes=_notes(scan, options, infos),
        source=scan.source,
        subject=scan.subject,
        options=options,
        settings=settings,
        weights=None if model is None else {"Name": model.name, "SHA256": model.sha256},
        beds=beds,
        gated=scan.gated,
        study=scan.study,
        corrected=scan.corrected,
        totals=tuple(scan.totals.values()),
    )


def engine(options: ReconstructOptions) -> tuple[str, Model | None]:
    """The device, and the GAN's weights on it. They are loaded once for any number of scans."""
    device = choose_device(options.device)
    if options.method != Method.GAN:
        return device, None
    local = options.weights and os.path.exists(options.weights)  # noqa: PTH110 - a URL is not always a valid path
    changed = Path(options.weights or "").stat().st_mtime_ns if local else 0
    return device, _weights(options.weights, options.weights_sha256, device, changed)


@lru_cache(maxsize=2)
def _weights(spec: str | None, sha256: str | None, device: str, _changed: int) -> Model:
    from petgan.networks.weights import load_weights

    return load_weights(spec, sha256, device)


def _check_size(source: Path, beds: Sequence[Sinogram], frames: int, options: ReconstructOptions) -> None:
    planes, matrix = sum(bed.geometry.planes for bed in beds), options.matrix or 256
    check_size(planes, frames, source)
    if planes * matrix**2 > MAX_VOXELS:
        raise PetganError(
            f"{source}: {planes} planes of {matrix} x {matrix} pass the limit of {MAX_VOXELS:,} voxels. "
            "Give a smaller --matrix."
        )


def _same_place(shape: tuple[int, ...], info: ScanInfo, other_shape: tuple[int, ...], other: ScanInfo) -> bool:
    return shape == other_shape and np.allclose(info.centre_lps_mm, other.centre_lps_mm, atol=0.1)


def _notes(scan: Prepared, options: ReconstructOptions, infos: Sequence[ScanInfo]) -> tuple[str, ...]:
    notes = [note for info in infos for note in info.notes]
    if scan.psf_guessed and uses(options.method, "psf_fwhm_mm"):
        notes.append(
            f"The scanner's resolution is unknown, so a cautious {UNKNOWN_PSF_BINS:g} bins "
            f"({scan.psf_fwhm_mm:.2f} mm) was assumed. Give it with --psf-fwhm."
        )
    if scan.gated:
        notes.append("The gates are stored, in order, as the time slices of a dynamic series.")
    return tuple(dict.fromkeys(notes))
