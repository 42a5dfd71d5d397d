"""One training example for the compact preset: a random object in a random scanner, as the generator will see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator

from petgan.core.dead_bins import fill_gaps
from petgan.core.geometry import FWHM_PER_SIGMA, Array, Grid, SinogramGeometry, centres_mm
from petgan.core.sinogram import Sinogram, Statistics
from petgan.core.tissues import WATER_PER_MM
from petgan.operators.base import AcquisitionModel
from petgan.operators.blur import blur, separable, smoothing_matrices
from petgan.recon import gan
from petgan.recon.grid import lattice_for
from petgan.recon.stack import StackModel
from petgan.recon.volume import VolumeModel
from petgan.simulation.acquisition import Acquisition, Protocol, acquire
from petgan.training.phantoms import HEADS, Phantom, PhantomSource, edges, imaged, inserts, log_uniform, torso, vessels
from petgan.training.volume_scans import random_efficiency, scan_volume

_EARLY_FRAME = 0.15  # of the usual counts
_PIXEL_FWHM = FWHM_PER_SIGMA / math.sqrt(6)  # in pixels: of averaging into a pixel, and then projecting it whole


@dataclass(frozen=True)
class Setup:
    geometry: SinogramGeometry
    pixel_mm: float
    psf_fwhm_mm: float
    fully_3d: bool = False


@dataclass(frozen=True, eq=False)
class Example:
    volumes: Array  # (channels + 2, planes, rows, columns): as `Batch.lesions`, the generator's inputs, and the truth
    conditions: Array
    difficulty: float  # the weighted squared error of the best plain image


def random_setup(rng: Generator) -> Setup:
    """Nearly half are like today's clinical scanners, a quarter have 1 mm detail, and the rest span the whole range."""
    draw, planes = rng.random(), int(rng.integers(23, 33))
    views = int(log_uniform(rng, 50, 337) if rng.random() < 0.4 else rng.integers(126, 253))
    if draw < 0.44:
        bin_mm, plane_mm, psf_mm = rng.uniform(1.65, 2.45), rng.uniform(1.65, 2.45), rng.uniform(3.4, 5.2)
        pixel_mm = bin_mm * rng.choice((1, rng.uniform(0.9, 1.1)))
    elif draw < 0.69:
        pixel_mm, planes, views = 1 + 0.35 * rng.random() ** 2, int(rng.integers(15, 19)), int(rng.integers(160, 300))
        sharp = rng.random() < 0.7
        bin_mm, plane_mm = pixel_mm * (np.ones(2) if sharp else rng.uniform(1, 2.1, 2))
        psf_mm = 0 if sharp else rng.uniform(0.5, 2.5) * bin_mm
    else:
        bin_mm, plane_mm = log_uniform(rng, 1.5, 4.3), log_uniform(rng, 1.5, 5)
        pixel_mm = float(np.clip(bin_mm * (1 if rng.random() < 0.5 else log_uniform(rng, 0.5, 2.2)), 1.4, 5))
        psf_mm = 0 if rng.random() < 0.3 else rng.uniform(1, 7)
    if rng.random() < 0.1:
        planes = int(log_uniform(rng, 1, 15))
    radius_mm = rng.uniform(330, 440) if rng.random() < 0.3 else None
    geometry = SinogramGeometry(planes, views, int(520 / bin_mm), plane_mm, bin_mm, rng.uniform(0, 0.05), radius_mm)
    return Setup(geometry, float(pixel_mm), float(psf_mm))


def random_3d_setup(rng: Generator) -> Setup:
    """A short stretch of a clinical scanner, as counts with all their segments."""
    usual = rng.random() < 0.75
    bin_mm, plane_mm = rng.uniform(1.6, 2.4, 2) if usual else rng.uniform(2, (4.1, 3.3))
    planes, views = 2 * int(rng.integers(11, 15)) - 1, int(rng.integers(126, 200) if usual else rng.integers(50, 170))
    geometry = SinogramGeometry(planes, views, int(520 / bin_mm), plane_mm, bin_mm, 0, rng.uniform(330, 440))
    pixel_mm = bin_mm * rng.choice((1, rng.uniform(0.9, 1.2)))
    return Setup(geometry, float(pixel_mm), rng.uniform(3.4, 5.2) + (not usual), fully_3d=True)


