"""The compact Modular GAN: EM makes the change of domain, and the generator does the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, interpolate, pad

from petgan.core.geometry import FWHM_PER_SIGMA
from petgan.core.progress import Progress
from petgan.networks.compact import CELL, CompactGenerator, fixed_latent
from petgan.operators.blur import separable, smoothing_matrices
from petgan.operators.planar import Resolution, System
from petgan.recon.em import OrderedSubsets
from petgan.recon.noise import Measurement
from petgan.recon.pieces import overlapping

# The weights are trained on these inputs: changing any of them means training again.
SUBSETS = 14
SNAPSHOT_ITERATIONS = (1, 3, 8)
RELAXATION = 1.5
LEVEL_FWHM_MM = 50.0
FEWEST_PLANES = 8

# Beyond these, one part of a volume has almost no effect on another.
OVERLAP_PLANES = 8
_OVERLAP_CELLS = 3
_STRIP_VOXELS = 2_500_000  # the generator needs about 200 bytes for each
_SPARSE_VOXELS = 1000


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the generator sees, on the lattice's box, padded to whole cells."""

    inputs: Tensor  # (channels, planes, rows, columns): three EM images, the noise, and the local level
    conditions: Tensor  # the acquisition, in a few numbers near 1


def gather_evidence(
    measurement: Measurement, system: System, psf_fwhm_mm: float, progress: Progress | None = None
) -> Evidence:
    geometry, pixel_mm, planes = system.lattice.geometry, system.lattice.grid.pixel_mm, measurement.data.shape[2]
    solver = OrderedSubsets(measurement, system, Resolution(system, planes, psf_fwhm_mm))
    images = []
    for iteration in range(1, SNAPSHOT_ITERATIONS[-1] + 1):
        total = torch.zeros_like(solver.image) if iteration in SNAPSHOT_ITERATIONS else None
        solver.iterate(RELAXATION if iteration > SNAPSHOT_ITERATIONS[0] else 1.0, total)
        if total is not None:
            images.append(total.div_(system.count))
        if progress:
            progress(iteration / SNAPSHOT_ITERATIONS[-1])
    del solver
    images.append(_noise_image(measurement, system))
    channels = [whole_cells(system.boxed(images.pop(0))) for _ in range(len(images))]
    channels.append(_local_level(channels[0], (geometry.plane_mm, pixel_mm, pixel_mm)))
    conditions = [
        psf_fwhm_mm / pixel_mm / 2,
        psf_fwhm_mm / geometry.plane_mm / 2,
        math.log2(pixel_mm / 2),
        math.log2(geometry.plane_mm / pixel_mm),
        math.log2(geometry.bin_mm / pixel_mm),
        math.log2(geometry.views / 140),
        *(2 * c for c in measurement.correlation),
        2 * max(1 / planes - 1 / FEWEST_PLANES, 0),
    ]
    limits = torch.tensor([[0, 0, -1, -1.3, -1.2, -1.5, -0.5, -0.5, 0], [3, 3, 1.3, 1.3, 1.3, 1.3, 1.8, 1.8, 2]])
    return Evidence(torch.stack(channels), torch.tensor(conditions).clamp(*limits).to(system.device))


def whole_cells(box: Tensor) -> Tensor:
    """Pad (planes, rows, columns) to a size that the generator takes: planes by mirroring, the rest with zeros."""
    planes, rows, columns = box.shape
    index = torch.arange(max(planes + -planes % CELL[0], FEWEST_PLANES), device=box.device) % (2 * planes)
    return pad(box[torch.minimum(index, 2 * planes - 1 - index)], (0, -columns % CELL[2], 0, -rows % CELL[1]))


def generate(
    evidence: Evidence, generator: CompactGenerator, system: System, planes: int, modules: int, seed: int
) -> Tensor:
    """The learned image, of shape (pixels, planes). A wide field goes through the generator in strips of rows."""
    latent = fixed_latent(generator.config.latent, seed).to(system.device)
    cells, strips = evidence.inputs.unflatten(2, (-1, CELL[1])), []
    for covered, kept in overlapping(cells.shape[2], _STRIP_VOXELS // cells[0, :, 0].numel(), _OVERLAP_CELLS):
        image = generator(cells[None, :, :, covered].flatten(3, 4), evidence.conditions[None], latent)[modules - 1]
        strips.append(image[0, 0].unflatten(1, (-1, CELL[1]))[:, kept].flatten(1, 2))
    rows, columns = system.lattice.mask.shape
    image = torch.cat(strips, 1).clamp_min_(0).lerp_(evidence.inputs[2], _point_share(evidence))
    return system.unboxed(image[:planes, :rows, :columns])


def _point_share(evidence: Evidence) -> float:
    """1 if the scan holds nothing but a few point sources, and 0 for any other object.

    EM alone resolves those, and keeps their activity, which the generator can overstate by a third.
    """
    early, middle, _, _, level = evidence.inputs
    occupied_voxels = float(early.sum()) ** 2 / (float(early.square().sum()) or 1)
    if occupied_voxels > _SPARSE_VOXELS:
        return 0.0
    peak_over_level = float(middle.square().sum()) / (float((middle * level).sum()) or 1)
    return min(max((peak_over_level - 5) / 3, 0), 1)


def _noise_image(measurement: Measurement, system: System) -> Tensor:
    """In proportion to the noise that an unsmoothed linear reconstruction would have in each pixel."""
    geometry, pixel_mm = system.lattice.geometry, system.lattice.grid.pixel_mm
    subset = system.subsets[0]  # the variance is smooth, so a few views are enough
    live, variance = measurement.live[subset.views], measurement.variance[subset.views]
    mean_variance = subset.back(variance * live) / subset.back(live).clamp_min(1e-6)
    return (mean_variance * geometry.bin_mm / (geometry.views * pixel_mm**3)).sqrt() / 2


def _local_level(image: Tensor, voxel_mm: tuple[float, float, float]) -> Tensor:
    """The activity-weighted mean of the activity nearby, which does not fade at an object's edge."""
    coarse = avg_pool3d(image[None], (2, 4, 4))[0]
    sigmas = [LEVEL_FWHM_MM / FWHM_PER_SIGMA / (size * step) for size, step in zip(voxel_mm, (2, 4, 4), strict=True)]
    window = smoothing_matrices(coarse.shape, sigmas)
    level = separable(window, coarse.square()) / separable(window, coarse).clamp_min(1e-9)
    return interpolate(level[None, None], image.shape, mode="trilinear")[0, 0]
