"""From a sinogram to a volume, by any method."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from petgan.core.errors import PetganError
from petgan.core.geometry import STILL, Array, Grid
from petgan.core.progress import Progress
from petgan.core.sinogram import Sinogram
from petgan.corrections.timing import fill_gaps
from petgan.networks.compact import CompactGenerator
from petgan.operators.blur import blur
from petgan.operators.planar import Resolution, System, system_for
from petgan.operators.support import Lattice, Support, find_support, whole_field
from petgan.recon import gan
from petgan.recon.em import OrderedSubsets, balance
from petgan.recon.fbp import filtered_back_projection
from petgan.recon.noise import Measurement, measure, misfit
from petgan.recon.pieces import overlapping
from petgan.recon.settings import Method, Reconstruction, Settings

if TYPE_CHECKING:
    from petgan.networks.weights import Model

DEFAULT_MATRIX = 256
MOST_ENTRIES = 200_000_000  # of the projector's matrix, at 16 bytes each
_SLAB_VOXELS = 6_000_000
_supports: WeakKeyDictionary[Sinogram, Support | None] = WeakKeyDictionary()


def choose_grid(sinograms: Iterable[Sinogram], matrix: int | None = None, pixel_mm: float | None = None) -> Grid:
    """One grid for all frames: 256 pixels of the bin size, unless the object needs larger ones."""
    matrix = matrix or DEFAULT_MATRIX
    if pixel_mm is None:
        pixel_mm = 0.0
        for sinogram in sinograms:
            support = _support(sinogram)
            needed_mm = math.ceil(200 * support.half_width_mm / matrix) / 100 if support else 0
            pixel_mm = max(pixel_mm, sinogram.geometry.bin_mm, needed_mm)
    return Grid(matrix, pixel_mm)


def lattice_for(sinogram: Sinogram, grid: Grid) -> Lattice:
    """The pixels to solve for. They cover all activity, even past the grid's edge, where it would else pile up."""
    geometry = sinogram.geometry
    lattice = Lattice(grid, _support(sinogram) or whole_field(geometry), replace(geometry, planes=1))
    rows, columns = lattice.box
    entries = 0.8 * len(rows) * len(columns) * geometry.views * (1 + grid.pixel_mm / geometry.bin_mm)
    if entries * len(sinogram.poses) > MOST_ENTRIES:
        raise PetganError(
            f"Pixels of {grid.pixel_mm:g} mm are too small for this scan: the object spans "
            f"{len(columns)} x {len(rows)} of them, and the projector would pass its limit of {MOST_ENTRIES:,} "
            "entries. Give a larger --pixel-size."
        )
    return lattice


@torch.inference_mode()
def reconstruct(
    sinogram: Sinogram, grid: Grid, settings: Settings, model: Model | None = None, progress: Progress | None = None
) -> Reconstruction:
    """`model` serves the GAN, and None means the shipped weights. Long stacks are solved in overlapping slabs."""
    geometry, report = sinogram.geometry, progress or (lambda _: None)
    if not sinogram.values.any():
        return Reconstruction(np.zeros((geometry.planes, grid.matrix, grid.matrix), np.float32), 0.0)
    if settings.method == Method.GAN and model is None:
        from petgan.networks.weights import load_weights

        model = load_weights(device=settings.device)
    if settings.method in (Method.FBP, Method.OSEM):
        settings = replace(settings, psf_fwhm_mm=0.0)
    lattice = lattice_for(sinogram, grid)
    subsets = settings.subsets if settings.method in (Method.OSEM, Method.OSEM_PSF) else gan.SUBSETS
    system = system_for(lattice, subsets, STILL if settings.method == Method.FBP else sinogram.poses, settings.device)
    parts, squared_misfit, slabs = [], 0.0, _slabs(geometry.planes, system, settings)
    for number, (solved, kept) in enumerate(slabs):
        slab = sinogram.slab(solved.start, solved.stop)
        measurement = measure(slab, system)

        def advance(fraction: float, number: int = number) -> None:
            report((number + fraction) / len(slabs))

        image = _solve(slab, measurement, system, settings, model, advance)
        projection = Resolution(system, slab.geometry.planes, settings.psf_fwhm_mm).forward(system.forward(image))
        if settings.method in (Method.OSEM, Method.OSEM_PSF):
            factors = balance(measurement, projection)
            image, projection = image.mul_(factors), projection.mul_(factors)
        squared_misfit += misfit(measurement, projection) ** 2 / len(slabs)
        parts.append((system.boxed(image)[kept] * measurement.unit).cpu().numpy())
        advance(1)
    voxel_mm = (geometry.plane_mm, grid.pixel_mm, grid.pixel_mm)
    boxed: Array = blur(np.concatenate(parts), settings.post_filter_mm, voxel_mm)
    return Reconstruction(lattice.on_grid(boxed), math.sqrt(squared_misfit))


def _solve(
    sinogram: Sinogram,
    measurement: Measurement,
    system: System,
    settings: Settings,
    model: Model | None,
    progress: Progress,
) -> Tensor:
    """The (pixels, planes) image of one slab, in the measurement's unit."""
    planes = sinogram.geometry.planes
    if settings.method == Method.FBP:
        lines = (
            measurement.data if sinogram.multiplier is None else system.lines(fill_gaps(sinogram)) / measurement.unit
        )
        return filtered_back_projection(lines, system, settings.filter, settings.cutoff)
    if settings.method != Method.GAN:
        solver = OrderedSubsets(measurement, system, Resolution(system, planes, settings.psf_fwhm_mm))
        for iteration in range(settings.iterations):
            solver.iterate()
            progress((iteration + 1) / settings.iterations)
        return solver.image
    assert model is not None
    if not isinstance(model.generator, CompactGenerator):
        from petgan.recon.direct import reconstruct_paper

        volume = reconstruct_paper(sinogram, system.lattice.grid, settings, model)
        return system.unboxed(torch.from_numpy(system.lattice.in_box(volume)).to(system.device)) / measurement.unit
    evidence = gan.gather_evidence(measurement, system, settings.psf_fwhm_mm, lambda fraction: progress(fraction / 2))
    return gan.generate(evidence, model.generator, system, planes, settings.modules, settings.seed)


def _slabs(planes: int, system: System, settings: Settings) -> list[tuple[slice, slice]]:
    overlap = math.ceil(2 * settings.psf_fwhm_mm / system.lattice.geometry.plane_mm)
    overlap += gan.OVERLAP_PLANES if settings.method == Method.GAN else 0
    voxels_per_plane = system.lattice.mask.size * max(system.count / gan.SUBSETS, 1)
    return overlapping(planes, min(int(_SLAB_VOXELS / voxels_per_plane), 192), overlap)


def _support(sinogram: Sinogram) -> Support | None:
    if sinogram not in _supports:
        _supports[sinogram] = find_support(sinogram)
    return _supports[sinogram]