@torch.no_grad()
def simulate_example(setup: Setup, source: PhantomSource, rng: Generator) -> Example:
    geometry, pixel_mm = setup.geometry, setup.pixel_mm
    if source in HEADS:
        half_mm = np.array([120.0, 104.0])
    elif source is torso:
        half_mm = np.array([0.7, 1]) * min(rng.uniform(140, 190), 80 * pixel_mm)
    else:
        half_mm = pixel_mm * log_uniform(rng, 24, 80) * rng.uniform(0.75, 1, 2)
    rows, columns = 2 * np.ceil(np.minimum(half_mm, min(190, 0.7 * geometry.field_radius_mm)) / pixel_mm).astype(int)
    fine, slices = (2 if size_mm < 2.7 else 3 for size_mm in (pixel_mm, geometry.plane_mm))
    axes = [centres_mm(geometry.planes * slices, geometry.plane_mm / slices)]
    axes += [centres_mm(count * fine, pixel_mm / fine) for count in (rows, columns)]
    phantom = source(axes, rng)
    true_psf_mm = max(setup.psf_fwhm_mm + _resolution_error_mm(source, rng), 0)
    activity, grid = (
        phantom.activity if phantom.activity.any() else phantom.activity + 1,
        Grid(int(max(rows, columns)), pixel_mm),
    )
    attenuated = rng.random() < (0.85 if setup.psf_fwhm_mm else 0.4)
    trues = _trues(rng, geometry.planes, plenty=source in (edges, imaged))
    trues = trues and trues * (_EARLY_FRAME if source is vessels else 1)
    protocol = Protocol(geometry, true_psf_mm, trues, log_uniform(rng, 0.08, 1.2) * attenuated)
    mu_per_mm = WATER_PER_MM * phantom.density if attenuated else None

    def on_grid(volume: Array) -> Array:
        binned = torch.nn.functional.avg_pool3d(torch.from_numpy(volume)[None], (slices, fine, fine))[0].numpy()
        return np.pad(binned, [(0, 0), *(((grid.matrix - count) // 2,) * 2 for count in (rows, columns))])

    model: AcquisitionModel
    if setup.fully_3d:
        # Projecting whole pixels blurs within the planes, so the resolution has less to add there.
        within = math.sqrt(max(1 - (_PIXEL_FWHM * pixel_mm / max(true_psf_mm, 1e-3)) ** 2, 0.25))
        seen = blur(activity, true_psf_mm, (geometry.plane_mm / slices, *2 * [pixel_mm / fine / within]))
        data, lattice = scan_volume(on_grid(seen), on_grid(WATER_PER_MM * phantom.density), grid, protocol, rng)
        model = VolumeModel(data, lattice, gan.SUBSETS, setup.psf_fwhm_mm)
    else:
        sinogram = _as_delivered(acquire(activity, pixel_mm / fine, protocol, rng, mu_per_mm), rng)
        lattice = lattice_for(sinogram, grid)
        model = StackModel(sinogram, lattice, gan.SUBSETS, setup.psf_fwhm_mm)
    evidence = gan.gather_evidence(model)
    target, marks = (
        gan.whole_cells(torch.from_numpy(lattice.in_box(volume) * lattice.mask))[None]
        for volume in (on_grid(activity) / np.float32(model.unit), _marks(phantom, geometry, grid))
    )
    volumes = torch.cat([evidence.inputs, target]).numpy()
    level = volumes[-2][volumes[-1] > 0]
    volumes /= float(np.median(level)) + 1e-9 if len(level) else 1
    return Example(np.concatenate([marks, volumes]), evidence.conditions.numpy(), _difficulty(volumes))


def _marks(phantom: Phantom, geometry: SinogramGeometry, grid: Grid) -> Array:
    marks = np.zeros((geometry.planes, grid.matrix, grid.matrix), np.float32)
    for centre_mm, radius_mm in phantom.lesions:
        index = centre_mm / (geometry.plane_mm, grid.pixel_mm, grid.pixel_mm) + np.array(marks.shape) / 2
        marks[tuple(np.clip(index.astype(int), 0, np.array(marks.shape) - 1))] = radius_mm / grid.pixel_mm
    return marks


def level_weight(level: Array) -> Array:
    """Makes errors relative to the activity nearby, so that hot organs do not drown the rest."""
    return np.divide(2, 1 + level**2)


def _difficulty(volumes: Array) -> float:
    early, middle, late, _, level, truth = volumes
    weight = level_weight(level)
    candidates = (late, middle, early, *(blur(early, voxels, (1, 1, 1)) for voxels in (2.5, 6)))
    return min(float(np.mean(weight * (image - truth) ** 2)) for image in candidates)


def _resolution_error_mm(source: PhantomSource, rng: Generator) -> float:
    """True minus stated. Users know the resolution only roughly, and edges ring unless the generator expects that.

    Too little stated blur looks the same as a soft object. Where edges are clear, the generator is taught to trust it.
    """
    chances: dict[PhantomSource, float] = {inserts: 0.6, edges: 0.65, imaged: 0}
    if rng.random() >= chances.get(source, 0.2):
        return rng.normal(0, 0.15)
    return float(rng.choice((-1.3,) if source is edges else (-1.3, 1.3))) * math.sqrt(rng.random())


def _trues(rng: Generator, planes: int, plenty: bool) -> float | None:
    """Of the whole stack. None means no noise."""
    draw = rng.random()
    if plenty:
        return None if draw < 0.4 else planes * log_uniform(rng, 1e6, 1e8)
    if draw < 0.04:
        return None
    return planes * log_uniform(rng, *((1e3, 3e4) if draw < 0.11 else (2e6, 1e8) if draw < 0.2 else (3e4, 2e6)))


def _as_delivered(scan: Acquisition, rng: Generator) -> Sinogram:
    """Corrected, as is usual; or raw, with gaps and uneven efficiency; or with the noise that rebinning leaves."""
    draw, raw = rng.random(), scan.sinogram
    if draw < 0.66 or scan.protocol.trues is None:
        return scan.corrected
    efficiency = random_efficiency(raw.geometry, rng)
    prompts = rng.poisson(efficiency * np.maximum(scan.expected_trues + scan.background, 0)).astype(np.float32)
    multiplier = np.divide(
        1 / (scan.sensitivity * scan.survival), efficiency, np.zeros_like(prompts), where=efficiency > 0
    )
    raw = replace(
        raw,
        values=prompts,
        multiplier=multiplier,
        background=scan.background * efficiency,
        statistics=Statistics.POISSON,
    )
    if draw < 0.8:
        return raw
    signal = scan.expected_trues / (np.float32(scan.sensitivity) * scan.survival)
    noise = torch.from_numpy(np.asarray(fill_gaps(raw) - signal, np.float32))
    sigmas = (rng.uniform(0.3, 1.0), 0.5 * rng.random() ** 2, rng.uniform(0, 0.65))
    correlated = separable(smoothing_matrices(noise.shape, sigmas), noise)
    return Sinogram(signal + torch.lerp(correlated, noise, 0.5 * rng.random()).numpy(), raw.geometry)
