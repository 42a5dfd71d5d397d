"""Bring the frames of a moving head to one pose, as one sinogram that any method can reconstruct."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import ndimage

from petgan.core.data import AttenuationMap
from petgan.core.dead_bins import fill_gaps, reciprocal
from petgan.core.errors import PetganError
from petgan.core.geometry import FWHM_PER_SIGMA, Grid, SinogramGeometry, centres_mm
from petgan.core.progress import Progress
from petgan.core.sinogram import Correction, ScanInfo, Sinogram
from petgan.corrections.motion.tracking import VOXEL_MM, Track, scanned, track
from petgan.corrections.motion.turn import with_change
from petgan.operators.blur import blur
from petgan.operators.planar import project
from petgan.operators.rigid import inverse, moved
from petgan.operators.support import Lattice, Support, find_support
from petgan.recon.linear import LinearImager

_TRACKING_FWHM_MM = 6.0
_ROOM_MM = 40.0
# FBP and projection each average over a bin and over a pixel. These taps undo that blur.
_SHARPEN = (-0.2, 1.4, -0.2)


class Series:
    """Frames on one geometry, read on demand. Their sum is a mean over time unless they hold counts per frame."""

    geometry: SinogramGeometry

    def __init__(self, frames: Sequence[Sinogram], device: str = "cpu") -> None:
        self.frames, self.device = frames, device
        self.infos: list[ScanInfo] = []
        sums = _Sum()
        for frame in frames:
            if self.infos and frame.geometry != self.geometry:
                raise PetganError("its frames differ in geometry, so they cannot be combined.")
            self.geometry = frame.geometry
            self.infos.append(frame.info)
            sums.add(frame, self._weight(len(self.infos) - 1))
        self.durations = [info.duration_s or 1.0 for info in self.infos]
        info = self.infos[0]
        self._counts = bool(info.duration_s) and Correction.FRAME_LENGTH not in info.corrections
        self.total = self._finish(sums, range(len(frames)))

    def _weight(self, n: int) -> float:
        info = self.infos[n]
        return (info.duration_s or 1.0) if Correction.FRAME_LENGTH in info.corrections else 1.0

    def summed(self, members: Sequence[int]) -> Sinogram:
        """Some of the frames, on the scale of `total`."""
        sums = _Sum()
        for n in members:
            sums.add(self.frames[n], self._weight(n))
        return self._finish(sums, members)

    def _finish(self, sums: _Sum, members: Sequence[int]) -> Sinogram:
        infos, time = [self.infos[n] for n in members], [self.durations[n] for n in members]
        scale = sum(self.durations) / sum(time) if self._counts else 1 / sum(map(self._weight, members))
        decay = [info.decay_factor for info in infos if info.decay_factor]
        info = replace(
            infos[0],
            duration_s=sum(time) if infos[0].duration_s else None,
            decay_factor=float(1 / np.average(np.reciprocal(decay), weights=time)) if len(decay) == len(time) else None,
        )
        return sums.sinogram(scale, replace(self.frames[members[-1]], info=info))

    @cached_property
    def support(self) -> Support:
        support = find_support(self.total)
        if support is None:
            raise PetganError("there is no activity to follow. Leave out `motion`.")
        return support


class _Sum:
    """A weighted sum of corrected frames that keeps the corrections apart, for the noise model."""

    def __init__(self) -> None:
        self.trues = self.background = self.multiplier = np.zeros((1, 1, 1), np.float32)
        self.count, self.pending = 0, False

    def add(self, frame: Sinogram, weight: float) -> None:
        factor = np.float32(weight) * (np.ones((1, 1, 1), np.float32) if frame.multiplier is None else frame.multiplier)
        self.trues = self.trues + np.float32(weight) * frame.corrected
        self.background = self.background + factor * (0 if frame.background is None else frame.background)
        self.multiplier = self.multiplier + factor
        self.count += 1
        self.pending |= frame.multiplier is not None or frame.background is not None

    def sinogram(self, scale: float, like: Sinogram) -> Sinogram:
        if not self.pending:
            return replace(like, values=np.asarray(self.trues * np.float32(scale)))
        multiplier = np.broadcast_to(self.multiplier / np.float32(self.count), like.geometry.shape)
        efficiency = reciprocal(multiplier)
        values, background = (self.trues + self.background) * efficiency, self.background * efficiency
        return replace(like, values=values, background=background, multiplier=multiplier * np.float32(scale))


def follow(series: Series, reference: int | None, progress: Progress) -> Track:
    """The head's pose in every frame, from coarse FBP images."""
    geometry = series.geometry
    imager = LinearImager(geometry, series.support, VOXEL_MM, series.device)
    slices = centres_mm(max(int(geometry.planes * geometry.plane_mm / VOXEL_MM), 1), VOXEL_MM)
    sigma_mm = max(1.3 * _TRACKING_FWHM_MM / FWHM_PER_SIGMA, geometry.plane_mm / 2)
    pooling = np.exp(-0.5 * ((slices[:, None] - centres_mm(geometry.planes, geometry.plane_mm)) / sigma_mm) ** 2)
    pooling = (pooling * (pooling > 1e-6) / pooling.sum(1, keepdims=True)).astype(np.float32)
    images = []
    for n, frame in enumerate(series.frames):
        image = imager.image(np.tensordot(pooling, fill_gaps(frame), 1))
        images.append(blur(image, _TRACKING_FWHM_MM, (np.inf, VOXEL_MM, VOXEL_MM)))
        progress((n + 1) / len(series.frames))
    return track(images, series.durations, reference)


