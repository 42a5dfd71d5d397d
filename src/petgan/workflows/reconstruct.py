"""One scan, from its files to a `Result` in memory: read, correct, choose the grid, reconstruct each frame."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from pydicom import Dataset

from petgan.core.data import ProjectionData, direct_sum
from petgan.core.device import choose_device
from petgan.core.errors import PetganError
from petgan.core.geometry import Grid
from petgan.core.image import Image, ImageSeries, to_patient
from petgan.core.naming import default_subject
from petgan.core.progress import Progress, part
from petgan.core.sinogram import ScanInfo, Sinogram
from petgan.corrections.scan import identify, open_scan
from petgan.corrections.settings import MOTION_FRAME_S
from petgan.io.dicom import check_size
from petgan.io.dicom_study import in_study_zone, join_study, new_study
from petgan.io.frame_store import FrameStore
from petgan.recon.beds import plane_sensitivity, stitch_beds
from petgan.recon.methods import Gan, Method, Reconstructor, resolution_mm
from petgan.workflows.frames import Bed, Frames
from petgan.workflows.reconstruct_options import ReconstructOptions
from petgan.workflows.result import Result

if TYPE_CHECKING:
    from petgan.corrections.artefacts import Corrected
    from petgan.networks.weights import Model

MAX_VOXELS = 400_000_000  # in one frame


@dataclass(frozen=True, eq=False)
class Prepared:
    """What the methods of one scan share."""

    source: Path
    subject: str
    frames: Frames
    gated: bool
    grid: Grid
    study: Dataset
    corrected: Corrected | None
    spill: Path | None  # the folder for frames that do not fit in memory


def reconstruct(
    source: str | os.PathLike[str], options: ReconstructOptions | None = None, progress: Progress | None = None
) -> Result:
    """Reconstruct a sinogram, list-mode or HDF5 file. `Result.save` writes the folder that the command writes."""
    options = options or ReconstructOptions()
    return solve(prepare(Path(source), options, part(progress, 0, 0.1)), options, part(progress, 0.1, 1))


def prepare(
    source: Path,
    options: ReconstructOptions,
    progress: Progress | None = None,
    methods: Sequence[Method] = (),
    spill: Path | None = None,
    subject: str | None = None,
) -> Prepared:
    """Each frame is read once for all `methods`. Bad input is refused as far as possible before torch is imported."""
    load, methods = options.load, methods or [options.method]
    if options.correct.motion and load.frames is None and identify(source).list_mode:
        load = replace(load, frames=f"every {MOTION_FRAME_S:g}s")
    scan = open_scan(source, load, part(progress, 0, 0.3))
    frames = Frames(scan, load.rebinning, set(methods) != {Method.FBP}, spill)
    correcting, subject = options.correct, subject or options.subject or default_subject(source, scan.name)
    bare = correcting.motion or correcting.attenuation
    typical = frames.bare(scan.reference) if bare else frames.bed(scan.reference, keep=True)
    geometry, merging = typical.geometry, correcting.motion and not correcting.align_frames
    _check_size(source, scan.beds * geometry.planes, 1 if merging else len(scan), options)
    study = _study(subject, typical, options)
    if corrected := _correct(source, frames, options, part(progress, 0.4, 0.8)) if bare else None:
        frames.replace(corrected.frames)

    from petgan.operators.support import whole_field
    from petgan.recon.grid import grid_holding

    smallest, largest = (grid_holding(held, geometry.bin_mm, options.matrix) for held in ([], [whole_field(geometry)]))
    if len(methods) > 1 or (options.pixel_mm is None and smallest != largest):
        for number, bed in np.ndindex(frames.count, frames.beds):
            frames.support(number, bed, frames.bed(number, bed, keep=True))
            part(progress, 0.8, 1)((number + 1) / frames.count)
    grid = grid_holding(frames.supports.values(), geometry.bin_mm, options.matrix)
    grid = replace(grid, pixel_mm=options.pixel_mm or grid.pixel_mm)
    return Prepared(source, subject, frames, scan.gated and frames.count > 1, grid, study, corrected, spill)


def solve(scan: Prepared, options: ReconstructOptions, progress: Progress | None = None) -> Result:
    """Reconstruct every frame by one method."""
    from petgan.recon import run
    from petgan.recon.volume import reconstruct_volume

    (device, method), frames, kind = engine(options), scan.frames, "2D"
    images, infos, estimates = FrameStore[Image](scan.spill), list[ScanInfo](), []
    maps = {name: FrameStore[Image](scan.spill) for name in method.map_names}
    for number in range(frames.count):
        steps = np.linspace(number, number + 1, frames.beds + 1) / frames.count
        solved, bed_infos, sensitivities = [], [], []
        for n in range(frames.beds):
            bed = frames.bed(number, n, stack=method.needs_stack)
            how = scan.grid, method, device, part(progress, *steps[n : n + 2]), frames.support(number, n, bed)
            if isinstance(bed, Sinogram):
                solved.append(run.reconstruct(bed, *how))
            else:
                bed, model_of = (bed, None) if isinstance(bed, ProjectionData) else (bed.first, bed.model)
                solved.append(reconstruct_volume(bed, *how, model_of))
                kind = bed.kind
            bed_infos.append(bed.info)
            sensitivities += [plane_sensitivity(bed)] if frames.beds > 1 else []
        volume, info = stitch_beds([one.values for one in solved], bed_infos, sensitivities, bed.geometry.plane_mm)
        image = to_patient(volume, scan.grid.pixel_mm, bed.geometry.plane_mm, info)
        if not np.isfinite([image.values.min(), image.values.max()]).all():
            raise PetganError(f"{scan.source}: the image overflowed. Check the data's number format and byte order.")
        if infos and not _same_place(images.get(0), image):
            raise PetganError(f"{scan.source}: its frames cover different places. Reconstruct them one by one.")
        images.put(number, image, image.values.nbytes)
        for name, store in maps.items():
            beds = [one.maps.get(name, one.values) for one in solved]  # a bed without counts is zeros, and has no maps
            volume = stitch_beds(beds, bed_infos, sensitivities, bed.geometry.plane_mm)[0]
            store.put(number, to_patient(volume, scan.grid.pixel_mm, bed.geometry.plane_mm, info), volume.nbytes)
        infos.append(in_study_zone(info, scan.study))
        estimates.append([replace(one, values=np.empty(0, np.float32), maps={}) for one in solved])
    starts_s, durations_s = zip(*((info.frame_start_s or 0.0, info.duration_s) for info in infos), strict=True)
    times = (starts_s, durations_s) if all(durations_s) else (None, None)
    return Result(
        images=ImageSeries(images.get, frames.count, *times),
        maps={name: ImageSeries(store.get, frames.count, *times) for name, store in maps.items()},
        infos=tuple(infos),
        estimates=estimates,
        source=scan.source,
        subject=scan.subject,
        options=options,
        device=device,
        gated=scan.gated,
        study=scan.study,
        corrected=scan.corrected,
        totals=tuple(filter(None, frames.totals.values())),
        kind=kind,
    )


def engine(options: ReconstructOptions) -> tuple[str, Reconstructor]:
    """The device and the method. The GAN's weights are loaded once for any number of scans."""
    device, method = choose_device(options.device), options.reconstructor(options.method)
    if not isinstance(method, Gan):
        return device, method
    local = method.weights and os.path.exists(method.weights)  # noqa: PTH110 - a URL is not always a valid path
    changed = Path(method.weights or "").stat().st_ctime_ns if local else 0
    method = replace(method, network=_network(method.weights, method.weights_sha256, device, changed))
    return device, replace(method, network=method.loaded())  # which refuses weights that cannot do what is asked


