"""The compact Modular GAN: EM makes the change of domain, and the generator does the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d, interpolate, pad

from petgan.core.geometry import FWHM_PER_SIGMA
from petgan.networks.compact import CELL, CompactGenerator, fixed_latent
from petgan.operators.base import AcquisitionModel, boxed, unboxed
from petgan.operators.blur import separable, smooth, smoothing_matrices
from petgan.recon.em import equivalent_counts, iterate
from petgan.recon.fidelity import defer_to_data
from petgan.recon.methods import DIFFERENCE, EVIDENCE_SUBSETS, UNCERTAINTY, Gan, Iterate, OnIterate, Solution
from petgan.recon.pieces import overlapping
from petgan.recon.stack import StackModel
from petgan.recon.uncertainty import deviation, difference_from_osem

# The weights are trained on these inputs: changing any of them means training again, and a new
# version in `networks.presets.INPUT_VERSIONS`.
SUBSETS = EVIDENCE_SUBSETS
SNAPSHOT_ITERATIONS = (1, 3, 8)
RELAXATION = 1.5
LEVEL_FWHM_MM = 50.0
FEWEST_PLANES = 8
_TIMING_MM = 60.0  # 400 ps
_TRAINED_RANGES = (  # of each condition in turn
    ("the resolution over the pixel size", 0, 3),
    ("the resolution over the plane spacing", 0, 3),
    ("the pixel size", -1, 1.3),
    ("the plane spacing over the pixel size", -1.3, 1.3),
    ("the bin size over the pixel size", -1.2, 1.3),
    ("the number of views", -1.5, 1.3),
    ("the correlation of the noise", -0.5, 1.8),
    ("the correlation of the noise", -0.5, 1.8),
    ("the number of planes", 0, 2),
    ("the timing resolution", 0, 2.1),
)
_TRAINED_COUNTS = 500  # noise-equivalent, in a plane: what 1,000 trues are worth after attenuation and randoms
_CHANGED = 0.1  # a voxel counts as changed beyond this share of the mean activity

_OVERLAP_CELLS = 3  # beyond these, one part of a plane has almost no effect on another
_STRIP_VOXELS = 2_500_000  # the generator needs about 200 bytes for each


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the generator sees, on the lattice's box, padded to whole cells."""

    inputs: Tensor  # (channels, planes, rows, columns): three EM images, the noise, and the local level
    conditions: Tensor  # the acquisition, in a few numbers near 1
    untrained: tuple[str, ...]  # what lies outside the range of the training data


def reconstruct_gan(model: AcquisitionModel, method: Gan, on_iterate: OnIterate) -> Solution:
    network = method.loaded(model.device)
    if not isinstance(network.generator, CompactGenerator):
        from petgan.recon.direct import reconstruct_direct

        assert isinstance(model, StackModel)
        return Solution(reconstruct_direct(model, network, method.modules, method.seed))
    evidence = gather_evidence(model, on_iterate)
    learned, refined, *predicted = generate(evidence, network.generator, model, method.seed, method.uncertainty)
    learned, (rows, columns) = learned if method.modules == 1 else refined, model.lattice.mask.shape
    middle, late = evidence.inputs[1:3, : model.planes, :rows, :columns]
    image, maps = defer_to_data(learned, model, middle, late), {}
    if method.uncertainty:
        shown = unboxed(
            smooth(boxed(image, model.lattice), method.post_filter_mm, model.lattice.voxel_mm), model.lattice
        )
        maps[UNCERTAINTY] = deviation(predicted[0], refined, shown)
        maps[DIFFERENCE] = difference_from_osem(image, middle, model) / model.unit  # a pure number
    change = (image - learned).abs_()
    facts = {
        "DataOverrideRms": float(change.norm() / image.norm().clamp_min(1e-30)),
        "DataOverrideVoxels": float((change > _CHANGED * image.mean()).float().mean()),
    }
    notes = [
        f"The shipped weights were not trained on scans like this one: {what} is out of their range. "
        "Compare the image with OSEM-PSF's."
        for what in evidence.untrained
    ]
    return Solution(image, tuple(notes), facts, maps)


