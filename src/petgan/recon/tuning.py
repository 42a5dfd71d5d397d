"""The settings that give a classical method its lowest error, found with the truth in hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from petgan.core.geometry import Array, Grid
from petgan.core.sinogram import Sinogram
from petgan.operators.blur import blur
from petgan.operators.planar import Resolution, system_for
from petgan.operators.support import Lattice
from petgan.recon.em import OrderedSubsets, balance
from petgan.recon.methods import lattice_for, reconstruct
from petgan.recon.noise import measure
from petgan.recon.settings import Filter, Method, Settings

ITERATIONS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 26, 32, 40, 50, 64, 80)
FILTERS_MM = (0.0, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 7.0, 8.0, 10.0, 12.0)
_PATIENCE = 2  # iteration counts with no gain before the search ends
_GAIN = 0.9995  # an error above this share of the best is no gain


@torch.inference_mode()
def tune(sinogram: Sinogram, grid: Grid, settings: Settings, truth: Array) -> tuple[Settings, Array]:
    """The best 3D Gaussian filter with the best of FBP's windows or OSEM's iterations, and the image that they give."""
    lattice, voxel_mm = lattice_for(sinogram, grid), (sinogram.geometry.plane_mm, grid.pixel_mm, grid.pixel_mm)
    target, on_grid = lattice.in_box(truth), lattice.in_box(np.ones_like(truth[:1]))
    widths = [width for width in FILTERS_MM if not 0 < width < 0.7 * min(voxel_mm)]  # a narrower filter does nothing
    candidates = (_windows if settings.method == Method.FBP else _iterates)(sinogram, lattice, settings)
    lowest, step, misses = np.inf, len(widths) // 3, 0
    for candidate, boxed in candidates:

        def error(step: int, boxed: Array = boxed) -> float:
            return float(np.linalg.norm((blur(boxed, widths[step], voxel_mm) - target) * on_grid))

        step, reached = _descend(error, step, len(widths))
        misses = 0 if reached < _GAIN * lowest else misses + 1
        if reached < lowest:
            lowest, best, unfiltered = reached, replace(candidate, post_filter_mm=widths[step]), boxed
        if misses == _PATIENCE and settings.method != Method.FBP:
            break
    if settings.method == Method.FBP:  # its candidates lack whatever lies past the grid's edge
        return best, reconstruct(sinogram, grid, best).values
    return best, lattice.on_grid(blur(unfiltered, best.post_filter_mm, voxel_mm))


def _descend(error: Callable[[int], float], step: int, count: int) -> tuple[int, float]:
    """Walk downhill from `step`. The error has one minimum over the filter's width, near the last candidate's."""
    known = cache(error)
    while (lower := min((s for s in (step, step - 1, step + 1) if 0 <= s < count), key=known)) != step:
        step = lower
    return step, known(step)


def _windows(sinogram: Sinogram, lattice: Lattice, settings: Settings) -> Iterator[tuple[Settings, Array]]:
    for window in Filter:
        chosen = replace(settings, filter=window, post_filter_mm=0.0)
        yield chosen, lattice.in_box(reconstruct(sinogram, lattice.grid, chosen).values)


def _iterates(sinogram: Sinogram, lattice: Lattice, settings: Settings) -> Iterator[tuple[Settings, Array]]:
    """What `reconstruct` gives at each count of iterations, from one run."""
    system = system_for(lattice, settings.subsets, sinogram.poses, settings.device)
    measurement, psf_fwhm_mm = measure(sinogram, system), settings.psf_fwhm_mm * (settings.method == Method.OSEM_PSF)
    resolution = Resolution(system, sinogram.geometry.planes, psf_fwhm_mm)
    solver = OrderedSubsets(measurement, system, resolution)
    for iteration in range(1, ITERATIONS[-1] + 1):
        solver.iterate()
        if iteration in ITERATIONS:
            factors = balance(measurement, resolution.forward(system.forward(solver.image)))
            boxed = system.boxed(solver.image * factors) * measurement.unit
            yield replace(settings, iterations=iteration), boxed.cpu().numpy()
