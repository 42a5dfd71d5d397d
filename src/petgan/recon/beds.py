"""One volume from the overlapping beds of a scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from petgan.core.data import Product, ProjectionData, direct_sum
from petgan.core.dead_bins import reciprocal
from petgan.core.geometry import Array, Coordinates
from petgan.core.image import scanner_to_lps
from petgan.core.segments import ones
from petgan.core.sinogram import Correction, ScanInfo, Sinogram


def plane_sensitivity(sinogram: Sinogram | ProjectionData) -> Coordinates:
    """Expected counts per unit of activity. Where corrected data have lost the axial profile, a 3D triangle."""
    planes, info = sinogram.geometry.planes, sinogram.info
    if isinstance(sinogram, ProjectionData):
        efficiency = direct_sum(sinogram.layout, Product((ones, *sinogram.detection)))
    else:
        multiplier = np.ones(1, np.float32) if sinogram.multiplier is None else sinogram.multiplier
        efficiency = reciprocal(np.reshape(multiplier, (1,) * (3 - multiplier.ndim) + multiplier.shape))
    profile = np.broadcast_to(efficiency.mean((1, 2), dtype=np.float64), planes)
    if profile[[0, -1]].mean() < 0.6 * profile.max():
        return profile
    if np.ptp(profile) == 0 and Correction.FRAME_LENGTH in info.corrections:
        profile = np.full(planes, info.duration_s or 1.0)
    return profile * np.minimum(np.arange(planes) + 1, np.arange(planes, 0, -1))


def stitch_beds(
    volumes: Sequence[Array], infos: Sequence[ScanInfo], sensitivities: Sequence[Coordinates], plane_mm: float
) -> tuple[Array, ScanInfo]:
    """Join (planes, y, x) volumes on scanner axes, weighted by sensitivity, and say where the result lies.

    The planes are those of the outermost bed; beds that lie between planes are interpolated linearly.
    """
    if len(volumes) == 1:
        return volumes[0], infos[0]
    axis = scanner_to_lps(infos[0].patient_position)[:, 2]
    centres = np.array([info.centre_lps_mm for info in infos]) @ axis / plane_mm
    firsts = centres - [(len(volume) - 1) / 2 for volume in volumes]
    starts = firsts - firsts.min()
    starts = np.where(np.abs(starts - starts.round()) < 0.05, starts.round(), starts)
    count = max(int(start) + len(volume) for start, volume in zip(starts, volumes, strict=True))
    total, weights = np.zeros((count + 1, *volumes[0].shape[1:]), np.float32), np.zeros(count + 1)
    for volume, sensitivity, start in zip(volumes, sensitivities, starts, strict=True):
        sensitivity = sensitivity / sensitivities[0].max(initial=1e-30)
        for first, share in ((int(start), 1 - start % 1), (int(start) + 1, start % 1)):
            if share:
                weight = (share * sensitivity).astype(np.float32)
                total[first : first + len(volume)] += volume * weight[:, None, None]
                weights[first : first + len(volume)] += weight
    total *= reciprocal(weights.astype(np.float32))[:, None, None]
    earliest = min(infos, key=lambda info: info.frame_start_s or 0)
    centre = infos[0].centre_lps_mm + axis * plane_mm * (firsts.min() + (count - 1) / 2 - centres[0])
    notes = (*dict.fromkeys(note for info in infos for note in info.notes),)
    stitched = f"{len(volumes)} beds are stitched, weighted by sensitivity; the timing is the first bed's."
    return total[:count], replace(
        earliest,
        centre_lps_mm=tuple(centre.tolist()),
        corrections=frozenset.intersection(*(info.corrections for info in infos)),
        notes=(*notes, stitched),
    )
