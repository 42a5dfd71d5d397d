"""The settings that give a classical method its lowest error, found with the truth in hand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from petgan.geometry import Array, Grid
from petgan.physics.blur import blur
from petgan.physics.noise import measure
from petgan.physics.projector import Resolution, system_for
from petgan.recon.em import OrderedSubsets
from petgan.recon.methods import lattice_for, reconstruct
from petgan.recon.settings import Filter, Method, Settings
from petgan.sinogram import Sinogram

ITERATIONS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 26, 32, 40, 50, 64, 80)
FILTERS_MM = (0.0, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 7.0, 8.0, 10.0, 12.0)
_PATIENCE = 2  # steps with no gain before a search ends

Trial = tuple[float, Settings, Array]  # the error, and what gave it


@torch.inference_mode()
def tune(sinogram: Sinogram, grid: Grid, settings: Settings, truth: Array) -> tuple[Settings, Array]:
    """The best 3D Gaussian filter with the best of FBP's windows or OSEM's iterations, and the image that they give."""
    voxel_mm = (sinogram.geometry.plane_mm, grid.pixel_mm, grid.pixel_mm)

    def filtered(chosen: Settings, values: Array) -> Iterator[Trial]:
        for fwhm_mm in FILTERS_MM:
            if not 0 < fwhm_mm < 0.7 * min(voxel_mm):  # a narrower filter does nothing
                smooth = blur(values, fwhm_mm, voxel_mm)
                yield float(np.linalg.norm(smooth - truth)), replace(chosen, post_filter_mm=fwhm_mm), smooth

    unfiltered = (_windows if settings.method == Method.FBP else _iterates)(sinogram, grid, settings)
    return _lowest(_lowest(filtered(*candidate)) for candidate in unfiltered)[1:]


def _lowest(trials: Iterable[Trial]) -> Trial:
    remaining = iter(trials)
    best, misses = next(remaining), 0
    for trial in remaining:
        best, misses = (trial, 0) if trial[0] < 0.9995 * best[0] else (best, misses + 1)
        if misses == _PATIENCE:
            break
    return best


def _windows(sinogram: Sinogram, grid: Grid, settings: Settings) -> Iterator[tuple[Settings, Array]]:
    for window in Filter:
        chosen = replace(settings, filter=window, post_filter_mm=0.0)
        yield chosen, reconstruct(sinogram, grid, chosen).values


def _iterates(sinogram: Sinogram, grid: Grid, settings: Settings) -> Iterator[tuple[Settings, Array]]:
    """What `reconstruct` gives at each count of iterations, from one run."""
    lattice = lattice_for(sinogram, grid)
    system = system_for(lattice, settings.subsets, sinogram.poses, settings.device)
    measurement, psf_fwhm_mm = measure(sinogram, system), settings.psf_fwhm_mm * (settings.method == Method.OSEM_PSF)
    solver = OrderedSubsets(measurement, system, Resolution(system, sinogram.geometry.planes, psf_fwhm_mm))
    for iteration in range(1, ITERATIONS[-1] + 1):
        solver.iterate()
        if iteration in ITERATIONS:
            boxed = (system.boxed(solver.image) * measurement.unit).cpu().numpy()
            yield replace(settings, iterations=iteration), lattice.on_grid(boxed)