def gather_evidence(model: AcquisitionModel, on_iterate: OnIterate = lambda _: None) -> Evidence:
    lattice, planes, psf_fwhm_mm = model.lattice, model.planes, model.psf_fwhm_mm
    geometry, pixel_mm = lattice.geometry, lattice.grid.pixel_mm
    image, channels = model.start_image(), []
    for number in range(1, SNAPSHOT_ITERATIONS[-1] + 1):
        total = torch.zeros_like(image) if number in SNAPSHOT_ITERATIONS else None
        iterate(image, model.subsets, RELAXATION if number > SNAPSHOT_ITERATIONS[0] else 1.0, total)
        if total is not None:
            channels.append(whole_cells(boxed(total.div_(len(model.subsets)), lattice)))
        on_iterate(Iterate(number, number / SNAPSHOT_ITERATIONS[-1] / 2, image))
    channels += [whole_cells(boxed(model.noise_image(), lattice)), _local_level(channels[0], lattice.voxel_mm)]
    conditions = [
        psf_fwhm_mm / pixel_mm / 2,
        psf_fwhm_mm / geometry.plane_mm / 2,
        math.log2(pixel_mm / 2),
        math.log2(geometry.plane_mm / pixel_mm),
        math.log2(geometry.bin_mm / pixel_mm),
        math.log2(geometry.views / 140),
        *(2 * c for c in model.correlation),
        2 * max(1 / planes - 1 / FEWEST_PLANES, 0),
        _TIMING_MM / model.timing_fwhm_mm,
    ]
    names, lows, highs = zip(*_TRAINED_RANGES, strict=True)
    clamped = np.clip(conditions, lows, highs)
    untrained = [name for name, excess in zip(names, abs(clamped - conditions), strict=True) if excess > 0.05]
    if equivalent_counts(image, model) < _TRAINED_COUNTS:
        untrained.append("the number of counts")
    return Evidence(torch.stack(channels), torch.tensor(clamped).to(image), tuple(dict.fromkeys(untrained)))


def whole_cells(box: Tensor) -> Tensor:
    """Pad (planes, rows, columns) to a size that the generator takes: planes by mirroring, the rest with zeros."""
    planes, rows, columns = box.shape
    index = torch.arange(max(planes + -planes % CELL[0], FEWEST_PLANES), device=box.device) % (2 * planes)
    return pad(box[torch.minimum(index, 2 * planes - 1 - index)], (0, -columns % CELL[2], 0, -rows % CELL[1]))


def generate(
    evidence: Evidence, generator: CompactGenerator, model: AcquisitionModel, seed: int, uncertainty: bool = False
) -> list[Tensor]:
    """Each module's image, and the deviation if asked, as (pixels, planes). A wide field is done in strips of rows."""
    latent = fixed_latent(generator.config.latent, seed).to(model.device)
    cells, strips = evidence.inputs.unflatten(2, (-1, CELL[1])), []
    for covered, kept in overlapping(cells.shape[2], _STRIP_VOXELS // cells[0, :, 0].numel(), _OVERLAP_CELLS):
        volumes = generator(cells[None, :, :, covered].flatten(3, 4), evidence.conditions[None], latent, uncertainty)
        strips.append([volume[0, 0].unflatten(1, (-1, CELL[1]))[:, kept].flatten(1, 2) for volume in volumes])
    rows, columns = model.lattice.mask.shape
    whole = (torch.cat(parts, 1).clamp_min_(0) for parts in zip(*strips, strict=True))
    return [unboxed(volume[: model.planes, :rows, :columns], model.lattice) for volume in whole]


def _local_level(image: Tensor, voxel_mm: tuple[float, float, float]) -> Tensor:
    """The activity-weighted mean of the activity nearby, which does not fade at an object's edge."""
    coarse = avg_pool3d(image[None], (2, 4, 4))[0]
    sigmas = [LEVEL_FWHM_MM / FWHM_PER_SIGMA / (size * step) for size, step in zip(voxel_mm, (2, 4, 4), strict=True)]
    window = smoothing_matrices(coarse.shape, sigmas)
    level = separable(window, coarse.square()) / separable(window, coarse).clamp_min(1e-9)
    return interpolate(level[None, None], image.shape, mode="trilinear")[0, 0]