@lru_cache(maxsize=2)
def _network(weights: str | None, sha256: str | None, device: str, _changed: int) -> Model:
    return Gan(weights=weights, weights_sha256=sha256).loaded(device)


def _study(subject: str, first: Bed, options: ReconstructOptions) -> Dataset:
    values = (
        direct_sum(first.layout, first.prompts) if isinstance(first, ProjectionData) else cast(Sinogram, first).values
    )
    fingerprint = hashlib.sha256(np.ascontiguousarray(values[::4]).data).digest()
    study = new_study(subject, first.info.scan_start, fingerprint)
    if options.like:
        study = join_study(study, options.like, first.info.scan_start, options.like_frame)
    if options.weight_kg:
        study.PatientWeight = f"{options.weight_kg:.6g}"
    return study


def _correct(source: Path, frames: Frames, options: ReconstructOptions, progress: Progress) -> Corrected:
    from petgan.corrections.artefacts import Mapped, correct

    scan = frames.scan
    first = frames.bare(scan.reference)
    if scan.beds > 1:
        raise PetganError(f"{source}: `motion` and `attenuation` take one bed position. Reconstruct each on its own.")
    psf_fwhm_mm, device = resolution_mm(options.psf_fwhm_mm, first.info, first.geometry), choose_device(options.device)

    def finish(data: ProjectionData, typical: bool) -> ProjectionData:
        return scan.finished(data, typical=typical)

    try:
        bare = Mapped(range(len(scan)), frames.bare)
        return correct(bare, options.correct, psf_fwhm_mm, scan.rebinned, finish, device, progress)
    except PetganError as error:
        named = any(str(error).startswith(f"{path}:") for path in (source, scan.path, options.load.mu_map))
        raise (error if named else PetganError(f"{source}: {error}")) from None


def _check_size(source: Path, planes: int, frames: int, options: ReconstructOptions) -> None:
    matrix = options.matrix or 256
    check_size(planes, frames, source)
    if planes * matrix**2 > MAX_VOXELS:
        raise PetganError(
            f"{source}: {planes} planes of {matrix} x {matrix} pass the limit of {MAX_VOXELS:,} voxels. "
            "Give a smaller `matrix`."
        )


def _same_place(one: Image, other: Image) -> bool:
    return one.values.shape == other.values.shape and np.allclose(one.affine_lps, other.affine_lps, atol=0.1)