def combine(series: Series, motion: Track, attenuation: AttenuationMap | None, progress: Progress) -> Sinogram:
    """All counts at the reference pose. `attenuation`, which the frames were corrected with, is moved with the head.

    A move out of the plane has no counterpart in a 2D sinogram, so each pose is imaged, moved and projected. Only the
    change is projected and added to the measured sum: what FBP cannot represent stays as it was, and so does the noise.
    """
    total, geometry = series.total, series.geometry
    if len(motion.poses) == 1:
        return total
    imager = LinearImager(geometry, series.support, geometry.bin_mm, series.device)
    attenuation = attenuation and _head_only(attenuation, series.support, geometry)
    voxel_mm = (geometry.plane_mm, geometry.bin_mm, geometry.bin_mm)
    shape = (geometry.planes, imager.grid.matrix, imager.grid.matrix)
    aligned, cover, before = (np.zeros(shape, np.float32) for _ in range(3))
    rescaled = np.zeros(geometry.shape, np.float32)
    for group, pose in enumerate(motion.poses):
        members = motion.members(group)
        share = np.float32(sum(series.durations[n] for n in members) / sum(series.durations))
        data = fill_gaps(series.summed(members))
        if group and attenuation is not None:
            mu, pixel_mm = attenuation.mu_per_mm, attenuation.pixel_mm
            gained = moved(mu, (geometry.plane_mm, pixel_mm, pixel_mm), pose) - mu
            change = data * np.expm1(project(gained, pixel_mm, geometry, device=series.device))
            data, rescaled = data + change, rescaled + share * change
        image = imager.image(data)
        seen = share * scanned(shape, voxel_mm, pose)
        aligned += seen * (moved(image, voxel_mm, inverse(pose), order=3) if group else image)
        cover += seen
        before += share * image
        progress((group + 1) / len(motion.poses))
    change = rescaled + ndimage.convolve1d(imager.project(aligned / cover - before), _SHARPEN, axis=2)
    return with_change(total, change)


def _head_only(attenuation: AttenuationMap, support: Support, geometry: SinogramGeometry) -> AttenuationMap:
    """The map without the bed, which stays still, on a grid with room for the head to move."""
    matrix, pixel_mm = attenuation.mu_per_mm.shape[1], attenuation.pixel_mm
    roomy = 2 * math.ceil((support.half_width_mm + _ROOM_MM) / pixel_mm) + matrix % 2
    old, new = (Lattice(Grid(size, pixel_mm), support, geometry) for size in (matrix, roomy))
    return replace(attenuation, mu_per_mm=new.on_grid(old.in_box(attenuation.mu_per_mm) * old.mask))
