"""From data to a volume on a grid, by any method."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from petgan.core.geometry import Array, Grid
from petgan.core.progress import Progress, part
from petgan.core.sinogram import Sinogram
from petgan.operators.base import AcquisitionModel, boxed
from petgan.operators.blur import blur
from petgan.operators.support import Lattice, Support
from petgan.recon.grid import lattice_for
from petgan.recon.methods import EVIDENCE_SUBSETS, Reconstructor
from petgan.recon.pieces import overlapping
from petgan.recon.stack import StackModel

_SLAB_VOXELS = 6_000_000
_SLAB_PLANES = 192
_CROPPED = 0.01  # a smaller share of the activity is not worth a note


@dataclass(frozen=True, eq=False)
class Estimate:
    values: Array  # (planes, y, x) on scanner axes; `image.to_patient` places it
    misfit: float  # RMS of data minus projected image, over the data's noise: near 1 when it fits
    method: Reconstructor  # as it ran
    notes: tuple[str, ...] = ()
    facts: Mapping[str, float] = field(default_factory=dict)  # for the sidecar
    maps: Mapping[str, Array] = field(default_factory=dict)  # further volumes like `values`, by name


def reconstruct(
    sinogram: Sinogram,
    grid: Grid,
    method: Reconstructor,
    device: str = "cpu",
    progress: Progress | None = None,
    support: Support | None = None,
) -> Estimate:
    """Long stacks are solved in overlapping slabs. `support` saves the search for it."""
    geometry, method = sinogram.geometry, method.ready(sinogram.info, sinogram.geometry, device)
    if not sinogram.values.any():
        return Estimate(np.zeros((geometry.planes, grid.matrix, grid.matrix), np.float32), 0.0, method)
    lattice = lattice_for(sinogram, grid, support)
    voxels_per_plane = lattice.mask.size * max(method.subset_count / EVIDENCE_SUBSETS, 1)
    overlap = math.ceil(2 * method.blur_mm / geometry.plane_mm) + method.context_planes
    slabs = overlapping(geometry.planes, min(int(_SLAB_VOXELS / voxels_per_plane), _SLAB_PLANES), overlap)
    stacks = ((sinogram.slab(solved.start, solved.stop), kept) for solved, kept in slabs)
    models = ((StackModel(s, lattice, method.subset_count, method.blur_mm, device), kept) for s, kept in stacks)
    return _joined(method, models, len(slabs), progress)


def solve(model: AcquisitionModel, method: Reconstructor, progress: Progress | None = None) -> Estimate:
    """The estimate from any acquisition model, which was built for this method once it was `ready`."""
    return _joined(method, [(model, slice(None))], 1, progress)


@torch.inference_mode()
def _joined(
    method: Reconstructor, slabs: Iterable[tuple[AcquisitionModel, slice]], count: int, progress: Progress | None
) -> Estimate:
    """Solve each slab, and join the planes that it keeps."""
    volumes, misfits, notes, facts = [], [], list[str](), []
    for number, (model, kept) in enumerate(slabs):
        told = part(progress, number / count, (number + 1) / count)
        solution = method.run(model, lambda iterate, told=told: told(iterate.done))  # type: ignore[misc]
        lattice, images = model.lattice, (solution.image, *solution.maps.values())
        volumes.append([(boxed(image, lattice)[kept] * model.unit).cpu().numpy() for image in images])
        misfits.append(model.misfit(solution.image))
        notes += solution.notes
        facts.append(solution.facts)
        del model  # or two slabs would be in memory at once
        told(1)
    image, *maps = (np.concatenate(parts) * lattice.in_field for parts in zip(*volumes, strict=True))
    image = blur(image, method.post_filter_mm, lattice.voxel_mm)
    return Estimate(
        lattice.on_grid(image),
        float(np.sqrt(np.mean(np.square(misfits)))),
        method,
        tuple(dict.fromkeys([*notes, *_losses(image, lattice)])),
        {key: float(np.mean([slab[key] for slab in facts])) for key in facts[0]},
        dict(zip(solution.maps, map(lattice.on_grid, maps), strict=True)),
    )


def _losses(image: Array, lattice: Lattice) -> Iterator[str]:
    """Notes on the activity that the grid cannot show."""
    summed, grid = image.sum(0, keepdims=True), lattice.grid
    total, shown = float(summed.sum()), float(lattice.on_grid(summed).sum())
    if 0 < _CROPPED * total < total - shown:
        yield (
            f"The grid, {grid.matrix * grid.pixel_mm:.0f} mm wide, crops {1 - shown / total:.0%} of the activity. "
            "Give a larger `matrix` or `pixel_mm` to see it all."
        )
    if lattice.support.truncated:
        yield (
            "The data are truncated: activity lies beyond the edge of the field, or randoms and scatter were not "
            "subtracted. Values near the edge are unreliable."
        )
