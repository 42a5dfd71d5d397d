"""The frames of a scan as 2D stacks, in which the head is followed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from petgan.core.dead_bins import fill_gaps, reciprocal
from petgan.core.errors import PetganError
from petgan.core.geometry import FWHM_PER_SIGMA, centres_mm
from petgan.core.progress import Progress
from petgan.core.sinogram import Correction, ScanInfo, Sinogram
from petgan.corrections.motion.tracking import VOXEL_MM, Track, track
from petgan.operators.blur import blur
from petgan.operators.support import Support, find_support
from petgan.recon.linear import LinearImager

_TRACKING_FWHM_MM = 6.0


class StackSum:
    """A weighted sum of corrected stacks that keeps the corrections apart, for the noise model."""

    def __init__(self) -> None:
        self._trues = self._background = self._multiplier = np.zeros((1, 1, 1), np.float32)
        self._weights: list[float] = []

    def add(self, stack: Sinogram, weight: float) -> None:
        if not self._weights:
            self._first = stack
        elif stack.geometry != self._first.geometry:
            raise PetganError("its frames differ in geometry, so they cannot be combined.")
        factor = np.float32(weight) * (np.ones((1, 1, 1), np.float32) if stack.multiplier is None else stack.multiplier)
        self._trues = self._trues + np.float32(weight) * stack.corrected
        self._background = self._background + factor * (0 if stack.background is None else stack.background)
        self._multiplier = self._multiplier + factor
        self._weights.append(weight)

    @property
    def mean(self) -> Sinogram:
        if len(self._weights) == 1:
            return self._first
        multiplier = self._multiplier / np.float32(len(self._weights))
        values, background = (
            term * reciprocal(multiplier) for term in (self._trues + self._background, self._background)
        )
        multiplier /= np.float32(sum(self._weights))
        return replace(
            self._first, values=values, background=background if background.any() else None, multiplier=multiplier
        )


def holds_counts(info: ScanInfo) -> bool:
    """Whether a frame's values grow with its length, so that frames add up."""
    return bool(info.duration_s) and Correction.FRAME_LENGTH not in info.corrections


class Series:
    """Frames on one geometry, read on demand."""

    def __init__(self, frames: Sequence[Sinogram]) -> None:
        self.frames, self._infos = frames, dict[int, ScanInfo]()
        self.mean = self.mean_of(range(len(frames)))
        self.infos = list(self._infos.values())
        self.durations = [info.duration_s or 1.0 for info in self.infos]

    def mean_of(self, members: Iterable[int]) -> Sinogram:
        total = StackSum()
        for number in members:
            frame = self.frames[number]
            self._infos[number] = frame.info
            total.add(frame, 1.0 if holds_counts(frame.info) else frame.info.duration_s or 1.0)
        return total.mean

    def spanning(self, info: ScanInfo) -> ScanInfo:
        """With the timing of all frames together."""
        first, factors = self.infos[0], [one.decay_factor or np.nan for one in self.infos]
        decay = float(1 / np.average(np.reciprocal(factors), weights=self.durations))
        info = replace(info, frame_start_s=first.frame_start_s, duration_s=first.duration_s and sum(self.durations))
        return replace(info, decay_factor=None if np.isnan(decay) else decay)

    @cached_property
    def support(self) -> Support:
        if (support := find_support(self.mean)) is None:
            raise PetganError("there is no activity to follow. Leave out `motion`.")
        return support

    def follow(self, reference: int | None, device: str, progress: Progress) -> Track:
        """The head's pose in every frame, from coarse FBP images."""
        geometry = self.mean.geometry
        imager = LinearImager(geometry, self.support, VOXEL_MM, device)
        slices = centres_mm(max(int(geometry.planes * geometry.plane_mm / VOXEL_MM), 1), VOXEL_MM)
        sigma_mm = max(1.3 * _TRACKING_FWHM_MM / FWHM_PER_SIGMA, geometry.plane_mm / 2)
        pooling = np.exp(-0.5 * ((slices[:, None] - centres_mm(geometry.planes, geometry.plane_mm)) / sigma_mm) ** 2)
        pooling = (pooling * (pooling > 1e-6) / pooling.sum(1, keepdims=True)).astype(np.float32)
        images = []
        for n, frame in enumerate(self.frames):
            image = imager.image(np.tensordot(pooling, fill_gaps(frame), 1))
            images.append(blur(image, _TRACKING_FWHM_MM, (np.inf, VOXEL_MM, VOXEL_MM)))
            progress((n + 1) / len(self.frames))
        return track(images, self.durations, reference)
