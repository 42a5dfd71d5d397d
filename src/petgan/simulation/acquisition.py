"""A 2D PET acquisition: blur, projection, attenuation, scatter, randoms and Poisson noise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from petgan.core.errors import PetganError
from petgan.core.geometry import STILL, Array, Pose, SinogramGeometry
from petgan.core.sinogram import PHYSICAL, ScanInfo, Sinogram, Statistics
from petgan.operators.blur import blur, separable, smoothing_matrices
from petgan.operators.planar import project

_SCATTER_SIGMA_MM = 50.0


@dataclass(frozen=True)
class Protocol:
    geometry: SinogramGeometry
    psf_fwhm_mm: float = 0.0
    trues: float | None = None  # expected in all planes together; None gives no noise
    randoms_fraction: float = 0.0  # randoms over trues, spread evenly
    scatter_fraction: float = 0.0  # scatter over trues plus scatter: a broad blur of the trues
    poses: tuple[Pose, ...] = STILL  # of the activity; the attenuation stays still


@dataclass(frozen=True, eq=False)
class Acquisition:
    """`prompts ~ Poisson(sensitivity * survival * line integral + background)`, each (planes, views, bins)."""

    protocol: Protocol
    prompts: Array
    survival: Array
    sensitivity: float
    background: Array
    expected_trues: Array

    @property
    def sinogram(self) -> Sinogram:
        """The raw counts with their exact corrections. It reconstructs to the activity's own units."""
        info = ScanInfo(resolution_fwhm_mm=self.protocol.psf_fwhm_mm, corrections=frozenset(PHYSICAL))
        multiplier = 1 / (np.float32(self.sensitivity) * self.survival)
        return Sinogram(
            self.prompts, self.protocol.geometry, info, multiplier, self.background, STILL, Statistics.POISSON
        )

    @property
    def corrected(self) -> Sinogram:
        """The same with the corrections applied, as a scanner's software would write it."""
        raw = self.sinogram
        return Sinogram(raw.corrected, raw.geometry, raw.info)


def acquire(
    activity: Array, pixel_mm: float, protocol: Protocol, rng: np.random.Generator, mu_per_mm: Array | None = None
) -> Acquisition:
    """Scan a centred (slices, y, x) volume on scanner axes, with a whole number of slices to each plane.

    Give it finer voxels than the reconstruction will have. `mu_per_mm` lies on the same grid.
    """
    geometry = protocol.geometry
    voxel_mm = (geometry.plane_mm * geometry.planes / len(activity), pixel_mm, pixel_mm)
    emission = _planes(blur(activity, protocol.psf_fwhm_mm, voxel_mm), geometry.planes)
    if mu_per_mm is None:
        trues = project(emission, pixel_mm, geometry, protocol.poses)
        survival = np.ones_like(trues)
    else:
        mu = _planes(mu_per_mm, geometry.planes)
        if protocol.poses == STILL:  # one matrix serves both
            trues, paths = np.split(project(np.concatenate([emission, mu]), pixel_mm, geometry), 2)
        else:
            trues, paths = project(emission, pixel_mm, geometry, protocol.poses), project(mu, pixel_mm, geometry)
        survival = np.exp(-paths)
        trues *= survival
    total = float(trues.sum(dtype=np.float64))
    if protocol.trues is not None and total <= 0:
        raise PetganError("There is no activity in the scanner's field of view. Check the image's values and position.")
    sensitivity = 1.0 if protocol.trues is None else protocol.trues / total
    trues *= np.float32(sensitivity)
    background = np.full_like(trues, protocol.randoms_fraction * sensitivity * total / trues.size)
    if protocol.scatter_fraction:
        sigmas = (_SCATTER_SIGMA_MM / geometry.plane_mm, 0, _SCATTER_SIGMA_MM / geometry.bin_mm)
        scatter = separable(smoothing_matrices(trues.shape, sigmas), torch.from_numpy(trues)).numpy()
        background += scatter * np.float32(protocol.scatter_fraction / (1 - protocol.scatter_fraction))
    expected = trues + background
    prompts = expected if protocol.trues is None else rng.poisson(np.maximum(expected, 0)).astype(np.float32)
    return Acquisition(protocol, prompts, survival, sensitivity, background, trues)


def _planes(volume: Array, planes: int) -> Array:
    return volume.reshape(planes, -1, *volume.shape[1:]).mean(1, dtype=np.float32)
