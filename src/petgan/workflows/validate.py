"""`petgan validate`: the GAN beside OSEM-PSF, judged by one scan's own counts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from petgan.core.data import ProjectionData, direct_sum
from petgan.core.errors import PetganError
from petgan.core.image import scanner_affine
from petgan.core.naming import default_subject, without_names
from petgan.core.options import spelled
from petgan.core.progress import Progress, part
from petgan.core.sinogram import Statistics, missing
from petgan.corrections.rebinning import rebin
from petgan.corrections.scan import Rebinning, Scan, open_scan
from petgan.io.atomic import check_folder, output_folder
from petgan.operators.support import find_support, view_ripple
from petgan.recon.methods import Gan
from petgan.workflows.jobs import input_files
from petgan.workflows.reconstruct import engine
from petgan.workflows.reconstruct_options import ReconstructOptions
from petgan.workflows.validate_options import ValidateOptions

if TYPE_CHECKING:
    from petgan.analysis.validation.report import Validation
    from petgan.recon.thinning import Counts

FEWEST_PROMPTS = 20_000
_LEAST_DISPERSION = 0.6  # variance over mean, which is 1 or more for counts


def validate(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    options: ReconstructOptions | None = None,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Validation:
    """Judge the GAN on list mode or raw counts. With `out`, write `report.html` and `validate.json` there."""
    path, asked = Path(source), ValidateOptions.of(options.given() if options else {})
    if out is not None:
        check_folder(Path(out), overwrite)
    scan = open_scan(path, asked.load, part(progress, 0, 0.05))
    frame, bed = _chosen(scan, asked)
    data = scan.data(frame, bed)
    _check_counts(scan, data, asked)

    import torch

    from petgan.analysis.validation.report import RECORD, Validation, write_validation
    from petgan.analysis.validation.run import examine

    device, gan = engine(asked.updated({"uncertainty": False}))
    gan = gan.ready(data.info, data.geometry, device)
    assert isinstance(gan, Gan)
    with torch.inference_mode():
        counts, kind = _counts(path, data, gan, asked, device)
        lattice, geometry = counts.model.lattice, data.geometry
        shape = geometry.planes, lattice.grid.matrix, lattice.grid.matrix
        affine = scanner_affine(shape, lattice.grid.pixel_mm, geometry.plane_mm, data.info)
        affine[:, 3] = affine @ (lattice.box[1].start, lattice.box[0].start, 0, 1)
        rng = np.random.default_rng(asked.split_seed)
        found = examine(counts, gan, asked.iterations, affine, rng, part(progress, 0.1, 0.95))
    inputs = [path, *input_files(path, asked), *map(Path, filter(None, [asked.weights]))]

    def coded(text: str) -> str:
        return without_names(text, inputs) if asked.subject else text

    notes = (*found.notes, *_notes(scan, data, asked, gan, frame, bed), *data.info.notes)
    result = Validation(
        subject=asked.subject or default_subject(path, scan.name),
        kind=kind,
        prompts=round(counts.prompts),
        units=data.info.units,
        psf_fwhm_mm=gan.blur_mm,
        weights={"name": coded(gan.loaded().name), "sha256": gan.loaded().sha256},
        split_seed=asked.split_seed,
        methods=found.methods,
        match=found.match,
        notes=tuple(dict.fromkeys(coded(spelled(note)) for note in notes)),
        pictures=found.pictures,
    )
    if out is not None:
        with output_folder(Path(out), overwrite, record=RECORD, inputs=inputs) as staging:
            write_validation(staging, result)
    part(progress, 0, 1)(1)
    return result


def _chosen(scan: Scan, options: ValidateOptions) -> tuple[int, int]:
    for name, number, count in (("frame", options.frame, len(scan)), ("bed", options.bed, scan.beds)):
        if number and number > count:
            raise PetganError(f"{scan.path}: has no {name} {number}. Give a `{name}` from 1 to {count}.")
    return (options.frame or scan.reference + 1) - 1, (options.bed or scan.beds // 2 + 1) - 1


def _check_counts(scan: Scan, data: ProjectionData, options: ValidateOptions) -> None:
    """Splitting anything but Poisson counts gives parts that share their noise, and so a verdict that is wrong."""
    counts = direct_sum(data.layout, data.prompts) / np.float32(data.count_size)
    total, cause = float(counts.sum(dtype=np.float64)), None
    if data.statistics != Statistics.POISSON:
        cause = "these data are already corrected"
    elif total and not scan.count_size:
        cause = "these values are not whole counts"
    elif np.square(view_ripple(counts)).sum(dtype=np.float64) < _LEAST_DISPERSION * total:
        cause = "these values have less noise than counts"
    if cause:
        raise PetganError(
            f"{scan.path}: {cause}, so they cannot be split into independent parts. Give the list mode or the raw "
            "prompts, with their corrections as files: `norm`, `mu_map` or `acf`, and `background`."
        )
    if total < FEWEST_PROMPTS:
        raise PetganError(
            f"{scan.path}: {total:,.0f} prompts are too few to split. Give a frame with {FEWEST_PROMPTS:,} or more."
        )
    if options.load.rebinning == Rebinning.FORE and data.layout.is_3d:
        raise PetganError(f"{scan.path}: FORE's values are not counts. Set `rebinning` to ssrb, or leave it out.")


def _counts(path: Path, data: ProjectionData, gan: Gan, options: ValidateOptions, device: str) -> tuple[Counts, str]:
    """As `reconstruct` would take them, and on its grid."""
    from petgan.recon.grid import grid_holding, lattice_for
    from petgan.recon.thinning import StackCounts, VolumeCounts
    from petgan.recon.volume import support_of

    stack = rebin(data, fore=False)
    support = support_of(data) if data.needs_volume else find_support(stack)
    if support is None:
        raise PetganError(f"{path}: no activity stands out of the noise. Check the corrections, or give more counts.")
    grid = grid_holding([support], data.geometry.bin_mm, options.matrix)
    lattice = lattice_for(stack, replace(grid, pixel_mm=options.pixel_mm or grid.pixel_mm), support)
    how = lattice, gan.subset_count, gan.blur_mm, device
    if data.needs_volume and not gan.needs_stack and options.load.rebinning in (Rebinning.AUTO, Rebinning.NONE):
        return VolumeCounts(data, *how), data.kind
    return StackCounts(stack, data.count_size, *how), "2D" + ", single-slice rebinned" * data.layout.is_3d


def _notes(scan: Scan, data: ProjectionData, options: ValidateOptions, gan: Gan, frame: int, bed: int) -> Iterator[str]:
    for name, number, count in (("frame", frame, len(scan)), ("bed", bed, scan.beds)):
        if count > 1:
            yield f"Only {name} {number + 1} of {count} is judged. Choose another with `{name}`."
    if absent := missing(data.info):
        yield f"Corrections missing: {', '.join(absent)}. The methods share that error, so it does not show here."
    if options.psf_fwhm_mm is None and data.info.resolution_fwhm_mm is None:
        yield f"The scanner's resolution is unknown, so {gan.blur_mm:.2f} mm was assumed. Give it with `psf_fwhm_mm`."
    if idle := options.idle():
        yield f"No effect on a validation: {', '.join(f'`{name}`' for name in idle)}."
