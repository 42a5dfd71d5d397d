"""The settings that give a classical method its lowest error, found with the truth in hand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from petgan.core.data import ProjectionData
from petgan.core.geometry import Array, Grid
from petgan.core.sinogram import Sinogram
from petgan.operators.base import AcquisitionModel, boxed
from petgan.operators.blur import blur
from petgan.recon.grid import lattice_for
from petgan.recon.methods import Fbp, Filter, Iterate, Osem
from petgan.recon.stack import StackModel
from petgan.recon.volume import VolumeModel, lattice_of

ITERATIONS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 22, 26, 32, 40, 50, 64, 80)
FILTERS_MM = (0.0, 1.0, 1.5, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0, 7.0, 8.0, 10.0, 12.0)
_PATIENCE = 2  # iteration counts with no gain before the search ends
_GAIN = 0.9995  # an error above this share of the best is no gain


@torch.inference_mode()
def tune(
    data: Sinogram | ProjectionData, grid: Grid, method: Fbp | Osem, truth: Array, device: str = "cpu"
) -> tuple[Fbp | Osem, Array]:
    """The best 3D Gaussian filter with the best of FBP's windows or OSEM's iterations, and the image that they give."""
    method = method.ready(data.info, data.geometry)
    how = method.subset_count, method.blur_mm, device
    model: AcquisitionModel = (
        StackModel(data, lattice_for(data, grid), *how)
        if isinstance(data, Sinogram)
        else VolumeModel(data, lattice_of(data, grid), *how)
    )
    lattice = model.lattice
    target, on_grid = lattice.in_box(truth), lattice.in_box(np.ones_like(truth[:1]))
    widths = [mm for mm in FILTERS_MM if not 0 < mm < 0.7 * min(lattice.voxel_mm)]  # a narrower filter does nothing
    lowest, step, misses, best, unfiltered = np.inf, len(widths) // 3, 0, method, target

    def judge(candidate: Fbp | Osem, image: torch.Tensor) -> bool:
        """Keep it if it is the best so far, and say whether the search has stalled."""
        nonlocal lowest, step, misses, best, unfiltered
        volume = (boxed(image, lattice) * model.unit).cpu().numpy()
        step, reached = descend(
            lambda n: float(np.linalg.norm((blur(volume, widths[n], lattice.voxel_mm) - target) * on_grid)),
            step,
            len(widths),
        )
        misses = 0 if reached < _GAIN * lowest else misses + 1
        if reached < lowest:
            lowest, best, unfiltered = reached, replace(candidate, post_filter_mm=widths[step]), volume
        return misses == _PATIENCE

    def on_iterate(iterate: Iterate) -> bool:
        number = iterate.number
        return number in ITERATIONS and judge(method.updated({"iterations": number}), model.balanced(iterate.image))

    if isinstance(method, Fbp):
        for candidate in (replace(method, filter=window) for window in Filter):
            judge(candidate, candidate.run(model).image)
    else:
        replace(method, iterations=ITERATIONS[-1]).run(model, on_iterate)
    return best, lattice.on_grid(blur(unfiltered * lattice.in_field, best.post_filter_mm, lattice.voxel_mm))


def descend(error: Callable[[int], float], step: int, count: int) -> tuple[int, float]:
    """Walk downhill from `step`. The error has one minimum over the filter's width, near the last candidate's."""
    known = cache(error)
    while (lower := min((s for s in (step, step - 1, step + 1) if 0 <= s < count), key=known)) != step:
        step = lower
    return step, known(step)
