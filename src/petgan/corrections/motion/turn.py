"""Undo known in-plane moves within one sinogram, and leave a still sinogram that any method can reconstruct.

The moves weaken some angular harmonics. Dividing those back up would colour the noise, which the GAN takes for
detail. So OSEM-PSF, with the moves in its projector, restores what stands above the noise, and only the phase of
what it leaves unexplained is put right.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy import fft

from petgan.core.dead_bins import fill_gaps, reciprocal
from petgan.core.geometry import Array, Pose, SinogramGeometry
from petgan.core.sinogram import Sinogram, Statistics
from petgan.corrections.outline import bright
from petgan.operators.blur import blur
from petgan.operators.planar import project
from petgan.operators.support import view_ripple
from petgan.recon.grid import choose_grid
from petgan.recon.methods import OsemPsf
from petgan.recon.run import reconstruct

_ITERATIONS = (3, 12)
_OBJECT_SHARE = 0.2  # of the brightest line
_COUNTS_PER_MM = 2e5  # noise-equivalent, along the axis, that are worth the most iterations


def undo_poses(sinogram: Sinogram, poses: tuple[Pose, ...], psf_fwhm_mm: float, device: str = "cpu") -> Sinogram:
    """The scan as if all of it had been spent unmoved. The shares of `poses` add up to 1."""
    geometry, grid = sinogram.geometry, choose_grid([sinogram])
    data, moving = fill_gaps(sinogram), replace(sinogram, poses=poses)
    method = OsemPsf(psf_fwhm_mm=psf_fwhm_mm, iterations=_iterations(data, geometry))
    image = reconstruct(moving, grid, method, device).values
    image = blur(image, psf_fwhm_mm, (geometry.plane_mm, grid.pixel_mm, grid.pixel_mm))
    unexplained = data - project(image, grid.pixel_mm, geometry, poses, device)
    still = project(image, grid.pixel_mm, geometry, device=device) + _rephased(unexplained, geometry, poses)
    return with_change(sinogram, still - data)


def with_change(sinogram: Sinogram, change: Array) -> Sinogram:
    """Add to the corrected values. The corrections stay apart, for the noise model."""
    counts = change if sinogram.multiplier is None else change * reciprocal(sinogram.multiplier)
    return replace(sinogram, values=sinogram.values + counts, statistics=Statistics.PRECORRECTED)


def _iterations(data: Array, geometry: SinogramGeometry) -> int:
    """The weakened harmonics converge slowly, and at low counts they converge to noise."""
    fewest, most = _ITERATIONS
    inside = bright(data.mean(0), _OBJECT_SHARE)
    variance = np.square(view_ripple(data)[:, inside], dtype=np.float64).sum()
    counts = data[:, inside].sum(dtype=np.float64) ** 2 / max(variance, 1e-300)
    level = counts / (geometry.planes * geometry.plane_mm * _COUNTS_PER_MM)
    return max(round(most * min(level, 1) ** 0.5), fewest)


def _rephased(lines: Array, geometry: SinogramGeometry, poses: tuple[Pose, ...]) -> Array:
    """Two Landweber steps on the sum of poses. They undo its phase at a gain near 1, so white noise stays white."""
    views, bins = geometry.views, geometry.bins
    rad_mm = 2 * np.pi * fft.rfftfreq(bins, geometry.bin_mm)
    angles = np.concatenate([geometry.angles_rad, geometry.angles_rad + np.pi])[:, None]
    harmonics = fft.fftfreq(2 * views, 1 / (2 * views))[:, None]
    steps = []
    for pose in poses:
        shift_mm = pose.shift_xy_mm[0] * np.cos(angles) + pose.shift_xy_mm[1] * np.sin(angles)
        turn, shift = pose.share * np.exp(-1j * harmonics * pose.turn_rad), np.exp(-1j * rad_mm * shift_mm)
        steps.append((turn.astype(np.complex64), shift.astype(np.complex64)))

    def forward(spectrum: np.ndarray) -> np.ndarray:
        angular = fft.fft(spectrum, axis=0)
        return np.sum([fft.ifft(angular * turn, axis=0) * shift for turn, shift in steps], 0)

    def back(spectrum: np.ndarray) -> np.ndarray:
        parts = [fft.fft(spectrum * shift.conj(), axis=0) * turn.conj() for turn, shift in steps]
        return fft.ifft(np.sum(parts, 0), axis=0)

    result = np.empty_like(lines)
    for n, plane in enumerate(lines):
        half = fft.rfft(fft.ifftshift(plane, 1))
        whole = np.concatenate([half, half.conj()])  # the second half turn is the first, mirrored
        result[n] = fft.fftshift(fft.irfft(back(2 * whole - forward(back(whole)))[:views], bins), 1)
    return result
