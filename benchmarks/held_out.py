"""Simulated scans that no network trains on, and the scores of an image of one."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_laplace
from skimage.metrics import structural_similarity

from petgan.core.geometry import Grid, SinogramGeometry
from petgan.core.sinogram import Sinogram
from petgan.core.tissues import WATER_PER_MM
from petgan.simulation.acquisition import Protocol
from petgan.simulation.subjects import Subject, fine_axes
from petgan.training.phantoms import GENERATORS

GRID = Grid(128, 2.0)
GEOMETRY = SinogramGeometry(planes=12, views=140, bins=160, plane_mm=2.0, bin_mm=2.0)
SEED = 20240829  # the recipes draw their data from seeds 0 and 1
SCORES = ("rRMSE", "SSIM", "Detail")


class Case(NamedTuple):
    sinogram: Sinogram
    truth: np.ndarray


def case(generator, trues_per_plane, number, psf_fwhm_mm=0.0, attenuated=False):
    """One object from a generator of `training.phantoms`, simulated on voxels of half the grid's size."""
    rng = np.random.default_rng((SEED, number))
    axes, pixel_mm = fine_axes(GEOMETRY, (116, 104))
    phantom = GENERATORS[generator](axes, rng)
    subject = Subject(phantom.activity, WATER_PER_MM * phantom.density, pixel_mm, GEOMETRY)
    protocol = Protocol(GEOMETRY, psf_fwhm_mm, trues_per_plane * GEOMETRY.planes, 0.3 * attenuated)
    scan = subject.scan(protocol, rng, attenuated)
    return Case(scan.corrected, subject.on_grid(GRID))


def score(image, truth):
    """Within the object: the RMS error over the truth's RMS, the planes' SSIM, and the RMS Laplacian over the truth's.

    The last is 1 for an image with as much fine detail as the truth; blur lowers it and noise raises it.
    """
    inside = truth > 0.02 * np.percentile(truth[truth > 0], 90)
    span = np.percentile(truth[inside], 99.9)
    _, ssim = structural_similarity(truth, image, data_range=span, channel_axis=0, full=True)
    edges, true_edges = (gaussian_laplace(volume, 0.7, axes=(1, 2))[inside] for volume in (image, truth))
    error = np.linalg.norm((image - truth)[inside]) / np.linalg.norm(truth[inside])
    return error, ssim[inside].mean(), np.linalg.norm(edges) / np.linalg.norm(true_edges)
